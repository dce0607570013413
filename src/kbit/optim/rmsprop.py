"""RMSprop and Adagrad."""

from typing import ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from kbit.kernels.updates import Rule
from kbit.ops import rules
from kbit.optim.base import Optimizer
from kbit.optim.settings import Options, Settings
from kbit.optim.storage import Slot


class RMSprop(Optimizer):
    """`torch.optim.RMSprop`. If it is centered, `state1` is the variance."""

    _slots = (
        Slot(1, "square_avg", divisor=True),
        Slot(3, "grad_avg", when="centered"),
        Slot(2, "momentum_buffer", when="momentum"),
    )
    _hallmark = "centered"
    _first_beta = "alpha"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            options,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
        )

    def _check(self, group: Settings) -> None:
        super()._check(group)
        if group["alpha"] > 1:
            raise ValueError(f"alpha must be from 0 to 1, not {group['alpha']}")

    def _rule(self, group: Settings, step: int) -> Rule:
        return rules.rmsprop(group["alpha"], group["eps"], group["momentum"], group["centered"])


class Adagrad(Optimizer):
    """`torch.optim.Adagrad`."""

    _slots = (Slot(1, "sum", divisor=True, initial="initial_accumulator_value"),)
    _hallmark = "lr_decay"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            options,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
        )

    def _rule(self, group: Settings, step: int) -> Rule:
        return rules.adagrad(step, group["eps"], group["lr_decay"])


class RMSprop8bit(RMSprop):
    """`RMSprop` with 8-bit state."""

    _presets: ClassVar[Options] = {"optim_bits": 8}


class RMSprop32bit(RMSprop):
    """`RMSprop` with 32-bit state."""

    _presets: ClassVar[Options] = {"optim_bits": 32}


class Adagrad8bit(Adagrad):
    """`Adagrad` with 8-bit state."""

    _presets: ClassVar[Options] = {"optim_bits": 8}


class Adagrad32bit(Adagrad):
    """`Adagrad` with 32-bit state."""

    _presets: ClassVar[Options] = {"optim_bits": 32}
