"""Read what a layer multiplies by, as it stands now. No large weight is copied."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kbit.formats.tensor import parts_of, spec_of
from kbit.fused.structure import CORRECTION, Block, Unfusable
from kbit.kernels.interface import KERNEL_TYPES
from kbit.kernels.steps import Matrix
from kbit.nn import Linear4bit, Linear8bitLt, QuantExperts, QuantLinear
from kbit.nn.base import parameter_of
from kbit.nn.experts import Adapter
from kbit.tree import adapters, grouping
from kbit.tree.dense import packed_weight

_PEFT = "peft.tuners.lora.layer", "peft.tuners.lora.bnb"
_LORA_CLASSES = "Linear", "Linear4bit", "Linear8bitLt"


class Weights(NamedTuple):
    matrix: Matrix
    adapters: tuple[Adapter, ...] = ()
    in_fp8: bool = False
    """Whether the matrix, but no adapter, takes its input rounded."""


class MixtureWeights(NamedTuple):
    router: Tensor
    bias: Tensor | None
    correction: Tensor | None
    first: Weights
    second: Weights


def is_lora(layer: nn.Module) -> bool:
    return type(layer).__module__ in _PEFT and type(layer).__name__ in _LORA_CLASSES


def matrix_of(layer: Any) -> Matrix:
    kind, bias = type(layer), layer._parameters.get("bias")
    if kind is QuantLinear and not layer._activations.grid:
        return Matrix(layer._spec, [*map(_plain, layer._parts())], bias)
    if kind in (Linear4bit, Linear8bitLt) and (weight := packed_weight(layer)):
        return Matrix(spec_of(weight), parts_of(weight), bias)
    if kind is nn.Linear:
        return Matrix(None, [_plain(layer.weight)], bias)
    if kind.__module__.startswith("bitsandbytes."):
        raise Unfusable("its layers are those of bitsandbytes; open it with kbit.load")
    raise Unfusable(f"a {kind.__name__} in it does more than multiply")


def weights_of(layer: Any, dtype: torch.dtype) -> Weights:
    """`dtype` is that of the activations."""
    if is_lora(layer):
        own = adapters_of(layer, active(layer))
        return weights_of(layer.base_layer, dtype)._replace(adapters=own)
    spec, parts, bias = matrix_of(layer)
    if spec is None and parts[0].dtype != dtype:
        raise Unfusable(f"a Linear in it is not in {dtype}")
    in_fp8 = type(layer) is QuantLinear and layer._activations.int8 == "fp8"
    return Weights(Matrix(spec, parts, vector(bias, dtype)), (), in_fp8)


def mixture_of(block: Block, dtype: torch.dtype) -> MixtureWeights | None:
    if block.experts is None:
        return None
    router, holder = map(adapters.unwrapped, (block.router, block.experts))
    weight = _plain(router.weight)
    for wrapper in adapters.wrappers_of(block.router):
        for name in active(wrapper):
            if wrapper.parameter_name != "weight":
                raise Unfusable("its adapters are not plain LoRA")
            weight = weight.detach() + wrapper.get_delta_weight(name).detach()
    if weight.dtype not in KERNEL_TYPES:
        raise Unfusable(f"its router is in {weight.dtype}")
    bias, correction = getattr(router, "bias", None), getattr(router, CORRECTION, None)
    stacks = (_stack(block.experts, name, dtype) for name in grouping.stack_names(holder))
    vectors = vector(bias, weight.dtype), vector(correction, torch.float32)
    return MixtureWeights(weight, *vectors, *stacks)


def _stack(experts: Any, name: str, dtype: torch.dtype) -> Weights:
    holder, found = adapters.unwrapped(experts), list[Adapter]()
    stack, transposed = getattr(holder, name), grouping.is_transposed(holder)
    for wrapper in adapters.wrappers_of(experts):
        if wrapper.parameter_name == name:
            found += adapters.of_stack(wrapper, active(wrapper), transposed)
        elif wrapper.parameter_name not in grouping.stack_names(holder):
            raise Unfusable("its adapters are not plain LoRA")
    bias = vector(grouping.bias_of(holder, name), dtype)
    if isinstance(stack, QuantExperts):
        matrix = Matrix(stack._matrix_spec, [*map(_plain, stack._parts())], bias)
        return Weights(matrix, (*found,), stack._activations.int8 == "fp8")
    # On a GPU, the grouped matmul of transformers serves float ones better.
    if type(stack) is not nn.Parameter or stack.dtype != dtype or not stack.is_cpu:
        raise Unfusable("its experts are not quantized")
    return Weights(Matrix(None, [stack.mT if transposed else stack], bias), (*found,))


def vector(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Detached, since a layer of bitsandbytes' kind casts its bias in place when it is called."""
    return None if tensor is None else tensor.detach().to(dtype).contiguous()


def _plain(tensor: Tensor) -> Tensor:
    if type(tensor) is not nn.Parameter or not tensor.is_contiguous():
        raise Unfusable("a weight of it is strided, sharded or computed")
    return tensor


def active(layer: Any) -> list[str]:
    is_merged, is_off = layer.merged, layer.disable_adapters
    if is_merged and is_off:
        raise Unfusable("its adapters have yet to be unmerged")
    names = () if is_merged or is_off else layer.active_adapters
    return [name for name in names if name in layer._modules["lora_A"]._modules]


def adapters_of(layer: Any, names: list[str]) -> tuple[Adapter, ...]:
    found, parts = [], layer._modules  # nn.Module's attribute lookup is slow
    for name in names:
        a, b = parts["lora_A"]._modules[name], parts["lora_B"]._modules[name]
        down, up = _plain(parameter_of(a, "weight")), _plain(parameter_of(b, "weight"))
        is_plain = name not in layer.lora_variant and parameter_of(b, "bias") is None
        if not is_plain or down.dtype != up.dtype or down.itemsize > 4:
            raise Unfusable("its adapters are not plain LoRA")
        found.append(Adapter(down, up, layer.scaling[name]))
    return tuple(found)
