"""The data that a model is calibrated on: the user's batches, a text, or what it writes itself."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from kbit._torch import tree_leaves, tree_map_only
from kbit.formats.blocks import ceil_div
from kbit.methods import END_TO_END
from kbit.ptq import evaluation
from kbit.ptq.job import Job
from kbit.ptq.recipe import FEWEST_TOKENS, Recipe
from kbit.ptq.sampling import RUN_UP, self_written
from kbit.tree import layers
from kbit.tree.running import listed, moved

_SEQUENCES, _SEQUENCES_END_TO_END, _LENGTH, _BATCH = 48, 192, 192, 4
_TOKENS_OF_A_TEXT = 2**15
_FEWEST_BATCHES, _HELD_OUT_EVERY = 16, 16


def calibration_batches(
    model: Any, given: Iterable[Any] | None, names: Iterable[str], recipe: Recipe, job: Job
) -> list[Any]:
    """`names` are those of the layers that will be quantized."""
    if given is not None:
        if not (data := list(listed(given))):
            raise ValueError("there are no calibration batches")
        if any(t.isnan().any() for t in tree_leaves(data) if isinstance(t, Tensor)):
            raise ValueError("the calibration data have a NaN")
        return [_in_dtype_of(model, batch) for batch in data]
    if not layers.is_pretrained(model) or evaluation.why_not_language_model(model, True):
        raise ValueError(
            f"{type(model).__name__} is not a causal language model, so it cannot generate its own "
            "text; give calibration data"
        )
    length, count = _length(model), _SEQUENCES
    if recipe.calibration_tokens:
        count = ceil_div(recipe.calibration_tokens, length)
    elif recipe.method in END_TO_END:
        count = _SEQUENCES_END_TO_END
    tokens = job.remember("text", lambda: self_written(model, names, count, length, job))
    return list(tokens.split(_BATCH))


def _in_dtype_of(model: nn.Module, batch: Any) -> Any:
    """Data are mostly float32, which a model that is wholly in another dtype would refuse."""
    dtypes = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
    if len(dtypes) > 1 or torch.is_autocast_enabled(next(model.parameters()).device.type):
        return batch
    given = {t.dtype for t in tree_leaves(moved(batch, None, None)) if isinstance(t, Tensor)}
    # One that has the model's dtype was made for it, and any other dtype in it is meant.
    return batch if dtypes & given else moved(batch, None, dtypes.pop())


def _length(model: Any) -> int:
    return max(min(_LENGTH, (evaluation.context_length(model) or 2 * _LENGTH) - RUN_UP), 4)


def hold_out(data: list[Any]) -> tuple[list[Any], list[Any]]:
    """Most of the batches, and a few for judging. A few large ones are split by their rows."""
    pieces = [piece for batch in data for piece in _split(batch, _FEWEST_BATCHES // len(data))]
    apart = range(len(pieces) - 1, 0, -_HELD_OUT_EVERY)
    return [b for i, b in enumerate(pieces) if i not in apart], [pieces[i] for i in apart]


def _split(batch: Any, count: int) -> list[Any]:
    batch = moved(batch, None, None)
    sizes = {t.shape[:1] for t in tree_leaves(batch) if isinstance(t, Tensor)}
    if count < 2 or len(sizes) != 1 or not (shape := sizes.pop()):
        return [batch]
    step = max(shape[0] // count, 1)
    rows = (slice(first, first + step) for first in range(0, shape[0], step))
    return [tree_map_only(Tensor, operator.itemgetter(own), batch) for own in rows]


def batches_from_text(model: Any, tokenizer: Any, text: str, most: int | None = None) -> list[Any]:
    """Windows from the start of the text, with at `most` so many tokens."""
    if tokenizer is None or model.main_input_name != "input_ids":
        raise ValueError("calibrating on a text needs a model that takes text, and its tokenizer")
    ids = evaluation.first_tokens(tokenizer, text, most or _TOKENS_OF_A_TEXT)
    if len(ids) < FEWEST_TOKENS:
        raise ValueError(f"the calibration text is too short: {len(ids)} tokens of {FEWEST_TOKENS}")
    batches = marked_windows(model, tokenizer, ids).split(_BATCH)
    if model.config.is_encoder_decoder:
        return [{"input_ids": batch, "decoder_input_ids": batch} for batch in batches]
    return list(batches)


def marked_windows(model: Any, tokenizer: Any, ids: list[int]) -> Tensor:
    """Rows of equal length, each between the special tokens that an encoder expects."""
    head, tail = evaluation.marks_of(tokenizer)
    size = min(_length(model) - len(head) - len(tail), len(ids))
    return torch.tensor(
        [head + ids[i : i + size] + tail for i in range(0, len(ids) - size + 1, size)]
    )
