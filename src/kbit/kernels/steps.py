"""The steps of a decoder's fused blocks. Each reads and writes matrices that are allocated already.

All activations of a step have one dtype and a row for each token. Rows may be strided where a field
says so, and are otherwise contiguous.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kbit.formats.tensor import TensorSpec
from kbit.kernels.memory import address_of

NO_WINDOW = 2**40
HIGHEST_MERGED_RANK = 128  # for `Merge` and `AdapterGradient`, whose kernels keep whole ranks


class Norm(NamedTuple):
    """RMSNorm: `x / sqrt(mean(x^2) + eps) * (weight + offset)`."""

    weight: Tensor
    eps: float
    offset: float


class Matrix(NamedTuple):
    """A packed weight as the parts that `assemble` takes, or without a spec a float one."""

    spec: TensorSpec | None
    parts: Sequence[Tensor]
    bias: Tensor | None

    @property
    def shape(self) -> Sequence[int]:
        return self.spec.shape if self.spec else self.parts[0].shape


class Slots:
    """Where attention finds its KV cache. Kernels read that from `table`, so a graph outlives it.

    Attributes:
        length: The number of tokens before the new one.
        mask: (rows, at least `length`) bools, false for padding.
        layers: For each, its keys and values of shape (rows, heads, capacity, head size); the token
            that their first slot holds; and how many tokens attention sees, the new one included.
        table: In its first row, the length, the mask's address and its row stride. In the others,
            a layer's two addresses, its capacity, its first token and its window.
        is_long: A hint for tuning: the cache will have thousands of tokens.
    """

    def __init__(self, count: int, device: torch.device, is_long: bool = False) -> None:
        self.is_long = is_long
        self.table = torch.zeros(1 + count, 6, dtype=torch.int64, device=device)
        self._length = self.table[0, :1]
        self.clear()

    def clear(self) -> None:
        self.length, self.mask = 0, torch.empty(0, dtype=torch.bool)
        self.layers: list[tuple[Tensor, Tensor, int, int]] = []

    def publish(self) -> None:
        """Bring the table up to date with the attributes."""
        rows = [[self.length, address_of(self.mask), self.mask.stride(0), 0, 0, 0]]
        for keys, values, first, window in self.layers:
            rows.append([address_of(keys), address_of(values), keys.shape[2], first, window, 0])
        self.table.copy_(torch.tensor(rows, device="cpu"))

    def advance(self) -> None:
        self.length += 1
        self._length.add_(1)


class AddNorm(NamedTuple):
    """`x += factor * delta_norm(delta)`, as far as those are given, and then `out = norm(x)`."""

    x: Tensor
    norm: Norm
    out: Tensor
    delta: Tensor | None = None
    delta_norm: Norm | None = None
    factor: float = 1.0


class Project(NamedTuple):
    """`out = x @ weight.T + bias` for each matrix. `in_int8` is as `kbit.int8_activations`.

    `following` is a hint: a weight that is read next, whose start may be drawn into the cache.
    """

    x: Tensor
    matrices: Sequence[Matrix]
    outs: Sequence[Tensor]
    in_int8: bool = False
    following: Tensor | None = None


class RoundToFp8(NamedTuple):
    """`out` is `x` in E4M3, with a scale for each row."""

    x: Tensor
    out: Tensor


class Reorder(NamedTuple):
    """`out = x[:, columns]`, with int32 indices."""

    x: Tensor
    columns: Tensor
    out: Tensor


class Adapt(NamedTuple):
    """LoRA: `out += factor * x @ down.T @ up.T`. The two matrices may have another dtype.

    With `ids`, as in `Experts`, they are stacks with any strides.
    """

    x: Tensor
    down: Tensor
    up: Tensor
    factor: float
    out: Tensor
    ids: Tensor | None = None


class Gate(NamedTuple):
    """`out = x * sigmoid(a * x + b * x^3) * (up + shift)`, for `curve = (a, b)`.

    First `x` is cut off at `limit`, and so is the magnitude of `up`. Their rows may be strided, and
    the two may take turns by columns.
    """

    x: Tensor
    up: Tensor
    curve: tuple[float, float]
    out: Tensor
    limit: float = math.inf
    shift: float = 0.0


class Routing(NamedTuple):
    """How a router's logits choose `top_k` experts, and weigh them.

    An expert's score is its softmax or its sigmoid. If only some groups are kept, they are those
    whose two best scores have the largest sum. A weight is the score, over the sum of the chosen
    ones if `normalized`, times `factor`.
    """

    top_k: int
    by_sigmoid: bool = False
    normalized: bool = True
    factor: float = 1.0
    groups: int = 1
    kept_groups: int = 1


class Route(NamedTuple):
    """Each row's experts, as int64 `ids`, and their float32 weights, as `out`.

    The router's `weight` and `bias` may have another dtype than `x`. A float32 `correction` is
    added to the scores for the choice alone.
    """

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    correction: Tensor | None
    how: Routing
    ids: Tensor
    out: Tensor


class Experts(NamedTuple):
    """`out[p] = x[p // k] @ weight[ids[p]].T + bias[ids[p]]`, where each row of `x` has `k` ids.

    A packed weight has all experts' rows in turn, and a float one is 3-D with any strides. An id
    that names none of the `experts` gives zeros.
    """

    x: Tensor
    ids: Tensor
    matrix: Matrix
    experts: int
    out: Tensor
    in_int8: bool = False


class Combine(NamedTuple):
    """The weighted sum of each token's rows of `x`, plus `shared * sigmoid(shared_gate)`."""

    x: Tensor
    weights: Tensor
    shared: Tensor | None
    shared_gate: Tensor | None
    out: Tensor


class Attend(NamedTuple):
    """One new token's attention. `x`, the queries, and `k` and `v` may be strided.

    Queries and keys are normed by head and rotated, and the new key and value go into the cache.
    `rotary` is (rows, 2, size): the cosines and sines for the first `size` values of each head.
    Unless `softcap` is 0, a score `s` becomes `softcap * tanh(s / softcap)`. `sinks` has one more
    score for each head, which takes its share of the softmax and has no value.
    """

    x: Tensor
    k: Tensor
    v: Tensor
    q_norm: Norm | None
    k_norm: Norm | None
    rotary: Tensor | None
    head_size: int
    scale: float
    softcap: float
    slots: Slots
    layer: int
    out: Tensor
    sinks: Tensor | None = None


class Prefill(NamedTuple):
    """Causal attention of whole sequences, in float32.

    `x`, the queries, and `k` and `v` are (batch, heads, tokens, head size), and may be strided but
    for the last. Several query heads may share a key head. In `out`, tokens come before heads.
    """

    x: Tensor
    k: Tensor
    v: Tensor
    scale: float
    out: Tensor


class Rotate(NamedTuple):
    """The rotary embedding of whole sequences; or with `backward`, its gradient.

    `x` is (batch, tokens, heads, head size), and may be strided but for the last. `turns` is
    (batch or 1, tokens, 2, size) in float32: the cosines and sines for a head's first values.
    """

    x: Tensor
    turns: Tensor
    backward: bool
    out: Tensor


class NormGradient(NamedTuple):
    """`out` is the gradient of `x`, given that of `norm(x)`."""

    x: Tensor
    norm: Norm
    grad: Tensor
    out: Tensor


class GateGradient(NamedTuple):
    """The gradients of a plain `Gate`'s inputs, given that of its result, and that result again.

    The rows of `x` and `up` may be strided, and those of their gradients in the same way. Any
    result may take the place of an input.
    """

    x: Tensor
    up: Tensor
    curve: tuple[float, float]
    grad: Tensor
    x_grad: Tensor
    up_grad: Tensor
    out: Tensor


class Merge(NamedTuple):
    """`x` becomes a part of `weight + factor * up @ down`, from the row and column in `corner` on.

    The weight is packed, and the sum is rounded once. That column and the width of `x` are
    multiples of 32. A weight midway between two floats is rounded first, or the least update would
    move it by half a step. With 16-bit scales, one in eight can be.
    """

    x: Tensor
    matrix: Matrix
    corner: tuple[int, int]
    down: Tensor | None = None
    up: Tensor | None = None
    factor: float = 1.0


class AdapterGradient(NamedTuple):
    """What a part of a matmul, as in `Merge`, adds to the float32 gradients of `down` and `up`.

    `x` is that part's input and `grad` the gradient of its output. Their rows may be strided.
    """

    x: Tensor
    grad: Tensor
    corner: tuple[int, int]
    down: Tensor
    up: Tensor
    factor: float
    down_grad: Tensor
    up_grad: Tensor


class CrossEntropy(NamedTuple):
    """`out` is each row's float32 loss, and `x_grad` is `scale` times its gradient.

    Both are zero for the `ignored` label, and NaN for another that is no column of `x`.
    """

    x: Tensor
    labels: Tensor
    ignored: int
    scale: float
    x_grad: Tensor | None
    out: Tensor


TrainingStep = Rotate | NormGradient | GateGradient
Step = (
    AddNorm
    | Project
    | RoundToFp8
    | Reorder
    | Adapt
    | Gate
    | Attend
    | Prefill
    | Route
    | Experts
    | Combine
    | TrainingStep
    | Merge
    | AdapterGradient
    | CrossEntropy
)
Run = Callable[[], object]
"""A planned step. It may hold only addresses, so the step's tensors must outlive it."""
