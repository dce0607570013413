"""Compile each Triton kernel for a GPU that is not here, and print its shared memory.

Triton gets a driver that launches nothing. So the kernels take kbit's own launch path, are
specialised for real arguments, and meet Triton's own checks of that GPU's limits. This needs a
process of its own, since kernels that were defined for the interpreter do not compile.
"""

import sys

import torch
import triton
from gpu_support import GPUS
from triton.backends.compiler import GPUTarget

import kbit
from kbit.formats import codebooks, grid
from kbit.formats.levels import levels_for, levels_of
from kbit.formats.moments import dynamic_code
from kbit.formats.tensor import parts_of, spec_of
from kbit.kernels import gpu, steps
from kbit.kernels import triton as backend
from kbit.kernels.interface import Grouping, Rounding, Scaling, Search
from kbit.kernels.triton import adapters, attention, fp8_codec, launcher, rows
from kbit.kernels.update_args import Batch
from kbit.ops import rules


class IdleDriver:
    def __init__(self, name):
        self.utils, self.gpu = self, GPUS[name]
        lanes = 64 if name.startswith("gfx9") else 32
        arch = self.gpu.architecture
        self.target = GPUTarget("cuda" if arch else "hip", arch or name, lanes)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": self.gpu.shared_limit}

    def load_binary(self, name, binary, shared, device):
        assert binary.startswith(b"\x7fELF")
        print(name, shared, flush=True)
        return name, name, 0, 0, 1024

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        return lambda *args: None


def run_step(step):
    backend.plan_step(step)()


def run_grouped(x, weight, how):
    if kernel := backend.plan_grouped(x, weight, how):
        ids = torch.zeros(how.pairs, dtype=torch.int64)
        kernel(x, ids, parts_of(weight), None if how.backward else x, x)


def run_attend(x, size, group, norm=None, softcap=0.0, is_long=False):
    q, k = x.new_empty(len(x), 2 * group * size), x.new_empty(len(x), 2 * size)
    places = steps.Slots(1, x.device, is_long), 0, q, x if softcap else None
    run_step(steps.Attend(q, k, k, norm, norm, x[..., None, :64], size, 0.1, softcap, *places))


def run_lora(x, weight, rank):
    down, up = torch.ones(rank, weight.shape[1]), torch.ones(weight.shape[0], rank)
    matrix = steps.Matrix(spec_of(weight), parts_of(weight), None)
    run_step(steps.Merge(x, matrix, (0, 0), down, up))
    run_step(steps.AdapterGradient(x, x, (0, 0), down, up, 1.0, down, up))


def run_int8_matmul(x, height, is_scaled=True):
    codes, scales, outliers = backend.quantize_rows(x, None, 6.0)
    scaling = Scaling(x.dtype, scales, scales, x[0], x, outliers) if is_scaled else None
    backend.int8_matmul(codes, codes.new_empty(height, x.shape[1]), scaling)


def each_kernel(dtype, nested, count, compact):
    values = torch.randn(8, 576, dtype=dtype)
    x, weight = values[:count], kbit.quantize_tensor(values, nested=bool(nested))
    table = codebooks.dynamic() if nested else codebooks.NF4
    backend.quantize(values.view(-1), levels_for(table, values.device), 64, None)
    backend.nest(torch.rand(5000), levels_for(codebooks.dynamic(), values.device), 65504.0)
    for own in weight, *(kbit.quantize_tensor(values, name) for name in compact):
        backend.plan_dequantize(own, dtype)(parts_of(own))
        backend.plan_linear(x, own)(x, parts_of(own), values[0] if own is weight else None)
    run_grouped(x, own, Grouping(8, 3 * count))
    run_grouped(x, weight, Grouping(8, 200 * count, bool(nested)))
    extra = (values, torch.ones(8)) if nested else (None, None)
    routing = steps.Routing(2, bool(nested), True, 2.5, 4, 4 - nested)
    run_step(steps.Route(x, values, *extra, routing, torch.zeros(8).long(), torch.ones(8)))
    run_step(steps.Combine(x, torch.ones(1, 2), extra[0], extra[0], x))
    for name, extra in ("nf4", None), ("affine3", torch.ones(8, 576)):
        levels = levels_of(kbit.Format(name), values.device)
        search = Search(values.float(), extra, levels, torch.ones(3, 8), extra, extra is None)
        backend.best_scales(search)
    norm = steps.Norm(values[0], 0.1, 1)
    run_step(steps.AddNorm(x, norm, x, x, norm if nested else None))
    run_step(steps.NormGradient(x, norm, x, x))
    run_step(steps.GateGradient(x, x, (1.0, 0.0), x, x, x, x))
    run_lora(x, own if nested else weight, 8)
    run_step(steps.CrossEntropy(x, torch.zeros(8).long(), -100, 1.0, x, torch.ones(8)))
    heads, turns = x.view(1, -1, 6, 96), torch.ones(1, len(x), 2, 48 if nested else 96)
    run_step(steps.Rotate(heads, turns, bool(nested), heads))
    run_step(steps.RoundToFp8(x, x))
    run_step(steps.Reorder(x, torch.arange(576).int(), x))
    fp8_codec.fill_with_fp8(values, values.view(torch.uint8), torch.ones(8))
    run_step(steps.Gate(x, x, (1.0, 0.0), x, *[7.0, 1.0] * nested))
    run_step(steps.Adapt(x, values.float(), values.T.float(), 2.0, x))
    run_attend(x, *((192, 3, norm, 30.0) if nested else (64, 4)))
    backend.fake_quantize(values, Rounding(grid.SIGNS, values.numel()))
    how = Rounding(grid.integers(4), 576, torch.ones(8), torch.zeros(8))
    backend.fake_quantize_backward(values, values, how, True)
    backend.quantize_rows(values.T, None, 0.0)
    run_int8_matmul(values, 16)
    codes = (dynamic_code(False), dynamic_code(True)) if dtype != torch.float32 else ()
    row, factors = (values.numel(), bytes(8 * (4 + len(codes)))), torch.ones(2 + len(codes), 1)
    batch = Batch([values], [values], [()], [row], codes, [0], dtype == torch.bfloat16, factors)
    for run in backend.update, backend.measure:
        run(rules.adam(1, 0.9, 0.99, 1e-8), batch)


def largest_tiles(dtype):
    """Those that take the most shared memory."""
    x = torch.randn(2048, 1024, dtype=dtype)
    for is_scaled in True, False:
        run_int8_matmul(x, 2048, is_scaled)
    weight = kbit.quantize_tensor(x)
    run_lora(x, weight, steps.HIGHEST_MERGED_RANK)
    for pairs in 256, 2048:
        for backward in False, True:
            run_grouped(x[:pairs], weight, Grouping(8, pairs, backward))
    for size, group in (128, 32), (attention.LARGEST_HEAD, 16):
        run_attend(x[:1], size, group)
    run_attend(x[:1], 64, 4, is_long=True)
    down = x[: adapters.HIGHEST_RANK]
    run_step(steps.Adapt(x[:1], down, down.T.contiguous(), 2.0, x[:1]))
    wide = x.view(-1, rows.WIDEST_NORM)
    run_step(steps.AddNorm(wide, steps.Norm(wide[0], 0.1, 1), wide))


def main(name, extent):
    triton.runtime.driver.set_active(IdleDriver(name))
    gpu.architecture = lambda device: GPUS[name].architecture
    launcher.current_gpu, launcher.current_stream = lambda: -1, lambda device: 0
    each_kernel(torch.float16, 1, 1, ["uint6-bf16"])
    if extent == "all":
        others = "binary", "affine3", "nvfp4", "fp8"
        each_kernel(torch.float32, 0, 8, [*others, "fp8_tiles"])
        each_kernel(torch.bfloat16, 0, 3, [*others, "q4_k"])
        for dtype in torch.float16, torch.float32:
            largest_tiles(dtype)


if __name__ == "__main__":
    main(*sys.argv[1:])
