"""SGD with momentum, and LARS."""

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from kbit.kernels.update_args import Rule
from kbit.layouts.moments import Slot
from kbit.ops import rules
from kbit.optim.base import Optimizer
from kbit.optim.settings import Options, Settings


class _Momentum(Optimizer):
    _slots = (Slot(1, "momentum_buffer", when="momentum"),)
    _hallmark = "dampening"
    _first_beta = "momentum"

    def _check(self, group: Settings) -> None:
        super()._check(group)
        if group["nesterov"] and group["dampening"]:
            raise ValueError("Nesterov momentum cannot be dampened")

    def _rule(self, group: Settings, step: int) -> Rule:
        return rules.sgd(step, group["momentum"], group["dampening"], group["nesterov"])


class SGD(_Momentum):
    """`torch.optim.SGD`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(locals())


class LARS(_Momentum):
    """SGD's direction, scaled to `max_unorm` times the norm of its parameter.

    Args:
        max_unorm: The trust coefficient. 0 turns the scaling off.
        trust_clip: Only ever scale down, as bitsandbytes does. False is the rule as You et al.
            give it in "Large Batch Optimization for Deep Learning", 2020.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        max_unorm: float = 0.02,
        trust_clip: bool = True,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(locals())


class PytorchLARS(LARS):
    """`LARS`, with a default learning rate."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        max_unorm: float = 0.02,
        **options: Unpack[Options],
    ) -> None:
        shared = lr, momentum, dampening, weight_decay, nesterov
        super().__init__(params, *shared, max_unorm=max_unorm, **options)


class SGD8bit(SGD, optim_bits=8):
    """`SGD` with 8-bit state."""


class SGD32bit(SGD, optim_bits=32):
    """`SGD` with 32-bit state."""


class LARS8bit(LARS, optim_bits=8):
    """`LARS` with 8-bit state."""


class LARS32bit(LARS, optim_bits=32):
    """`LARS` with 32-bit state."""
