"""The steps of fused blocks, as the records that csrc/steps.h runs in one call."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from kbit.kernels.interface import KERNEL_TYPES
from kbit.kernels.memory import address_of
from kbit.kernels.steps import (
    Adapt,
    AddNorm,
    Attend,
    Combine,
    Gate,
    GateGradient,
    Matrix,
    Norm,
    NormGradient,
    Prefill,
    Route,
    TrainingStep,
)

# StepKind of api.h
_ADD_NORM, _GATE, _ATTEND, _ADAPT, _DENSE, PACKED, PACKED_IN_INT8 = range(7)
_ROUTE, GROUPED, _COMBINE, _ROTATE, _NORM_GRADIENT, _GATE_GRADIENT, _PREFILL = range(7, 14)


@dataclass(frozen=True)
class Program:
    run: Callable[[bytes], None]
    records: bytes

    def __call__(self) -> None:
        self.run(self.records + bytes(16))  # a size of 0 ends it

    @classmethod
    def joined(cls, programs: Sequence["Program"]) -> "Program":
        return cls(programs[0].run, b"".join(program.records for program in programs))


def record(kind: int, args: bytes) -> bytes:
    return struct.pack("2q", kind, len(args)) + args


def _at(*tensors: Tensor | None) -> bytes:
    addresses = (0 if tensor is None else address_of(tensor) for tensor in tensors)
    return struct.pack(f"{len(tensors)}Q", *addresses)


def _sizes(*sizes: int, like: Tensor) -> bytes:
    return struct.pack(f"{len(sizes) + 1}q", *sizes, KERNEL_TYPES.index(like.dtype))


def _norm(norm: Norm | None) -> bytes:
    return _at(norm.weight) + struct.pack("2f", norm.eps, norm.offset) if norm else bytes(16)


def dense_record(x: Tensor, matrix: Matrix, out: Tensor) -> bytes:
    sizes = _sizes(len(x), *matrix.shape, like=x)
    return record(_DENSE, _at(x, matrix.parts[0], matrix.bias, out) + sizes)


def prefill_record(step: Prefill) -> bytes:
    heads = b"".join(_at(each) + struct.pack("3q", *each.stride()[:3]) for each in step[:3])
    sizes = struct.pack("5qd", *step.x.shape, step.k.shape[1], step.scale)
    return record(_PREFILL, heads + _at(step.out) + sizes)


def training_record(step: TrainingStep) -> bytes:
    x = step.x
    if isinstance(step, NormGradient):
        args = _at(x, step.grad, step.out) + _norm(step.norm)
        return record(_NORM_GRADIENT, args + _sizes(*x.shape, like=x))
    if isinstance(step, GateGradient):
        args = _at(x, step.up, step.grad, step.x_grad, step.up_grad, step.out)
        args += _sizes(*x.shape, x.stride(0), step.up.stride(0), like=x)
        return record(_GATE_GRADIENT, args + struct.pack("2f", *step.curve))
    tables = step.turns.shape[0], step.turns.shape[3]
    sizes = _sizes(*x.shape, *x.stride()[:3], *tables, step.backward, like=x)
    return record(_ROTATE, _at(x, step.turns, step.out) + sizes)


def record_of(step: AddNorm | Gate | Attend | Adapt | Route | Combine) -> bytes:
    """Empty if the core has no such step."""
    x = step.x
    if isinstance(step, AddNorm):
        args = _at(x, step.delta, step.out) + _norm(step.norm) + _norm(step.delta_norm)
        return record(_ADD_NORM, args + _sizes(*x.shape, like=x) + struct.pack("d", step.factor))
    if isinstance(step, Gate):
        sizes = _sizes(*x.shape, x.stride(0), step.up.stride(0), x.stride(1), like=x)
        numbers = struct.pack("4f", *step.curve, step.limit, step.shift)
        return record(_GATE, _at(x, step.up, step.out) + sizes + numbers)
    if isinstance(step, Route):
        top_k, by_sigmoid, normalized, factor, *groups = step.how
        args = _at(x, step.weight, step.bias, step.correction, step.ids, step.out)
        args += _sizes(len(x), *step.weight.shape, top_k, by_sigmoid, normalized, *groups, like=x)
        return record(_ROUTE, args + _sizes(like=step.weight) + struct.pack("d", factor))
    if isinstance(step, Combine):
        return record(_COMBINE, _at(*step) + _sizes(*step.weights.shape, x.shape[1], like=x))
    if isinstance(step, Adapt):
        if step.ids is not None:
            return b""
        sizes = _sizes(*x.shape, *step.up.shape, like=x) + _sizes(like=step.up)
        args = _at(x, step.down, step.up, step.out) + sizes
        return record(_ADAPT, args + struct.pack("d", step.factor))
    table, size = step.slots.table, step.head_size
    args = _at(x, step.k, step.v, step.rotary, step.sinks, step.out, table, table[1 + step.layer])
    args += _norm(step.q_norm) + _norm(step.k_norm)
    heads = x.shape[1] // size, step.k.shape[1] // size
    turning = 0 if step.rotary is None else step.rotary.shape[2]
    strides = (each.stride(0) for each in (x, step.k, step.v))
    args += _sizes(len(x), *heads, size, turning, *strides, like=x)
    return record(_ATTEND, args + struct.pack("2f", step.scale, step.softcap))
