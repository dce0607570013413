"""The first checks on anything that comes from a checkpoint."""

import re
from typing import Any

import torch
from torch import Tensor

from kbit.formats.tensor import FLOAT_TYPES

# Controls, lone surrogates, separators of lines, and overrides of the writing direction.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069]")


class CheckpointError(ValueError):
    """A checkpoint is damaged, incomplete or not of a kind that kbit reads."""

    __module__ = "kbit"

    def __str__(self) -> str:
        return printable(super().__str__())  # it quotes names from the checkpoint


def printable(text: str, keep: str = "") -> str:
    """Text that cannot drive a terminal or forge a line, except by the characters in `keep`."""
    return _UNSAFE.sub(lambda found: found[0] if found[0] in keep else "\ufffd", text)


def flaw_of(value: object, may_be_meta: bool = False, shape: object = None) -> str | None:
    """Why it is not a tensor whose bytes are all there. `torch.load` can give any of these.

    One of the expected `shape` may be expanded, since a copy of it is no larger than its target.
    """
    if not isinstance(value, Tensor):
        return "is no plain tensor"
    if value.layout != torch.strided or value.is_complex() or value.is_quantized:
        return "is not a dense tensor of real numbers"
    if value.is_meta:
        return None if may_be_meta else "is on the meta device, and has no data"
    if value.shape == shape or value.is_contiguous():
        return None
    if value.untyped_storage().nbytes() < value.nbytes:
        return f"has shape {tuple(value.shape)}, but not the bytes for it"
    return None


def misfit_of(value: Any, target: Tensor) -> str | None:
    """Why it cannot be copied into `target`. `nn.Module` would take codes for floats."""
    if flaw := flaw_of(value, target.is_meta, target.shape):
        return flaw
    if value.shape != target.shape:
        return f"has shape {tuple(value.shape)}, but the model's is {tuple(target.shape)}"
    if target.is_floating_point() and value.dtype not in FLOAT_TYPES:
        return f"is {value.dtype}, with no scales to decode it"
    return None


def check_entry(key: str, value: object, may_be_meta: bool, shape: object = None) -> None:
    if flaw := flaw_of(value, may_be_meta, shape):
        raise CheckpointError(f"{key} {flaw}")
