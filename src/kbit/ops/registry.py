"""The schemas of `torch.ops.kbit`.

`Library` and not `custom_op`, whose wrappers cost several times as much per call.
"""

from collections.abc import Callable
from typing import Any

import torch

from kbit._torch import tree_leaves

Operator = Callable[..., torch.Tensor]

_FORMAT = "str format_name, int? block_size, bool nested"
_LINEAR = f"(Tensor x, Tensor[] parts, Tensor? bias, {_FORMAT}, int[] shape) -> Tensor"
_GROUPED = (
    "(Tensor x, Tensor ids, Tensor[] parts, Tensor? bias, int count, bool backward, "
    f"{_FORMAT}, int[] shape) -> Tensor"
)

_library = torch.library.Library("kbit", "DEF")
_library.define(f"quantize(Tensor values, {_FORMAT}, Tensor? codebook=None) -> Tensor[]")
_library.define("encode(Tensor values, Tensor codebook, Tensor scale) -> Tensor")
_library.define(f"dequantize(Tensor[] parts, {_FORMAT}, int[] shape, ScalarType dtype) -> Tensor")
# `linear` has a gradient. Compilers expand it to `linear_forward`, which has none to pay for.
_library.define(f"linear{_LINEAR}")
_library.define(f"linear_forward{_LINEAR}")
_library.define(f"grouped_linear{_GROUPED}")
_library.define(f"grouped_linear_forward{_GROUPED}")
_library.define(
    f"embedding(Tensor indices, Tensor[] parts, {_FORMAT}, int[] shape, ScalarType dtype) -> Tensor"
)
_library.define(
    "quantize_rows(Tensor x, Tensor? scales, float threshold) -> (Tensor, Tensor, Tensor)"
)
_library.define("int8_matmul(Tensor a, Tensor b) -> Tensor")
_library.define(
    "scaled_int8_matmul(Tensor a, Tensor b, ScalarType dtype, Tensor a_scales, Tensor b_scales, "
    "Tensor? bias, Tensor? x, Tensor? outliers) -> Tensor"
)


def implement(name: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Operator:
    """Give an operator its kernel for all devices, and its shape rule for tracing."""

    def shape_rule(*args: Any) -> Any:
        # One meta tensor sends a real call here, which would return uninitialised memory.
        first, *others = (leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
        if not first.is_meta and any(other.is_meta for other in others):
            raise ValueError(f"an operand is on {first.device}, but another is on meta")
        return fake(*args)

    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kbit::{name}", shape_rule, lib=_library)
    return getattr(torch.ops.kbit, name)  # type: ignore[no-any-return]


def compose(name: str, expansion: Callable[..., Any]) -> None:
    """Define an operator, and its gradient, by way of other operators."""
    _library.impl(name, expansion, "CompositeImplicitAutograd")
