"""Each operation as a call or a plan, composed from others where no backend has it whole."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.activations import WEIGHT_ONLY, Activations
from kbit.formats.levels import Levels
from kbit.formats.rows import rows_of
from kbit.formats.tensor import assemble, in_order, in_stored_order, parts_of, spec_of
from kbit.kernels import interface
from kbit.kernels.backends import call_first, first_result, guarded, pick, retire, serving
from kbit.kernels.failures import Site
from kbit.kernels.interface import (
    KERNEL_TYPES,
    Backend,
    DequantizeKernel,
    GroupedKernel,
    Grouping,
    KernelError,
    Kind,
    LinearKernel,
    LlmInt8Kernel,
    Rounding,
    Scaling,
    Search,
    has_whole_runs,
    kind_of,
)
from kbit.kernels.reference.grouped import by_expert
from kbit.kernels.steps import Attend, Experts, Project, Reorder, Run, Step
from kbit.kernels.update_args import Batch, Rule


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


def _if_tuned(usable: object) -> Kind | None:
    return "int8" if usable else None


def quantize(
    values: Tensor, levels: Levels, block_size: int, scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if not values.numel():
        return values.new_empty(0, dtype=torch.uint8), values.new_empty(0, dtype=torch.float32)
    flat = (values if values.dtype in KERNEL_TYPES else values.float()).contiguous().view(-1)
    codes, found = call_first(
        "quantize", flat.device, levels.bits, flat, levels, block_size, scales
    )
    return codes, found


def nest(scales: Tensor, levels: Levels, limit: float) -> tuple[list[Tensor], Tensor] | None:
    found: tuple[list[Tensor], Tensor] | None = None
    if scales.numel():
        found = call_first("nest", scales.device, levels.bits, scales.contiguous(), levels, limit)
    return found


def quantize_rows(
    x: Tensor, scales: Tensor | None, threshold: float = 0
) -> tuple[Tensor, Tensor, Tensor]:
    kind = _if_tuned(x.numel() and x.dtype in KERNEL_TYPES)
    codes, found, outliers = call_first("quantize_rows", x.device, kind, x, scales, threshold)
    return codes, found, outliers


def int8_matmul(a: Tensor, b: Tensor, scaling: Scaling | None) -> Tensor:
    kind = _if_tuned(a.numel() and b.numel() and (not scaling or scaling.dtype in KERNEL_TYPES))
    y: Tensor = call_first("int8_matmul", a.device, kind, a.contiguous(), b.contiguous(), scaling)
    return y


def plan_llm_int8(x: Tensor, height: int, threshold: float) -> LlmInt8Kernel:
    def in_turn(
        x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        rows = x.view(-1, x.shape[-1])
        a, a_scales, marked = quantize_rows(rows, None, threshold)
        floats, outliers = (rows, marked) if threshold else (None, None)
        y = int8_matmul(a, codes, Scaling(x.dtype, a_scales, scales, bias, floats, outliers))
        return y.view(*x.shape[:-1], height), outliers

    offering = serving("plan_llm_int8", x.device, "int8") if height else ()
    found = first_result(offering, x, height, threshold)
    return guarded(*found, lambda *_: in_turn) if found else in_turn


def fake_quantize(x: Tensor, how: Rounding) -> Tensor:
    y: Tensor = call_first("fake_quantize", x.device, _rounding_kind(x, how), x, how)
    return y


def fake_quantize_backward(
    grad: Tensor, x: Tensor, how: Rounding, mask: bool
) -> tuple[Tensor, Tensor]:
    kind = _rounding_kind(x, how)
    x_grad, sums = call_first("fake_quantize_backward", x.device, kind, grad, x, how, mask)
    return x_grad, sums


def _rounding_kind(x: Tensor, how: Rounding) -> Kind | None:
    return _if_tuned(x.dtype in KERNEL_TYPES and how.grid.kind != "nf4")


def rounded_to_fp8(x: Tensor) -> Tensor:
    kind = _if_tuned(x.dtype in KERNEL_TYPES)
    y: Tensor = call_first("rounded_to_fp8", x.device, kind, x.contiguous())
    return y


def _searching(levels: Levels, size: int, device: torch.device) -> Iterator[tuple[Site, Backend]]:
    offering = serving("best_scales", device, "int8")
    return ((site, backend) for site, backend in offering if backend.can_search(levels, size))


def search_backend(levels: Levels, size: int, device: torch.device) -> str:
    return next(_searching(levels, size, device))[0].backend


def best_scales(search: Search) -> Tensor:
    found = first_result(
        _searching(search.levels, search.blocks.shape[1], search.blocks.device), search
    )
    assert found, "the reference takes all"
    return cast(Tensor, found[1])


def update(rule: Rule, batch: Batch) -> None:
    call_first("update", batch.params[0].device, _state_kind(batch), rule, batch)


def measure(rule: Rule, batch: Batch) -> Tensor:
    found: Tensor = call_first("measure", batch.params[0].device, _state_kind(batch), rule, batch)
    return found


def _state_kind(batch: Batch) -> Kind | None:
    usable = batch.params[0].dtype in KERNEL_TYPES and batch.grads[0].dtype in KERNEL_TYPES
    if usable and all(code.is_dynamic for code in batch.codes):
        return 8 if batch.codes else 32
    return None


def plan_dequantize(weight: QuantizedTensor, dtype: torch.dtype) -> DequantizeKernel:
    shape = weight.shape
    if not weight.numel():
        return lambda parts: parts[0].new_empty(shape, dtype=dtype)
    if weight.columns is not None:
        stored = plan_dequantize(in_stored_order(weight), dtype)
        return lambda parts: in_order(stored(parts[:-1]), parts[-1])
    if dtype not in KERNEL_TYPES:
        narrow = plan_dequantize(weight, torch.float32)
        return lambda parts: narrow(parts).to(dtype)
    spec, kind = spec_of(weight), kind_of(weight.format)
    found = first_result(serving("plan_dequantize", weight.device, kind), weight, dtype)
    assert found, "the reference takes all"
    kernel: DequantizeKernel = guarded(
        *found, lambda parts: plan_dequantize(assemble(spec, parts, dtype), dtype)
    )
    return kernel


def dense_dtype(x: Tensor) -> torch.dtype:
    """The dtype for a dense matmul with `x`. A CPU that emulates it is six times slower."""
    is_native = x.device.type != "cpu" or (x.dtype == torch.bfloat16 and interface.BFLOAT16_UNIT)
    return x.dtype if is_native else torch.promote_types(x.dtype, torch.float32)


def plan_linear(x: Tensor, weight: QuantizedTensor, activations: Activations = WEIGHT_ONLY) -> Plan:
    if weight.columns is not None:  # the input is put in the stored order
        stored = plan_linear(x, in_stored_order(weight), activations)
        return stored._replace(
            kernel=lambda x, parts, bias: stored.kernel(_gathered(x, parts[-1]), parts[:-1], bias)
        )
    if activations.int8 == "fp8" and x.numel():
        in_fp8 = _fused("plan_fp8_linear", x, weight, activations)
        return in_fp8 or _after(rounded_to_fp8, plan_linear(x, weight))
    grid = activations.grid if x.numel() else None
    is_symmetric4 = weight.format.bits == 4 and weight.zeros is None
    takes_int8 = activations.int8 == "group" and x.is_cpu and is_symmetric4
    in_int8 = takes_int8 and has_whole_runs(weight) and _fused("plan_int8_activations", x, weight)
    if grid and not in_int8 and (rounding := _fused("plan_rounded_linear", x, weight, activations)):
        return rounding
    plan = in_int8 or _fused("plan_linear", x, weight) or _dense(x, weight)
    if not grid:
        return plan
    how = Rounding(grid, x.numel())
    return _after(lambda x: fake_quantize(x, how), plan)


def _gathered(x: Tensor, columns: Tensor) -> Tensor:
    """PyTorch's own GPU kernel takes half as long as a matmul with few rows."""
    if not (x.is_cuda and x.numel() and x.dtype in KERNEL_TYPES):
        return x.index_select(-1, columns)
    out, width = torch.empty_like(x), x.shape[-1]
    run_step(Reorder(x.view(-1, width), columns, out.view(-1, width)))
    return out


def _after(round: Callable[[Tensor], Tensor], plan: Plan) -> Plan:
    return plan._replace(kernel=lambda x, parts, bias: plan.kernel(round(x), parts, bias))


def _fused(
    operation: str, x: Tensor, weight: QuantizedTensor, activations: Activations = WEIGHT_ONLY
) -> Plan | None:
    if not (x.dtype in KERNEL_TYPES and x.numel() and weight.numel()):
        return None
    offering, spec = serving(operation, x.device, kind_of(weight.format)), spec_of(weight)
    if in_int8 := operation == "plan_int8_activations":
        offering = offering[:1]  # after a tuned one, the reference would be slower than floats
    grid = [activations.grid] * (operation == "plan_rounded_linear")
    if not (found := first_result(offering, x, weight, *grid)):
        return None

    def replan(x: Tensor, parts: Sequence[Tensor], bias: Tensor | None) -> LinearKernel:
        return plan_linear(x, assemble(spec, parts, x.dtype), activations).kernel

    name = found[0].backend
    return Plan(name, name != "reference", guarded(*found, replan), in_int8)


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
    spec, height = spec_of(weight), weight.shape[0] // how.experts

    def replan(x: Tensor, ids: Tensor, parts: Sequence[Tensor], *_: Any) -> GroupedKernel:
        return plan_grouped(x, assemble(spec, parts, x.dtype), how).kernel

    if x.dtype in KERNEL_TYPES and how.pairs and weight.numel():
        offering = serving("plan_grouped", x.device, kind_of(weight.format))
        if found := first_result(offering, x, weight, how):
            return GroupedPlan(True, guarded(*found, replan))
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
            stored.kernel(_gathered(x, columns), ids, others, bias, out)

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
    tuned = serving("plan_step", step.x.device, Attend)[:-1]
    routed = (step for step in steps if isinstance(step, Experts))
    is_grouped = all(each.matrix.spec and _plan_experts(each).fused for each in routed)
    return is_grouped and first_result(tuned, step) is not None


def _in_turn(runs: Sequence[Run]) -> Run:
    return lambda: [run() for run in runs]


def run_step(step: Step) -> None:
    """Once, and so with less Python than a plan takes."""
    for site, backend in serving("plan_step", step.x.device, type(step)):
        try:
            if run := backend.plan_step(step):
                run()
                return
        except KernelError as error:
            retire(site, error)
    _in_turn(plan_step(step))()


def plan_step(step: Step) -> list[Run]:
    if found := first_result(serving("plan_step", step.x.device, type(step)), step):
        return [guarded(*found, lambda: _in_turn(plan_step(step)))]
    if isinstance(step, Experts):
        operands = step.x, step.ids, step.matrix.parts, step.matrix.bias, step.out
        return [functools.partial(_plan_experts(step).kernel, *operands)]
    assert isinstance(step, Project)
    if len(step.outs) > 1:
        pairs = zip(step.matrices, step.outs, strict=True)
        alone = (step._replace(matrices=[matrix], outs=[out]) for matrix, out in pairs)
        return [run for each in alone for run in plan_step(each)]
    x, ((spec, parts, bias),), (out,), in_int8, _ = step
    assert spec is not None
    how = Activations(int8="group") if in_int8 else WEIGHT_ONLY
    kernel = plan_linear(x, assemble(spec, parts, x.dtype), how).kernel
    return [lambda: out.copy_(kernel(x, parts, bias))]
