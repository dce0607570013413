"""The opt-in int8 activations: each instruction set against the reference, and the switch."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import DTYPES, assert_close, assert_equal, exact_linear, relative_error, run_python

import kbit
from kbit import Format
from kbit.formats.activations import Activations
from kbit.formats.grid import Grid
from kbit.formats.tensor import parts_of, spec_of
from kbit.kernels import cpu
from kbit.ops.matmul import linear_on_parts

NESTED = Format("nf4", nested=True)

pytestmark = pytest.mark.skipif(cpu.load() == "portable", reason="needs AVX2 or NEON")


def in_int8(x, weight, bias=None):
    with kbit.int8_activations():
        assert kbit.which_backend(x, weight).int8_activations
        return kbit.linear(x, weight, bias)


def check(x, weight, bias=None):
    with kbit.use_backend("reference"):
        expected = in_int8(x.float(), weight, None if bias is None else bias.float())
    y = in_int8(x, weight, bias)
    assert y.dtype == x.dtype
    assert_equal(y.isnan(), expected.isnan())
    assert_close(y.nan_to_num(), expected.nan_to_num())
    return y


def uneven(height, width):
    return torch.randn(height, width) * (torch.rand(height, 1) + 0.5) * (torch.rand(width) + 0.5)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(
    "instruction_set", ["avx512", "avx512bw", "avx2", "neon"], indirect=True, ids="cpu-{}".format
)
class TestKernels:
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_row_counts(self, dtype):
        weight, bias = kbit.quantize_tensor(uneven(75, 576), NESTED), torch.randn(75).to(dtype)
        for rows in (1, 2, 3, 4, 5, 7, 8, 263):
            check(uneven(rows, 576).to(dtype), weight, bias)

    @pytest.mark.parametrize(
        ("height", "width"), [(33, 32), (19, 96), (64, 160), (17, 1120), (35, 11008)]
    )
    def test_formats_and_shapes(self, height, width):
        formats = [NESTED, Format("fp4", 32), Format("nf4", 4096, True), Format("int4", width)]
        formats += [Format("mxfp4"), Format("nvfp4"), Format("custom", codebook=torch.randn(11))]
        for format in formats:
            weight = kbit.quantize_tensor(uneven(height, width), format)
            for rows in (1, 2, 6):
                check(uneven(rows, width), weight)

    @pytest.mark.parametrize("rows", [1, 5])
    def test_largest_products_do_not_saturate(self, rows):
        signs = torch.tensor([1.0, -1.0]).repeat(3)[:, None].expand(6, 256)
        assert_close(in_int8(signs[:rows], kbit.quantize_tensor(signs)), signs[:rows] @ signs.T)

    @pytest.mark.parametrize("size", [1e-30, 1e33])
    def test_range_and_negative_scales(self, size):
        weight = kbit.quantize_tensor(torch.randn(16, 128))
        weight = dataclasses.replace(weight, scales=torch.randn(32))
        for rows in (1, 5):
            x = torch.randn(rows, 128) * size
            x[:, 32:64] = 0
            check(x, weight)

    @pytest.mark.parametrize("bad", [torch.nan, torch.inf])
    def test_non_finite_value_stays_in_its_row_and_column(self, bad):
        values, x = torch.randn(20, 96), torch.randn(5, 96)
        values[5, 0], x[1, 95] = torch.nan, bad
        weight = kbit.quantize_tensor(values, block_size=32)
        for rows in (x, x[:1], x[1:2]):
            assert_equal(check(rows, weight).isnan(), ~(rows @ values.T).isfinite())


@pytest.mark.parametrize(("name", "limit"), [("nf4", 0.009), ("int4", 0.006), ("mxfp4", 0.006)])
def test_error_is_as_documented(name, limit):
    x, weight = torch.randn(16, 1024), kbit.quantize_tensor(torch.randn(64, 1024), name)
    assert 0.004 < relative_error(in_int8(x, weight), exact_linear(x, weight)) < limit


@pytest.mark.parametrize("instruction_set", ["portable"], indirect=True)
def test_portable_kernels_decline(instruction_set):
    x, weight = torch.randn(2, 64), kbit.quantize_tensor(torch.randn(8, 64))
    with kbit.int8_activations():
        assert not kbit.which_backend(x, weight).int8_activations
        assert_close(kbit.linear(x, weight), exact_linear(x, weight))


def test_layers_follow_the_switch_in_their_own_thread():
    dense, x = torch.nn.Linear(64, 8), torch.randn(2, 3, 64)
    old = kbit.nn.LinearNF4(64, 8, compress_statistics=False)
    old.load_state_dict(dense.state_dict())
    own = kbit.nn.QuantLinear.from_linear(dense)
    rounded = in_int8(x, own.quantized_weight, dense.bias)
    for layer in (old.to("cpu"), own, torch.compile(own, backend="aot_eager", fullgraph=True)):
        exact = layer(x)
        assert not torch.equal(exact, rounded)
        with kbit.int8_activations(), ThreadPoolExecutor(1) as pool:
            assert_equal(layer(x), rounded)
            with kbit.int8_activations(False):
                assert_equal(layer(x), exact)
            assert_equal(pool.submit(layer, x).result(), exact)
        assert_equal(layer(x), exact)


def test_first_use_reaches_calls_that_were_already_planned():
    code = """
import torch, kbit
x, weight = torch.randn(2, 64), kbit.quantize_tensor(torch.randn(8, 64))
exact = kbit.linear(x, weight)
with kbit.int8_activations():
    print(torch.equal(kbit.linear(x, weight), exact), kbit.which_backend(x, weight))
print(torch.equal(kbit.linear(x, weight), exact), kbit.which_backend(x, weight))
"""
    assert run_python("-c", code).splitlines() == ["False cpu, int8 activations", "True cpu"]


def test_trained_grid_comes_first_and_gradients_pass_through():
    x, weight = torch.randn(3, 64), kbit.quantize_tensor(torch.randn(8, 64), "int4")
    with kbit.int8_activations():
        y = linear_on_parts(
            x, spec_of(weight), parts_of(weight), None, Activations(Grid(0, 15, scale=0.25))
        )
    assert_equal(y, in_int8((x * 4).round().clamp(0, 15) / 4, weight))
    (grad,) = torch.autograd.grad(in_int8(x.requires_grad_(), weight).sum(), x)
    assert_close(grad, weight.dequantize().sum(0).expand(3, 64))


@pytest.mark.parametrize(
    ("name", "width", "dtype"),
    [("int3", 64, None), ("affine4", 64, None), ("nf4", 40, None), ("nf4", 64, torch.float64)],
)
def test_other_matmuls_stay_exact_and_say_so(name, width, dtype):
    x, weight = torch.randn(2, width, dtype=dtype), kbit.quantize_tensor(uneven(8, width), name)
    exact = kbit.linear(x, weight)
    with kbit.int8_activations():
        assert not kbit.which_backend(x, weight).int8_activations
        assert_equal(kbit.linear(x, weight), exact)
