"""The data that a model is calibrated on: the user's batches, a text, or what it writes itself."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from kbit._torch import tree_leaves
from kbit.ptq import evaluation
from kbit.tree import layers
from kbit.tree.running import listed, moved, working_copy

_SEQUENCES, _LENGTH, _BATCH = 48, 192, 4
_RUN_UP = 8  # tokens that are dropped. A first token has huge activations, so it has to vary.
_MOST_TOKENS, _FEWEST_TOKENS = 2**15, 128


def calibration_batches(model: Any, given: Iterable[Any] | None, device: torch.device) -> list[Any]:
    if given is not None:
        if not (data := list(listed(given))):
            raise ValueError("there are no calibration batches")
        if any(t.isnan().any() for t in tree_leaves(data) if isinstance(t, Tensor)):
            raise ValueError("the calibration data have a NaN")
        return [_in_dtype_of(model, batch) for batch in data]
    if not layers.is_pretrained(model) or evaluation.why_not_language_model(model, True):
        raise ValueError(
            f"{type(model).__name__} is no causal language model, which could sample its own text; "
            "give calibration data"
        )
    return _self_written(model, device)


def _in_dtype_of(model: nn.Module, batch: Any) -> Any:
    """Data are mostly float32, which a model that is wholly in another dtype would refuse."""
    dtypes = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
    if len(dtypes) > 1 or torch.is_autocast_enabled(next(model.parameters()).device.type):
        return batch
    given = {t.dtype for t in tree_leaves(moved(batch, None, None)) if isinstance(t, Tensor)}
    # One that has the model's dtype was made for it, and any other dtype in it is meant.
    return batch if dtypes & given else moved(batch, None, dtypes.pop())


def _length(model: Any) -> int:
    return max(min(_LENGTH, (evaluation.context_length(model) or 2 * _LENGTH) - _RUN_UP), 4)


def _self_written(model: Any, device: torch.device) -> list[Tensor]:
    """Text that a causal language model samples from its own distribution, always the same."""
    writer, generator = working_copy(model, device), torch.Generator(device).manual_seed(0)
    config = model.config.get_text_config()
    known = [getattr(config, name, None) for name in ("bos_token_id", "eos_token_id")]
    start = next((t for t in known if isinstance(t, int) and t < config.vocab_size), 0)
    tokens, cache = [torch.full((_SEQUENCES, 1), start, device=device)], None
    keyword = evaluation.cache_keyword(model) or "past_key_values"
    for _ in range(_length(model) + _RUN_UP - 1):
        given = tokens[-1] if cache is not None else torch.cat(tokens, 1)
        output = writer(given, use_cache=True, **{} if cache is None else {keyword: cache})
        cache = getattr(output, keyword, None)
        tokens.append(sample_tokens(output.logits[:, -1], generator)[:, None])
    return list(torch.cat(tokens[_RUN_UP:], 1).cpu().split(_BATCH))


def sample_tokens(logits: Tensor, generator: torch.Generator) -> Tensor:
    """A token for each row. `torch.multinomial` draws a number for each entry, which is slow."""
    totals = logits.float().softmax(-1).cumsum(-1)
    draws = torch.rand((*totals.shape[:-1], 1), generator=generator, device=totals.device)
    return torch.searchsorted(totals, draws * totals[..., -1:])[..., 0]


def batches_from_text(model: Any, tokenizer: Any, text: str) -> list[Any]:
    """Windows from the start of the text."""
    if tokenizer is None or model.main_input_name != "input_ids":
        raise ValueError("calibrating on a text needs a model that takes text, and its tokenizer")
    ids = evaluation.first_tokens(tokenizer, text, _MOST_TOKENS)
    if len(ids) < _FEWEST_TOKENS:
        raise ValueError(
            f"the calibration text is too short: {len(ids)} tokens of {_FEWEST_TOKENS}"
        )
    batches = marked_windows(model, tokenizer, ids).split(_BATCH)
    if model.config.is_encoder_decoder:
        return [{"input_ids": batch, "decoder_input_ids": batch} for batch in batches]
    return list(batches)


def marked_windows(model: Any, tokenizer: Any, ids: list[int]) -> Tensor:
    """Rows of equal length, each between the special tokens that an encoder expects."""
    marked, bare = (tokenizer("a", add_special_tokens=add).input_ids for add in (True, False))
    at = marked.index(bare[0])
    head, tail = marked[:at], marked[at + len(bare) :]
    size = min(_length(model) - len(head) - len(tail), len(ids))
    return torch.tensor(
        [head + ids[i : i + size] + tail for i in range(0, len(ids) - size + 1, size)]
    )
