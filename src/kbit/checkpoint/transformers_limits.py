"""Which experts of a compressed-tensors checkpoint transformers can load without kbit."""

from collections.abc import Collection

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
