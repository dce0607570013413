import pytest
import torch
from support import DTYPES, assert_close, assert_equal

import kbit
from kbit import functional as F

SIZE = (1024, 1024)
DRAWS = {"normal": torch.randn, "uniform": torch.rand}


def by_quantiles(values):
    code = F.estimate_quantiles(values)
    return F.dequantize_no_absmax(F.quantize_no_absmax(values, code), code)


@pytest.mark.parametrize(
    ("round_trip", "draw", "mean", "worst"),
    [
        (by_quantiles, "normal", 0.0075, None),
        (by_quantiles, "uniform", 0.001, 0.005),
        (lambda x: F.dequantize(*F.quantize(x)), "normal", 0.0135, None),
        (lambda x: F.dequantize(*F.quantize(x)), "uniform", 0.004, 0.01),
        (lambda x: F.dequantize_blockwise(*F.quantize_blockwise(x)), "normal", 0.011, None),
        (lambda x: F.dequantize_blockwise(*F.quantize_blockwise(x)), "uniform", 0.0033, 0.01),
        (
            lambda x: F.dequantize_blockwise(*F.quantize_blockwise(x, nested=True)),
            "normal",
            0.011,
            None,
        ),
    ],
)
def test_round_trip_error(device, round_trip, draw, mean, worst):
    values = DRAWS[draw](SIZE).to(device)
    error = (round_trip(values) - values).abs()
    assert error.mean() < mean
    assert worst is None or error.max() < worst


@pytest.mark.parametrize("dtype", DTYPES)
def test_quantiles(device, dtype):
    levels = torch.linspace(1 / 512, 511 / 512, 256, device=device)
    normal, uniform = (draw(SIZE).to(device, dtype) for draw in DRAWS.values())
    torch.testing.assert_close(
        F.estimate_quantiles(normal), normal.float().quantile(levels), atol=0.05, rtol=0
    )
    torch.testing.assert_close(F.estimate_quantiles(uniform), levels, atol=1e-3, rtol=0.01)


def test_quantiles_of_any_size_and_number(device):
    out = torch.empty(3, device=device)
    assert F.estimate_quantiles(torch.arange(2.0**24 + 1, device=device), out, 0.25, 3) is out
    assert out.tolist() == [2**22, 2**23, 3 * 2**22]
    assert F.estimate_quantiles(torch.tensor([1, torch.nan], device=device)).isnan().all()
    with pytest.raises(ValueError, match="need values"):
        F.estimate_quantiles(torch.empty(0))


def test_ways_to_pass_the_state(device):
    values = torch.randn(3, 4096, device=device)
    codes, state = F.quantize_blockwise(values)
    dense = F.dequantize_blockwise(codes, state)
    assert (codes.shape, codes.dtype, state.blocksize) == (values.shape, torch.uint8, 4096)
    assert_equal(state[0], values.abs().amax(1))
    assert_equal(F.dequantize_blockwise(codes, (state.absmax, state.code)), dense)
    assert_equal(F.dequantize_blockwise(codes, absmax=state.absmax), dense)
    assert_equal(F.dequantize_blockwise(codes, state, values), dense)
    assert F.dequantize_blockwise(codes, state, out=values) is values
    assert_equal(values, dense)


@pytest.mark.parametrize("nested", [False, True])
def test_state_through_a_dict(nested):
    state = F.quantize_blockwise(torch.randn(999).half(), blocksize=64, nested=nested)[1]
    assert F.QuantState.from_dict(state.as_dict(), "cpu") == state


def test_bad_arguments():
    values = torch.randn(4096)
    codes, state = F.quantize_blockwise(values, blocksize=256)
    for call, message in [
        (lambda: F.dequantize_blockwise(codes, (state.absmax, state.code)), "scales has 16"),
        (lambda: F.dequantize_blockwise(codes), "needs a QuantState"),
        (lambda: F.dequantize_blockwise(*F.quantize_4bit(values)), "dequantize_4bit"),
        (lambda: F.quantize_blockwise(values, torch.ones(257)), "up to 256"),
        (lambda: F.quantize_blockwise(values, torch.tensor([0, torch.nan])), "finite"),
        (lambda: F.quantize_blockwise(values, rand=torch.rand(10)), "at least 1024"),
        (lambda: F.quantize_no_absmax(values / 0, state.code), "NaN"),
        (lambda: F.quantize_4bit(values, quant_type="int8"), "unknown 4-bit"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_stochastic_rounding_is_unbiased(device):
    values = torch.randn(SIZE, device=device)
    values[:, 0] = 0
    rand = torch.rand(1024) * 0.9  # even with a biased sample
    nearest, _ = F.quantize_blockwise(values)
    codes, state = F.quantize_blockwise(values, rand=rand)
    moves = codes.int() - nearest.int()
    assert moves.abs().max() == 1
    assert abs(moves.float().mean()) < 0.01 < 0.2 < moves.float().abs().mean()
    dense = F.dequantize_blockwise(codes, state)
    assert abs((dense - values).mean()) < 1e-4
    assert not dense[:, 0].any()


@pytest.mark.gpu
def test_cpu_and_gpu_agree():
    values = torch.randn(SIZE)
    (a, state_a), (b, state_b) = F.quantize_blockwise(values), F.quantize_blockwise(values.cuda())
    assert_equal([a, state_a.absmax], [b, state_b.absmax])


def test_own_code_works_everywhere_and_is_never_stale(device):
    values = torch.randn(8192, device=device)
    code = F.estimate_quantiles(values, offset=0).double()
    code /= code.abs().max()
    for _ in range(2):
        assert_close(F.dequantize(*F.quantize(values, code)), values, 0.1)
        assert_close(F.dequantize_blockwise(*F.quantize_blockwise(values, code)), values, 0.1)
        code.neg_()


def test_nan_stays_visible_under_one_scale(device):
    assert F.dequantize(*F.quantize(torch.tensor([1, torch.nan], device=device))).isnan().all()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *(("dynamic", a) for a in [(), (False,), (True, 4), (True, 3, 4), (True, 2, 4)]),
        *(("fp8", a) for a in [(), (True, 4, 3), (False, 4, 4), (True, 2, 1, 4)]),
        *(("linear", a) for a in [(), (False,), (True, 8, False), (True, 3)]),
    ],
)
def test_maps_are_those_of_bitsandbytes(bnb, name, arguments):
    ours, theirs = (
        getattr(lib.functional, f"create_{name}_map")(*arguments) for lib in (kbit, bnb)
    )
    # Its linear map has float32 rounding, where ours has an exact zero.
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2**-23 if name == "linear" else 0)


def test_normal_map_is_nf4_and_n_is_the_exponent():
    torch.testing.assert_close(F.create_normal_map().unique(), F.get_4bit_type("nf4", "cpu"))
    symmetric = F.create_normal_map(use_extra_value=False).unique()
    assert_equal(symmetric, -symmetric.flip(0))
    assert_equal(F.create_dynamic_map(n=4), F.create_dynamic_map(max_exponent_bits=4))
    assert len(F.create_dynamic_map(signed=False, n=4)) == 256


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_percentile_clipping(device, dtype):
    history, norms = torch.zeros(100, device=device), torch.zeros(100)
    for step in range(1, 120):
        grad = (torch.randn(64, 64) * 1000 * (1 + step % 7)).to(device, dtype)
        true = grad.double().norm().float().cpu()
        norms[slice(None) if step == 1 else step % 100] = true
        clip = norms.sort().values[5]
        got = F.percentile_clipping(grad, history, step)
        torch.testing.assert_close(
            got, (true, clip, (clip / true).clamp(max=1)), check_device=False
        )
    assert_close(history, norms.square())
    assert F.percentile_clipping(grad * 0, history, 1)[2] == 1


def test_histogram(device):
    rows, columns = torch.tensor([[0, 2, 0], [1, 0, 1]], dtype=torch.int32, device=device)
    histogram = torch.ones(3, 2, device=device)
    F.histogram_scatter_add_2d(histogram, rows, columns, torch.tensor([1.0, 2, 4], device=device))
    assert histogram.tolist() == [[1, 6], [1, 1], [3, 1]]
