"""The quantizers of tensors that are no single layer's input, such as a residual sum."""

from typing import Any

from torch import Tensor, nn
from torch.types import Device

from kbit.nn.wiring import writable
from kbit.qat.activations import InputQuantizer
from kbit.qat.scheme import Scheme


class BoundaryQuantizer(InputQuantizer):
    """One that has to come before a ReLU includes it, and so spends no level below zero."""

    def __init__(self, scheme: Scheme, device: Device, before_relu: bool) -> None:
        super().__init__(scheme, device)
        self._before_relu = before_relu

    def forward(self, x: Tensor) -> Tensor:
        return writable(super().forward(x.relu() if self._before_relu else x))


def take_float_state(model: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook before loading: with float weights, these start afresh as a layer's own do."""
    modules = dict(model.named_modules(prefix=prefix.rstrip("."), remove_duplicate=False))
    weights = (f"{n}.weight" for n, m in modules.items() if hasattr(m, "weight_quantizer"))
    given = [state_dict[key] for key in weights if key in state_dict]
    if not given or any(key.endswith("_quantizer.settings") for key in state_dict):
        return
    for name, quantizer in modules.items():
        if isinstance(quantizer, BoundaryQuantizer):
            quantizer._forget(given[0].device)
            state_dict.update(quantizer.state_dict(prefix=f"{name}."))
