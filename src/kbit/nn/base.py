"""What all layers with a packed weight share: how a state dict is loaded into them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from kbit.distributed.layer_state import as_unsharded
from kbit.formats import QuantizedTensor
from kbit.formats.activations import WEIGHT_ONLY
from kbit.formats.tensor import FLOAT_TYPES, parts_of, spec_of
from kbit.layouts import read_tensor, state_keys
from kbit.layouts.native import read_input_grid
from kbit.layouts.untrusted import CheckpointError, check_entry


class PackedLayer(nn.Module):
    """Loads quantized and float checkpoints. A bad one is reported, and changes nothing."""

    _rounds_input = False
    _activations = WEIGHT_ONLY

    def _weight_shape(self) -> tuple[int, ...]:
        layer: Any = self
        if hasattr(layer, "num_embeddings"):
            return layer.num_embeddings, layer.embedding_dim
        return layer.out_features, layer.in_features

    def _weight_parameters(self) -> Sequence[str]:
        """The names of the parameters that hold the weight."""
        raise NotImplementedError

    def _load_weight(self, weight: QuantizedTensor | Tensor, stored: Tensor, assign: bool) -> None:
        """Take a checked weight, whose entry was `stored`. With `assign`, keep its very memory."""
        raise NotImplementedError

    @contextmanager
    def _without_weight(self) -> Iterator[None]:
        """Hide the weight from `nn.Module`'s methods, which then see to the rest."""
        hidden = {name: self._parameters[name] for name in self._weight_parameters()}
        self._parameters.update(dict.fromkeys(hidden))
        try:
            yield
        finally:
            self._parameters.update(hidden)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        local_metadata, _, missing_keys, _, error_msgs = args
        try:
            state_dict = as_unsharded(state_dict, prefix)
        except CheckpointError as error:
            error_msgs.append(str(error))
            return
        key = prefix + "weight"
        own_keys = {key, *state_keys(state_dict, key)} & state_dict.keys()
        assign = local_metadata.get("assign_to_params_buffers", False)
        on_meta = any(parameter.is_meta for parameter in self.parameters(recurse=False))
        try:
            mine = sorted({*own_keys, prefix + "bias"} & state_dict.keys())
            tensors = {n: state_dict[n] for n in mine if isinstance(state_dict[n], Tensor)}
            for name, tensor in tensors.items():
                shape = self._weight_shape()[: None if name == key else 1]
                check_entry(name, tensor, assign or on_meta, shape)
            if on_meta and not assign:
                # There is nothing to copy into, so the layer takes copies of its own.
                copies = {name: tensor.detach().clone() for name, tensor in tensors.items()}
                state_dict, assign = state_dict | copies, True
            self._check_bias(state_dict, prefix + "bias")
            if own_keys:
                weight, grid = self._read_weight(state_dict, key), read_input_grid(state_dict, key)
                if grid and not self._rounds_input:
                    raise CheckpointError(
                        f"{key} comes with a rounded input, which {type(self).__name__} has not"
                    )
                self._load_weight(weight, state_dict[key], assign)
                if self._rounds_input and isinstance(weight, QuantizedTensor):
                    self._activations = self._activations._replace(grid=grid)
            else:
                missing_keys.append(key)
        except ValueError as error:
            error_msgs.append(
                str(error) if isinstance(error, CheckpointError) else f"{key}: {error}"
            )
            return
        rest = {name: value for name, value in state_dict.items() if name not in own_keys}
        metadata = local_metadata | {"assign_to_params_buffers": assign}
        with self._without_weight():
            super()._load_from_state_dict(rest, prefix, metadata, *args[1:])

    def _check_bias(self, entries: dict[str, Any], key: str) -> None:
        if getattr(self, "bias", None) is not None and key in entries:
            shape, expected = tuple(getattr(entries[key], "shape", ())), self._weight_shape()[:1]
            if shape != expected:
                raise CheckpointError(f"{key} has shape {shape}, not {expected}")

    def _read_weight(self, entries: dict[str, Any], key: str) -> QuantizedTensor | Tensor:
        weight = read_tensor(entries, key) if state_keys(entries, key) else entries[key]
        if not isinstance(weight, Tensor | QuantizedTensor):
            raise CheckpointError(f"{key} is not a tensor")
        if weight.dtype not in FLOAT_TYPES:
            raise CheckpointError(
                f"{key} is {weight.dtype}, but its scales (absmax or SCB) are missing"
            )
        expected = self._weight_shape()
        if weight.shape != expected:
            raise CheckpointError(f"{key} has shape {tuple(weight.shape)}, not {expected}")
        return weight


def parameter_of(layer: nn.Module, name: str) -> Any:
    """`getattr`, which for a parameter first fails and is slow."""
    own = layer._parameters  # a parametrization or FSDP may have put something else in its place
    return own[name] if name in own else getattr(layer, name)


@torch.no_grad()
def overwrite(target: QuantizedTensor, source: QuantizedTensor) -> bool:
    """Copy in place if they are alike, so that ties and captured CUDA graphs stay valid."""
    if spec_of(target) != spec_of(source):
        return False
    for old, new in zip(parts_of(target), parts_of(source), strict=True):
        old.copy_(new)
    return True
