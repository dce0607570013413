"""The C++ core, built at install time from csrc/. Argument blocks follow csrc/api.h."""

import functools
import os
import struct
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.blocks import ceil_div
from kbit.formats.grid import Grid
from kbit.formats.levels import Levels
from kbit.formats.packing import packed_size
from kbit.formats.tensor import assemble, block_length
from kbit.kernels import interface
from kbit.kernels.cpu import library, steps
from kbit.kernels.cpu.weights import can_multiply, weight_args
from kbit.kernels.interface import (
    KERNEL_TYPES,
    STEP_KINDS,
    DequantizeKernel,
    GroupedKernel,
    Grouping,
    LinearKernel,
    Rounding,
    Scaling,
    Search,
    has_whole_runs,
)
from kbit.kernels.memory import address_of
from kbit.kernels.reference.int8 import outlier_product
from kbit.kernels.steps import (
    AdapterGradient,
    CrossEntropy,
    Experts,
    GateGradient,
    Matrix,
    Merge,
    Prefill,
    Project,
    Reorder,
    RoundToFp8,
    Run,
    Step,
    TrainingStep,
)
from kbit.kernels.update_args import RULES, Batch, Rule, code_tables, table_of, totals

OFFERS = {
    "quantize": (4, 8),
    **dict.fromkeys(
        ("plan_dequantize", "plan_linear", "plan_rounded_linear", "plan_grouped"),
        (1, 2, 3, 4, 8, "int8", "compact"),
    ),
    **dict.fromkeys(("quantize_rows", "int8_matmul", "fake_quantize", "best_scales"), ("int8",)),
    "plan_int8_activations": (4, "compact"),
    "plan_step": STEP_KINDS,
    "update": (8, 32),
}

_ROUNDED_PIECE = 2**15  # of a block, for one thread
_UPDATE_TILE = 4096  # values that one thread steps at a time
_MOST_DENSE_ROWS = 8  # with more, PyTorch multiplies a float weight faster
_NO_GRID = Grid(0, 0, scale=0)


@functools.cache
def _best() -> tuple[str, library.Kernels]:
    sets = library.INSTRUCTION_SETS
    # ATEN_CPU_CAPABILITY can lower PyTorch's.
    usual = "avx2" if torch.backends.cpu.get_cpu_capability() == "AVX2" else sets[0]
    if (limit := os.environ.get("KBIT_CPU_CAPABILITY") or usual) not in sets:
        raise ValueError(f"KBIT_CPU_CAPABILITY is {limit!r}; choose from {', '.join(sets)}")
    return next(
        item for item in library.available().items() if item[0] in sets[sets.index(limit) :]
    )


def load() -> str:
    return _best()[0]


def runs_on(device: torch.device) -> bool:
    return device.type == "cpu"


def _check(succeeded: bool) -> None:
    if not succeeded:
        raise MemoryError("kbit's CPU kernel could not get memory or threads")


def _addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else address_of(tensor) for tensor in tensors]


def quantize(
    values: Tensor, levels: Levels, block_size: int, scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    count, find_scales = len(values), scales is None
    codes = values.new_empty(packed_size(count, levels.bits), dtype=torch.uint8)
    if scales is None:
        scales = values.new_empty(ceil_div(count, block_size), dtype=torch.float32)
    buckets = levels.buckets if levels.is_sorted and levels.steps <= 1 else None
    searches = (levels.starts, buckets) if levels.bits == 8 else (None, None)
    addresses = _addresses(values, codes, scales, levels.boundaries, levels.codes, *searches)
    sizes = block_size, count, find_scales, KERNEL_TYPES.index(values.dtype)
    _check(_best()[1].quantize(struct.pack("7Q4q", *addresses, *sizes)))
    return codes, scales


def plan_dequantize(weight: QuantizedTensor, dtype: torch.dtype) -> DequantizeKernel:
    shape, (pack, sizes) = weight.shape, weight_args(weight, 1)
    sizes += struct.pack("2q", weight.numel(), KERNEL_TYPES.index(dtype))

    def kernel(parts: Sequence[Tensor]) -> Tensor:
        out = parts[0].new_empty(shape, dtype=dtype)
        _check(_best()[1].dequantize(pack(address_of(out), *map(address_of, parts)) + sizes))
        return out

    return kernel


def _grid_args(grid: Grid) -> bytes:
    return struct.pack("3fi", grid.lowest, grid.highest, grid.scale, grid.kind == "signs")


def plan_linear(x: Tensor, weight: QuantizedTensor) -> LinearKernel | None:
    return plan_rounded_linear(x, weight, _NO_GRID)


def plan_rounded_linear(x: Tensor, weight: QuantizedTensor, grid: Grid) -> LinearKernel | None:
    fuses = _fuses(x.numel() // weight.shape[1], x.dtype, weight)
    return _linear(_best()[1].linear, x, weight, grid) if fuses else None


def _fuses(rows: int, dtype: torch.dtype, weight: QuantizedTensor) -> bool:
    return can_multiply(weight) and not _dense_wins(rows, weight, dtype)


def _takes_int8(weight: QuantizedTensor) -> bool:
    is_plain = weight.format.bits == 4 and weight.zeros is None and has_whole_runs(weight)
    return is_plain and can_multiply(weight) and bool(_best()[1].int8_activation_linear)


def _lags_behind_pytorch() -> bool:
    """Whether that has other instructions, such as wider vectors or a matrix unit on Arm."""
    return not load().startswith(torch.backends.cpu.get_cpu_capability().lower())


def _dense_wins(rows: int, weight: QuantizedTensor, dtype: torch.dtype) -> bool:
    """Whether PyTorch multiplies enough faster than the core to pay for dequantizing."""
    unit = interface.BFLOAT16_UNIT if dtype == torch.bfloat16 else None
    if unit == "amx_bf16" or _lags_behind_pytorch():
        return rows > 32
    # As `suits_pairs`. Otherwise the core multiplies in float32, at half of PyTorch's rate.
    in_pairs = load() == "avx512" and weight.format.bits <= 4 and block_length(weight) % 32 == 0
    return bool(unit) and not in_pairs and rows > min(max(weight.shape[1] // 4, 32), 512)


def plan_int8_activations(x: Tensor, weight: QuantizedTensor) -> LinearKernel | None:
    linear = _best()[1].int8_activation_linear
    return _linear(linear, x, weight, _NO_GRID) if linear else None


def _linear(
    linear: Callable[[bytes], bool], x: Tensor, weight: QuantizedTensor, grid: Grid
) -> LinearKernel:
    (pack, sizes), out_shape = _linear_args(x, weight, grid), (*x.shape[:-1], weight.shape[0])

    def kernel(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        y = x.new_empty(*out_shape)  # parsed faster than a tuple
        bias_at = 0 if bias is None else address_of(bias)
        _check(linear(pack(address_of(x), bias_at, address_of(y), *map(address_of, parts)) + sizes))
        return y

    return kernel


def _linear_args(
    x: Tensor, weight: QuantizedTensor, grid: Grid
) -> tuple[Callable[..., bytes], bytes]:
    (pack, sizes), rows = weight_args(weight, 3), x.numel() // weight.shape[1]
    sizes += struct.pack("5q", rows, *weight.shape, 0, KERNEL_TYPES.index(x.dtype))
    return pack, sizes + _grid_args(grid)


def plan_grouped(x: Tensor, weight: QuantizedTensor, how: Grouping) -> GroupedKernel | None:
    """The backward pass is left to PyTorch's matmul, as that of a linear layer is."""
    args = None if how.backward else _grouped_args(x, weight, how)
    return args and (lambda *operands: _check(_best()[1].grouped(args(*operands))))


def _grouped_args(x: Tensor, weight: QuantizedTensor, how: Grouping) -> Callable[..., bytes] | None:
    in_int8 = how.in_int8 and _takes_int8(weight)
    if not (in_int8 or _fuses(how.pairs // how.experts, x.dtype, weight)):
        return None
    pack, sizes = _linear_args(x, weight, _NO_GRID)

    def args(x: Tensor, ids: Tensor, parts: Sequence[Tensor], bias: Tensor, out: Tensor) -> bytes:
        routing = struct.pack("Q3q", address_of(ids), how.experts, how.pairs, in_int8)
        return pack(*_addresses(x, bias, out, *parts)) + sizes + routing

    return args


def plan_step(step: Step) -> Run | None:
    if isinstance(step, RoundToFp8 | Reorder | Merge | AdapterGradient | CrossEntropy):
        return None
    if isinstance(step, GateGradient) and not step.x_grad.is_contiguous():
        return None
    if isinstance(step, Project):
        pairs = zip(step.matrices, step.outs, strict=True)
        records = [_product(step.x, matrix, out, step.in_int8) for matrix, out in pairs]
    elif isinstance(step, Experts):
        records = [_grouped_product(step)]
    elif isinstance(step, Prefill):
        records = [b"" if _lags_behind_pytorch() else steps.prefill_record(step)]
    elif isinstance(step, TrainingStep):
        records = [steps.training_record(step)]
    else:
        records = [steps.record_of(step)]
    return steps.Program(_run_steps, b"".join(records)) if all(records) else None


def _run_steps(records: bytes) -> None:
    _check(_best()[1].run_steps(records))


def _product(x: Tensor, matrix: Matrix, out: Tensor, in_int8: bool) -> bytes:
    """Empty if it is better left to PyTorch's matmul."""
    if matrix.spec is None:
        return steps.dense_record(x, matrix, out) if len(x) <= _MOST_DENSE_ROWS else b""
    weight = assemble(matrix.spec, matrix.parts, x.dtype)
    in_int8 &= _takes_int8(weight)
    if not (in_int8 or _fuses(len(x), x.dtype, weight)):
        return b""
    pack, sizes = _linear_args(x, weight, _NO_GRID)
    args = pack(*_addresses(x, matrix.bias, out, *matrix.parts)) + sizes
    return steps.record(steps.PACKED_IN_INT8 if in_int8 else steps.PACKED, args)


def _grouped_product(step: Experts) -> bytes:
    x, ids, (spec, parts, bias), count, out, in_int8 = step
    how = Grouping(count, len(ids), in_int8=in_int8)
    args = spec and _grouped_args(x, assemble(spec, parts, x.dtype), how)
    return steps.record(steps.GROUPED, args(x, ids, parts, bias, out)) if args else b""


def quantize_rows(
    x: Tensor, scales: Tensor | None, threshold: float
) -> tuple[Tensor, Tensor, Tensor]:
    x, codes, find_scales = x.contiguous(), x.new_empty(x.shape, dtype=torch.int8), scales is None
    if scales is None:
        scales = x.new_empty(len(x), dtype=torch.float32)
    outliers = x.new_zeros(x.shape[1] if threshold else 0, dtype=torch.bool)
    addresses = _addresses(x, codes, scales, outliers)
    sizes = *x.shape, find_scales, KERNEL_TYPES.index(x.dtype)
    _check(_best()[1].quantize_rows(struct.pack("4Q4qd", *addresses, *sizes, threshold)))
    return codes, scales, outliers


def int8_matmul(a: Tensor, b: Tensor, scaling: Scaling | None) -> Tensor:
    floats: Sequence[Tensor | None] = [None] * 4
    if scaling:
        _, a_scales, b_scales, bias, x, outliers = scaling
        addend = None
        if x is not None and outliers is not None and len(at := outliers.nonzero()[:, 0]):
            addend = outlier_product(x[:, at], a[:, at], a_scales, b[:, at], outliers[at])
        floats = a_scales, b_scales, addend, bias
    y = a.new_empty(len(a), len(b), dtype=scaling.dtype if scaling else torch.int32)
    addresses = _addresses(y, a, b, *floats)
    sizes = len(a), *b.shape, KERNEL_TYPES.index(y.dtype) if scaling else 0
    _check(_best()[1].int8_matmul(struct.pack("7Q4q", *addresses, *sizes)))
    return y


def fake_quantize(x: Tensor, how: Rounding) -> Tensor:
    out = torch.empty_like(x)
    _round(x, how, out, None, None)
    return out


def fake_quantize_backward(
    grad: Tensor, x: Tensor, how: Rounding, mask: bool
) -> tuple[Tensor, Tensor]:
    blocks, pieces = ceil_div(x.numel(), how.block_size), ceil_div(how.block_size, _ROUNDED_PIECE)
    sums = x.new_empty(blocks * pieces, dtype=torch.float32)
    out = torch.empty_like(x) if mask else None
    _round(x, how, out, grad, sums)
    return grad if out is None else out, sums if pieces == 1 else sums.view(blocks, pieces).sum(1)


def _round(x: Tensor, how: Rounding, *others: Tensor | None) -> None:
    grid, block_size, scales, zeros = how
    sizes = x.numel(), block_size, _ROUNDED_PIECE, KERNEL_TYPES.index(x.dtype)
    args = struct.pack("6Q4q", *_addresses(x, *others, scales, zeros), *sizes)
    _check(_best()[1].round_to_grid(args + _grid_args(grid)))


def can_search(levels: Levels, size: int) -> bool:
    return not size % 8 and (levels.whole or len(levels.values) <= 16)


def best_scales(search: Search) -> Tensor:
    blocks, weights, levels, candidates, zeros, refit = search
    count, size = blocks.shape
    out = blocks.new_empty(count)
    addresses = _addresses(
        blocks, weights, levels.values, levels.boundaries, candidates, zeros, out
    )
    sizes = count, size, len(candidates), len(levels.values), levels.whole, refit
    _check(_best()[1].best_scales(struct.pack("7Q6q", *addresses, *sizes)))
    return out


def update(rule: Rule, batch: Batch) -> None:
    table, tiles = table_of(batch, _UPDATE_TILE)
    _update(rule, batch, table, sum(tiles), None)


def measure(rule: Rule, batch: Batch) -> Tensor:
    table, tiles = table_of(batch, _UPDATE_TILE)
    partials = batch.params[0].new_zeros(3 + len(rule.keep), sum(tiles), dtype=torch.float32)
    _update(rule, batch, table, sum(tiles), partials)
    return totals(partials, tiles)


def _update(rule: Rule, batch: Batch, table: bytes, tiles: int, partials: Tensor | None) -> None:
    param, grad, factors = batch.params[0], batch.grads[0], batch.factors
    tables = code_tables(batch.codes, param.device)
    sizes = len(batch.params), tiles, _UPDATE_TILE, 0 if factors is None else len(factors)
    kinds = len(rule.keep), batch.stochastic, batch.stochastic_moments(rule), RULES.index(rule.name)
    dtypes = KERNEL_TYPES.index(param.dtype), KERNEL_TYPES.index(grad.dtype)
    args = struct.pack("3Q10q", *_addresses(tables, factors, partials), *sizes, *kinds, *dtypes)
    _check(_best()[1].update(args + struct.pack("14f", *rule.numbers()) + table))
