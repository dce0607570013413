"""How kbit's own layers hold a weight: as plain frozen parameters, one per part."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kbit._legacy import upgraded_layer
from kbit._torch import is_sharded
from kbit.distributed import layer_state
from kbit.distributed.disguise import reveal
from kbit.formats import Format, QuantizedTensor
from kbit.formats.tensor import (
    PART_NAMES,
    as_integers,
    assemble,
    part_names,
    parts_of,
    spec_of,
    with_table,
)
from kbit.layouts import bnb_int8, layout_for, write_tensor
from kbit.layouts.native import write_input_grid
from kbit.layouts.untrusted import CheckpointError
from kbit.methods import quantize_tensor
from kbit.nn.base import PackedLayer, overwrite
from kbit.nn.lazy_weight import READ_ONLY, LazyWeight, Shortcuts
from kbit.nn.offloading import OffloadedParts, offloading_hook
from kbit.ops.codec import dequantize_parts
from kbit.ops.embedding import embedding_on_parts
from kbit.ops.matmul import linear_on_parts


class StoredWeightLayer(PackedLayer):
    _is_hf_initialized = True  # transformers is not to start it afresh
    _layout = None  # torch.distributed.checkpoint looks the sharded header's key up as an attribute

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgraded_layer(state))  # type: ignore[no-untyped-call]

    @property
    def format(self) -> Format:
        """The format that the weight is stored in."""
        return self._spec.format if self._is_sharded() else with_table(self.quantized_weight).format

    @property
    def quantized_weight(self) -> QuantizedTensor:
        """The stored codes and scales, without a copy."""
        return self._stored_weight

    @property
    def _stored_weight(self) -> QuantizedTensor:
        return assemble(self._spec, self._fetched_parts(), self._dtype)

    @property
    def weight(self) -> Tensor:
        """The dequantized weight, read-only. It is decoded for each use and never kept."""
        if torch.compiler.is_compiling():
            return dequantize_parts(self._parts(), *self._spec, self._dtype)
        spec, parts, dtype = self._spec, self._fetched_parts(), self._dtype
        shortcuts = Shortcuts(
            lambda x, bias: linear_on_parts(x, spec, parts, bias),
            lambda ids: embedding_on_parts(ids, parts, *spec, dtype),
        )
        lazy = LazyWeight(
            lambda: assemble(spec, parts, dtype).dequantize(),
            torch.empty(spec.shape, dtype=dtype, device="meta"),
            parts[0].device,
            shortcuts if len(spec.shape) == 2 else None,
        )
        # transformers ties weights by `get_parameter`, which goes by the second mark.
        vars(lazy).update(_codes=self._parameters["codes"], _is_param=True)
        return lazy

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":  # peft assigns a layer its own, and transformers ties again
            if getattr(value, "_codes", None) is not self._parameters["codes"]:
                raise RuntimeError(READ_ONLY)
            return
        super().__setattr__(name, value)
        if name == "_hf_hook" and (hook := offloading_hook(self)):
            hook.weights_map = OffloadedParts(hook.weights_map, self._spec.format)

    def _fetched_parts(self) -> list[Tensor]:
        """Also outside `forward`, where an offloaded layer has none."""
        parts = self._parts()
        if parts[0].is_meta and (hook := offloading_hook(self)):
            return [hook.weights_map[name].to(hook.execution_device) for name in self._part_names]
        return [*map(reveal, parts)]

    def _parts(self) -> list[Tensor]:
        parameters: dict[str, Any] = self._parameters  # nn.Module's attribute lookup is slow
        return [parameters[name] for name in self._part_names]

    def _is_sharded(self) -> bool:
        return is_sharded(self._parameters["codes"])

    def _set_weight(self, weight: QuantizedTensor) -> None:
        layout_for(weight.format)
        parts = parts_of(weight)
        self._spec, self._dtype = spec_of(weight), weight.dtype
        self._part_names = part_names(weight.format)
        self._activations = self._activations._replace(int8=weight.format._parts.activations)
        for name in set(PART_NAMES) - set(self._part_names):
            self._parameters.pop(name, None)
        for name, part in zip(self._part_names, parts, strict=True):
            setattr(self, name, nn.Parameter(as_integers(part.detach()), requires_grad=False))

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
        return tuple(self._spec.shape)

    def _weight_parameters(self) -> Sequence[str]:
        return self._part_names

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        grid = self._activations.grid
        if self._is_sharded():
            for name, part in zip(self._part_names, self._parts(), strict=True):
                destination[prefix + name] = reveal(part).detach()
            header = layer_state.write_header(self._spec, self._dtype, grid)
            destination[prefix + layer_state.HEADER] = header
        else:
            destination.update(write_tensor(self._stored_weight, prefix + "weight"))
            destination.update(write_input_grid(grid, prefix + "weight"))
        with self._without_weight():
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if not self._is_sharded():
            super()._load_from_state_dict(state_dict, prefix, *args)
            return
        parts = dict(zip(self._part_names, self._parts(), strict=True))
        try:
            own = layer_state.for_shards(
                state_dict, prefix, parts, self._spec, self._activations.grid
            )
        except CheckpointError as error:
            args[-1].append(str(error))
        else:
            nn.Module._load_from_state_dict(self, own, prefix, *args)

    def _take_weight(self, weight: QuantizedTensor) -> None:
        self._set_weight(dataclasses.replace(weight, dtype=self._dtype))

    def _load_weight(self, weight: QuantizedTensor | Tensor, stored: Tensor, assign: bool) -> None:
        current = self._stored_weight
        if isinstance(weight, Tensor):
            weight = quantize_tensor(weight, self.format)
        elif bnb_int8.holds(weight.format):  # which records no dtype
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

    def _formats(self) -> str:
        grid = self._activations.grid
        inputs = f", input levels={grid.lowest:g} to {grid.highest:g}" if grid else ""
        return f"bias={self.bias is not None}, format=({self.format}){inputs}"
