"""The update rules. Each maps a gradient and the moments to a direction and the new moments.

No operation is fused, so that tuned kernels can compute the moments bit for bit.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from kbit.kernels.update_args import Rule

_Result = tuple[Tensor, list[Tensor]]


def _average(rule: Rule, moments: Sequence[Tensor], index: int, input: Tensor) -> Tensor:
    return moments[index] * rule.keep[index] + input * rule.gain[index]


def _sgd(rule: Rule, g: Tensor, moments: Sequence[Tensor]) -> _Result:
    if not moments:
        return g, []
    momentum = _average(rule, moments, 0, g)
    return momentum * rule.mix[0] + g * rule.mix[1], [momentum]


def _lion(rule: Rule, g: Tensor, moments: Sequence[Tensor]) -> _Result:
    blend = moments[0] * rule.mix[0] + g * rule.mix[1]
    return blend.sign().where(blend == blend, blend), [_average(rule, moments, 0, g)]


def _adam(rule: Rule, g: Tensor, moments: Sequence[Tensor]) -> _Result:
    new = [_average(rule, moments, 0, g), _average(rule, moments, 1, g * g)]
    if len(moments) == 3:  # AMSGrad
        new.append(moments[2].maximum(new[1]))
    return new[0] * rule.mix[0] / (new[-1].sqrt() * rule.mix[1] + rule.eps), new


def _ademamix(rule: Rule, g: Tensor, moments: Sequence[Tensor]) -> _Result:
    fast, slow, square = (_average(rule, moments, *pair) for pair in enumerate((g, g, g * g)))
    blend = fast * rule.mix[0] + slow * rule.mix[2]
    return blend / (square.sqrt() * rule.mix[1] + rule.eps), [fast, slow, square]


def _rmsprop(rule: Rule, g: Tensor, moments: Sequence[Tensor]) -> _Result:
    if rule.name == "rmsprop":
        new = [_average(rule, moments, 0, g * g)]
    else:  # the variance itself: a difference of two rounded averages could be negative
        new = [_average(rule, moments, 0, (g - moments[1]).square()), _average(rule, moments, 1, g)]
    direction = g / (new[0].sqrt() + rule.eps)
    if len(moments) > len(new):
        direction = _average(rule, moments, len(new), direction)
        new.append(direction)
    return direction, new


BY_NAME: dict[str, Callable[[Rule, Tensor, Sequence[Tensor]], _Result]] = {
    "sgd": _sgd,
    "lion": _lion,
    "adam": _adam,
    "ademamix": _ademamix,
    "rmsprop": _rmsprop,
    "centered_rmsprop": _rmsprop,
}
