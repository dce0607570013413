"""Adam and AdamW."""

from typing import ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from kbit.kernels.updates import Rule
from kbit.ops import rules
from kbit.optim.base import Optimizer
from kbit.optim.settings import Options, Settings
from kbit.optim.storage import Slot

ADAM_SLOTS = (
    Slot(1, "exp_avg"),
    Slot(2, "exp_avg_sq", divisor=True),
    Slot(3, "max_exp_avg_sq", divisor=True, when="amsgrad"),
)


def adam_rule(group: Settings, step: int, bias_correction: bool = True) -> Rule:
    beta1, beta2 = map(float, group["betas"])
    return rules.adam(step, beta1, beta2, group["eps"], bool(group["amsgrad"]), bias_correction)


class Adam(Optimizer):
    """`torch.optim.Adam`, except that weight decay is decoupled by default, as in bitsandbytes."""

    _slots = ADAM_SLOTS
    _beta_count = 2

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
        super().__init__(
            params,
            options,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            decoupled_weight_decay=decoupled_weight_decay,
        )

    def _rule(self, group: Settings, step: int) -> Rule:
        return adam_rule(group, step)

    def _decoupled(self, group: Settings) -> bool:
        return bool(group["decoupled_weight_decay"])


class AdamW(Adam):
    """`torch.optim.AdamW`."""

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


class Adam8bit(Adam):
    """`Adam` with 8-bit state."""

    _presets: ClassVar[Options] = {"optim_bits": 8}


class Adam32bit(Adam):
    """`Adam` with 32-bit state."""

    _presets: ClassVar[Options] = {"optim_bits": 32}


class PagedAdam(Adam):
    """`Adam` with paged state."""

    _presets: ClassVar[Options] = {"is_paged": True}


class PagedAdam8bit(Adam):
    """`Adam` with paged, 8-bit state."""

    _presets: ClassVar[Options] = {"optim_bits": 8, "is_paged": True}


class PagedAdam32bit(Adam):
    """`Adam` with paged, 32-bit state."""

    _presets: ClassVar[Options] = {"optim_bits": 32, "is_paged": True}


class AdamW8bit(AdamW):
    """`AdamW` with 8-bit state."""

    _presets: ClassVar[Options] = {"optim_bits": 8}


class AdamW32bit(AdamW):
    """`AdamW` with 32-bit state."""

    _presets: ClassVar[Options] = {"optim_bits": 32}


class PagedAdamW(AdamW):
    """`AdamW` with paged state."""

    _presets: ClassVar[Options] = {"is_paged": True}


class PagedAdamW8bit(AdamW):
    """`AdamW` with paged, 8-bit state."""

    _presets: ClassVar[Options] = {"optim_bits": 8, "is_paged": True}


class PagedAdamW32bit(AdamW):
    """`AdamW` with paged, 32-bit state."""

    _presets: ClassVar[Options] = {"optim_bits": 32, "is_paged": True}
