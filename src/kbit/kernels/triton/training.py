"""The rotary embedding of sequences, the loss, and the gradients of the norm and the activation."""

import triton
import triton.language as tl

from kbit.formats.blocks import ceil_div
from kbit.kernels.steps import CrossEntropy, GateGradient, NormGradient, Rotate
from kbit.kernels.triton.launcher import launch, tile_for
from kbit.kernels.triton.rows import norm_fields

_TILE, _LOGITS_AT_ONCE = 1024, 8192


# Each new length of a sequence would otherwise risk a compilation.
@triton.jit(do_not_specialize=["tokens", "table_rows"])
def rotate_kernel(
    x: tl.tensor,
    turns: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    table_rows: tl.tensor,
    batch_stride: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    BACKWARD: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    HALF_TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE)).to(tl.int64)[:, None]
    i = tl.arange(0, HALF_TILE)[None, :]
    x += row // tokens * batch_stride + row % tokens * token_stride + head * head_stride + i
    out += (row * HEADS + head) * SIZE + i
    turns += row % table_rows * 4 * HALF + i
    inside = (head < HEADS) & (i < HALF)
    low, high = tl.load(x, inside).to(tl.float32), tl.load(x + HALF, inside).to(tl.float32)
    low_sin, high_sin = tl.load(turns + 2 * HALF, i < HALF), tl.load(turns + 3 * HALF, i < HALF)
    if BACKWARD:
        low_sin, high_sin = -high_sin, -low_sin
    tl.store(out, low * tl.load(turns, i < HALF) - high * low_sin, inside)
    tl.store(out + HALF, high * tl.load(turns + HALF, i < HALF) + low * high_sin, inside)
    for first in range(2 * HALF, SIZE, HALF_TILE):
        rest = (head < HEADS) & (first + i < SIZE)
        tl.store(out + first, tl.load(x + first, rest), rest)


def rotate(step: Rotate) -> None:
    (batch, tokens, heads, size), half = step.x.shape, step.turns.shape[3] // 2
    half_tile = tile_for(half)
    head_tile = min(tile_for(heads), ceil_div(_TILE, half_tile))
    launch(
        rotate_kernel,
        (batch * tokens, ceil_div(heads, head_tile)),
        [step.x, step.turns, step.out],
        *(tokens, step.turns.shape[0] * tokens, *step.x.stride()[:3]),
        HEADS=heads,
        SIZE=size,
        HALF=half,
        BACKWARD=step.backward,
        HEAD_TILE=head_tile,
        HALF_TILE=half_tile,
    )


@triton.jit
def norm_gradient_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    i = tl.arange(0, TILE)
    at = tl.program_id(0).to(tl.int64) * WIDTH + i
    row = tl.load(x + at, i < WIDTH, other=0).to(tl.float32)
    gain = tl.load(weight + i, i < WIDTH, other=0).to(tl.float32) + offset
    given = tl.load(grad + at, i < WIDTH, other=0).to(tl.float32) * gain
    inverse = tl.rsqrt(tl.sum(row * row) / WIDTH + eps)
    along = inverse * inverse * (tl.sum(row * given) / WIDTH)
    tl.store(out + at, (given - row * along) * inverse, i < WIDTH)


def norm_gradient(step: NormGradient) -> None:
    rows, width = step.x.shape
    tile = tile_for(width)
    launch(
        norm_gradient_kernel,
        (rows,),
        [step.x, step.norm.weight, step.grad, step.out],
        *norm_fields(step.norm),
        WIDTH=width,
        TILE=tile,
        num_warps=min(max(tile // 512, 1), 16),
    )


@triton.jit
def gate_gradient_kernel(
    x: tl.tensor,
    up: tl.tensor,
    grad: tl.tensor,
    x_grad: tl.tensor,
    up_grad: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    up_stride: tl.tensor,
    grads_stride: tl.tensor,
    width: tl.tensor,
    linear: tl.tensor,
    cubic: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    tiles = tl.cdiv(width, TILE)
    row = (tl.program_id(0) // tiles).to(tl.int64)
    i = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    at, inside = row * width + i, i < width
    gate = tl.load(x + row * x_stride + i, inside).to(tl.float32)
    other = tl.load(up + row * up_stride + i, inside).to(tl.float32)
    given = tl.load(grad + at, inside).to(tl.float32)
    bend = cubic * gate * gate
    share = tl.sigmoid(gate * (linear + bend))
    active = gate * share
    slope = share + active * (1 - share) * (linear + 3 * bend)
    tl.store(out + at, active * other, inside)
    tl.store(up_grad + row * grads_stride + i, active * given, inside)
    tl.store(x_grad + row * grads_stride + i, slope * other * given, inside)


def gate_gradient(step: GateGradient) -> None:
    rows, width = step.x.shape
    launch(
        gate_gradient_kernel,
        (rows * ceil_div(width, _TILE),),
        [step.x, step.up, step.grad, step.x_grad, step.up_grad, step.out],
        *(step.x.stride(0), step.up.stride(0), step.x_grad.stride(0), width, *step.curve),
        TILE=_TILE,
    )


@triton.jit(do_not_specialize=["ignored"])
def cross_entropy_kernel(
    x: tl.tensor,
    labels: tl.tensor,
    x_grad: tl.tensor,
    out: tl.tensor,
    ignored: tl.tensor,
    scale: tl.tensor,
    CLASSES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    x += row * CLASSES
    label, largest, total = tl.load(labels + row), -3e38, 0.0
    for first in range(0, CLASSES, TILE):
        i = first + tl.arange(0, TILE)
        logits = tl.load(x + i, i < CLASSES, other=float("-inf")).to(tl.float32)
        before, largest = largest, tl.maximum(largest, tl.max(logits))
        total = total * tl.exp(before - largest) + tl.sum(tl.exp(logits - largest))
    is_class = (label >= 0) & (label < CLASSES)
    own = tl.load(x + label, is_class, other=float("nan")).to(tl.float32)
    tl.store(out + row, tl.where(label == ignored, 0.0, largest - own + tl.log(total)))
    if x_grad is not None:
        share = tl.where(label == ignored, 0.0, tl.where(is_class, scale, float("nan")))
        for first in range(0, CLASSES, TILE):
            i = first + tl.arange(0, TILE)
            chances = tl.exp(tl.load(x + i, i < CLASSES).to(tl.float32) - largest) / total
            grad = tl.where(i == label, chances - 1, chances) * share
            tl.store(x_grad + row * CLASSES + i, grad, i < CLASSES)


def cross_entropy(step: CrossEntropy) -> None:
    rows, classes = step.x.shape
    launch(
        cross_entropy_kernel,
        (rows,),
        [step.x, step.labels, step.x_grad, step.out],
        *(step.ignored, float(step.scale)),
        CLASSES=classes,
        TILE=min(tile_for(classes), _LOGITS_AT_ONCE),
        num_warps=8,
    )
