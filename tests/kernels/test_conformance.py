"""Every operation on every backend, against the reference on the CPU."""

import dataclasses
import os

import pytest
import torch
from kernel_support import shifted
from support import (
    DTYPES,
    assert_close,
    assert_equal,
    assert_same_tensor,
    exact_linear,
    matmul_tolerance,
)

import kbit
from kbit import Format
from kbit.formats import packing
from kbit.formats.activations import Activations
from kbit.formats.grid import Grid
from kbit.formats.levels import levels_of
from kbit.formats.presets import BLOCK_SIZES
from kbit.formats.tensor import parts_of, spec_of
from kbit.kernels import backends, dispatch, reference
from kbit.kernels.interface import Rounding, Search
from kbit.kernels.reference import rounding as reference_rounding
from kbit.methods.scales import nest_scales
from kbit.ops.matmul import linear_on_parts

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # NumPy meets a NaN

NF4, NESTED = Format("nf4"), Format("nf4", nested=True)
INT8, BLOCKS8 = Format("int8"), Format("dynamic8")


def check_codec(values, format, device):
    with kbit.use_backend("reference"):
        expected = kbit.quantize_tensor(values, format)
        dense = expected.dequantize()
    got = kbit.quantize_tensor(values.to(device), format)
    assert_same_tensor(got, expected)
    assert_equal(got.dequantize(), dense)
    return dense


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "format",
    [
        NF4,
        NESTED,
        Format("fp4"),
        Format("fp4", 32, True),
        INT8,
        BLOCKS8,
        Format("dynamic8", 64, True),
    ],
    ids=str,
)
@pytest.mark.runs("quantize", "plan_dequantize")
def test_codec(backend_device, format, dtype):
    for count in (1, 33, 64, 20001):
        check_codec(torch.randn(count).to(dtype), format, backend_device)


@pytest.mark.parametrize("block_size", BLOCK_SIZES)
@pytest.mark.runs("quantize", "plan_dequantize")
def test_codec_block_sizes(backend_device, block_size):
    values = torch.randn(97, 101) * torch.rand(97, 1)
    check_codec(values, Format("nf4", block_size), backend_device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("odd_one", [1, 0, 1e-3, 0.05, 65504])
@pytest.mark.parametrize("place", [0, -1])
@pytest.mark.runs("nest")
def test_one_odd_scale_among_nested_ones(backend_device, dtype, odd_one, place):
    """Wherever it is, it decides whether the safeguards act."""
    scales = 1 + torch.rand(2**19 + 4099 if backend_device.type == "cuda" else 4099)
    scales[place] = odd_one
    check_nesting(scales, dtype, backend_device)


@pytest.mark.runs("nest")
def test_nested_scales_at_the_top_of_the_dtype(backend_device):
    for least in range(60000, 65504, 500):
        check_nesting(torch.tensor([least, 65504.0, 65504, 65504]), torch.float16, backend_device)


def check_nesting(scales, dtype, device):
    with kbit.use_backend("reference"):
        expected, expected_again = nest_scales(scales, dtype)
    parts, again = nest_scales(scales.to(device), dtype)
    assert (again is None) == (expected_again is None)
    for got, wanted in zip(parts, expected, strict=True):
        assert_equal(got, wanted)


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.runs("quantize")
def test_nested_scales_refuse_a_non_finite_value(backend_device, bad):
    values = torch.randn(300, 64)
    values[-1, -1] = bad
    with pytest.raises(ValueError, match="cannot hold a NaN"):
        kbit.quantize_tensor(values.to(backend_device), NESTED)


@pytest.mark.parametrize("name", ["nf4", "fp4"])
@pytest.mark.runs("quantize", "plan_dequantize")
def test_values_on_and_beside_boundaries(backend_device, name):
    table = torch.tensor(Format(name).codebook).sort().values
    middles = (table[1:] + table[:-1]) / 2
    beside = [middles.nextafter(torch.tensor(side)) for side in (-2.0, 2.0)]
    check_codec(torch.cat([table, middles, *beside]), Format(name), backend_device)


@pytest.mark.runs("quantize", "plan_dequantize")
def test_8_bit_boundaries_under_scales_of_any_size(backend_device):
    """Here a quotient that is off in its last bit gets another code."""
    table, count = torch.tensor(BLOCKS8.codebook), 60_000 if backend_device.type == "cuda" else 300
    scales = (1 + torch.rand(count, 1)) * torch.randint(-149, 128, (count, 1)).exp2()
    values = torch.cat([(table[1:] + table[:-1]) / 2, torch.ones(1)]) * scales
    for side in (values, values * 0, values * torch.inf):
        check_codec(values.nextafter(side), Format("dynamic8", 256), backend_device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", [NF4, INT8, Format("dynamic8", 64)], ids=str)
@pytest.mark.runs("quantize", "plan_dequantize")
def test_whole_range_of_the_dtype(backend_device, dtype, format):
    info = torch.finfo(dtype)
    top = min(info.max, torch.finfo().max / 127) if format == INT8 else info.max
    sizes = torch.tensor([0, info.tiny / 8, info.tiny, 1, top])[:, None]
    values = ((torch.rand(5, 64) * 2 - 1) * sizes).to(dtype)
    values[:, ::7] = 0
    dense = check_codec(values, format, backend_device)
    assert not dense[:, ::7].any()
    assert ((dense.double() - values.double()).abs() <= 0.2 * sizes).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("format", [NF4, INT8, Format("dynamic8", 64)], ids=str)
@pytest.mark.runs("quantize", "plan_dequantize")
def test_non_finite_value_stays_visible_and_in_its_block(backend_device, dtype, bad, format):
    values = torch.randn(3, 64).to(dtype)
    values[1, 37] = bad
    dense = check_codec(values, format, backend_device)
    assert dense.isfinite().any(1).tolist() == [True, False, True]


@pytest.mark.runs("quantize")
def test_codes_are_the_nearest(backend_device):
    values = torch.randn(64, 64)
    q = kbit.quantize_tensor(values.to(backend_device)).to("cpu")
    distances = (values.double() / q.scales[:, None]).view(-1, 1).sub(q.codebook).abs()
    chosen = distances.gather(1, packing.unpack(q.codes, 4, 4096).long()[:, None])[:, 0]
    assert (chosen <= distances.amin(1) + 2**-23).all()


def is_triton(weight):
    return backends.pick("plan_dequantize", weight.device, 4)[0] == "triton"


def check_linear(device, rows, shape, format=NF4, dtype=torch.float16, with_bias=True):
    height, width = shape
    values = torch.randn(shape) * (torch.rand(height, 1) + 0.5) * (torch.rand(width) + 0.5)
    with kbit.use_backend("reference"):
        weight = kbit.quantize_tensor(values, format).to(device)
    bias = torch.randn(height).to(device, dtype) if with_bias else None
    for count in rows:
        if count > max(rows[0], 9) and os.environ.get("TRITON_INTERPRET") and is_triton(weight):
            break  # the same slow dequantize again
        x = torch.randn(count, width).to(device, dtype)
        y = kbit.linear(x, weight, bias)
        assert y.dtype == dtype
        assert_close(y, exact_linear(x, weight, bias), matmul_tolerance(x))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", [NF4, NESTED, Format("fp4"), INT8], ids=str)
@pytest.mark.runs("plan_linear")
def test_linear_row_counts(backend_device, format, dtype):
    check_linear(backend_device, [1, 2, 7, 9, 24, 32, 70, 140], (35, 576), format, dtype)


@pytest.mark.parametrize(
    "shape", [(17, 32), (19, 96), (130, 896), (9, 11008), (17, 33), (30, 100), (16, 1)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("format", [NESTED, INT8], ids=str)
@pytest.mark.runs("plan_linear", declined=lambda backend, shape, **_: shape[1] % 32)
def test_linear_shapes(backend_device, shape, dtype, format):
    check_linear(backend_device, [1, 5], shape, format, dtype, with_bias=False)


@pytest.mark.runs("plan_linear", declined=lambda backend, **_: backend == "triton")
def test_linear_with_one_output(backend_device):
    check_linear(backend_device, [24], (1, 128))


@pytest.mark.parametrize("block_size", BLOCK_SIZES)
@pytest.mark.runs("plan_linear")
def test_linear_blocks_that_span_rows(backend_device, block_size):
    check_linear(backend_device, [1, 4], (21, 576), Format("nf4", block_size))


# One of each kind that kernels tell apart. They read any other table in the same way.
OWN = ["binary", "int2", "int3", "int4", "sint8", "affine3", "affine8", "fp8"]


def lacks_kernel(backend, name, width, block_size, **_):
    """The limits that docs/architecture.md states."""
    if backend == "triton":
        return width % 32 or block_size % 16
    if backend == "cuda" and width % 32:
        return True
    return block_size != width and block_size.bit_count() > 1


@pytest.mark.parametrize("name", OWN)
@pytest.mark.runs("plan_dequantize")
def test_own_formats_decode(backend_device, name):
    for count, block_size, dtype in [(1, 64, 0), (1001, 27, 0), (5000, 64, 1), (4999, 10**9, 0)]:
        values = (torch.randn(count) + 0.3).to(DTYPES[dtype])
        with kbit.use_backend("reference"):
            weight = kbit.quantize_tensor(values, Format(name, block_size))
            dense = weight.dequantize()
        assert_equal(weight.to(backend_device).dequantize(), dense)


@pytest.mark.parametrize("name", OWN)
@pytest.mark.parametrize(
    ("width", "block_size"), [(576, 576), (256, 64), (96, 32), (1048, 1048), (64, 48)]
)
@pytest.mark.runs("plan_linear", declined=lacks_kernel)
def test_own_formats_multiply(backend_device, name, width, block_size):
    check_linear(backend_device, [1, 4], (35, width), Format(name, block_size))


@pytest.mark.parametrize("name", OWN[:3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.runs("plan_linear")
def test_own_formats_row_counts(backend_device, name, dtype):
    check_linear(backend_device, [1, 20, 70], (150, 2304), Format(name), dtype)


@pytest.mark.parametrize(
    "format", [Format("mxfp4"), Format("nvfp4"), Format("nf3", nested=True)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.runs("plan_linear")
def test_formats_of_8_bit_floats_and_scales(backend_device, format, dtype):
    check_linear(backend_device, [1, 3, 20], (70, 608), format, dtype)


@pytest.mark.parametrize("name", ["nf4", "nf3", "affine3", "sint8"])
@pytest.mark.parametrize(("size", "weighted", "refit"), [(64, False, True), (200, True, False)])
@pytest.mark.runs("best_scales")
def test_best_scales(backend_device, name, size, weighted, refit):
    blocks, weights = torch.randn(70, size), torch.rand(70, size) if weighted else None
    blocks[3], blocks[4, 1] = 0, torch.nan
    with kbit.use_backend("reference"):
        start = kbit.quantize_tensor(blocks, name, block_size=size if name != "nf4" else 64)
    top = levels_of(start.format, blocks.device).ascending[-1]
    candidates = torch.tensor([1, 0.8, -0.9, 1.1])[:, None] * blocks.abs().amax(1) / top
    found = []
    for device, backend in (blocks.device, reference), (backend_device, dispatch):
        b, w, c, z = (
            t if t is None else t.to(device) for t in (blocks, weights, candidates, start.zeros)
        )
        found.append(
            backend.best_scales(Search(b, w, levels_of(start.format, device), c, z, refit)).cpu()
        )
    torch.testing.assert_close(*found, rtol=1e-4, atol=0, equal_nan=True)


@pytest.mark.runs("plan_linear")
def test_stored_codebook_and_negative_scales_are_used(backend_device):
    with kbit.use_backend("reference"):
        weight = kbit.quantize_tensor(torch.randn(16, 128))
    odd = dataclasses.replace(weight, codebook=torch.randn(16), scales=torch.randn(32))
    odd, x = odd.to(backend_device), torch.randn(2, 128).to(backend_device, torch.float16)
    assert_close(kbit.linear(x, odd), exact_linear(x, odd))


@pytest.mark.parametrize("size", [1e-35, 1e-17, 1e35])
@pytest.mark.parametrize("name", ["nf4", "int4", "ternary", "binary"])
@pytest.mark.runs("plan_linear", declined=lambda backend, **_: backend == "cuda")
def test_one_row_keeps_its_range_beside_an_outlier(backend_device, size, name):
    values, x = torch.randn(64, 128), torch.randn(1, 128, device=backend_device) * size / 1000
    x[0, 5] *= 1000
    weight = kbit.quantize_tensor(values.to(backend_device), name, block_size=128)
    assert_close(kbit.linear(x, weight), exact_linear(x, weight), matmul_tolerance(x))


@pytest.mark.parametrize("name", ["int4", "int2", "binary", "sint8"])
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("grid", [Grid(0, 15, scale=0.2), Grid(-1, 1, "signs", 0.7)])
@pytest.mark.runs("plan_rounded_linear", declined=lambda backend, **_: backend != "cpu")
def test_input_is_rounded_within_the_matmul(backend_device, name, rows, grid):
    weight = kbit.quantize_tensor(torch.randn(9, 264).to(backend_device), name, block_size=264)
    for dtype in DTYPES[:2]:
        x = torch.randn(rows, 264).to(backend_device, dtype)
        rounded = reference_rounding.fake_quantize(x, Rounding(grid, x.numel()))
        y = linear_on_parts(x, spec_of(weight), parts_of(weight), None, Activations(grid))
        assert_close(y, exact_linear(rounded, weight), matmul_tolerance(x))
        x[0, 3] = torch.nan
        assert (
            linear_on_parts(x, spec_of(weight), parts_of(weight), None, Activations(grid))[0]
            .isnan()
            .all()
        )


@pytest.mark.runs("plan_linear")
def test_nan_stays_in_its_row_and_column(backend_device):
    values, x = torch.randn(20, 192), torch.randn(3, 192).half()
    values[5, 0] = x[1, 191] = float("nan")
    y = kbit.linear(x.to(backend_device), kbit.quantize_tensor(values.to(backend_device)))
    assert_equal(y.isnan(), (x @ values.half().T).isnan())


@pytest.mark.runs("plan_linear")
def test_unaligned_and_strided_arguments(backend_device):
    weight = kbit.quantize_tensor(torch.randn(24, 128, device=backend_device))
    x = torch.randn(4, 128, device=backend_device).half()
    bias = torch.randn(48, device=backend_device).half()[::2]
    moved = dataclasses.replace(weight, codes=shifted(weight.codes), scales=shifted(weight.scales))
    assert_equal(moved.dequantize(), weight.dequantize())
    for view in (shifted(x), x.t().contiguous().t(), x[:1].expand(4, 128)):
        assert_close(kbit.linear(view, moved, bias), exact_linear(view, weight, bias))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.runs(
    "plan_linear",
    declined=lambda backend, dtype, **_: backend == "triton" and dtype != torch.float32,
)
def test_gradients(backend_device, dtype):
    weight = kbit.quantize_tensor(torch.randn(40, 96, device=backend_device), NESTED)
    x, bias, grad = (torch.randn(s).to(backend_device, dtype) for s in [(2, 3, 96), 40, (2, 3, 40)])
    inputs = x.requires_grad_(), bias.requires_grad_()
    got = torch.autograd.grad(kbit.linear(x, weight, bias), inputs, grad)
    expected = torch.autograd.grad(exact_linear(x, weight, bias), inputs, grad.double())
    for pair in zip(got, expected, strict=True):
        assert_close(*pair)
