"""LAMB."""

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from kbit.kernels.update_args import Rule
from kbit.optim.adam import ADAM_SLOTS, adam_rule
from kbit.optim.settings import Options, Settings
from kbit.optim.stepwise import Stepwise


class LAMB(Stepwise):
    """Adam for large batches: a trust ratio scales each update by the norm of its parameter.

    The other arguments are those of `Adam`.

    Args:
        bias_correction: Correct the running averages for having started at zero.
        adam_w_mode: Decouple the weight decay. If False, it is added to the gradient.
        max_unorm: Before `lr` applies, the update, decay included, is scaled to this times the
            parameter's norm. 0 turns the scaling off.
        trust_clip: Only ever scale down, as bitsandbytes does. False is the paper's rule.

    References:
        You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes", 2020.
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
