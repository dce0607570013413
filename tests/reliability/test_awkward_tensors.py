"""Awkward values, shapes and states, in every format and through the bitsandbytes functions."""

import pytest
import torch
from support import DTYPES, LAYER_FORMATS, assert_close, assert_equal, relative_error

import kbit
from kbit import functional as F

every_format = pytest.mark.parametrize("format", LAYER_FORMATS, ids=str)


def decoded(values, format, method="rtn"):
    return kbit.quantize_tensor(values, format, method=method).dequantize()


@every_format
def test_any_shape_and_stride(device, format):
    for shape in [(), (0,), (3, 0), (1,), (2, 3, 5)]:
        values = torch.randn(shape, device=device)
        found = decoded(values, format)
        assert (found.shape, bool(found.isfinite().all())) == (shape, True)
    values = torch.randn(4, 256, device=device)
    for view in (values.T, values[:1].expand(4, -1), values._neg_view()):
        plain = torch.empty(view.shape, device=device).copy_(view)
        assert_equal(decoded(view, format, "search"), decoded(plain, format, "search"))


def test_a_search_reads_zeros_that_have_no_memory(device):
    assert not decoded(torch._efficientzerotensor(4, 64, device=device), "nf4", "search").any()


@every_format
def test_range_signs_and_zeros_survive(device, format):
    values = torch.randn(4, 256, device=device)
    usual = relative_error(decoded(values, format), values)
    for size in (2.0**-110, 2.0**110):
        assert_close(decoded(values * size, format), values * size, usual * 1.05)
    uneven = values * torch.logspace(-6, 3, 4, device=device)[:, None]
    assert (decoded(uneven, format) * uneven >= 0).all()
    assert not decoded(values * 0, format).any()
    if format.name != "binary":
        values[:, ::3] = values[2] = 0
        assert not decoded(values, format)[values == 0].any()


@every_format
@pytest.mark.parametrize("method", ["rtn", "search"])
def test_the_top_of_float16_stays_finite(device, format, method):
    values = (torch.randn(4, 256, device=device) * 3e4).clamp(-65504, 65504)
    usual = relative_error(decoded(values / 16, format), values / 16)
    assert_close(decoded(values.half(), format, method), values, usual * 1.25)


@every_format
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_what_is_not_finite_shows_in_its_block_or_is_refused(device, format, bad):
    values = torch.randn(4, 256, device=device)
    values[1, 7] = bad
    if ", nested" in str(format):
        with pytest.raises(ValueError, match="NaN or an infinity"):
            decoded(values, format)
    else:
        finite = decoded(values, format).isfinite()
        assert (bool(finite[1, 7]), bool(finite[[0, 2, 3]].all())) == (False, True)


@pytest.mark.parametrize("name", ["affine4", "sint8"])
def test_a_block_far_larger_than_the_tensor(device, name):
    values, x = torch.randn(8, 64, device=device), torch.randn(3, 64, device=device)
    weight = kbit.quantize_tensor(values, name, block_size=2**40 + 64)
    dense = decoded(values, kbit.Format(name, 512))
    assert_equal(weight.dequantize(), dense)
    assert_close(kbit.linear(x, weight), x.double() @ dense.double().T)


def in_4_bits(values, **options):
    return F.dequantize_4bit(*F.quantize_4bit(values, **{"quant_type": "nf4"} | options))


def in_8_bits(values, **options):
    return F.dequantize_blockwise(*F.quantize_blockwise(values, **{"blocksize": 256} | options))


# With each, a bound on the relative error for normal values.
ROUND_TRIPS = {
    "nf4": (in_4_bits, 0.12),
    "nested": (lambda x: in_4_bits(x, compress_statistics=True), 0.12),
    "fp4": (lambda x: in_4_bits(x, quant_type="fp4", compress_statistics=True), 0.15),
    "blockwise": (in_8_bits, 0.02),
}
every_function = pytest.mark.parametrize(("trip", "bound"), ROUND_TRIPS.values(), ids=ROUND_TRIPS)


@every_function
def test_functions_keep_dtype_shape_and_range(device, trip, bound):
    for dtype in (*DTYPES, torch.float64):
        values = torch.randn(12, 90, device=device).to(dtype)
        assert trip(values).dtype == dtype
        assert_close(trip(values), values, bound)
    for shape in [(0,), (0, 32), (5, 0), (192,), (3, 8, 64), (6, 5, 3, 3)]:
        values = torch.randn(shape, device=device)
        assert_close(trip(values), values, bound)
    for exact in (torch.tensor(3.0), torch.tensor([[2.0, 0.0]]), torch.zeros(3, 64)):
        assert_equal(trip(exact.to(device)), exact)
    huge = (torch.randn(6, 64, device=device) * 1e33).bfloat16()
    assert_close(trip(huge), huge, bound)
    top = (torch.randn(40, 64, device=device) * 4e4).clamp(-65504, 65504).half()
    top[25:] /= 1000
    assert_close(trip(top), top, bound)


@every_function
def test_functions_with_strides_zeros_and_outliers(device, trip, bound):
    values = torch.randn(96, 64, device=device) / 50
    for view in (values.T, values[1::3, ::2], values[5].expand(6, -1)):
        assert_equal(trip(view), trip(view.contiguous()))
    values[:, ::5] = values[4] = 0
    values[70:] /= 2000
    for outlier in (0.7, 30, 900):
        values[1, 1] = outlier
        found = trip(values)
        assert not found[values == 0].any()
        assert (found * values >= 0).all()
    tiny = values[:4] * 1e-38
    assert trip(tiny).isfinite().all()
    assert not trip(tiny)[tiny == 0].any()


@every_function
def test_functions_under_another_default_dtype(device, trip, bound):
    values = torch.randn(20, 64, device=device)
    expected = trip(values)
    torch.set_default_dtype(torch.float64)
    try:
        assert_equal(trip(values), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("trip", [in_4_bits, in_8_bits])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_functions_confine_what_is_not_finite(device, trip, bad):
    values = torch.randn(3, 256, device=device)
    expected, values[2, 200] = trip(values), bad
    assert not trip(values)[2, 200].isfinite()
    assert_equal(trip(values)[:2], expected[:2])


def test_storage_buffers_and_graphs(device):
    values = torch.nn.Parameter(torch.randn(6, 64, device=device))
    for storage in DTYPES:
        assert_equal(in_4_bits(values, quant_storage=storage), in_4_bits(values))
    pairs = (F.quantize_4bit, F.dequantize_4bit), (F.quantize_blockwise, F.dequantize_blockwise)
    for quantize, dequantize in pairs:
        (codes, state), out = quantize(values), torch.zeros_like(values)
        dequantize(codes, state, out=out)
        assert_equal(out, dequantize(codes, state))
        assert not state.absmax.requires_grad


def test_a_saved_state_is_checked_and_left_alone(device):
    values = torch.randn(16, 128, device=device)
    codes, state = F.quantize_4bit(values, compress_statistics=True)
    good = state.as_dict(packed=True)
    wider = F.quantize_4bit(values, blocksize=256, compress_statistics=True)[1].as_dict(packed=True)

    def restore(entries):
        return F.dequantize_4bit(codes, F.QuantState.from_dict(entries, device))

    assert_equal(restore(good), F.dequantize_4bit(codes, state))
    assert_equal(good, state.as_dict(packed=True))
    for message, bad in [
        ("absmax is missing", {k: v for k, v in good.items() if k != "absmax"}),
        ("nested_absmax is missing", {k: v for k, v in good.items() if "nested" not in k}),
        ("has 0 elements", good | {"absmax": good["absmax"][:0]}),
        ("has 32 elements", wider | {"absmax": good["absmax"]}),
        ("cast", {k: v.half() if v.is_floating_point() else v for k, v in good.items()}),
    ]:
        with pytest.raises(ValueError, match=message):
            restore(bad)


def test_8_bit_codebooks_and_block_sizes(device):
    for signed in (True, False):
        table = F.create_dynamic_map(signed=signed).to(device)
        assert_equal(in_8_bits(table.clone(), code=table), table)
    values, even = torch.randn(1024, device=device), torch.linspace(-1, 1, 256, device=device)
    assert_equal(in_8_bits(values, code=even.double()), in_8_bits(values, code=even))
    for size in (0, -256, 2**65):
        with pytest.raises(ValueError, match="block size"):
            in_8_bits(values, blocksize=size)
    codes, state = F.quantize_blockwise(values, blocksize=256)
    with pytest.raises(ValueError, match="has 3 elements"):
        F.dequantize_blockwise(codes, absmax=state.absmax[:3], code=state.code, blocksize=256)


def test_int8_rows_and_long_sums(device):
    values = torch.randn(3, 4, 16, device=device).half()
    codes, scales, _ = F.int8_vectorwise_quant(values)
    assert_close(codes.view(12, 16) * scales.view(12, 1) / 127, values.view(12, 16), 0.01)
    a, b = torch.randint(-128, -90, (2, 8, 6000), dtype=torch.int8)
    assert_equal(F.int8_linear_matmul(a.to(device), b.to(device)).long(), a.long() @ b.long().T)
