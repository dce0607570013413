"""All of a decoder's blocks for one new token: one call into C++, or one CUDA graph."""

import functools
import itertools
import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from kbit.formats.tensor import TensorSpec, assemble, in_stored_order, spec_of
from kbit.fused.blocks import BlockWeights, Buffers, Traits, Workspace, block_steps
from kbit.fused.weights import Weights
from kbit.kernels import backends, dispatch
from kbit.kernels.steps import (
    Adapt,
    AddNorm,
    Attend,
    Matrix,
    Norm,
    Project,
    Reorder,
    RoundToFp8,
    Run,
    Slots,
    Step,
)

CAPTURING = threading.Lock()
"""While a thread captures a graph, PyTorch lets no other draw random numbers on the GPU."""


class Blueprint(NamedTuple):
    """All that a stack depends on. It is read from the model anew for each generation."""

    blocks: Sequence[BlockWeights]
    norm: Norm
    rows: int
    rotary_sizes: tuple[int, ...]
    in_int8: bool
    is_long: bool = False


def _key(value: Any) -> Hashable:
    """A graph knows tensors by their addresses alone, and so sees any change of their values."""
    if isinstance(value, (tuple, list)):
        return value if isinstance(value, (Traits, TensorSpec)) else tuple(map(_key, value))
    return (value.data_ptr(), value.shape, value.dtype) if isinstance(value, Tensor) else value


def key_of(blueprint: Blueprint) -> Hashable:
    device = blueprint.norm.weight.device
    place = torch.cuda.current_stream(device) if device.type == "cuda" else device
    return _key(blueprint), place, backends.forced()


def _is_ordered(layer: Weights) -> bool:
    """With GPTQ's activation order, its input must first be put in the stored order."""
    return bool(layer.matrix.spec and layer.matrix.spec.format._parts.ordered)


def _launches(layers: Sequence[Weights]) -> Iterable[list[int]]:
    """The places of the layers that have one format and take their input alike."""
    groups: dict[Hashable, list[int]] = {}
    for place, layer in enumerate(layers):
        format = layer.matrix.spec and layer.matrix.spec.format
        groups.setdefault(place if _is_ordered(layer) else (format, layer.in_fp8), []).append(place)
    return groups.values()


def _with_hints(steps: list[Step]) -> list[Step]:
    """Attention over a short cache leaves the memory idle for longer than one weight takes."""
    places = [at for at, step in enumerate(steps) if isinstance(step, Project)]
    for at, later in itertools.pairwise(places):
        own, following = cast(list[Project], [steps[at], steps[later]])
        if isinstance(steps[at - 1], Attend):
            steps[at] = own._replace(following=following.matrices[0].parts[0])
    return steps


class Stack:
    """Fill `hidden`, `rotaries` and `slots`, and `run` gives the final norm's output."""

    def __init__(self, blueprint: Blueprint) -> None:
        like, rows = blueprint.norm.weight, blueprint.rows
        self.hidden = like.new_zeros(rows, len(like))
        self._buffer = Buffers(self.hidden)
        self.rotaries = [like.new_zeros(rows, 2, size) for size in blueprint.rotary_sizes]
        self.slots = Slots(len(blueprint.blocks), like.device, blueprint.is_long)
        self._steps = _with_hints([*self._all_steps(blueprint)])
        self._runs: list[Run] = dispatch.plan_steps(self._steps)
        self._awaits_capture = like.is_cuda and dispatch.can_capture(self._steps)
        self.can_be_kept = False
        """Whether it holds no weight, and so would keep none alive."""
        if all(hasattr(run, "joined") for run in self._runs):  # these know only addresses
            self._steps, self.can_be_kept = [], True

    def _all_steps(self, blueprint: Blueprint) -> Iterator[Step]:
        def project(x: Tensor, layers: Sequence[Weights], outs: Sequence[Tensor]) -> Iterator[Step]:
            for own in _launches(layers):
                matrices, given = [layers[i].matrix for i in own], x
                if layers[own[0]].in_fp8:
                    yield RoundToFp8(x, given := self._buffer("rounded", x.shape[1]))
                if _is_ordered(layers[own[0]]):
                    (spec, parts, bias), ordered = matrices[0], self._buffer("ordered", x.shape[1])
                    stored = in_stored_order(assemble(cast(TensorSpec, spec), parts, x.dtype))
                    yield Reorder(given, parts[-1], ordered)
                    matrices, given = [Matrix(spec_of(stored), parts[:-1], bias)], ordered
                yield Project(given, matrices, [outs[i] for i in own], blueprint.in_int8)
            for layer, out in zip(layers, outs, strict=True):
                yield from (Adapt(x, *adapter, out) for adapter in layer.adapters)

        shared = self.hidden, self._buffer, self.rotaries, self.slots
        space = Workspace(*shared, project, blueprint.in_int8)
        firsts: list[Any] = [*(block.norms[0] for block in blueprint.blocks), blueprint.norm]
        yield AddNorm(self.hidden, firsts[0], self._buffer("normed", self.hidden.shape[1]))
        for index, block in enumerate(blueprint.blocks):
            yield from block_steps(space, index, block, firsts[index + 1])

    def run(self) -> Tensor:
        for run in self._runs:
            run()
        # The first run has compiled the kernels, which a capture could not.
        if self._awaits_capture:
            self._capture()
            self._awaits_capture = False
        self.slots.advance()
        return self._buffer("normed", self.hidden.shape[1])

    def _capture(self) -> None:
        if not dispatch.can_capture(self._steps):  # a kernel failed in the first run
            return
        graph, device = torch.cuda.CUDAGraph(), self.hidden.device
        side = _side_stream(torch.cuda.current_stream(device))
        with CAPTURING, torch.cuda.device(device), torch.cuda.stream(side):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                for run in self._runs:
                    run()
            finally:
                graph.capture_end()
        if not dispatch.can_capture(self._steps):  # or in the capture
            return
        self._runs, self._steps, self.can_be_kept = [graph.replay], [], True


@functools.cache
def _side_stream(replaying: torch.cuda.Stream) -> torch.cuda.Stream:
    """cuBLAS has a workspace for each stream. Graphs that take turns on one can share it."""
    return torch.cuda.Stream(replaying.device)
