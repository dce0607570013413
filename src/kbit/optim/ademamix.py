"""AdEMAMix."""

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from kbit.kernels.update_args import Rule
from kbit.layouts.moments import Slot
from kbit.ops import rules
from kbit.optim.settings import Options, Settings
from kbit.optim.stepwise import Stepwise


class AdEMAMix(Stepwise):
    """AdamW with a second, slow average of the gradients added to the fast one.

    The other arguments are those of `Adam`.

    Args:
        betas: The decay rates of the fast average, the squared gradient and the slow average.
        alpha: The weight of the slow average.
        t_alpha: The steps over which `alpha` warms up from 0. By default there is no warm-up.
        t_beta3: The steps over which the third beta warms up from the first, likewise.

    References:
        Pagliardini et al., "The AdEMAMix Optimizer: Better, Faster, Older", 2024.
    """

    optimizer_name = "ademamix"
    _slots = Slot(1, None, stacked=2), Slot(2, None, divisor=True)
    _beta_count = 3
    _decoupled = True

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
        super().__init__(locals())

    def _rule(self, group: Settings, step: int) -> Rule:
        beta1, beta2, beta3 = map(float, group["betas"])
        warm_ups = group["t_alpha"], group["t_beta3"]
        return rules.ademamix(
            step, beta1, beta2, beta3, float(group["alpha"]), group["eps"], *warm_ups
        )


class AdEMAMix8bit(AdEMAMix, optim_bits=8):
    """`AdEMAMix` with 8-bit state."""


class AdEMAMix32bit(AdEMAMix, optim_bits=32):
    """`AdEMAMix` with 32-bit state."""


class PagedAdEMAMix(AdEMAMix, is_paged=True):
    """`AdEMAMix` with paged state."""


class PagedAdEMAMix8bit(AdEMAMix, optim_bits=8, is_paged=True):
    """`AdEMAMix` with paged, 8-bit state."""


class PagedAdEMAMix32bit(AdEMAMix, optim_bits=32, is_paged=True):
    """`AdEMAMix` with paged, 32-bit state."""
