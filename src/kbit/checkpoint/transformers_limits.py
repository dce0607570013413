"""Which compressed-tensors checkpoints transformers can load without kbit."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from kbit.layouts.compressed_tensors.schemes import FP8, INT8, NVFP4, Scheme

_Schemes = Collection[Scheme | None]


def why_misread(experts: _Schemes) -> str | None:
    """Why experts in these schemes would load without an error, but with wrong weights."""
    packed = {scheme for scheme in experts if scheme}
    if any(scheme.format == NVFP4 for scheme in packed):
        return "leaves out the global scale of NVFP4 experts"
    return "reads the experts of all layers in one format" if len(packed) > 1 else None


def why_unread(experts: _Schemes, everything: _Schemes) -> str | None:
    """Why they would not load, in a model that has `everything`."""
    if None in experts and any(scheme and scheme.format != FP8 for scheme in everything):
        return "cannot load float experts beside quantized layers"
    for scheme in filter(None, experts):
        if scheme.format == INT8 or not scheme.symmetric or scheme.strategy == "block":
            return f"cannot load experts as {scheme}"
    return None


def needs_dequantizing(model: Any, schemes: Mapping[str, Scheme | None]) -> bool:
    """A packed layer has no `weight`, which some architectures look for when they are loaded."""
    with torch.device("meta"):
        twin = type(model)(copy.deepcopy(model.config))
        for name, module in twin.named_modules():
            vars(module).pop("_is_hf_initialized", None)
            scheme = schemes.get(name)
            if scheme and scheme.format not in (FP8, INT8) and isinstance(module, nn.Linear):
                del module.weight
        try:
            twin.initialize_weights()
        except AttributeError:
            return True
    return False
