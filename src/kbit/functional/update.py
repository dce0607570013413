"""One optimizer step on state that the caller keeps."""

import torch
from torch import Tensor

from kbit.formats.moments import MomentCode, scale_count
from kbit.kernels.update_args import Rule
from kbit.ops import rules, update

_NAMES = ("adam", "lamb", "ademamix", "lion", "momentum", "lars", "rmsprop", "adagrad")
_DECOUPLED = _NAMES[:4]


@torch.no_grad()
def optimizer_update_32bit(
    optimizer_name: str,
    g: Tensor,
    p: Tensor,
    state1: Tensor,
    beta1: float,
    eps: float,
    step: int,
    lr: float,
    state2: Tensor | None = None,
    beta2: float = 0.0,
    beta3: float = 0.0,
    alpha: float = 0.0,
    weight_decay: float = 0.0,
    gnorm_scale: float = 1.0,
    unorm_vec: Tensor | None = None,
    max_unorm: float = 0.0,
    skip_zeros: bool = False,
) -> None:
    """Take one optimizer step in place, with float32 state that the caller keeps.

    Args:
        optimizer_name: `"adam"`, `"lamb"`, `"ademamix"` or `"lion"`, whose weight decay is
            decoupled; or `"momentum"`, `"lars"`, `"rmsprop"` or `"adagrad"`.
        g: The gradient.
        p: The parameter.
        state1: The first state tensor, of the size of `p`. AdEMAMix stacks two moments in it.
        beta1: The decay rate of `state1`: Adam's first beta, the momentum, or RMSprop's `alpha`.
            Lion takes both betas as `kbit.optim.Lion` does.
        eps: Added to the denominator, for stability.
        step: The number of this step, from 1.
        lr: The learning rate.
        state2: The second moment of Adam, LAMB and AdEMAMix.
        beta2: The decay rate of `state2`.
        beta3: The decay rate of AdEMAMix's slow average.
        alpha: The weight of that average.
        weight_decay: The weight decay coefficient.
        gnorm_scale: A factor for the gradient, as from `percentile_clipping`.
        unorm_vec: With `max_unorm`, one float32 that receives the update's norm before limiting.
        max_unorm: If positive, the update's norm before `lr` is limited to this times that of `p`.
        skip_zeros: Must be False.

    Raises:
        ValueError: The name is unknown, a number is out of range, or a tensor does not fit `p`.
    """
    rule = _rule(optimizer_name, step, beta1, beta2, beta3, alpha, eps)
    rule = rules.with_step_size(rule, lr, weight_decay, optimizer_name in _DECOUPLED, gnorm_scale)
    _check(p, g, skip_zeros)
    if not max_unorm >= 0:
        raise ValueError(f"max_unorm must not be negative, but is {max_unorm}")
    if max_unorm and unorm_vec is not None:
        _checked("unorm_vec", unorm_vec, torch.float32, 1, p)
    state = _moments("state", rule, state1, state2, torch.float32, p.numel(), p)
    if p.numel():
        how = update.Modifiers(max_unorm=max_unorm)
        norms = update.step(rule, (), update.alone(p, g, state), step, how)
        if norms is not None and unorm_vec is not None:
            unorm_vec.copy_(norms[0])


@torch.no_grad()
def optimizer_update_8bit_blockwise(
    optimizer_name: str,
    g: Tensor,
    p: Tensor,
    state1: Tensor,
    state2: Tensor | None,
    beta1: float,
    beta2: float,
    beta3: float,
    alpha: float,
    eps: float,
    step: int,
    lr: float,
    qmap1: Tensor,
    qmap2: Tensor | None,
    absmax1: Tensor,
    absmax2: Tensor | None,
    weight_decay: float = 0.0,
    gnorm_scale: float = 1.0,
    skip_zeros: bool = False,
) -> None:
    """Take one optimizer step in place, with 8-bit state that the caller keeps.

    Value `i` of a moment is `qmap[state[i]] * absmax[i // 256]`. Reading the codebooks waits for
    the GPU, and any but the dynamic ones run on the slow reference backend. The other arguments are
    those of `optimizer_update_32bit`.

    Args:
        state1: The uint8 codes of the first state tensor.
        state2: Those of the second moment, or None if the rule has none.
        qmap1: The codebook of `state1`: 256 float32 values, as from `create_dynamic_map`.
        qmap2: The codebook of `state2`, or None.
        absmax1: The float32 scale of each block of `state1`.
        absmax2: Those of `state2`, or None.

    Raises:
        ValueError: As in `optimizer_update_32bit`, and for `"lamb"` and `"lars"`.
    """
    if optimizer_name in ("lamb", "lars"):
        raise ValueError(f"{optimizer_name} needs a max_unorm; use the class in kbit.optim")
    rule = _rule(optimizer_name, step, beta1, beta2, beta3, alpha, eps)
    rule = rules.with_step_size(rule, lr, weight_decay, optimizer_name in _DECOUPLED, gnorm_scale)
    _check(p, g, skip_zeros)
    state = _moments("state", rule, state1, state2, torch.uint8, p.numel(), p)
    state += _moments("absmax", rule, absmax1, absmax2, torch.float32, scale_count(p), p)
    codes = [_code("qmap1", qmap1, rule.name == "rmsprop", p)] * max(1, len(rule.keep) - 1)
    if len(rule.keep) > 1:
        codes.append(_code("qmap2", qmap2, True, p))
    if p.numel():
        update.step(rule, tuple(codes), update.alone(p, g, state), step, update.Modifiers())


def _rule(
    name: str, step: int, beta1: float, beta2: float, beta3: float, alpha: float, eps: float
) -> Rule:
    if name not in _NAMES:
        raise ValueError(f"unknown optimizer {name!r}; choose from {', '.join(_NAMES)}")
    if step < 1 or not all(0 <= beta < 1 for beta in (beta1, beta2, beta3)):
        raise ValueError("step counts from 1, and each beta is from 0 to below 1")
    if name in ("adam", "lamb"):
        return rules.adam(step, beta1, beta2, eps)
    if name == "ademamix":
        return rules.ademamix(step, beta1, beta2, beta3, alpha, eps)
    if name == "lion":
        return rules.lion(beta1, beta2)
    if name in ("momentum", "lars"):  # there is a buffer even if beta1 is 0
        return rules.sgd(step, 1.0)._replace(keep=(beta1,))
    return rules.rmsprop(beta1, eps) if name == "rmsprop" else rules.adagrad(step, eps)


def _check(p: Tensor, g: Tensor, skip_zeros: bool) -> None:
    if skip_zeros:
        raise ValueError("skip_zeros is not supported: a zero gradient steps like any other")
    update.check_operands(p, g)


def _checked(name: str, tensor: Tensor | None, dtype: torch.dtype, size: int, p: Tensor) -> Tensor:
    if type(tensor) is not Tensor or not tensor.is_contiguous():
        raise ValueError(f"{name} must be a plain, contiguous tensor")
    found = tensor.numel(), tensor.dtype, tensor.device
    if found != (wanted := (size, dtype, p.device)):
        template = "{} values of {} on {}"
        raise ValueError(f"{name} has {template.format(*found)}, not {template.format(*wanted)}")
    return tensor


def _moments(
    prefix: str,
    rule: Rule,
    first: Tensor | None,
    second: Tensor | None,
    dtype: torch.dtype,
    size: int,
    p: Tensor,
) -> list[Tensor]:
    rows = max(1, len(rule.keep) - 1)
    parts = [_checked(f"{prefix}1", first, dtype, rows * size, p)]
    if len(rule.keep) > 1:
        parts.append(_checked(f"{prefix}2", second, dtype, size, p))
    return parts


def _code(name: str, table: Tensor | None, divisor: bool, p: Tensor) -> MomentCode:
    values = _checked(name, table, torch.float32, 256, p).view(-1).cpu()
    if not values.isfinite().all() or not (divisor or values.min() < 0):
        raise ValueError(f"{name} must be finite{'' if divisor else ', with negative values'}")
    return MomentCode(tuple(values.tolist()), divisor)
