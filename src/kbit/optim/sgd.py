"""SGD with momentum, and LARS."""

import functools
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.utils.weak import WeakIdKeyDictionary
from typing_extensions import Unpack

from kbit.kernels.update_args import Rule
from kbit.layouts.moments import Slot
from kbit.ops import rules
from kbit.optim.settings import Options, Settings
from kbit.optim.state.loading import is_coded
from kbit.optim.stepwise import Stepwise


class _Momentum(Stepwise):
    optimizer_name = "momentum"
    _slots = (Slot(1, "momentum_buffer", when="momentum"),)
    _hallmark = "dampening"
    _first_beta = "momentum"

    def _check(self, group: Settings) -> None:
        super()._check(group)
        if group["nesterov"] and group["dampening"]:
            raise ValueError("Nesterov momentum cannot be dampened")

    def _rule(self, group: Settings, step: int) -> Rule:
        return rules.sgd(step, group["momentum"], group["dampening"], group["nesterov"])


class SGD(_Momentum):
    """Stochastic gradient descent, as in `torch.optim`.

    The other arguments are those of `Adam`, but weight decay is added to the gradient.

    Args:
        momentum: The momentum factor. With 0, there is no state to quantize.
        dampening: The share of each gradient that is left out of the momentum.
        nesterov: Use Nesterov momentum, which allows no dampening.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(locals())


class LARS(_Momentum):
    """`SGD` for large batches: a trust ratio scales each update by the norm of its parameter.

    Args:
        max_unorm: The trust coefficient. Before `lr` applies, the update is scaled to this times
            the parameter's norm. 0 turns the scaling off.
        trust_clip: Only ever scale down, as bitsandbytes does. False is the paper's rule.

    References:
        You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes", 2020,
        whose form of LARS this is.
    """

    optimizer_name = "lars"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        max_unorm: float = 0.02,
        trust_clip: bool = True,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(locals())


class PytorchLARS(LARS):
    """`LARS`, with a default learning rate, whose `state1` is also its `momentum_buffer`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        max_unorm: float = 0.02,
        **options: Unpack[Options],
    ) -> None:
        shared = lr, momentum, dampening, weight_decay, nesterov
        super().__init__(params, *shared, max_unorm=max_unorm, **options)

    @functools.cached_property
    def _shown(self) -> WeakIdKeyDictionary:
        """The buffers that were given both names, to tell under which a user has put another."""
        return WeakIdKeyDictionary()

    def _step(self) -> None:
        self._take_buffers()
        super()._step()
        self._show_buffers()

    def state_dict(self) -> dict[str, Any]:
        """With `state1` alone: `torch.distributed.checkpoint` needs the keys that were saved."""
        self._take_buffers()
        saved = super().state_dict()
        saved["state"] = {index: dict(entry) for index, entry in saved["state"].items()}
        self._show_buffers()
        return saved

    def load_state_dict(self, state_dict: dict[str, Any], move_to_device: bool = True) -> None:
        super().load_state_dict(state_dict, move_to_device)
        self._show_buffers()

    def _take_buffers(self) -> None:
        for entry in self.state.values():
            buffer = entry.pop("momentum_buffer", None)
            if buffer is not None and buffer not in self._shown:
                entry["state1"] = buffer
                entry.setdefault("step", 1)

    def _show_buffers(self) -> None:
        for entry in self.state.values():
            if "state1" in entry and not is_coded(entry):
                entry["momentum_buffer"] = entry["state1"]
                self._shown[entry["state1"]] = None


class SGD8bit(SGD, optim_bits=8):
    """`SGD` with 8-bit state."""


class SGD32bit(SGD, optim_bits=32):
    """`SGD` with 32-bit state."""


class LARS8bit(LARS, optim_bits=8):
    """`LARS` with 8-bit state."""


class LARS32bit(LARS, optim_bits=32):
    """`LARS` with 32-bit state."""
