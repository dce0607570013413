"""`matmul`, the LLM.int8 product of bitsandbytes, and the state that goes with it."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, cast

import torch
from torch import Tensor

from kbit.formats.tensor import int8_spec
from kbit.functional.buffers import deliver
from kbit.functional.quant_state import same
from kbit.ops.int8 import check_threshold
from kbit.ops.int8_linear import Int8Recipe, frozen_int8_linear, int8_linear, quantize_operand


@dataclass(eq=False)
class MatmulLtState:
    """The settings of `kbit.matmul`, and what its last call outside `torch.compile` used.

    `force_no_igemmlt`, `SB`, `SBt`, `CBt`, `subB`, `outlier_pool`, `use_pool` and
    `has_accumulated_gradients` are kept for programs written for bitsandbytes, and have no effect.
    Two states are equal if their fields have the same values.

    Attributes:
        CB: The weight's int8 codes. A floating-point weight is quantized afresh in each call.
        SCB: The weight's per-channel scales: the absmax of each row.
        threshold: The outlier threshold, or 0 for none.
        has_fp16_weights: Whether the `Linear8bitLt` that owns the state keeps a trainable weight.
        is_training: Whether that layer is in training mode.
    """

    CB: Tensor | None = None
    SCB: Tensor | None = None
    threshold: float = 0.0
    has_fp16_weights: bool = True
    is_training: bool = True
    _: KW_ONLY
    force_no_igemmlt: bool = False
    SB: Tensor | None = None
    SBt: Tensor | None = None
    CBt: Tensor | None = None
    subB: Tensor | None = None
    outlier_pool: Any = None
    use_pool: bool = False
    has_accumulated_gradients: bool = False

    CxBt = formatB = None  # the tiled layouts of early bitsandbytes
    _outliers = cast("tuple[Tensor, float] | None", None)  # an annotation would make it a field

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, MatmulLtState):
            return NotImplemented
        return all(same(getattr(self, f.name), getattr(other, f.name)) for f in fields(self))

    __hash__ = object.__hash__  # its fields change with each call, so as a key it goes by identity

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_outliers": None}  # which can be the last input itself

    @property
    def CxB(self) -> Tensor | None:
        """An older name for `CB`."""
        return self.CB

    @CxB.setter
    def CxB(self, codes: Tensor | None) -> None:
        self.CB = codes

    @property
    def idx(self) -> Tensor | None:
        """The outlier columns of the last input, or None. Reading this waits for the GPU."""
        if self._outliers is None:
            return None
        source, threshold = self._outliers
        if source.dtype != torch.bool:  # a few rows, which needed no decomposition
            source = (source.float().abs() >= threshold).reshape(-1, source.shape[-1]).any(0)
        return source.nonzero()[:, 0]

    @idx.setter
    def idx(self, value: None) -> None:
        if value is not None:
            raise ValueError("outlier columns are found from each input; they can only be cleared")
        self._outliers = None

    def reset_grads(self) -> None:
        """Forget the codes, scales and outlier columns of the last call."""
        self.CB = self.SCB = self.SB = self.SBt = self.CBt = self._outliers = None


def matmul(
    A: Tensor,
    B: Tensor,
    out: Tensor | None = None,
    state: MatmulLtState | None = None,
    threshold: float = 0.0,
    bias: Tensor | None = None,
) -> Tensor:
    """Compute `A @ B.T + bias` by LLM.int8: in int8, except for the outlier columns of `A`.

    With an int8 weight and up to 64 rows of input, or 512 on a GPU, all of `A` stays in floating
    point, which is faster and more exact.

    Args:
        A: The input, of shape `(..., in_features)`.
        B: The weight, of shape `(out_features, in_features)`. A floating-point one gets a gradient.
            An int8 one is frozen, and has its scales in `B.SCB` or `state.SCB`. `state.CB.t()`
            stands for `state.CB`.
        out: Receives the result.
        state: Gives the settings, and receives the weight's codes and scales.
        threshold: Columns of `A` that reach this magnitude are multiplied in floating point. If it
            is positive, it replaces the state's threshold.
        bias: A vector of shape `(out_features,)`.

    Returns:
        The output, of shape `(..., out_features)` and in the dtype of `A`.

    Raises:
        ValueError: The shapes do not match, an int8 weight has no scales, or `threshold` is
            negative.

    References:
        Dettmers et al., "LLM.int8(): 8-bit Matrix Multiplication for Transformers at Scale", 2022.
    """
    state = state or MatmulLtState()
    check_threshold(threshold)
    if threshold:
        state.threshold = threshold
    if B.dim() != 2:
        raise ValueError(f"the weight must have 2 dimensions, but has shape {tuple(B.shape)}")
    return deliver(multiply(A, state.CB if _is_transposed(B, state) else B, bias, state), out)


def _is_transposed(weight: Tensor, state: MatmulLtState) -> bool:
    """bitsandbytes reads only the state's codes, so its callers pass them either way round."""
    if state.CB is None or weight.dtype != torch.int8 or hasattr(weight, "SCB"):
        return False
    turned = state.CB.t()
    is_alike = (weight.shape, weight.stride()) == (turned.shape, turned.stride())
    return is_alike and (torch.compiler.is_compiling() or weight.data_ptr() == turned.data_ptr())


def multiply(x: Tensor, weight: Any, bias: Tensor | None, state: MatmulLtState) -> Tensor:
    threshold = state.threshold
    if weight.dtype == torch.int8:
        codes, scales = weight, scales_of(weight, state)
        y, outliers = frozen_int8_linear(
            x, int8_spec(codes.shape), [codes, scales], bias, threshold
        )
    else:
        operand = quantize_operand(weight, "vector")
        codes, scales = operand[:2]
        y, outliers = int8_linear(x, weight, operand, bias, Int8Recipe(threshold=threshold))
    if not torch.compiler.is_compiling():  # a compiled graph has no side effects
        state.CB, state.SCB = codes, scales
        if outliers is None:
            outliers = x.detach() if x.requires_grad else x
        state._outliers = (outliers, threshold) if threshold else None
    return y


def scales_of(codes: Tensor, state: MatmulLtState) -> Tensor:
    scales: Tensor | None = getattr(codes, "SCB", None)
    if scales is None:
        scales = state.SCB
    if scales is None:
        raise ValueError("an int8 weight needs its row scales, as weight.SCB or state.SCB")
    return scales
