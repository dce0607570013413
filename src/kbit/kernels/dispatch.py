"""The one place that picks a backend."""

import contextlib
import functools
import itertools
import os
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from kbit._extras import require
from kbit.formats import QuantizedTensor
from kbit.formats.activations import WEIGHT_ONLY, Activations
from kbit.formats.grid import Grid
from kbit.formats.levels import Levels
from kbit.formats.rows import rows_of
from kbit.formats.tensor import assemble, in_order, in_stored_order, parts_of, spec_of
from kbit.kernels import interface
from kbit.kernels.interface import (
    KERNEL_TYPES,
    Backend,
    BackendUnavailableError,
    DequantizeKernel,
    GroupedKernel,
    Grouping,
    Kind,
    LinearKernel,
    Rounding,
    Scaling,
    Search,
    has_whole_runs,
    kind_of,
    require_gpu,
)
from kbit.kernels.reference.grouped import by_expert
from kbit.kernels.steps import Attend, Experts, Project, Run, Step
from kbit.kernels.update_args import Batch, Rule

BACKENDS = ("cuda", "triton", "cpu", "reference")
_PREFERENCE = {"cuda": ("cuda", "triton"), "cpu": ("cpu",)}


class Status(NamedTuple):
    backend: Backend | None
    detail: str
    """What was loaded, or why nothing was."""


class Plan(NamedTuple):
    """How a matmul runs: in one fused kernel, or as a dequantize and a dense matmul."""

    backend: str
    fused: bool
    kernel: LinearKernel
    int8_activations: bool = False


class GroupedPlan(NamedTuple):
    """How a grouped matmul runs: in one kernel, or as a matmul for each expert in use."""

    fused: bool
    kernel: GroupedKernel


plans: dict[Hashable, Any] = {}
"""Planned kernels by call signature. They depend on the choice of backend, which clears them."""

_forced = os.environ.get("KBIT_BACKEND") or None
# Blocks of `use_backend` in several threads can end in any order.
_open_blocks: dict[object, str | None] = {None: _forced}
_switching = threading.Lock()
_statuses: dict[str, Status] = {}
_warned: set[str] = set()
_loading = threading.RLock()


def status(name: str) -> Status:
    """Load a backend on first use. Triton and NVRTC are not imported before that."""
    if name not in _statuses:
        if name not in BACKENDS:
            raise ValueError(f"unknown backend {name!r}; choose from {', '.join(BACKENDS)}")
        with _loading:
            try:
                backend = _import_backend(name)
                _statuses[name] = Status(backend, backend.load())
            except (BackendUnavailableError, ImportError, OSError) as error:
                _statuses[name] = Status(None, str(error))
    return _statuses[name]


def _import_backend(name: str) -> Backend:
    try:
        return cast(Backend, require(f"kbit.kernels.{name}"))
    except ImportError:
        if name in _PREFERENCE["cuda"]:
            require_gpu()  # without one, installing more would not help
        raise


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force a backend for the block, in every thread. `KBIT_BACKEND` does so for a whole process.

    `name` is `"cuda"`, `"triton"`, `"cpu"` or `"reference"`. A tensor on a device that it cannot
    use raises. An operation that it does not have goes to the next backend for that device.
    """
    _require(name)
    with _switching:
        _open_blocks[block := object()] = name
        _force_newest()
    try:
        yield
    finally:
        with _switching:
            del _open_blocks[block]
            _force_newest()


def forced() -> str | None:
    return _forced


def _force_newest() -> None:
    global _forced
    _forced = [*_open_blocks.values()][-1]
    plans.clear()


def _require(name: str) -> Backend:
    backend, detail = status(name)
    if backend is None:
        raise BackendUnavailableError(f"the {name} backend is unavailable: {detail}")
    return backend


def candidates(operation: str, device: torch.device, codes: Kind) -> Iterator[tuple[str, Backend]]:
    """The backends that have this operation for this kind of codes, best first."""
    names: tuple[str, ...] = (*_PREFERENCE.get(device.type, ()), "reference")
    if _forced:
        if not _require(_forced).runs_on(device):
            raise BackendUnavailableError(
                f"the {_forced} backend is forced but cannot use {device}"
            )
        names = names[names.index(_forced) :] if _forced in names else (_forced, "reference")
    for name in names:
        backend, detail = status(name)
        if backend is None and name not in _warned:
            _warned.add(name)
            message = f"kbit's {name} backend is unavailable, so a slower one runs: {detail}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        if backend and codes in backend.OFFERS.get(operation, ()) and backend.runs_on(device):
            yield name, backend


def pick(operation: str, device: torch.device, codes: Kind) -> tuple[str, Backend]:
    return next(candidates(operation, device, codes))


def quantize(
    values: Tensor, levels: Levels, block_size: int, scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if not values.numel():
        return values.new_empty(0, dtype=torch.uint8), values.new_empty(0, dtype=torch.float32)
    if values.dtype not in KERNEL_TYPES:
        values = values.float()
    backend = _serving("quantize", values.device, levels.bits)[0]
    return backend.quantize(values.contiguous().view(-1), levels, block_size, scales)


def nest(scales: Tensor, levels: Levels, limit: float) -> tuple[list[Tensor], Tensor] | None:
    backends = _serving("nest", scales.device, levels.bits) if scales.numel() else ()
    return backends[0].nest(scales.contiguous(), levels, limit) if backends else None


def quantize_rows(
    x: Tensor, scales: Tensor | None, threshold: float = 0
) -> tuple[Tensor, Tensor, Tensor]:
    usable = x.numel() and x.dtype in KERNEL_TYPES
    backend = _serving("quantize_rows", x.device)[0] if usable else _require("reference")
    return backend.quantize_rows(x, scales, threshold)


def int8_matmul(a: Tensor, b: Tensor, scaling: Scaling | None) -> Tensor:
    usable = a.numel() and b.numel() and (scaling is None or scaling.dtype in KERNEL_TYPES)
    backends = _serving("int8_matmul", a.device) if usable else [_require("reference")]
    return _first(each.int8_matmul(a.contiguous(), b.contiguous(), scaling) for each in backends)


def _first(results: Iterable[Tensor | None]) -> Tensor:
    """A tuned backend may decline a call, but the reference takes all."""
    for result in results:
        if result is not None:
            return result
    raise AssertionError("the reference declined")


def _serving(operation: str, device: torch.device, codes: Kind = "int8") -> list[Backend]:
    """The `candidates`, remembered."""
    key = operation, device, codes
    if (found := plans.get(key)) is None:
        found = plans[key] = [backend for _, backend in candidates(operation, device, codes)]
    return found


def rounding_backend(x: Tensor, grid: Grid) -> Backend:
    usable = x.dtype in KERNEL_TYPES and grid.kind != "nf4"
    return _serving("fake_quantize", x.device)[0] if usable else _require("reference")


def rounded_to_fp8(x: Tensor) -> Tensor:
    usable = x.dtype in KERNEL_TYPES
    backend = _serving("rounded_to_fp8", x.device)[0] if usable else _require("reference")
    return backend.rounded_to_fp8(x.contiguous())


def search_backend(levels: Levels, size: int, device: torch.device) -> tuple[str, Backend]:
    offering = candidates("best_scales", device, "int8")
    return next((name, each) for name, each in offering if each.can_search(levels, size))


def best_scales(search: Search) -> Tensor:
    blocks = search.blocks
    return search_backend(search.levels, blocks.shape[1], blocks.device)[1].best_scales(search)


def update(rule: Rule, batch: Batch) -> None:
    _update_backend(batch).update(rule, batch)


def measure(rule: Rule, batch: Batch) -> Tensor:
    return _update_backend(batch).measure(rule, batch)


def _update_backend(batch: Batch) -> Backend:
    param, grad = batch.params[0], batch.grads[0]
    usable = param.dtype in KERNEL_TYPES and grad.dtype in KERNEL_TYPES
    if usable and all(code.is_dynamic for code in batch.codes):
        return pick("update", param.device, 8 if batch.codes else 32)[1]
    return _require("reference")


def plan_dequantize(weight: QuantizedTensor, dtype: torch.dtype) -> DequantizeKernel:
    shape = weight.shape
    if not weight.numel():
        return lambda parts: parts[0].new_empty(shape, dtype=dtype)
    if weight.columns is not None:
        stored = plan_dequantize(in_stored_order(weight), dtype)
        return lambda parts: in_order(stored(parts[:-1]), parts[-1])
    _, backend = pick("plan_dequantize", weight.device, kind_of(weight.format))
    if dtype in KERNEL_TYPES:
        return backend.plan_dequantize(weight, dtype)
    kernel = backend.plan_dequantize(weight, torch.float32)
    return lambda parts: kernel(parts).to(dtype)


def dense_dtype(x: Tensor) -> torch.dtype:
    """The dtype for a dense matmul with `x`. A CPU that emulates it is six times slower."""
    is_native = x.device.type != "cpu" or (x.dtype == torch.bfloat16 and interface.BFLOAT16_UNIT)
    return x.dtype if is_native else torch.promote_types(x.dtype, torch.float32)


def plan_linear(x: Tensor, weight: QuantizedTensor, activations: Activations = WEIGHT_ONLY) -> Plan:
    if weight.columns is not None:  # the input is put in the stored order
        stored = plan_linear(x, in_stored_order(weight), activations)
        return stored._replace(
            kernel=lambda x, parts, bias: stored.kernel(
                x.index_select(-1, parts[-1]), parts[:-1], bias
            )
        )
    if activations.dynamic_fp8 and x.numel():
        in_fp8 = _fused("plan_fp8_linear", x, weight)
        return in_fp8 or _after(rounded_to_fp8, plan_linear(x, weight))
    grid = activations.grid if x.numel() else None
    is_symmetric4 = weight.format.bits == 4 and weight.zeros is None
    takes_int8 = activations.int8 == "group" and x.is_cpu and is_symmetric4
    in_int8 = takes_int8 and has_whole_runs(weight) and _fused("plan_int8_activations", x, weight)
    if grid and not in_int8 and (rounding := _fused("plan_rounded_linear", x, weight, grid)):
        return rounding
    plan = in_int8 or _fused("plan_linear", x, weight) or _dense(x, weight)
    if not grid:
        return plan
    round, how = rounding_backend(x, grid).fake_quantize, Rounding(grid, x.numel())
    return _after(lambda x: round(x, how), plan)


def _after(round: Callable[[Tensor], Tensor], plan: Plan) -> Plan:
    return plan._replace(kernel=lambda x, parts, bias: plan.kernel(round(x), parts, bias))


def _fused(operation: str, x: Tensor, weight: QuantizedTensor, *grid: Grid) -> Plan | None:
    if x.dtype in KERNEL_TYPES and x.numel() and weight.numel():
        in_int8 = operation == "plan_int8_activations"
        for name, backend in candidates(operation, x.device, kind_of(weight.format)):
            if kernel := getattr(backend, operation)(x, weight, *grid):
                return Plan(name, name != "reference", kernel, in_int8)
            if in_int8:  # the reference would be slower than floats
                break
    return None


def _dense(x: Tensor, weight: QuantizedTensor) -> Plan:
    name, _ = pick("plan_dequantize", x.device, kind_of(weight.format))
    dtype = dense_dtype(x)
    dequantize, linear = plan_dequantize(weight, dtype), torch.nn.functional.linear

    def dense(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        if x.dtype == dtype:
            return linear(x, dequantize(parts), bias)
        return dense(x.to(dtype), parts, None if bias is None else bias.to(dtype)).to(x.dtype)

    return Plan(name, False, dense)


def plan_grouped(x: Tensor, weight: QuantizedTensor, how: Grouping) -> GroupedPlan:
    if weight.columns is not None:
        return _reordered(plan_grouped(x, in_stored_order(weight), how), how.backward)
    if x.dtype in KERNEL_TYPES and how.pairs and weight.numel():
        for _, backend in candidates("plan_grouped", x.device, kind_of(weight.format)):
            if kernel := backend.plan_grouped(x, weight, how):
                return GroupedPlan(True, kernel)
    spec, height = spec_of(weight), weight.shape[0] // how.experts
    activations = Activations(int8="group") if how.in_int8 else WEIGHT_ONLY

    def in_turn(x: Tensor, ids: Tensor, parts: Any, bias: Tensor | None, out: Tensor) -> None:
        def product(rows: Tensor, expert: int) -> Tensor:
            own = rows_of(stack, expert * height, (expert + 1) * height)
            if how.backward:
                dtype = dense_dtype(rows)
                return rows.to(dtype) @ plan_dequantize(own, dtype)(parts_of(own))
            kernel = plan_linear(rows, own, activations).kernel
            return kernel(rows, parts_of(own), None if bias is None else bias[expert])

        stack = assemble(spec, parts, torch.float32)
        by_expert(x, ids, how.experts, out, product)

    return GroupedPlan(False, in_turn)


def _reordered(stored: GroupedPlan, backward: bool) -> GroupedPlan:
    """The input is put in the stored order of columns, or a gradient is taken out of it."""

    def kernel(x: Tensor, ids: Tensor, parts: Any, bias: Tensor | None, out: Tensor) -> None:
        *others, columns = parts
        if backward:
            stored.kernel(x, ids, others, bias, result := torch.empty_like(out))
            out.index_copy_(1, columns.long(), result)
        else:
            stored.kernel(x.index_select(1, columns), ids, others, bias, out)

    return stored._replace(kernel=kernel)


def _plan_experts(step: Experts) -> GroupedPlan:
    spec, parts, _ = step.matrix
    assert spec is not None
    how = Grouping(step.experts, len(step.ids), in_int8=step.in_int8)
    return plan_grouped(step.x, assemble(spec, parts, step.x.dtype), how)


def plan_steps(steps: Iterable[Step]) -> list[Run]:
    """As few calls as will run them in order."""
    runs: list[Run] = []
    for kind, group in itertools.groupby((run for s in steps for run in plan_step(s)), type):
        alike = [*group]
        runs += [kind.joined(alike)] if hasattr(kind, "joined") else alike
    return runs


def can_capture(steps: Sequence[Step]) -> bool:
    """The reference has the cache's length and the routing in Python. A graph would freeze them."""
    step = next(step for step in steps if isinstance(step, Attend))
    tuned = _serving("plan_step", step.x.device)[:-1]
    routed = (step for step in steps if isinstance(step, Experts))
    is_grouped = all(each.matrix.spec and _plan_experts(each).fused for each in routed)
    return is_grouped and any(backend.plan_step(step) for backend in tuned)


def plan_step(step: Step) -> list[Run]:
    for backend in _serving("plan_step", step.x.device):
        if run := backend.plan_step(step):
            return [run]
    if isinstance(step, Experts):
        operands = step.x, step.ids, step.matrix.parts, step.matrix.bias, step.out
        return [functools.partial(_plan_experts(step).kernel, *operands)]
    assert isinstance(step, Project)
    if len(step.outs) > 1:
        pairs = zip(step.matrices, step.outs, strict=True)
        alone = (step._replace(matrices=[matrix], outs=[out]) for matrix, out in pairs)
        return [run for each in alone for run in plan_step(each)]
    x, ((spec, parts, bias),), (out,), in_int8 = step
    assert spec is not None
    how = Activations(int8="group") if in_int8 else WEIGHT_ONLY
    kernel = plan_linear(x, assemble(spec, parts, x.dtype), how).kernel
    return [lambda: out.copy_(kernel(x, parts, bias))]
