"""Compile each Triton kernel for the given architecture, with its launcher's own arguments.

It runs in a process of its own, since kernels that were defined for the interpreter do not compile.
"""

import sys

import torch

import kbit
from kbit.formats import codebooks


def main(arch):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from kbit.kernels.triton import codec, launcher, linear

    def compile_only(kernel, grid, *args, num_warps=4, **constants):
        given = dict(zip(kernel.arg_names, args, strict=False))
        constants |= {name: None for name, value in given.items() if value is None}
        types = {
            n: "constexpr" if n in constants else mangle_type(given[n]) for n in kernel.arg_names
        }
        source = triton.compiler.ASTSource(kernel, types, constants)
        compiled = triton.compile(source, GPUTarget("cuda", arch, 32), {"num_warps": num_warps})
        print(kernel.__name__, len(compiled.asm["cubin"]))

    codec.launch = launcher.launch = compile_only
    for dtype, nested, rows in [
        (torch.float32, 0, 8),
        (torch.float16, 1, 1),
        (torch.bfloat16, 0, 3),
    ]:
        values = torch.randn(8, 576, dtype=dtype)
        weight = kbit.quantize_tensor(values, nested=bool(nested))
        table = codebooks.dynamic() if nested else codebooks.NF4
        codec.quantize(values.view(-1), codebooks.encoder_for(table, values.device), 64, None)
        parts = kbit.formats.tensor.parts_of(weight)
        codec.plan_dequantize(weight, dtype)(parts)
        x = values[:rows]
        linear.plan_linear(x, weight)(x, parts, values[0, :8])


if __name__ == "__main__":
    main(int(sys.argv[1]))
