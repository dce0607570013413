"""`QuantExperts`: the stacked weights of a mixture of experts, packed."""

import functools
from typing import Any

import torch
from torch import Tensor

from kbit._torch import tree_map_only
from kbit.formats import QuantizedTensor
from kbit.formats.format import with_plain_scales
from kbit.formats.tensor import TensorSpec, block_length, block_scales
from kbit.nn.lazy_weight import LazyWeight, Shortcuts
from kbit.nn.stored import StoredWeightLayer
from kbit.ops.codec import dequantize_parts
from kbit.ops.matmul import linear_on_parts


class QuantExperts(StoredWeightLayer):
    """Stands in for a parameter of shape (experts, out, in), or if `transposed` (experts, in, out).

    The model's own loop over the experts in use runs on: `F.linear(x, stack[i])`, or transposed
    `x @ stack[i]`, multiplies straight from the codes. Any other use of it decodes it for a moment.

    Args:
        weight: All experts' rows, as one matrix of shape (experts * out, in).
        count: The number of experts.
    """

    def __init__(self, weight: QuantizedTensor, count: int, transposed: bool = False) -> None:
        super().__init__()
        height, _ = self._set_matrix(weight)
        if count < 1 or height % count:
            raise ValueError(f"{height} rows do not divide among {count} experts")
        self.count, self.transposed = count, transposed

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(index, Tensor) and not index.dim() and index.dtype != torch.bool:
            index = int(index)
        if type(index) is not int or (sliced := self._slice(range(self.count)[index])) is None:
            return self.stacked[index]
        spec, parts = sliced

        def decode() -> Tensor:
            dense = dequantize_parts(parts, *spec, self._dtype)
            return dense.t() if self.transposed else dense

        like = _meta_matrix(*spec.shape, self._dtype, self.transposed)
        known = Shortcuts(lambda x, bias: linear_on_parts(x, spec, parts, bias))
        return LazyWeight(decode, like, parts[0].device, known._replace(transposed=self.transposed))

    def _slice(self, expert: int) -> tuple[TensorSpec, list[Tensor]] | None:
        """None unless each expert has whole bytes and blocks."""
        weight = self.quantized_weight
        format, size = weight.format, weight.numel() // self.count
        if not size or size % block_length(weight) or size * format.bits % 8:
            return None
        blocks = size // block_length(weight)
        first, end = expert * blocks, (expert + 1) * blocks
        scales = weight.scales[first:end]
        if format.nested:
            scales = block_scales(weight, torch.arange(first, end, device=weight.device))
        table = [] if weight.codebook is None else [weight.codebook]
        zeros = [] if weight.zeros is None else [weight.zeros[first:end]]
        shape = weight.shape[0] // self.count, weight.shape[1]
        parts = [weight.codes.view(self.count, -1)[expert], scales, *table, *zeros]
        return TensorSpec(with_plain_scales(format), format.block_size, False, shape), parts

    @property
    def stacked(self) -> Tensor:
        """The parameter that this stands in for, read-only."""
        stack: Tensor = self.weight.view(self.count, -1, self._spec.shape[1])
        return stack.transpose(1, 2) if self.transposed else stack

    def __getattr__(self, name: str) -> Any:
        is_of_tensors = name in ("shape", "dtype", "device", "size", "dim", "ndim", "transpose")
        return getattr(self.stacked, name) if is_of_tensors else super().__getattr__(name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda stack: stack.stacked, (args, kwargs or {}))
        return func(*args, **kwargs)

    def extra_repr(self) -> str:
        return f"shape={tuple(self.shape)}, format=({self.format})"


@functools.lru_cache(maxsize=64)
def _meta_matrix(height: int, width: int, dtype: torch.dtype, transposed: bool) -> Tensor:
    matrix = torch.empty(height, width, dtype=dtype, device="meta")
    return matrix.t() if transposed else matrix
