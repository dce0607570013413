"""Apple's `mps` device, simulated on the CPU with its limits."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kbit._torch import in_backward

MPS = torch.device("mps", 0)
_PLACES = {"device": MPS, "is_mps": True, "is_cpu": False}
_ACROSS_DEVICES = (
    "copy_",
    "__getitem__",
    "__setitem__",
    "__set__",
    "_has_compatible_shallow_copy_type",
)


def _device_named(value):
    is_name = isinstance(value, str) and value.partition(":")[0] in ("cpu", "mps", "meta")
    return torch.device(value).type if is_name or isinstance(value, torch.device) else None


class SimulatedMps(TorchFunctionMode):
    """Its tensors say that they are on `mps`. It refuses float64, float8, NumPy and mixing."""

    loss_is_there = False

    def _is_there(self, tensor):
        """The gradients that autograd makes never pass through the mode."""
        if tensor.is_meta or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return False
        return getattr(tensor.untyped_storage(), "is_on_mps", self.loss_is_there and in_backward())

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        there = [self._is_there(each) for each in tensors]
        if is_backward := name in ("backward", "grad"):
            self.loss_is_there = there[0]
        if is_backward or getattr(function, "__module__", None) == "torch._ops.kbit":
            with self:  # or the mode would not see into it
                return torch.overrides.redispatch_function(function, types, args, kwargs)
        if name == "__get__" and there[0] and function.__self__.__name__ in _PLACES:
            return _PLACES[function.__self__.__name__]
        if name in ("device", "_parse_to"):
            return function(*args, **kwargs)
        if name in ("numpy", "__array__") and there[0]:
            raise TypeError("an mps tensor cannot become an array")
        target = _device_named(kwargs.get("device")) or ("cpu" if name == "cpu" else None)
        if name in ("to", "type_as"):
            named = [*filter(None, map(_device_named, args[1:]))]
            target = target or next(iter(named), None)
            target = target or (("mps" if there[1] else "cpu") if len(there) > 1 else None)
        elif any(there) and name not in _ACROSS_DEVICES:
            left = [t for t, is_there in zip(tensors, there, strict=True) if not is_there]
            if any(each.dim() and not each.is_meta for each in left):
                raise RuntimeError(f"{name} got tensors on both mps and the CPU")
        if target == "mps":
            args, kwargs = tree_map_only(
                (str, torch.device), lambda v: "cpu" if _device_named(v) else v, (args, kwargs)
            )
        goes_there = target == "mps" if target else any(there)
        if name in _ACROSS_DEVICES:
            goes_there = there[0]

        def placed(result):
            if target and there and there[0] != goes_there and result is tensors[0]:
                result = Tensor.clone(result)
            if goes_there and (result.dtype == torch.float64 or "float8" in str(result.dtype)):
                raise TypeError(f"{name} needs {result.dtype}, which mps lacks")
            if not result.is_meta and not any(result is each for each in tensors):
                result.untyped_storage().is_on_mps = goes_there
            return result

        result = function(*args, **kwargs)
        if isinstance(result, Tensor):
            return placed(result)
        for each in result if isinstance(result, tuple | list) else ():
            if isinstance(each, Tensor):
                placed(each)
        return result


class CpuGenerator(torch.Generator):
    """For any device."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)
