"""Adam and AdamW."""

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from kbit.kernels.update_args import Rule
from kbit.layouts.moments import Slot
from kbit.ops import rules
from kbit.optim.settings import Options, Settings
from kbit.optim.stepwise import Stepwise

ADAM_SLOTS = (
    Slot(1, "exp_avg"),
    Slot(2, "exp_avg_sq", divisor=True),
    Slot(3, "max_exp_avg_sq", divisor=True, when="amsgrad"),
)


def adam_rule(group: Settings, step: int, bias_correction: bool = True) -> Rule:
    beta1, beta2 = map(float, group["betas"])
    return rules.adam(step, beta1, beta2, group["eps"], bool(group["amsgrad"]), bias_correction)


class Adam(Stepwise):
    """Adam, as in `torch.optim`, except that weight decay is decoupled by default.

    Args:
        params: The parameters to optimize, or dicts that define parameter groups.
        lr: The learning rate.
        betas: The decay rates of the running averages of the gradient and of its square.
        eps: Added to the denominator, for stability.
        weight_decay: The weight decay coefficient.
        amsgrad: Use the largest second moment so far (AMSGrad).
        decoupled_weight_decay: Shrink the weights directly, as AdamW and bitsandbytes do. If False,
            the decay is added to the gradient (L2 regularization).
        **options: The options of all optimizers, which `kbit.optim` lists.

    References:
        Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015.
    """

    optimizer_name = "adam"
    _slots = ADAM_SLOTS
    _beta_count = 2
    _decoupled = "decoupled_weight_decay"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = True,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(locals())

    def _rule(self, group: Settings, step: int) -> Rule:
        return adam_rule(group, step)


class AdamW(Adam):
    """`Adam` with a default weight decay of 0.01: the rule of `torch.optim.AdamW`.

    References:
        Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)


class Adam8bit(Adam, optim_bits=8):
    """`Adam` with 8-bit state."""


class Adam32bit(Adam, optim_bits=32):
    """`Adam` with 32-bit state."""


class PagedAdam(Adam, is_paged=True):
    """`Adam` with paged state."""


class PagedAdam8bit(Adam, optim_bits=8, is_paged=True):
    """`Adam` with paged, 8-bit state."""


class PagedAdam32bit(Adam, optim_bits=32, is_paged=True):
    """`Adam` with paged, 32-bit state."""


class AdamW8bit(AdamW, optim_bits=8):
    """`AdamW` with 8-bit state."""


class AdamW32bit(AdamW, optim_bits=32):
    """`AdamW` with 32-bit state."""


class PagedAdamW(AdamW, is_paged=True):
    """`AdamW` with paged state."""


class PagedAdamW8bit(AdamW, optim_bits=8, is_paged=True):
    """`AdamW` with paged, 8-bit state."""


class PagedAdamW32bit(AdamW, optim_bits=32, is_paged=True):
    """`AdamW` with paged, 32-bit state."""
