"""Bring the saved state of bitsandbytes and of `torch.optim` into kbit's keys."""

import numbers
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kbit._torch import local
from kbit.formats.moments import scale_count
from kbit.formats.tensor import FLOAT_TYPES
from kbit.layouts.moments import HISTORY_KEY, Entry, Slot
from kbit.layouts.untrusted import CheckpointError, flaw_of
from kbit.optim.settings import DEFAULTS, STORAGE, Settings

_WRAPPER = "__bnb_optimizer_quant_state__"
_SCRATCH = ("unorm_vec", "new_max1", "new_max2")  # bitsandbytes recomputes these in each step
_MOMENT_KEY = re.compile(
    r"(state|absmax|qmap|max)\d|(max_)?exp_avg(_sq)?|(square|grad)_avg|sum|momentum_buffer"
)
_HALLMARKS = {"betas", "dampening", "centered", "lr_decay", "ns_steps"}


def paired_groups(
    groups: Sequence[Settings], state_dict: Mapping[str, Any]
) -> list[tuple[Settings, Settings]]:
    saved = state_dict.get("param_groups")
    if not isinstance(state_dict.get("state"), Mapping) or not isinstance(saved, list | tuple):
        raise CheckpointError("an optimizer's state dict has a state and param_groups")
    for group in saved:
        params = group.get("params") if isinstance(group, Mapping) else None
        if not isinstance(params, list | tuple) or not all(isinstance(p, Hashable) for p in params):
            raise CheckpointError("a saved group does not list its params")
    sizes = [[len(group["params"]) for group in each] for each in (saved, groups)]
    if sizes[0] != sizes[1]:
        raise CheckpointError(
            "the saved groups have {} parameters, but these have {}".format(*sizes)
        )
    return list(zip(groups, saved, strict=True))


def entries_by_index(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """`torch.distributed.checkpoint` puts what is no tensor, the step, under the index as text."""
    entries = dict(state)
    for index in state:
        if isinstance(index, int) and str(index) in state:
            entries[index] = {**state[index], **entries.pop(str(index))}
    return entries


def import_group(
    group: Settings, saved: Settings, defaults: Settings, hallmark: str, first_beta: str | None
) -> dict[str, Any]:
    """`saved`, with what it lacks from `group`. bitsandbytes calls `first_beta` `betas[0]`."""
    for name in sorted(saved.keys() & {*defaults, "betas", "max_unorm", "skip_zeros"}):
        if not _is_setting(name, saved[name], defaults.get(name)):
            raise CheckpointError(f"a saved group does not fit: {name} is {saved[name]!r:.80}")
    merged = {**group, **saved, **{name: group[name] for name in STORAGE}}
    hallmarks = saved.keys() & _HALLMARKS
    is_peers = hallmarks == {"betas"} and not saved.keys() & {"optim_bits", "amsgrad", "t_alpha"}
    keeps_pair = "betas" in defaults and not defaults["betas"][1]  # as `Optimizer1State` does
    if is_peers and not saved["betas"][1] and not keeps_pair:  # its SGD, RMSprop or Adagrad
        beta = merged.pop("betas")[0]
        hallmarks = {("centered" if beta else "lr_decay") if saved.get("eps") else "dampening"}
        merged |= {first_beta: beta} if first_beta else {}
    if hallmarks and hallmark not in hallmarks:
        raise CheckpointError(f"the state is of another kind of optimizer, with no {hallmark}")
    return merged


def _is_setting(name: str, value: Any, default: object) -> bool:
    """Whether it is of the right kind. Its range is for the optimizer to check."""
    if name in ("betas", "ns_coefficients"):
        return isinstance(value, Sequence) and len(value) > 1 and all(map(_is_number, value))
    if isinstance(default, bool):
        return value is None or (_is_number(value) and value in (0, 1))
    return _is_number(value) or (name not in STORAGE and isinstance(value, str | None))


def _is_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return not flaw_of(value) and value.numel() == 1
    return abs(value) < 2**63 if isinstance(value, int) else isinstance(value, numbers.Real)


def unwrapped(entry: Mapping[str, Any]) -> Entry:
    """bitsandbytes saves an entry's tensors one level down."""
    flat = {**entry, **entry.get(_WRAPPER, {})}
    flat.pop(_WRAPPER, None)
    return flat


def check_entry(param: Tensor, entry: object) -> None:
    if not isinstance(entry, Mapping) or not isinstance(entry.get(_WRAPPER, {}), Mapping):
        raise CheckpointError("it is not a dict")
    for key, value in unwrapped(entry).items():
        is_ours = key in ("step", HISTORY_KEY) or _MOMENT_KEY.fullmatch(str(key))
        if is_ours and value is not None and (key != "step" or isinstance(value, Tensor)):
            shard = local(value) if isinstance(value, Tensor) else value
            if flaw := flaw_of(shard, param.is_meta):
                raise CheckpointError(f"{key} {flaw}")
            if key != "step" and value.dtype not in (torch.uint8, *FLOAT_TYPES):
                raise CheckpointError(f"{key} cannot be {value.dtype}")


def import_entry(param: Tensor, saved: Mapping[str, Any], slots: Sequence[Slot]) -> Entry:
    """A new dict with the same tensors. Keys that a user added are kept."""
    entry = {k: v for k, v in unwrapped(saved).items() if v is not None and k not in _SCRATCH}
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
            if whole.numel() != 1:
                raise CheckpointError(f"max{slot.number} is not one number")
            entry[slot.keys[1]] = whole.reshape(1).repeat(scale_count(param))
    known = {"step", HISTORY_KEY, *(key for slot in slots for key in slot.keys)}
    for key in entry.keys() - known:
        if _MOMENT_KEY.fullmatch(str(key)):
            raise CheckpointError(f"{key} is the state of another kind of optimizer")
    if "step" not in entry and "state1" in entry:
        raise CheckpointError("step is missing")
    return entry


def is_coded(entry: object) -> bool:
    inner = entry.get(_WRAPPER, entry) if isinstance(entry, dict) else None
    values = inner.get("state1") if isinstance(inner, dict) else None
    return getattr(values, "dtype", None) == torch.uint8


def check_not_cast(entry: Entry) -> None:
    """`torch.distributed.checkpoint` copies codes into float32 state, and skips their scales."""
    values = entry.get("state1")
    if isinstance(values, Tensor) and (values := local(values)).numel() and not values.is_meta:
        least, most = values.aminmax()
        # A block's extreme has the code 255, and a signed zero 127.
        if ((least >= 0 and most == 255) or least == most == 127) and not values.frac().any():
            raise CheckpointError(
                "state1 was cast from 8-bit codes to floats; "
                "load it into an optimizer with the optim_bits and min_8bit_size that saved it"
            )


def was_kept_wide(param: Tensor, entry: Entry, saved: Settings, any_coded: bool) -> bool:
    """Whether only an override can explain that it is 32-bit. bitsandbytes saves no width."""
    narrow = saved.get("optim_bits", 8 if any_coded else 32) == 8
    large = param.numel() >= saved.get("min_8bit_size", DEFAULTS["min_8bit_size"])
    return bool(narrow and large and not is_coded(entry))
