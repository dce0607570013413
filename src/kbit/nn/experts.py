"""`QuantExperts`: the stacked weights of a mixture of experts, packed."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kbit._torch import tree_map_only
from kbit.formats import QuantizedTensor
from kbit.formats.rows import rows_of
from kbit.formats.tensor import TensorSpec, assemble, parts_of, spec_of
from kbit.kernels.reference.grouped import low_rank
from kbit.layouts import read_tensor, state_keys
from kbit.nn.lazy_weight import LazyWeight, Shortcuts
from kbit.nn.stored import StoredWeightLayer
from kbit.ops.grouped import grouped_linear
from kbit.ops.matmul import linear_on_parts
from kbit.ops.rounding import in_fp8

_OF_TENSORS = "shape", "dtype", "device", "size", "dim", "ndim", "transpose", "data"


class Adapter(NamedTuple):
    """LoRA adds `factor * up @ down` to a weight. For a stack of experts, both are stacks."""

    down: Tensor
    up: Tensor
    factor: float


class QuantExperts(StoredWeightLayer):
    """The frozen, quantized weights of all experts in a mixture-of-experts (MoE) layer.

    It takes the place of a parameter of shape `(experts, out, in)`. Calling it multiplies tokens by
    the experts that they are routed to. In a model's own loop over experts,
    `F.linear(x, stack[i])`, or if transposed `x @ stack[i]`, also runs on the quantized weight. Any
    other use dequantizes it for a moment.

    Args:
        weight: All experts' rows, in the shape `(experts * out, in)` or `(experts, out, in)`.
        count: The number of experts.
        transposed: Take the place of a parameter of shape `(experts, in, out)` instead.

    Raises:
        ValueError: The rows do not divide evenly among the experts.
    """

    _adapters: Sequence[Adapter] = ()  # peft's, for the length of a call

    def __init__(self, weight: QuantizedTensor, count: int, transposed: bool = False) -> None:
        super().__init__()
        if len(weight.shape) == 3 and weight.shape[0] == count:
            self._set_weight(weight)
        else:
            self._set_matrix(weight)
        if count < 1 or weight.shape[0] % count:
            raise ValueError(f"{weight.shape[0]} rows do not divide among {count} experts")
        self.count, self.transposed = count, transposed

    def forward(self, input: Tensor, ids: Tensor, bias: Tensor | None = None) -> Tensor:
        """Multiply each token by its experts, in one grouped matmul.

        Args:
            input: The tokens, of shape `(tokens, in)`.
            ids: The `k` experts of each token, as int64 of shape `(tokens, k)` or `(tokens * k,)`.
                One that is out of range gives zeros.
            bias: The experts' biases, of shape `(experts, out)`.

        Returns:
            The products, of shape `(*ids.shape, out)`. `input` and `bias` get gradients.

        Raises:
            ValueError: The shapes do not match.
        """
        is_flat = ids.dim() == 1
        if not is_flat and (ids.dim() != 2 or ids.shape[:1] != input.shape[:1]):
            sizes = f"{tuple(input.shape)} and {tuple(ids.shape)}"
            raise ValueError(f"expected an input and ids with the same rows, not shapes {sizes}")
        flat = ids if is_flat else ids.reshape(-1)
        x = in_fp8(input) if self._activations.int8 == "fp8" else input
        y = grouped_linear(x, flat, self._matrix_spec, self._parts(), bias, self.count)
        for down, up, factor in self._adapters if flat.numel() else ():
            y = y.add(low_rank(input, flat, down.to(y.dtype), up.to(y.dtype)), alpha=factor)
        return y if is_flat else y.view(*ids.shape, y.shape[1])

    @property
    def _matrix_spec(self) -> TensorSpec:
        *rows, width = (spec := self._spec).shape
        return spec if len(rows) == 1 else spec._replace(shape=(math.prod(rows), width))

    @property
    def quantized_weight(self) -> QuantizedTensor:
        """A view of all experts' rows, of shape (experts * out, in)."""
        return assemble(self._matrix_spec, self._fetched_parts(), self._dtype)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(index, Tensor) and not index.dim() and index.dtype != torch.bool:
            index = int(index)
        if type(index) is not int:
            return self.stacked[index]
        index, height = range(self.count)[index], self._matrix_spec.shape[0] // self.count
        own = rows_of(self.quantized_weight, index * height, (index + 1) * height)

        def decode() -> Tensor:
            dense = self._adapted(own.dequantize(), index)
            return dense.t() if self.transposed else dense

        if self._adapters:  # autograd would not see them within a lazy weight
            return decode()
        like = _meta_matrix(*own.shape, self._dtype, self.transposed)
        known = Shortcuts(lambda x, bias: linear_on_parts(x, spec_of(own), parts_of(own), bias))
        return LazyWeight(decode, like, own.device, known._replace(transposed=self.transposed))

    @property
    def stacked(self) -> Tensor:
        """The dequantized weights in the shape of the original parameter, read-only."""
        stack = self._adapted(self.weight.view(self.count, -1, self._spec.shape[-1]), slice(None))
        return stack.transpose(1, 2) if self.transposed else stack

    def _adapted(self, dense: Tensor, experts: int | slice) -> Tensor:
        for down, up, factor in self._adapters:
            dense = dense + (up[experts] @ down[experts] * factor).to(dense.dtype)
        return dense

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stacked, name) if name in _OF_TENSORS else super().__getattr__(name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda stack: stack.stacked, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _take_weight(self, weight: QuantizedTensor) -> None:
        super()._take_weight(dataclasses.replace(weight, shape=torch.Size(self._spec.shape)))

    def _takes_untransposed(self, shape: Sequence[int]) -> bool:
        """kbit 0.1.0 stored the rows of Llama 4's stacks as they stand, and as a matrix."""
        count, *sizes = self._spec.shape
        return self.transposed and len(sizes) == 2 and (*shape,) == (count * sizes[1], sizes[0])

    def _read_weight(self, entries: dict[str, Any], key: str) -> QuantizedTensor | Tensor:
        weight = read_tensor(entries, key) if state_keys(entries, key) else None
        if weight is None or not self._takes_untransposed(weight.shape):
            return super()._read_weight(entries, key)
        self.transposed = False
        return weight

    def extra_repr(self) -> str:
        return f"shape={tuple(self.shape)}, format=({self.format})"


@functools.lru_cache(maxsize=64)
def _meta_matrix(height: int, width: int, dtype: torch.dtype, transposed: bool) -> Tensor:
    matrix = torch.empty(height, width, dtype=dtype, device="meta")
    return matrix.t() if transposed else matrix
