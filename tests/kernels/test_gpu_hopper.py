"""The kernels for sm_90, each tiling forced in turn on sizes that no tile divides."""

import dataclasses

import pytest
import torch
from gpu_support import gpu_architecture
from kernel_support import random_weight
from support import assert_close, assert_equal, exact_linear

import kbit
from kbit import Format
from kbit.formats.tensor import parts_of, spec_of
from kbit.kernels import backends, reference
from kbit.kernels.interface import Scaling
from kbit.kernels.steps import Matrix, Project
from kbit.ops import int8

pytest.importorskip("cuda.bindings")
from kbit.kernels import cuda
from kbit.kernels.cuda import many_rows, persistent

pytestmark = pytest.mark.gpu

NESTED = Format("nf4", nested=True)
TILINGS = {"-".join(map(str, tiling[:3])): tiling for tiling in many_rows._TILINGS}
SOME_TILINGS = ["16-1-4", "32-1-4", "64-2-1", "256-2-1"]


def rand(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda")


@pytest.fixture(autouse=True)
def _on_sm_90():
    if gpu_architecture() != 90:
        pytest.skip("needs sm_90")


@pytest.fixture
def force(monkeypatch):
    def force(tiling, split):
        monkeypatch.setattr(many_rows, "_estimates", lambda *_: [(0, TILINGS[tiling], split)])
        backends.plans.clear()

    yield force
    backends.plans.clear()


@pytest.mark.parametrize("format", [NESTED, Format("int8")], ids=str)
@pytest.mark.parametrize("split", [1, 2, 4])
@pytest.mark.parametrize("tiling", TILINGS)
def test_every_tiling(force, tiling, split, format):
    force(tiling, split)
    height = 199 + split
    weight, bias = kbit.quantize_tensor(rand(height, 9280), format), rand(height)
    x = rand(70 + TILINGS[tiling].rows, 9280)
    y = kbit.linear(x, weight, bias)
    assert_close(y, exact_linear(x, weight, bias))
    assert_equal(kbit.linear(x, weight, bias), y)


@pytest.mark.parametrize("name", ["binary", "ternary", "int2", "nf3", "fp8"])
@pytest.mark.parametrize("block_size", [32, 128, 1408])
@pytest.mark.parametrize("tiling", SOME_TILINGS)
def test_every_width_of_codes(force, tiling, block_size, name):
    force(tiling, 2)
    weight, x = kbit.quantize_tensor(rand(201, 1408), Format(name, block_size)), rand(270, 1408)
    assert_close(kbit.linear(x, weight), exact_linear(x, weight))


@pytest.mark.parametrize("name", ["q2_k", "q4_k", "q5_k", "q6_k", "q8_0", "fp8_tiles"])
@pytest.mark.parametrize("tiling", SOME_TILINGS)
def test_formats_of_other_tools(force, tiling, name):
    force(tiling, 2)
    weight, x = random_weight(name, 201, 2432).to("cuda"), rand(270, 2432)
    assert_close(kbit.linear(x, weight), exact_linear(x, weight))


@pytest.mark.parametrize("format", [NESTED, *map(Format, ("int8", "nf3", "q4_k", "q6_k"))], ids=str)
@pytest.mark.parametrize(
    "sizes", [(300, 200), (700, 3000), (1100, 3592), (2100, 3592)], ids=str
)  # on 132 processors: half tiles, one round, halves after it, and two rounds
def test_persistent(monkeypatch, force, sizes, format):
    monkeypatch.setattr(persistent, "choose", persistent._kernel)
    (rows, height), dtype = sizes, torch.float16 if format.bits == 4 else torch.bfloat16
    weight, bias = random_weight(format, height, 640).to("cuda"), rand(height, dtype=dtype)
    x = rand(rows, 640, dtype=dtype)
    y = cuda.plan_linear(x, weight)(x, parts_of(weight), bias)
    assert_close(y, exact_linear(x, weight, bias))
    assert_equal(kbit.linear(x, weight, bias), y)


@pytest.mark.parametrize("split", [1, 2])
@pytest.mark.parametrize("tiling", ["32-1-2", "32-1-4", "64-2-1"])
def test_weights_that_share_a_launch(force, tiling, split):
    force(tiling, split)
    weights = [kbit.quantize_tensor(rand(height, 2048), NESTED) for height in (520, 7, 130)]
    x, outs = rand(40, 2048), [rand(40, weight.shape[0]) for weight in weights]
    matrices = [Matrix(spec_of(each), parts_of(each), rand(each.shape[0])) for each in weights]
    cuda.plan_step(Project(x, matrices, outs))()
    for out, weight, matrix in zip(outs, weights, matrices, strict=True):
        assert_close(out, exact_linear(x, weight, matrix.bias))


@pytest.mark.parametrize("size", [1, 1e-3, 5e3])
@pytest.mark.parametrize(
    "format",
    [
        Format("fp4", 32),
        Format("nvfp4"),
        Format("int4", 608),
        Format("int4"),
        Format("nf4", 4096),
        Format("fp8"),
    ],
    ids=str,
)
def test_scales_fit_in_float16_whenever_the_weights_do(force, format, size):
    force("64-1-2", 2)
    weight = kbit.quantize_tensor(rand(70, 608, dtype=torch.float32) * size, format)
    x = rand(70, 608, dtype=torch.float16) / 100
    assert_close(kbit.linear(x, weight), exact_linear(x, weight))


@pytest.mark.parametrize("name", ["nf4", "fp8"])
def test_stored_codebook_of_any_size(force, name):
    force("64-1-2", 1)
    weight, x = kbit.quantize_tensor(rand(70, 576), name), rand(70, 576, dtype=torch.float16)
    odd = dataclasses.replace(weight, codebook=weight.codebook * 1e6, scales=weight.scales / -1e6)
    assert_close(kbit.linear(x, odd), exact_linear(x, odd))


def test_nan_stays_in_its_row_and_column(force):
    force("64-1-2", 1)
    values, x = rand(70, 576), rand(70, 576)
    values[5, 0] = values[9, 575] = x[1, 575] = torch.nan
    assert_equal(kbit.linear(x, kbit.quantize_tensor(values)).isnan(), (x @ values.T).isnan())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("columns", [None, 0, 3, 70, 208])
@pytest.mark.parametrize("sizes", [(1, 8), (300, 1000), (1000, 4104), (2100, 6920)], ids=str)
def test_int8_matmul(sizes, columns, dtype):
    rows, height = sizes
    x, bias = rand(rows, 208, dtype=dtype).clamp(-4, 4), rand(height, dtype=dtype)
    if columns:
        x[torch.randint(rows, (columns,)), torch.randperm(208)[:columns]] = 50
    a, a_scales, outliers = int8.quantize_rows(x, None, 0 if columns is None else 6)
    b, b_scales, _ = int8.quantize_rows(rand(height, 208))
    scaling = Scaling(dtype, a_scales, b_scales, bias if columns else None, x, outliers)
    expected = reference.int8_matmul(a, b, scaling._replace(dtype=torch.float32))
    assert_close(cuda.int8_matmul(a, b, scaling), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("threshold", [0, 6, 0.1])
@pytest.mark.parametrize("width", [208, 2048, 4112])
def test_planned_llm_int8_equals_its_two_steps(width, threshold, dtype):
    x, bias = rand(3, 101, width, dtype=dtype), rand(136, dtype=dtype)
    x[0, 0], x[0, 1], x[0, 2, 5], x[1, :, ::70] = 0, x[0, 1] * 1e-38, torch.nan, 50
    if not threshold:
        x[0, 3, 7] = torch.inf
    codes, scales, _ = int8.quantize_rows(rand(136, width))
    rows = x.view(-1, width)
    a, a_scales, marked = int8.quantize_rows(rows, None, threshold)
    want = cuda.int8_matmul(a, codes, Scaling(dtype, a_scales, scales, bias, rows, marked))
    shifted = torch.empty(x.numel() + 1, dtype=dtype, device="cuda")[1:].view_as(x).copy_(x)
    for given in x, shifted:
        y, outliers = cuda.plan_llm_int8(x, 136, threshold)(given, codes, scales, bias)
        assert_equal(y, want.view(3, 101, 136))
        assert outliers is None if not threshold else outliers.equal(marked)
