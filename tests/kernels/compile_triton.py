"""Compile each Triton kernel for the given architecture, with its launcher's own arguments.

It runs in a process of its own, since kernels that were defined for the interpreter do not compile.
"""

import sys

import torch

import kbit
from kbit.formats import codebooks, grid
from kbit.formats.levels import levels_for, levels_of
from kbit.formats.moments import dynamic_code
from kbit.formats.tensor import parts_of
from kbit.kernels import steps
from kbit.kernels.interface import Grouping, Rounding, Scaling, Search
from kbit.kernels.update_args import Batch
from kbit.ops import rules


def main(arch):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from kbit.kernels.triton import (
        codec,
        fp8_codec,
        int8_matmul,
        launcher,
        linear,
        measure,
        nest,
        plan_grouped,
        plan_step,
        quantize_rows,
        rounding,
        search,
        update,
    )

    def compile_only(kernel, grid, *args, num_warps=4, num_stages=3, maxnreg=None, **constants):
        constants |= {"OVERLAP": arch >= 90} if "OVERLAP" in constants else {}
        given = dict(zip(kernel.arg_names, args, strict=False))
        constants |= {name: None for name, value in given.items() if value is None}
        types = {
            n: "constexpr" if n in constants else mangle_type(given[n]) for n in kernel.arg_names
        }
        source = triton.compiler.ASTSource(kernel, types, constants)
        compiled = triton.compile(
            source, GPUTarget("cuda", arch, 32), {"num_warps": num_warps, "num_stages": num_stages}
        )
        print(kernel.__name__, len(compiled.asm["cubin"]))

    launcher.launch_jit = compile_only
    for dtype, nested, rows, compact in [
        (torch.float32, 0, 8, "fp8_tiles"),
        (torch.float16, 1, 1, "uint6-bf16"),
        (torch.bfloat16, 0, 3, "q4_k"),
    ]:
        values = torch.randn(8, 576, dtype=dtype)
        weight = kbit.quantize_tensor(values, nested=bool(nested))
        table = codebooks.dynamic() if nested else codebooks.NF4
        codec.quantize(values.view(-1), levels_for(table, values.device), 64, None)
        nest(torch.rand(5000), levels_for(codebooks.dynamic(), values.device), 65504.0)
        parts = parts_of(weight)
        codec.plan_dequantize(weight, dtype)(parts)
        x = values[:rows]
        linear.plan_linear(x, weight)(x, parts, values[0, :8])
        for name in ("binary", "affine3", "nvfp4", "fp8", compact):
            own = kbit.quantize_tensor(values, name)
            codec.plan_dequantize(own, dtype)(parts_of(own))
            linear.plan_linear(x, own)(x, parts_of(own), None)
        for pairs, backward in (3 * rows, False), (200 * rows, nested):
            ids, how = torch.zeros(pairs, dtype=torch.int64), Grouping(8, pairs, bool(backward))
            plan_grouped(x, weight, how)(x, ids, parts, None if backward else values, values)
        if dtype == torch.bfloat16:
            plan_grouped(x, own, Grouping(8, 3))(x, ids, parts_of(own), None, values)
        extra = (values, torch.ones(8)) if nested else (None, None)
        routing = steps.Routing(2, bool(nested), True, 2.5, 4, 4 - nested)
        plan_step(steps.Route(x, values, *extra, routing, ids, torch.ones(8)))()
        plan_step(steps.Combine(x, torch.ones(1, 2), extra[0], extra[0], x))()
        for name, extra in ("nf4", None), ("affine3", torch.ones(8, 576)):
            levels = levels_of(kbit.Format(name), values.device)
            search.best_scales(
                Search(values.float(), extra, levels, torch.ones(3, 8), extra, extra is None)
            )
        norm, slots = steps.Norm(values[0], 0.1, 1), steps.Slots(1, values.device)
        extra = norm if nested else None
        plan_step(steps.AddNorm(x, norm, x, x, extra))()
        plan_step(steps.NormGradient(x, norm, x, x))()
        plan_step(steps.GateGradient(x, x, (1.0, 0.0), x, x, x, x))()
        heads, turns = x.view(1, -1, 6, 96), torch.ones(1, len(x), 2, 48 if nested else 96)
        plan_step(steps.Rotate(heads, turns, bool(nested), heads))()
        plan_step(steps.RoundToFp8(x, x))()
        fp8_codec.fill_with_fp8(values, values.view(torch.uint8), torch.ones(8))
        plan_step(steps.Gate(x, x, (1.0, 0.0), x, *[7.0, 1.0] * nested))()
        plan_step(steps.Adapt(x, values.float(), values.T.float(), 2.0, x))()
        sizes = 192 if nested else 64, 0.1, 30.0 * nested
        places = slots, 0, x, x if nested else None
        plan_step(steps.Attend(x, x, x, extra, extra, x[..., None, :64], *sizes, *places))()
        rounding.fake_quantize(values, Rounding(grid.SIGNS, values.numel()))
        how = Rounding(grid.integers(4), 576, torch.ones(8), torch.zeros(8))
        rounding.fake_quantize_backward(values, values, how, True)
        codes, scales, outliers = quantize_rows(values, None, 6.0)
        quantize_rows(values.T, None, 0.0)
        scaling = Scaling(dtype, scales, scales, values[0, :8], values, outliers)
        int8_matmul(codes, codes, None if nested else scaling)
        codes = (dynamic_code(False), dynamic_code(True)) if dtype != torch.float16 else ()
        row, factors = (values.numel(), bytes(8 * (4 + len(codes)))), torch.ones(2 + len(codes), 1)
        batch = Batch([values], [values], [()], [row], codes, [0], dtype == torch.bfloat16, factors)
        for run in (update, measure):
            run(rules.adam(1, 0.9, 0.99, 1e-8), batch)


if __name__ == "__main__":
    main(int(sys.argv[1]))
