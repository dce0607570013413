"""The formats of other tools' files on the GPU backends, against the reference."""

import os

import pytest
import torch
from fused_support import assert_generates_like, decoder, optimized
from kernel_support import random_weight, shifted
from support import COMPACT_FORMATS, DTYPES, assert_close, assert_equal, exact_linear

import kbit
from kbit import Format
from kbit.formats.tensor import assemble, parts_of, spec_of
from kbit.kernels import backends, dispatch
from kbit.kernels.steps import Matrix, Project
from kbit.ops.grouped import grouped_linear

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
HALF = torch.float16 if INTERPRETED else torch.bfloat16
_SAMPLE = "q4_k", "q6_k", "fp8_tiles", "uint3", "uint4-fp16-actorder"

every_format = pytest.mark.parametrize("format", COMPACT_FORMATS, ids=str)
some_formats = pytest.mark.parametrize(
    "format",
    [
        pytest.param(each, marks=[pytest.mark.thorough] * (each.name not in _SAMPLE) * INTERPRETED)
        for each in COMPACT_FORMATS
    ],
    ids=str,
)


def runs(operation, *backends, **options):
    return pytest.mark.runs(operation, only=backends or ("triton", "cuda"), **options)


@some_formats
@runs("plan_dequantize")
def test_dequantize(backend_device, format):
    for shape, dtype in ((3, 37), DTYPES[0]), ((131, 48), DTYPES[1]), ((3, 1280), HALF):
        weight = random_weight(format, *shape)
        with kbit.use_backend("reference"):
            want = weight.dequantize(dtype)
        assert_equal(weight.to(backend_device).dequantize(dtype), want)


def check_linear(device, weight, dtype, counts):
    (height, width), weight = weight.shape, weight.to(device)
    for rows in counts:
        x, bias = (torch.randn(size).add(0.2).to(device, dtype) for size in [(rows, width), height])
        assert kbit.which_backend(x, weight).fused
        assert_close(kbit.linear(x, weight, bias), exact_linear(x, weight, bias))


@some_formats
@runs("plan_linear", "triton")
def test_linear_in_float32(backend_device, format):
    check_linear(backend_device, random_weight(format, 7, 288), torch.float32, [2])


@every_format
@pytest.mark.parametrize(
    ("dtype", "counts"), [(DTYPES[1], [9, 70]), (torch.bfloat16, [1, 40, 128])]
)
@runs("plan_linear", "cuda")
def test_linear(backend_device, format, dtype, counts):
    check_linear(backend_device, random_weight(format, 131, 2432), dtype, counts)


@every_format
@runs("plan_linear", "cuda")
def test_whole_runs_of_scales_at_any_address(backend_device, format):
    weight = random_weight(format, 131, 2816).to(backend_device)
    moved = assemble(spec_of(weight), [*map(shifted, parts_of(weight))], weight.dtype)
    check_linear(backend_device, moved, torch.bfloat16, [2, 70])


@pytest.mark.parametrize("name", ["uint4-bf16", "int5-fp16", "uint8-fp16", "fp8-bf16"])
@runs("plan_linear")
def test_a_scale_per_row(backend_device, name):
    counts = [1, 70] if backends.forced() == "cuda" else [1]
    check_linear(backend_device, random_weight(Format(name, 384), 11, 384), HALF, counts)


@runs("plan_linear", declined=lambda backend, **_: backend == "cuda")
def test_packed_scales_in_rows_of_another_width(backend_device):
    check_linear(backend_device, random_weight("q4_k", 11, 96), HALF, [1])


@some_formats
@pytest.mark.parametrize("pairs", [2, 20])
@runs("plan_grouped", declined=lambda backend, pairs, **_: backend == "cuda" and pairs > 3)
def test_experts_and_their_gradient(backend_device, format, pairs):
    weight = random_weight(format, 3 * 50, 128).to(backend_device)
    ids = torch.tensor([2, 0] * (pairs // 2), device=backend_device)
    x, grad = (torch.randn(pairs, size).to(backend_device, HALF) for size in (128, 50))
    got = grouped_linear(x.requires_grad_(), ids, spec_of(weight), parts_of(weight), None, 3)
    want = exact_linear(x, weight).view(pairs, 3, 50)[torch.arange(pairs), ids]
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(y, x, grad.to(y))[0] for y in (got, want)))


@pytest.mark.parametrize(
    "names",
    [["q4_k"] * 3, ["q4_k", "q4_k", "q6_k"], ["uint4-fp16", "uint4-fp16-actorder"]],
    ids=str,
)
@runs("plan_linear")
def test_as_a_step(backend_device, names):
    """The weights go together if they can, and else each as a matmul of its own."""
    weights = [random_weight(name, 9 + i, 256).to(backend_device) for i, name in enumerate(names)]
    x = torch.randn(2, 256).to(backend_device, HALF)
    outs = [x.new_empty(2, weight.shape[0]) for weight in weights]
    step = Project(x, [Matrix(spec_of(w), parts_of(w), None) for w in weights], outs)
    for run in dispatch.plan_steps([step]):
        run()
    for out, weight in zip(outs, weights, strict=True):
        assert_close(out, exact_linear(x, weight))
        assert_close(out, kbit.linear(x, weight))


@pytest.mark.parametrize("name", ["q4_k_m", "uint4-bf16", "uint4-fp16-actorder", "fp8_tiles"])
def test_fused_blocks(name, device):
    sizes = {"hidden_size": 256, "intermediate_size": 256}
    plain = decoder("qwen2", name, device, torch.half if device.type == "cuda" else None, **sizes)
    assert_generates_like(optimized(plain), plain, 4)
