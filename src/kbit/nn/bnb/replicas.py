"""Notice when DDP gives a rank another's codes, but leaves it its own scales.

DDP starts by broadcasting rank 0's parameters, which the scales of the layers named as in
bitsandbytes are not. Each rank can see the damage by itself, so the check waits for no other.
"""

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from kbit._torch import disable_dynamo
from kbit.nn.bnb.parameter_layer import ParameterLayer

_SAMPLE = 1024  # values of each tensor


def _sample(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten()[:: tensor.numel() // _SAMPLE + 1].to("cpu", copy=True)


def _samples(model: nn.Module) -> dict[str, tuple[Tensor, Tensor]]:
    layers = ((n, m) for n, m in model.named_modules() if isinstance(m, ParameterLayer))
    weights = ((name, layer._packed_weight()) for name, layer in layers if not layer.weight.is_meta)
    return {name: (_sample(w.codes), _sample(w.scales)) for name, w in weights if w}


class _FirstCallCheck:
    """A forward pre-hook, which removes itself once it has passed."""

    def __init__(self, wrapper: nn.Module, before: dict[str, tuple[Tensor, Tensor]]) -> None:
        self._before, self._handle = before, wrapper.register_forward_pre_hook(self)

    @disable_dynamo
    def __call__(self, wrapper: DistributedDataParallel, inputs: object) -> None:
        for name, now in _samples(wrapper.module).items():
            same_codes, same_scales = map(torch.equal, now, self._before.get(name, now))
            if same_scales and not same_codes:
                raise RuntimeError(
                    f"DDP gave {name or 'the layer'} the codes of rank 0, but not their scales; "
                    "load the same weights on all ranks"
                )
        self._handle.remove()


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    wraps = isinstance(parent, DistributedDataParallel) and name == "module"
    if wraps and child is not None and (before := _samples(child)):
        _FirstCallCheck(parent, before)


def watch_ddp() -> None:
    """DDP takes its module before it broadcasts, and offers no hook of its own for that."""
    register_module_module_registration_hook(_on_registration)
