"""The update rules of reference/rules.py. `c` is `Rule.numbers()`."""

import triton
import triton.language as tl


@triton.jit
def _average(c: tl.tensor, INDEX: tl.constexpr, moment: tl.tensor, input: tl.tensor) -> tl.tensor:
    return moment * c[5 + INDEX] + input * c[8 + INDEX]


@triton.jit
def _root(x: tl.tensor) -> tl.tensor:
    """The fast root takes a subnormal for zero, which with no eps would make a step infinite."""
    return tl.sqrt(tl.maximum(x, 2.0**-126, tl.PropagateNan.ALL))


@triton.jit
def _over(x: tl.tensor, positive: tl.tensor) -> tl.tensor:
    """A division spends twice the instructions, on divisors near the ends of the range."""
    inverse_root = tl.rsqrt(tl.maximum(positive, 2.0**-126, tl.PropagateNan.ALL))
    return x * (inverse_root * inverse_root)


@triton.jit
def apply_rule(
    c: tl.tensor,
    g: tl.tensor,
    m0: tl.tensor,
    m1: tl.tensor,
    m2: tl.tensor,
    RULE: tl.constexpr,
    MOMENTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The direction and the new moments. Those beyond `MOMENTS` are placeholders."""
    eps, mix0, mix1, mix2 = c[4], c[11], c[12], c[13]
    direction = g
    if RULE == "sgd":
        if MOMENTS:
            m0 = _average(c, 0, m0, g)
            direction = m0 * mix0 + g * mix1
    elif RULE == "lion":
        blend = m0 * mix0 + g * mix1
        direction = tl.where(blend > 0, 1.0, tl.where(blend < 0, -1.0, blend))
        m0 = _average(c, 0, m0, g)
    elif RULE == "adam":
        m0, m1 = _average(c, 0, m0, g), _average(c, 1, m1, g * g)
        m2 = tl.maximum(m2, m1, tl.PropagateNan.ALL) if MOMENTS == 3 else m1
        direction = _over(m0 * mix0, _root(m2) * mix1 + eps)
    elif RULE == "ademamix":
        m0, m1, m2 = _average(c, 0, m0, g), _average(c, 1, m1, g), _average(c, 2, m2, g * g)
        direction = _over(m0 * mix0 + m1 * mix2, _root(m2) * mix1 + eps)
    elif RULE == "rmsprop":
        m0 = _average(c, 0, m0, g * g)
        direction = g / (_root(m0) + eps)
        if MOMENTS == 2:
            m1 = _average(c, 1, m1, direction)
            direction = m1
    else:
        m0, m1 = _average(c, 0, m0, (g - m1) * (g - m1)), _average(c, 1, m1, g)
        direction = g / (_root(m0) + eps)
        if MOMENTS == 3:
            m2 = _average(c, 2, m2, direction)
            direction = m2
    return direction, m0, m1, m2
