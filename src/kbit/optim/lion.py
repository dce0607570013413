"""Lion."""

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from kbit.kernels.update_args import Rule
from kbit.layouts.moments import Slot
from kbit.ops import rules
from kbit.optim.settings import Options, Settings
from kbit.optim.stepwise import Stepwise


class Lion(Stepwise):
    """Steps by the sign of a blend of momentum and gradient, with decoupled weight decay.

    It keeps half as much state as Adam. The other arguments are those of `Adam`.

    Args:
        betas: The momentum's share of that blend, and the momentum's own decay rate.

    References:
        Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023.
    """

    optimizer_name = "lion"
    _slots = (Slot(1, "exp_avg"),)
    _beta_count = 2
    _decoupled = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(locals())

    def _rule(self, group: Settings, step: int) -> Rule:
        return rules.lion(*map(float, group["betas"]))


class Lion8bit(Lion, optim_bits=8):
    """`Lion` with 8-bit state."""


class Lion32bit(Lion, optim_bits=32):
    """`Lion` with 32-bit state."""


class PagedLion(Lion, is_paged=True):
    """`Lion` with paged state."""


class PagedLion8bit(Lion, optim_bits=8, is_paged=True):
    """`Lion` with paged, 8-bit state."""


class PagedLion32bit(Lion, optim_bits=32, is_paged=True):
    """`Lion` with paged, 32-bit state."""
