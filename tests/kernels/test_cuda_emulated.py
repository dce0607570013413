"""The CUDA matmuls' own source, run on the CPU. Each case builds a kernel, so most are thorough."""

import ctypes
import dataclasses
import mmap
import shutil

import pytest
import torch
from cuda_emulator import emulate
from gpu_support import GPUS
from kernel_support import random_weight, shifted
from support import COMPACT_FORMATS, assert_close, assert_equal, exact_linear

import kbit
from kbit import Format
from kbit.formats.tensor import parts_of, spec_of
from kbit.kernels import cuda
from kbit.kernels.cuda import many_rows, persistent
from kbit.kernels.cuda.driver import Device
from kbit.kernels.cuda.weight import can_read
from kbit.kernels.interface import Grouping
from kbit.kernels.steps import Matrix, Project

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
HALF, BFLOAT = torch.float16, torch.bfloat16
# The first ones are known to be right on a GPU, and so test the emulator.
FORMATS = [Format("nf4", nested=True), *map(Format, ("int8", "nvfp4", "nf3", "affine4", "sint8"))]
FORMATS += [each for each in COMPACT_FORMATS if "actorder" not in each.name]
FORMATS += [Format("uint5-bf16", 16), Format("uint8", 16), Format("binary-fp16", 16)]


def sample(cases, *quick):
    def name(case):
        return getattr(case, "name", case)

    return [pytest.param(c, marks=[pytest.mark.thorough] * (name(c) not in quick)) for c in cases]


@pytest.fixture
def launched(monkeypatch):
    """With two processors, a small weight gives a thread block several tiles."""
    tiling = many_rows._Tiling(32, 1, 2, 0)
    monkeypatch.setattr(many_rows, "_estimates", lambda *_: [(0, tiling, 1)])
    return emulate(monkeypatch, Device(90, 2, 227 * 1024))


def fenced(tensor):
    """A copy that ends at a page which cannot be read."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    fence = ctypes.c_void_p(memory.data_ptr() + size)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def multiplied(x, weight, bias=None):
    return cuda.plan_linear(x, weight)(fenced(x), [*map(fenced, parts_of(weight))], bias)


def check(weight, rows, dtype):
    height, width = weight.shape
    x, bias = (torch.randn(rows, width) + 0.2).to(dtype), torch.randn(height).to(dtype)
    assert_close(multiplied(x, weight, bias), exact_linear(x, weight, bias))


@pytest.mark.parametrize("format", sample(FORMATS, "nf4", "q4_k", "q6_k", "uint4-fp16"), ids=str)
def test_few_rows(launched, format):
    check(random_weight(format, 37, 1152), 11, HALF)
    assert [kernel.name for kernel in launched] == ["few_rows"]


@pytest.mark.parametrize("format", sample(FORMATS, "q5_k"), ids=str)
def test_many_rows(launched, format):
    check(random_weight(format, 37, 640), 65, HALF)
    assert [kernel.name for kernel in launched] == ["many_rows"]


@pytest.mark.parametrize("format", sample(FORMATS, "q4_k"), ids=str)
def test_many_rows_on_a_weight_whose_scales_are_loaded_twice(launched, format):
    check(random_weight(format, 9, 2816), 65, BFLOAT)


@pytest.mark.parametrize("format", sample(FORMATS, "q4_k"), ids=str)
def test_parts_at_any_address(launched, format):
    weight, x = random_weight(format, 5, 512), torch.randn(2, 512).half()
    y = cuda.plan_linear(x, weight)(x, [*map(shifted, parts_of(weight))], None)
    assert_close(y, exact_linear(x, weight))


@pytest.mark.parametrize("name", sample(["q4_k"]))
def test_offsets_are_folded_to_spare_a_wave(monkeypatch, name):
    launched = emulate(monkeypatch, Device(90, 1, 75 * 1024))
    check(random_weight(name, 64, 1024), 1, HALF)
    assert (launched[0].grid, launched[0].defines["FOLDED"]) == ((1, 1), 1)


@pytest.mark.parametrize("format", sample(FORMATS[:2], "nf4"), ids=str)
def test_persistent_with_a_last_round_of_half_tiles(launched, monkeypatch, format):
    monkeypatch.setattr(persistent, "choose", persistent._kernel)
    check(random_weight(format, 328, 128), 200, HALF)
    assert [kernel.name for kernel in launched] == ["persistent"]


@pytest.mark.parametrize("format", sample(FORMATS, "q2_k"), ids=str)
def test_batch_size_1_on_a_wide_weight(launched, format):
    check(random_weight(format, 19, 4352), 1, BFLOAT)


@pytest.mark.parametrize("rows", sample([2, 65]))
@pytest.mark.parametrize(
    ("format", "shape"),
    [
        (Format("q5_1"), (21, 96)),
        (Format("uint6", 64), (21, 160)),
        (Format("uint3-fp16", 256), (21, 384)),
        (Format("uint4-bf16", 352), (21, 352)),
        (Format("uint8-fp16", 352), (21, 352)),
        (Format("int5-fp16", 384), (21, 384)),
        (Format("fp8-bf16", 96), (21, 96)),
        (Format("fp8_tiles"), (133, 128)),
        (Format("fp8_tiles"), (133, 160)),
    ],
    ids=str,
)
def test_scales_of_rows_and_tiles_and_blocks_that_span_rows(launched, format, shape, rows):
    check(random_weight(format, *shape), rows, BFLOAT)


@pytest.mark.parametrize("name", sample(["sint8", "int6", "offset5", "affine4", "uint8"]))
def test_scales_fit_in_float16_whenever_the_weights_do(launched, name):
    for size in 1e-3, 1e4:
        weight = kbit.quantize_tensor(torch.randn(9, 128) * size, name)
        x = (torch.randn(65, 128) / size**0.5).half()
        assert_close(multiplied(x, weight), exact_linear(x, weight))


@pytest.mark.parametrize("rows", sample([3, 65]))
def test_a_nan_stays_in_its_row_and_column(launched, rows):
    weight, x = random_weight("q4_1", 20, 160), torch.randn(rows, 160).half()
    weight.zeros[5 * 5] = weight.scales[9 * 5 + 4] = x[1, 159] = torch.nan
    assert_equal(multiplied(x, weight).isnan(), exact_linear(x, weight).isnan())


@pytest.mark.parametrize("name", sample(["q4_k", "q6_k", "uint4-fp16"], "q4_k"))
@pytest.mark.parametrize(("rows", "kernel"), [(2, "few_rows"), (65, "many_rows")])
def test_weights_that_share_a_launch(launched, name, rows, kernel):
    weights = [random_weight(name, height, 256) for height in (70, 7, 17)]
    x, outs = torch.randn(rows, 256).half(), [torch.empty(rows, w.shape[0]).half() for w in weights]
    cuda.plan_step(Project(x, [Matrix(spec_of(w), parts_of(w), None) for w in weights], outs))()
    assert [each.name for each in launched] == [kernel]
    for out, weight in zip(outs, weights, strict=True):
        assert_close(out, exact_linear(x, weight))


@pytest.mark.parametrize("name", sample(["q4_k", "uint3", "fp8_tiles"], "fp8_tiles"))
def test_experts(launched, name):
    weight, x, out = (
        random_weight(name, 4 * 45, 384),
        torch.randn(1, 384).half(),
        torch.empty(3, 45),
    )
    ids, out = torch.tensor([3, 0, 2]), out.half()
    cuda.plan_grouped(x, weight, Grouping(4, 3))(x, ids, parts_of(weight), None, out)
    assert_close(out, exact_linear(x, weight).view(4, 45)[ids])


@pytest.mark.parametrize("name", sample(["nvfp4", "q6_k"]))
def test_fewer_warps_make_room_on_a_small_gpu(monkeypatch, name):
    launched = emulate(monkeypatch, Device(86, 82, 99 * 1024))
    check(random_weight(name, 17, 14336), 1, HALF)
    assert launched[0].threads < 512


@pytest.mark.parametrize("format", sample(FORMATS, "nf4"), ids=str)
@pytest.mark.parametrize(
    ("rows", "width"), [(11, 2304), pytest.param(1, 160, marks=pytest.mark.thorough)]
)
def test_a_t4_copies_through_registers(monkeypatch, format, rows, width):
    launched = emulate(monkeypatch, Device(*GPUS["sm_75"]._replace(processors=2)))
    weight = random_weight(format, 37, width if can_read(width, format) else 256)
    check(weight, rows, HALF)
    assert launched[0].defines["DEPTH"] == 1
    assert cuda.plan_linear(torch.empty(rows, weight.shape[1], dtype=BFLOAT), weight) is None


def test_the_stored_codebook_is_used_beside_offsets(launched):
    weight = random_weight(Format("uint4-fp16", 128), 37, 1152)
    check(dataclasses.replace(weight, codebook=weight.codebook.flip(0)), 11, HALF)
