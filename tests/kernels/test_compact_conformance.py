"""The formats of other tools' files on each build of the CPU's kernels, against the reference."""

import pytest
import torch
from kernel_support import random_weight
from support import (
    COMPACT_FORMATS,
    DTYPES,
    assert_close,
    assert_equal,
    exact_linear,
    matmul_tolerance,
)

import kbit
from kbit import Format
from kbit.formats.tensor import parts_of, spec_of
from kbit.ops.grouped import grouped_linear

pytestmark = pytest.mark.usefixtures("instruction_set")
every_format = pytest.mark.parametrize("format", COMPACT_FORMATS, ids=str)


@every_format
@pytest.mark.parametrize("shape", [(1, 1), (3, 37), (5, 48), (131, 288), (2, 1280)])
def test_dequantize(format, shape):
    weight = random_weight(format, *shape)
    for dtype in DTYPES:
        with kbit.use_backend("reference"):
            want = weight.dequantize(dtype)
        assert_equal(weight.dequantize(dtype), want)


@every_format
@pytest.mark.parametrize("shape", [(21, 96), (131, 768)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_linear(format, shape, dtype):
    weight, bias = random_weight(format, *shape), torch.randn(shape[0]).to(dtype)
    for rows in 1, 3, 9, 70:
        x = (torch.randn(rows, shape[1]) + 0.2).to(dtype)
        assert kbit.which_backend(x, weight) == ("cpu", True)
        assert_close(
            kbit.linear(x, weight, bias), exact_linear(x, weight, bias), matmul_tolerance(x)
        )


@pytest.mark.parametrize("name", ["uint4-bf16", "int5-fp16", "uint6", "uint8-fp16", "fp8-bf16"])
@pytest.mark.parametrize("rows", [1, 5])
def test_a_scale_per_row(name, rows):
    weight, x = random_weight(Format(name, 1048), 35, 1048), torch.randn(rows, 1048)
    assert kbit.which_backend(x, weight) == ("cpu", True)
    assert_close(kbit.linear(x, weight), exact_linear(x, weight), matmul_tolerance(x))


@every_format
@pytest.mark.parametrize("rows", [1, 5])
def test_a_nan_in_one_row_of_the_weight_stays_there(format, rows):
    values = torch.randn(260, 256)
    values[129, 7] = torch.nan
    y = kbit.linear(torch.randn(rows, 256), kbit.quantize_tensor(values, format))
    spoilt = range(128, 256) if format.name == "fp8_tiles" else [129]
    assert y.isnan().any(0).nonzero()[:, 0].tolist() == [*spoilt]


@every_format
@pytest.mark.usefixtures("_several_threads")
def test_experts(format):
    weight, x = random_weight(format, 3 * 200, 288), torch.randn(40, 288)
    ids = torch.tensor([2] * 39 + [1])
    got = grouped_linear(x, ids, spec_of(weight), parts_of(weight), None, 3)
    want = exact_linear(x, weight).view(40, 3, 200)[torch.arange(40), ids]
    assert_close(got, want, matmul_tolerance(x[:1]))


@pytest.mark.parametrize("name", ["q4_0", "iq4_xs", "int4-bf16"])
@pytest.mark.parametrize("rows", [1, 20])
def test_int8_activations(name, rows, request):
    weight, x = random_weight(name, 50, 512), torch.randn(rows, 512)
    with kbit.int8_activations():
        got, route = kbit.linear(x, weight), kbit.which_backend(x, weight)
        assert route.int8_activations != ("portable" in request.node.name)
    with kbit.int8_activations(route.int8_activations), kbit.use_backend("reference"):
        assert_close(got, kbit.linear(x, weight), matmul_tolerance(x))
