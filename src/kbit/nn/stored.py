"""How kbit's own layers hold a weight: as plain frozen parameters, one per part."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kbit.formats import Format, QuantizedTensor
from kbit.formats.format import check_for_layers
from kbit.formats.serialization import CheckpointError, write_input_grid, write_tensor
from kbit.formats.shards import is_sharded
from kbit.formats.tensor import PART_NAMES, assemble, layout_of, part_names, parts_of, with_table
from kbit.kernels.interface import Rounding
from kbit.nn import shard_state
from kbit.nn.base import PackedLayer, overwrite
from kbit.nn.disguise import reveal
from kbit.nn.lazy_weight import READ_ONLY, LazyWeight
from kbit.ops import quantize_tensor
from kbit.ops.rounding import fake_quantize


class StoredWeightLayer(PackedLayer):
    _is_hf_initialized = True  # transformers is not to start it afresh

    @property
    def format(self) -> Format:
        return (
            self._layout.format if self._is_sharded() else with_table(self.quantized_weight).format
        )

    @property
    def quantized_weight(self) -> QuantizedTensor:
        """A view of the stored weight."""
        return assemble(self._layout, [*map(reveal, self._parts())], self._dtype)

    @property
    def weight(self) -> Tensor:
        """The dense weight, read-only. It is decoded for each use and never kept."""
        if torch.compiler.is_compiling():
            dense: Tensor = torch.ops.kbit.dequantize(self._parts(), *self._layout, self._dtype)
            return dense
        layout, parts, dtype = self._layout, self._parts(), self._dtype
        like = torch.empty(layout.shape, dtype=dtype, device="meta")
        lazy = LazyWeight(
            lambda: assemble(layout, [*map(reveal, parts)], dtype).dequantize(),
            like,
            parts[0].device,
        )
        vars(lazy)["_owner"] = self
        return lazy

    @weight.setter
    def weight(self, value: Tensor) -> None:
        if getattr(value, "_owner", None) is not self:  # peft assigns a layer its own
            raise RuntimeError(READ_ONLY)

    def _parts(self) -> list[Tensor]:
        parameters: dict[str, Any] = self._parameters  # nn.Module's attribute lookup is slow
        return [parameters[name] for name in self._part_names]

    def _is_sharded(self) -> bool:
        return is_sharded(self._parameters["codes"])

    def _set_weight(self, weight: QuantizedTensor) -> None:
        check_for_layers(weight.format)
        parts = parts_of(weight)
        self._layout, self._dtype = layout_of(weight), weight.dtype
        self._part_names = part_names(weight.format)
        for name in set(PART_NAMES) - set(self._part_names):
            self._parameters.pop(name, None)
        for name, part in zip(self._part_names, parts, strict=True):
            # As integers, scales are safe from `.half()` and from mixed-precision wrappers.
            bits = part.view(torch.int32) if part.is_floating_point() else part
            setattr(self, name, nn.Parameter(bits.detach(), requires_grad=False))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "StoredWeightLayer":
        def probe(dtype: torch.dtype) -> Tensor:
            return fn(torch.empty(0, dtype=dtype, device=device))

        def keep_integers(tensor: Tensor) -> Tensor:  # `Module.type` casts even those
            if reveal(tensor).is_floating_point():
                return fn(tensor)
            result = probe(tensor.dtype)
            return fn(tensor) if result.dtype == tensor.dtype else tensor.to(result.device)

        device = self._parts()[0].device
        self._dtype = probe(self._dtype).dtype
        nn.Module._apply(self, keep_integers, recurse)
        return self

    def _set_matrix(self, weight: QuantizedTensor) -> tuple[int, int]:
        if len(weight.shape) != 2:
            raise ValueError(f"the weight must have 2 dimensions, not shape {tuple(weight.shape)}")
        self._set_weight(weight)
        return weight.shape[0], weight.shape[1]

    def _weight_shape(self) -> tuple[int, ...]:
        return tuple(self._layout.shape)

    def _weight_parameters(self) -> Sequence[str]:
        return self._part_names

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        grid = self._input_grid
        if self._is_sharded():
            for name, part in zip(self._part_names, self._parts(), strict=True):
                destination[prefix + name] = reveal(part).detach()
            header = shard_state.write_header(self._layout, self._dtype, grid)
            destination[prefix + shard_state.HEADER] = header
        else:
            destination.update(write_tensor(self.quantized_weight, prefix + "weight"))
            destination.update(write_input_grid(grid, prefix + "weight"))
        with self._without_weight():
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if not self._is_sharded():
            super()._load_from_state_dict(state_dict, prefix, *args)
            return
        parts = dict(zip(self._part_names, self._parts(), strict=True))
        try:
            own = shard_state.for_shards(state_dict, prefix, parts, self._layout, self._input_grid)
        except CheckpointError as error:
            args[-1].append(str(error))
        else:
            nn.Module._load_from_state_dict(self, own, prefix, *args)

    def _take_weight(self, weight: QuantizedTensor) -> None:
        self._set_weight(dataclasses.replace(weight, dtype=self._dtype))

    def _load_weight(self, weight: QuantizedTensor | Tensor, stored: Tensor, assign: bool) -> None:
        current = self.quantized_weight
        if isinstance(weight, Tensor):
            weight = quantize_tensor(weight, self.format)
        elif weight.format.block_size is None:  # an int8 checkpoint records no dtype
            weight = dataclasses.replace(weight, dtype=self._dtype)
        if assign:
            self._set_weight(weight)
        elif overwrite(current, weight):
            self._dtype = weight.dtype
        else:
            self._set_weight(weight.to(current.device, copy=True))


class InputRoundingLayer(StoredWeightLayer):
    """A layer with a bias, which rounds its input if quantization-aware training did."""

    bias: nn.Parameter | None
    _rounds_input = True

    def _set_bias(self, bias: Tensor | None) -> None:
        if bias is not None and bias.shape != (outputs := self._weight_shape()[:1]):
            raise ValueError(f"the bias has shape {tuple(bias.shape)}, not {outputs}")
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias, bias.requires_grad)
        self.register_parameter("bias", bias)

    def _rounded(self, x: Tensor) -> Tensor:
        grid = self._input_grid
        return x if grid is None else fake_quantize(x, Rounding(grid, x.numel()))

    def _formats(self) -> str:
        grid = self._input_grid
        inputs = f", input levels={grid.lowest:g} to {grid.highest:g}" if grid else ""
        return f"bias={self.bias is not None}, format=({self.format}){inputs}"
