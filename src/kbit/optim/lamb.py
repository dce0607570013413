"""LAMB (You et al., "Large Batch Optimization for Deep Learning", 2020)."""

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from kbit.kernels.update_args import Rule
from kbit.optim.adam import ADAM_SLOTS, adam_rule
from kbit.optim.settings import Options, Settings
from kbit.optim.stepwise import Stepwise


class LAMB(Stepwise):
    """Adam's direction and the decay, scaled to `max_unorm` times the norm of their parameter.

    Args:
        adam_w_mode: If False, weight decay is added to the gradient.
        max_unorm: 0 turns the scaling off.
        trust_clip: Only ever scale down, as bitsandbytes does. False is the paper's rule.
    """

    optimizer_name = "lamb"
    _slots = ADAM_SLOTS
    _beta_count = 2
    _decoupled = "adam_w_mode"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        *,
        max_unorm: float = 1.0,
        trust_clip: bool = True,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(locals())

    def _rule(self, group: Settings, step: int) -> Rule:
        return adam_rule(group, step, group["bias_correction"])


class LAMB8bit(LAMB, optim_bits=8):
    """`LAMB` with 8-bit state."""


class LAMB32bit(LAMB, optim_bits=32):
    """`LAMB` with 32-bit state."""
