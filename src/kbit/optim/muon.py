"""Muon, with its momentum in 8 bits."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from kbit.distributed import dtensor
from kbit.kernels.update_args import Rule
from kbit.layouts.moments import Slot
from kbit.ops import rules, update
from kbit.optim.settings import Options, Settings
from kbit.optim.state.storage import Policy
from kbit.optim.stepwise import Stepwise

_ADJUSTMENTS = (None, "original", "match_rms_adamw")


class Muon8bit(Stepwise, optim_bits=8):
    """Muon, as in `torch.optim`, with 8-bit state: momentum that is orthogonalized for each step.

    It works on one matrix at a time, in a bfloat16 copy. Each rank gathers the whole of a sharded
    matrix for that. The other arguments are those of `Adam`.

    Args:
        params: Matrices only. Give the other parameters to another optimizer.
        momentum: The decay rate of the running average of the gradient.
        nesterov: Use Nesterov momentum.
        ns_coefficients: The three coefficients of the Newton-Schulz iteration.
        eps: The least norm that the momentum is divided by.
        ns_steps: The number of Newton-Schulz iterations, below 100.
        adjust_lr_fn: How the learning rate follows a matrix's shape. None or `"original"`
            multiplies it by `sqrt(max(1, rows / columns))`, and `"match_rms_adamw"` by
            `0.2 * sqrt(max(rows, columns))`.

    Raises:
        ValueError: A parameter is not a matrix.

    References:
        Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.
    """

    optimizer_name = "muon"
    _slots = (Slot(1, "momentum_buffer"),)
    _hallmark = "ns_steps"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(locals())

    def _check(self, group: Settings) -> None:
        super()._check(group)
        if group["adjust_lr_fn"] not in _ADJUSTMENTS:
            raise ValueError(f"adjust_lr_fn must be one of {_ADJUSTMENTS}")
        steps = group["ns_steps"]
        if len(group["ns_coefficients"]) != 3 or type(steps) is not int or steps >= 100:
            raise ValueError(
                "ns_coefficients must be three numbers, and ns_steps a count below 100"
            )

    def _check_params(self, params: Sequence[Tensor], group: Settings) -> None:
        super()._check_params(params, group)
        if shapes := [tuple(param.shape) for param in params if param.dim() != 2]:
            raise ValueError(f"Muon is for matrices, but a parameter has shape {shapes[0]}")

    def _rule(self, group: Settings, step: int) -> Rule:
        return rules.averaged_momentum(group["momentum"], group["nesterov"])

    def _update(self, group: Settings, policy: Policy, work: update.Work, step: int) -> None:
        lr, how = self._modifiers(group)
        on_state = update.Modifiers(percentile=how.percentile, block_wise=how.block_wise)
        on_param = update.Modifiers(lr=how.lr, stochastic=how.stochastic)
        # A step of size -1 from zero leaves the direction itself.
        sign = -1 if group["maximize"] else 1
        momentum = rules.with_step_size(self._rule(group, step), -1, 0, False, sign)
        for index, param in enumerate(work.params):
            blend = param.new_zeros(param.shape, dtype=torch.bfloat16)
            one = work.select([index]).on(blend, work.grads[index])
            update.step(momentum, policy.codes, one, step, on_state)
            whole = one.wholes[0] if one.wholes else param
            if one.wholes:
                direction = _orthogonalize(dtensor.gather(whole, blend), group)[
                    dtensor.region(whole)
                ]
            else:
                direction = _orthogonalize(blend, group)
            ratio = _lr_ratio(whole.shape[0], whole.shape[1], group["adjust_lr_fn"])
            plain = rules.with_step_size(rules.sgd(step, 0), lr, group["weight_decay"], True, ratio)
            one = one._replace(states=[()]).on(param, direction)
            update.step(plain, (), one, step, on_param)


def _lr_ratio(height: int, width: int, adjustment: str | None) -> float:
    if adjustment == "match_rms_adamw":
        return 0.2 * math.sqrt(max(height, width))
    return math.sqrt(max(1, height / width))


def _orthogonalize(matrix: Tensor, group: Settings) -> Tensor:
    """Newton-Schulz steps, which take each singular value s to a s + b s^3 + c s^5."""
    if matrix.shape[0] > matrix.shape[1]:  # so that the Gram matrix is the small one
        return _orthogonalize(matrix.T, group).T
    (a, b, c), x = group["ns_coefficients"], matrix.div_(matrix.norm().clamp_min(group["eps"]))
    with torch.autocast(x.device.type, enabled=False):
        for _ in range(group["ns_steps"]):
            gram = x @ x.T
            x = x.addmm(gram.addmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x
