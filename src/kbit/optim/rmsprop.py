"""RMSprop and Adagrad."""

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from kbit.kernels.update_args import Rule
from kbit.layouts.moments import Slot
from kbit.ops import rules
from kbit.optim.settings import Options, Settings
from kbit.optim.stepwise import Stepwise


class RMSprop(Stepwise):
    """RMSprop, as in `torch.optim`: divides the gradient by its running root mean square.

    The other arguments are those of `Adam`, but weight decay is added to the gradient.

    Args:
        alpha: The decay rate of the running mean square.
        momentum: The momentum factor, or 0 for none.
        centered: Use the gradient's variance in place of its mean square.
    """

    optimizer_name = "rmsprop"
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
        super().__init__(locals())

    def _check(self, group: Settings) -> None:
        super()._check(group)
        if group["alpha"] > 1:
            raise ValueError(f"alpha must be from 0 to 1, not {group['alpha']}")

    def _rule(self, group: Settings, step: int) -> Rule:
        return rules.rmsprop(group["alpha"], group["eps"], group["momentum"], group["centered"])


class Adagrad(Stepwise):
    """Adagrad, as in `torch.optim`: divides the gradient by the root of its sum of squares so far.

    The other arguments are those of `Adam`, but weight decay is added to the gradient.

    Args:
        lr_decay: The learning rate is divided by `1 + (step - 1) * lr_decay`.
        initial_accumulator_value: What the sum of squares starts from.

    References:
        Duchi et al., "Adaptive Subgradient Methods for Online Learning and Stochastic
        Optimization", 2011.
    """

    optimizer_name = "adagrad"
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
        super().__init__(locals())

    def _rule(self, group: Settings, step: int) -> Rule:
        return rules.adagrad(step, group["eps"], group["lr_decay"])


class RMSprop8bit(RMSprop, optim_bits=8):
    """`RMSprop` with 8-bit state."""


class RMSprop32bit(RMSprop, optim_bits=32):
    """`RMSprop` with 32-bit state."""


class Adagrad8bit(Adagrad, optim_bits=8):
    """`Adagrad` with 8-bit state."""


class Adagrad32bit(Adagrad, optim_bits=32):
    """`Adagrad` with 32-bit state."""
