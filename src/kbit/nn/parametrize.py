"""Hold any parameter of any module in 4 bits, under the names of bitsandbytes."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.types import Device

from kbit.formats import QuantizedTensor
from kbit.formats.tensor import TensorSpec, as_integers, assemble, parts_of, spec_of
from kbit.functional.quant_state import QuantState, join, split, state_of, state_parts
from kbit.layouts import read_tensor, state_keys, write_tensor
from kbit.layouts.bnb_4bit import four_bit_format
from kbit.layouts.untrusted import CheckpointError
from kbit.methods import quantize_tensor
from kbit.ops.codec import dequantize_parts

__all__ = [
    "Bnb4bitParametrization",
    "replace_parameter_4bit",
    "replace_parameter_4bit_prequantized",
]


class Bnb4bitParametrization(nn.Module):
    """The PyTorch parametrization that dequantizes a 4-bit parameter whenever it is read.

    Its scales are buffers, so they move with the module. A cast changes only the result's dtype.

    Args:
        quant_state: The state that decodes the parameter's packed codes.

    Raises:
        TypeError: It is not a `QuantState`.
    """

    like: Tensor

    def __init__(self, quant_state: QuantState) -> None:
        super().__init__()
        self.name: str | None = None  # of the parameter, if its module's state dict is converted
        self.quant_state = quant_state

    @property
    def quant_state(self) -> QuantState:
        """A view of the buffers. To change its fields, assign another."""
        if self._state is not None:
            return self._state
        four_bit_format(self.spec.format_name)  # raises for a loaded format that has no such state
        parts = [part.view(torch.float32) if part.itemsize == 4 else part for part in self._held()]
        return state_of(self.spec, self.like.dtype, parts)

    @quant_state.setter
    def quant_state(self, state: QuantState) -> None:
        if not isinstance(state, QuantState):
            raise TypeError(f"expected a QuantState, not {type(state).__name__}")
        like = state.absmax.new_empty(0, dtype=state.dtype or torch.float32)
        self.register_buffer("like", like, persistent=False)
        self._keep(*state_parts(state), state)

    def _keep(self, spec: TensorSpec, parts: list[Tensor], state: QuantState | None = None) -> None:
        self.spec, self.count, self._state = spec, len(parts), state
        for index, part in enumerate(parts):
            self.register_buffer(f"part{index}", as_integers(part.reshape(-1)), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._state = None  # the buffers may leave its tensors behind
        return nn.Module._apply(self, fn, recurse)

    def _held(self) -> list[Tensor]:
        return [getattr(self, f"part{index}") for index in range(self.count)]

    def forward(self, quantized_param: Tensor) -> Tensor:
        """Dequantize the packed codes `quantized_param`."""
        return dequantize_parts([quantized_param, *self._held()], *self.spec, self.like.dtype)


def _decoders(module: nn.Module) -> list[Any]:
    firsts = (chain[0] for chain in getattr(module, "parametrizations", {}).values())
    return [each for each in firsts if isinstance(each, Bnb4bitParametrization) and each.name]


def _on_save(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for decoder in _decoders(module):
        codes = state.pop(f"{prefix}parametrizations.{decoder.name}.original")
        weight = assemble(decoder.spec, [codes, *decoder._held()], decoder.like.dtype)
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
        decoder._keep(spec_of(weight), parts_of(weight.to(decoder.like.device, copy=True))[1:])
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
    decoder = Bnb4bitParametrization(split(weight, torch.uint8)[1])
    decoder.name = name
    parametrize.register_parametrization(module, name, decoder, unsafe=True)


def replace_parameter_4bit(
    module: nn.Module,
    param_name: str,
    compress_statistics: bool = False,
    quant_type: str = "nf4",
    blocksize: int | None = None,
) -> None:
    """Quantize and freeze a parameter of any shape, in place. Each read then dequantizes it all.

    The other arguments are those of `kbit.functional.quantize_4bit`.

    Args:
        module: The module that has the parameter.
        param_name: The parameter's name in it.

    Raises:
        TypeError: That attribute is not a parameter.
    """
    format = four_bit_format(quant_type, blocksize, compress_statistics)
    _install(module, param_name, quantize_tensor(_parameter(module, param_name), format))


def replace_parameter_4bit_prequantized(
    module: nn.Module, param_name: str, qs_dict: Mapping[str, Any], device: Device
) -> None:
    """`replace_parameter_4bit` for a parameter that holds packed codes already.

    Args:
        qs_dict: The entries that go with the codes, as from `QuantState.as_dict`.
        device: Where to put the codes and scales.

    Raises:
        ValueError: The entries are invalid, or do not fit the codes.
    """
    codes = _parameter(module, param_name).detach().to(device)
    _install(module, param_name, join(codes, QuantState.from_dict(qs_dict, device)))
