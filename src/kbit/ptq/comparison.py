"""Measure what quantizing did to any model, by how far its output has moved."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kbit.tree.running import moved

_PREFERRED = "logits", "image_embeds", "last_hidden_state"
_DECODED_TOKENS = 24


class Closeness(NamedTuple):
    output: str
    """The name of the output that was compared."""
    relative_error: float
    """The norm of the difference over that of the original's output. Logits are centred."""
    cosine_similarity: float
    """The mean over the output's vectors."""
    top1_agreement: float | None
    """For logits, the share of predictions that stay the same."""


@torch.no_grad()  # in inference mode, a streamed weight has no views
def compare_outputs(
    before: Any, after: Any, batches: Sequence[Mapping[str, Tensor]], advance: Callable[[], None]
) -> Closeness:
    totals, name, has_classes = torch.zeros(5, dtype=torch.float64), "", False
    for batch in batches:
        given = _with_decoder_input(before, moved(batch, before.device, before.dtype))
        (name, p), (_, q) = (_main_output(model(**given)) for model in (before, after))
        if p.shape != q.shape:
            raise ValueError(f"their {name} have the shapes {tuple(p.shape)} and {tuple(q.shape)}")
        has_classes = name == "logits" and p.shape[-1] > 1
        if has_classes:  # a softmax ignores the mean, which may be most of the norm
            p, q = (each - each.mean(1, keepdim=True) for each in (p, q))
        similarity, same = torch.cosine_similarity(p, q), p.argmax(1) == q.argmax(1)
        sums = (p - q).square().sum(), p.square().sum(), similarity.sum(), same.sum(), len(p)
        totals += torch.tensor([float(each) for each in sums], dtype=torch.float64)
        advance()
    cosine, agreement = (totals[2:4] / totals[4]).tolist()
    return Closeness(
        name, (totals[0] / totals[1]).sqrt().item(), cosine, agreement if has_classes else None
    )


def _with_decoder_input(model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Both decoders read what the original writes, so that one early slip is counted once."""
    if "decoder_input_ids" not in inspect.signature(model.forward).parameters:
        return batch
    start = getattr(model.config, "decoder_start_token_id", None) or 0
    ids = batch.get("input_ids", torch.tensor([[start]], device=model.device))
    if model.can_generate():
        options = {"max_new_tokens": _DECODED_TOKENS, "do_sample": False, "num_beams": 1}
        if model.generation_config.decoder_start_token_id is None:
            options["decoder_start_token_id"] = start
        ids = model.generate(**batch, **options, return_dict_in_generate=True)["sequences"]
    return batch | {"decoder_input_ids": ids}


def _main_output(output: Mapping[str, Any]) -> tuple[str, Tensor]:
    """As rows of vectors. In a feature map, those are the channels at each position."""
    floats = {k: v for k, v in output.items() if isinstance(v, Tensor) and v.is_floating_point()}
    name = next(name for name in (*_PREFERRED, *floats) if name in floats)
    values = floats[name].movedim(1, -1) if floats[name].dim() > 3 else floats[name]
    return name, values.reshape(-1, values.shape[-1]).float()
