"""Lion (Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023)."""

from typing import ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from kbit.kernels.updates import Rule
from kbit.ops import rules
from kbit.optim.base import Optimizer
from kbit.optim.settings import Options, Settings
from kbit.optim.storage import Slot


class Lion(Optimizer):
    """Steps by the sign of a blend of momentum and gradient, with decoupled weight decay."""

    _slots = (Slot(1, "exp_avg"),)
    _beta_count = 2

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, options, lr=lr, betas=betas, weight_decay=weight_decay)

    def _rule(self, group: Settings, step: int) -> Rule:
        return rules.lion(*map(float, group["betas"]))

    def _decoupled(self, group: Settings) -> bool:
        return True


class Lion8bit(Lion):
    """`Lion` with 8-bit state."""

    _presets: ClassVar[Options] = {"optim_bits": 8}


class Lion32bit(Lion):
    """`Lion` with 32-bit state."""

    _presets: ClassVar[Options] = {"optim_bits": 32}


class PagedLion(Lion):
    """`Lion` with paged state."""

    _presets: ClassVar[Options] = {"is_paged": True}


class PagedLion8bit(Lion):
    """`Lion` with paged, 8-bit state."""

    _presets: ClassVar[Options] = {"optim_bits": 8, "is_paged": True}


class PagedLion32bit(Lion):
    """`Lion` with paged, 32-bit state."""

    _presets: ClassVar[Options] = {"optim_bits": 32, "is_paged": True}
