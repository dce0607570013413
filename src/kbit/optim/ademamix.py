"""AdEMAMix (Pagliardini et al., "The AdEMAMix Optimizer", 2024)."""

from typing import ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from kbit.kernels.updates import Rule
from kbit.ops import rules
from kbit.optim.base import Optimizer
from kbit.optim.settings import Options, Settings
from kbit.optim.storage import Slot


class AdEMAMix(Optimizer):
    """AdamW, with `alpha` times a slow average of the gradients added to the fast one.

    `t_alpha` and `t_beta3` are the steps over which `alpha` and the third beta warm up.
    """

    _slots = Slot(1, None, stacked=2), Slot(2, None, divisor=True)
    _beta_count = 3

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            options,
            lr=lr,
            betas=betas,
            alpha=alpha,
            t_alpha=t_alpha,
            t_beta3=t_beta3,
            eps=eps,
            weight_decay=weight_decay,
        )

    def _rule(self, group: Settings, step: int) -> Rule:
        beta1, beta2, beta3 = map(float, group["betas"])
        warm_ups = group["t_alpha"], group["t_beta3"]
        return rules.ademamix(
            step, beta1, beta2, beta3, float(group["alpha"]), group["eps"], *warm_ups
        )

    def _decoupled(self, group: Settings) -> bool:
        return True


class AdEMAMix8bit(AdEMAMix):
    """`AdEMAMix` with 8-bit state."""

    _presets: ClassVar[Options] = {"optim_bits": 8}


class AdEMAMix32bit(AdEMAMix):
    """`AdEMAMix` with 32-bit state."""

    _presets: ClassVar[Options] = {"optim_bits": 32}


class PagedAdEMAMix(AdEMAMix):
    """`AdEMAMix` with paged state."""

    _presets: ClassVar[Options] = {"is_paged": True}


class PagedAdEMAMix8bit(AdEMAMix):
    """`AdEMAMix` with paged, 8-bit state."""

    _presets: ClassVar[Options] = {"optim_bits": 8, "is_paged": True}


class PagedAdEMAMix32bit(AdEMAMix):
    """`AdEMAMix` with paged, 32-bit state."""

    _presets: ClassVar[Options] = {"optim_bits": 32, "is_paged": True}
