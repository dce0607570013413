"""From an optimizer's hyperparameters and step count to the `Rule` that kernels run."""

import math

from kbit.kernels.update_args import Rule


def sgd(step: int, momentum: float, dampening: float = 0.0, nesterov: bool = False) -> Rule:
    """As in `torch.optim.SGD`, the first gradient is not dampened."""
    if not momentum:
        return Rule("sgd", (), ())
    gain = 1.0 if step == 1 else 1 - dampening
    return Rule("sgd", (momentum,), (gain,), (momentum, 1.0) if nesterov else (1.0, 0.0))


def averaged_momentum(momentum: float, nesterov: bool) -> Rule:
    mix = (momentum, 1 - momentum) if nesterov else (1.0, 0.0)
    return Rule("sgd", (momentum,), (1 - momentum,), mix)


def lion(beta1: float, beta2: float) -> Rule:
    return Rule("lion", (beta2,), (1 - beta2,), (beta1, 1 - beta1))


def adam(
    step: int,
    beta1: float,
    beta2: float,
    eps: float,
    amsgrad: bool = False,
    bias_correction: bool = True,
) -> Rule:
    mix = _bias_corrections(step, beta1, beta2) if bias_correction else (1.0, 1.0)
    maximum = (1.0,) * amsgrad
    return Rule("adam", (beta1, beta2, *maximum), (1 - beta1, 1 - beta2, *maximum), mix, eps)


def ademamix(
    step: int,
    beta1: float,
    beta2: float,
    beta3: float,
    alpha: float,
    eps: float,
    t_alpha: int | None = None,
    t_beta3: int | None = None,
) -> Rule:
    """Over their warm-ups, alpha grows linearly from 0, and beta3's half-life from beta1's."""
    if t_alpha and step < t_alpha:
        alpha *= step / t_alpha
    if t_beta3 and step < t_beta3 and beta3 > beta1:
        first, last = (1 / math.log(beta) if beta else 0 for beta in (beta1, beta3))
        beta3 = math.exp(1 / (first + (last - first) * step / t_beta3))
    keep, mix = (beta1, beta3, beta2), (*_bias_corrections(step, beta1, beta2), alpha)
    return Rule("ademamix", keep, tuple(1 - beta for beta in keep), mix, eps)


def rmsprop(alpha: float, eps: float, momentum: float = 0.0, centered: bool = False) -> Rule:
    keep, gain = [alpha], [1 - alpha]
    if centered:
        keep, gain = [alpha, alpha], [alpha * (1 - alpha), 1 - alpha]
    if momentum:
        keep, gain = [*keep, momentum], [*gain, 1.0]
    return Rule("centered_rmsprop" if centered else "rmsprop", tuple(keep), tuple(gain), eps=eps)


def adagrad(step: int, eps: float, lr_decay: float = 0.0) -> Rule:
    return Rule("rmsprop", (1.0,), (1.0,), eps=eps, lr=1 / (1 + (step - 1) * lr_decay))


def with_step_size(
    rule: Rule, lr: float, weight_decay: float, decoupled: bool, gradient_scale: float = 1.0
) -> Rule:
    l2, decay = (0.0, weight_decay) if decoupled else (weight_decay, 0.0)
    return rule._replace(lr=rule.lr * lr, gradient_scale=gradient_scale, l2=l2, decay=decay)


def _bias_corrections(step: int, beta1: float, beta2: float) -> tuple[float, float]:
    return 1 / (1 - beta1**step), 1 / math.sqrt(1 - beta2**step)
