"""Bring the saved state of bitsandbytes and of `torch.optim` into kbit's keys."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kbit.formats.serialization import CheckpointError
from kbit.ops.update import scale_count
from kbit.optim.settings import STORAGE, Settings
from kbit.optim.storage import HISTORY_KEY, Entry, Slot

_WRAPPER = "__bnb_optimizer_quant_state__"
_SCRATCH = ("unorm_vec", "new_max1", "new_max2")  # bitsandbytes recomputes these in each step
_MOMENT_KEY = re.compile(r"(state|absmax|qmap)\d")


def paired_groups(
    groups: Sequence[Settings], state_dict: Mapping[str, Any]
) -> list[tuple[Settings, Settings]]:
    if not {"state", "param_groups"} <= state_dict.keys():
        raise CheckpointError("an optimizer's state dict has a state and param_groups")
    saved = state_dict["param_groups"]
    sizes = [[len(group["params"]) for group in each] for each in (saved, groups)]
    if sizes[0] != sizes[1]:
        raise CheckpointError(
            "the saved groups have {} parameters, but these have {}".format(*sizes)
        )
    return list(zip(groups, saved, strict=True))


def import_group(
    group: Settings, saved: Settings, hallmark: str, first_beta: str | None
) -> dict[str, Any]:
    """`saved`, with what it lacks from `group`. bitsandbytes calls `first_beta` `betas[0]`."""
    merged = {**group, **saved, **{name: group[name] for name in STORAGE}}
    if "optim_bits" in saved and hallmark not in saved:  # kbit saves all of its settings
        raise CheckpointError(f"the state is of another kind of optimizer, with no {hallmark}")
    if "betas" not in group and "betas" in merged:
        if merged["betas"][1]:
            raise CheckpointError("the state is of another kind of optimizer, with betas")
        beta = merged.pop("betas")[0]
        merged |= {first_beta: beta} if first_beta else {}
    return merged


def import_entry(param: Tensor, saved: Mapping[str, Any], slots: Sequence[Slot]) -> Entry:
    """A new dict with the same tensors. Keys that a user added are kept."""
    entry = {**saved, **saved.get(_WRAPPER, {})}
    entry = {k: v for k, v in entry.items() if v is not None and k not in (_WRAPPER, *_SCRATCH)}
    if "grad_avg" in entry and "square_avg" in entry:  # centered RMSprop: kbit keeps the variance
        square, mean = entry["square_avg"].float(), entry["grad_avg"].float()
        entry["square_avg"] = (
            (square - mean.square()).clamp_min(0) if square.shape == mean.shape else square
        )
    for slot in slots:
        if slot.torch_name in entry:
            entry[slot.keys[0]] = entry.pop(slot.torch_name)
        if slot.torch_name == "momentum_buffer" and slot.torch_name in saved:
            entry.setdefault("step", 1)  # SGD and Muon do not count theirs
        if (whole := entry.pop(f"max{slot.number}", None)) is not None:  # one scale per tensor
            entry[slot.keys[1]] = whole.repeat(scale_count(param))
    known = {"step", HISTORY_KEY, *(key for slot in slots for key in slot.keys)}
    for key in entry.keys() - known:
        if _MOMENT_KEY.fullmatch(str(key)) or getattr(entry[key], "shape", None) == param.shape:
            raise CheckpointError(f"{key} is the state of another kind of optimizer")
    if "step" not in entry and "state1" in entry:
        raise CheckpointError("step is missing")
    return entry


def stored_bits(entry: Mapping[str, Any]) -> int:
    values = {**entry, **entry.get(_WRAPPER, {})}.get("state1")
    return 8 if getattr(values, "dtype", None) == torch.uint8 else 32
