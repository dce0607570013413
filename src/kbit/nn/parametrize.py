"""Hold any parameter of any module in 4 bits, under the names of bitsandbytes."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.types import Device

from kbit.formats import QuantizedTensor
from kbit.formats.tensor import as_integers, assemble, parts_of, spec_of
from kbit.functional.quant_state import QuantState, join
from kbit.layouts import read_tensor, state_keys, write_tensor
from kbit.layouts.bnb_4bit import four_bit_format
from kbit.layouts.untrusted import CheckpointError
from kbit.methods import quantize_tensor
from kbit.ops.codec import dequantize_parts

__all__ = ["replace_parameter_4bit", "replace_parameter_4bit_prequantized"]


class _Decoder(nn.Module):
    """Turns the codes, which are the parametrization's `original`, into the parameter."""

    like: Tensor

    def __init__(self, name: str, weight: QuantizedTensor) -> None:
        super().__init__()
        self.name = name
        self.register_buffer("like", weight.codes.new_empty(0, dtype=weight.dtype), False)
        self._keep(weight)

    def _keep(self, weight: QuantizedTensor) -> None:
        self.spec, parts = spec_of(weight), parts_of(weight)[1:]
        self.count = len(parts)
        for index, part in enumerate(parts):
            self.register_buffer(f"part{index}", as_integers(part), persistent=False)

    def _parts(self, codes: Tensor) -> list[Tensor]:
        return [codes, *(getattr(self, f"part{index}") for index in range(self.count))]

    def forward(self, codes: Tensor) -> Tensor:
        return dequantize_parts(self._parts(codes), *self.spec, self.like.dtype)


def _decoders(module: nn.Module) -> list[_Decoder]:
    chains = getattr(module, "parametrizations", {}).values()
    return [chain[0] for chain in chains if isinstance(chain[0], _Decoder)]


def _on_save(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for decoder in _decoders(module):
        codes = state.pop(f"{prefix}parametrizations.{decoder.name}.original")
        weight = assemble(decoder.spec, decoder._parts(codes), decoder.like.dtype)
        state.update(write_tensor(weight, prefix + decoder.name))


def _on_load(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    for decoder in _decoders(module):
        if (key := prefix + decoder.name) not in state:
            continue
        if extras := state_keys(state, key):
            weight = read_tensor(state, key)
        else:
            weight = quantize_tensor(state[key], decoder.spec.format)
        if weight.shape != decoder.spec.shape or weight.format.bits != 4:
            wanted = f"4-bit of shape {decoder.spec.shape}"
            raise CheckpointError(f"{key} is {weight}, but must be {wanted}")
        decoder._keep(weight.to(decoder.like.device, copy=True))
        for name in key, *extras:
            del state[name]
        state[f"{prefix}parametrizations.{decoder.name}.original"] = weight.codes.view(-1, 1)


def _parameter(module: nn.Module, name: str) -> nn.Parameter:
    if not isinstance(parameter := getattr(module, name), nn.Parameter):
        raise TypeError(f"{name} is not a parameter of this {type(module).__name__}")
    return parameter


def _install(module: nn.Module, name: str, weight: QuantizedTensor) -> None:
    if not _decoders(module):
        module.register_state_dict_post_hook(_on_save)
        module.register_load_state_dict_pre_hook(_on_load)
    setattr(module, name, nn.Parameter(weight.codes.view(-1, 1), requires_grad=False))
    parametrize.register_parametrization(module, name, _Decoder(name, weight), unsafe=True)


def replace_parameter_4bit(
    module: nn.Module,
    param_name: str,
    compress_statistics: bool = False,
    quant_type: str = "nf4",
    blocksize: int | None = None,
) -> None:
    """Quantize and freeze a parameter of any shape. Each read of it then decodes all of it."""
    format = four_bit_format(quant_type, blocksize, compress_statistics)
    _install(module, param_name, quantize_tensor(_parameter(module, param_name), format))


def replace_parameter_4bit_prequantized(
    module: nn.Module, param_name: str, qs_dict: Mapping[str, Any], device: Device
) -> None:
    """The same for a parameter that holds packed codes, given the entries that go with them."""
    codes = _parameter(module, param_name).detach().to(device)
    _install(module, param_name, join(codes, QuantState.from_dict(qs_dict, device)))
