"""Every private or version-dependent name of PyTorch that kbit uses, with any public fallback.

Not here is what `nn.Module` expects its subclasses to use, such as `_apply` and `_parameters`.
"""

import functools
import math
import operator
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo as disable_dynamo  # the public one imports the compiler
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["disable_dynamo", "tree_leaves", "tree_map_only"]


def _private(path: str, fallback: Any) -> Any:
    return functools.reduce(lambda it, name: getattr(it, name, fallback), path.split("."), torch)


def _perhaps() -> bool:
    """Makes the caller take its slower path, which is always right."""
    return True


any_autocast = _private("_C._is_any_autocast_enabled", _perhaps)
has_dispatch_mode = _private("_C._len_torch_dispatch_stack", _perhaps)
has_function_mode = _private("_C._is_torch_function_mode_enabled", _perhaps)
has_transform = _private("_C._are_functorch_transforms_active", _perhaps)
is_tracing = _private("_C._is_tracing", _perhaps)
is_zero_tensor = _private("Tensor._is_zerotensor", lambda tensor: False)
current_gpu = _private("_C._cuda_getDevice", torch.cuda.current_device)
current_stream = _private(
    "_C._cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)
# Two shortcuts that compiled code takes.
TensorGuards = _private("_C._dynamo.guards.TensorGuards", None)
empty_on_current_gpu = _private("_C._dynamo.guards._empty_strided_cuda", None)

CPU_FEATURES = _private("cpu.get_capabilities", dict)()  # from 2.11
FSDP_SHARDS_INTEGERS = torch.__version__ >= (2, 13)  # type: ignore[operator]
# Windows finds a loaded library by its name. Elsewhere, a lookup in `_C` also searches libtorch.
LIBRARY = "torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__

make_subclass, make_wrapper_subclass = Tensor._make_subclass, Tensor._make_wrapper_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
parse_to, copy_each = torch._C._nn._parse_to, torch._foreach_copy_
scaled_mm = torch._scaled_mm  # a, b, their scales, a bias, the result's scale, and its dtype
int_mm = torch._int_mm
is_mutating = operator.attrgetter("_schema.is_mutable")


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_custom_function() -> bool:
    """In an autograd `Function`'s forward pass. Unlike `no_grad`, that turns off forward mode."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def has_global_hooks() -> bool:
    module = nn.modules.module
    return bool(module._global_forward_hooks or module._global_forward_pre_hooks)


def quick_apply(function: Any) -> Any:
    """`apply` without its Python, which serves only the transforms of `torch.func`."""
    return super(torch.autograd.Function, function).apply


def is_managed_by_fsdp(module: nn.Module) -> bool:
    return "_is_fsdp_managed_module" in vars(module)


def dropout_by_mask(x: Tensor, mask: Tensor | None, chance: float) -> Tensor:
    """With the mask that `torch.native_dropout` gave."""
    y: Tensor = torch.ops.aten.native_dropout_backward.default(x, mask, 1 / (1 - chance))
    return y


def overlaps_itself(tensor: Tensor) -> bool:
    return torch._debug_has_internal_overlap(tensor) == 1


def version_of(value: object) -> int:
    """It rises with each change in place."""
    return value._version if isinstance(value, Tensor) and not value.is_inference() else 0


def uncompiled(model: nn.Module) -> Any:
    """What `torch.compile` wrapped."""
    return getattr(model, "_orig_mod", model)


def convolve(kind: Any, settings: object, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The forward pass of `nn.Conv1d` or its like, with another weight."""
    y: Tensor = kind._conv_forward(settings, x, weight, bias)
    return y


def convolve_transposed(
    settings: Any, x: Tensor, weight: Tensor, bias: Tensor | None, output_size: list[int] | None
) -> Tensor:
    """Likewise of `nn.ConvTranspose1d` or its like."""
    steps, size, dilation = (
        (settings.stride, settings.padding),
        settings.kernel_size,
        settings.dilation,
    )
    padding = nn.ConvTranspose1d._output_padding(
        settings, x, output_size, *steps, size, len(size), dilation
    )
    run = getattr(nn.functional, f"conv_transpose{len(size)}d")
    y: Tensor = run(x, weight, bias, *steps, padding, settings.groups, dilation)
    return y


def onednn_int8_convolution() -> tuple[Any, Any]:
    """The operator that arranges a weight, and the one that convolves with it."""
    return torch.ops.onednn.qconv_prepack.default, torch.ops.onednn.qconv_pointwise.default


def int4_kernels(on_gpu: bool) -> list[Any]:
    names = "_convert_weight_to_int4pack", "_weight_int4pack_mm"
    return [getattr(torch, name + ("" if on_gpu else "_for_cpu")) for name in names]


def _dtensor_type() -> Any:
    """Its package is slow to import, and no `DTensor` exists until someone has done so."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_sharded(value: object) -> bool:
    return type(value) is _dtensor_type()


def any_sharded(values: Iterable[object]) -> bool:
    kind = _dtensor_type()
    return kind is not None and kind in {*map(type, values)}


def local(tensor: Tensor) -> Tensor:
    """The very shard, outside autograd. A plain tensor is its own."""
    shard: Tensor = getattr(tensor, "_local_tensor", tensor)
    return shard


def make_dtensor(shard: Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> Any:
    """`DTensor.from_local` would move what is paged or offloaded onto the GPU."""
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    spec = DTensorSpec(mesh, tuple(placements), TensorMeta(torch.Size(shape), strides, shard.dtype))
    return _dtensor_type()(shard, spec, requires_grad=False)
