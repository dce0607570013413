"""The 8-bit encoder and the int8 matmul on every backend, against exact arithmetic."""

import importlib
from unittest import mock

import pytest
import torch
from gpu_support import gpu_architecture
from support import DTYPES, assert_close, assert_equal

import kbit
from kbit import functional as F
from kbit.kernels import dispatch, reference
from kbit.kernels.interface import Scaling
from kbit.ops import int8

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # NumPy meets a NaN

CODES = {
    "signed": F.create_dynamic_map,
    "unsigned": lambda: F.create_dynamic_map(signed=False),
    "fp8": F.create_fp8_map,
    "padded": F.create_normal_map,
    "shuffled": lambda: torch.randn(256).tanh(),
    "crowded": lambda: 0.5 + torch.arange(40) * 1e-4,
}


@pytest.mark.parametrize("name", CODES)
@pytest.mark.runs("quantize")
def test_codes_are_exactly_the_nearest(backend_device, name):
    code = CODES[name]()
    ascending = code.sort().values
    middles = (ascending[1:] + ascending[:-1]) / 2
    beside = [middles.nextafter(torch.tensor(side)) for side in (-2.0, 2.0)]
    spread = torch.randn(3000) * 10 ** -(torch.rand(3000) * 8)
    values = torch.cat([code, middles, *beside, spread, torch.tensor([-0.0, 1e30, -1e30])])
    codes = F.quantize_no_absmax(values.to(backend_device), code).cpu()
    distances = (values.double()[:, None] - code).abs()
    assert_equal(distances.gather(1, codes.long()[:, None])[:, 0], distances.amin(1))
    with kbit.use_backend("reference"):
        assert_equal(codes, F.quantize_no_absmax(values, code))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (70, 33), (3, 4500)], ids=str)
@pytest.mark.runs("quantize")
def test_quantize_rows(backend_device, dtype, shape):
    x = (torch.randn(shape) * 3).to(dtype)
    x[0, 0], x[-1, -1] = 6, torch.nan if shape[0] == 3 else 0
    given = torch.rand(shape[0]) * 9

    def results(x, given):
        calls = (x, None), (x, None, 6.0), (x, given), (x.t().contiguous().t(), None)
        return [part for call in calls for part in int8.quantize_rows(*call) if part is not None]

    with kbit.use_backend("reference"):
        expected = results(x, given)
    assert_equal(expected[4], (x.abs() >= 6).any(0))
    assert_equal(results(x.to(backend_device), given.to(backend_device)), expected)


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (67, 133, 33), (5, 9, 8192), (0, 3, 4), (3, 4, 0)], ids=str
)
@pytest.mark.runs(
    "int8_matmul", declined=lambda backend, sizes, **_: backend == "cuda" or 0 in sizes
)
def test_product_is_exact(backend_device, sizes):
    rows, height, width = sizes
    a, b = (torch.randint(-128, 128, (n, width), dtype=torch.int8) for n in (rows, height))
    a[:1], b[:1] = -128, -127
    with torch.autocast(backend_device.type):
        product = int8.exact_matmul(a.to(backend_device), b.to(backend_device))
    assert_equal(product, (a.long() @ b.long().T).int())


def lacks_kernel(backend, shape, **_):
    return backend == "cuda" and (shape[1] % 16 or gpu_architecture() != 90)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("columns", "shape"),
    [(0, (37, 200)), (3, (40, 208)), (70, (37, 200)), (208, (40, 208))],
    ids=str,
)
@pytest.mark.runs("int8_matmul", declined=lacks_kernel)
def test_outlier_columns_are_multiplied_in_floating_point(backend_device, dtype, columns, shape):
    x, weight, bias = (
        torch.randn(70, shape[1]).clamp(-4, 4),
        torch.randn(shape),
        torch.randn(shape[0]),
    )
    x[torch.randint(70, (columns,)), torch.randperm(shape[1])[:columns]] = 50
    x, weight, bias = (tensor.to(backend_device, dtype) for tensor in (x, weight, bias))
    a, a_scales, outliers = int8.quantize_rows(x, None, 6.0)
    b, b_scales, _ = int8.quantize_rows(weight)
    y = int8.scaled_matmul(a, b, Scaling(dtype, a_scales, b_scales, bias, x, outliers))
    seen = x.double().where(outliers, a * a_scales.double()[:, None] / 127)
    assert outliers.sum() == columns
    assert_close(y, seen @ (b * b_scales.double()[:, None] / 127).T + bias)


def test_sums_too_long_for_int32(device):
    a, ones = (
        torch.full((2, 140_000), 127, dtype=torch.int8, device=device),
        torch.ones(2).to(device),
    )
    y = int8.scaled_matmul(a, a, Scaling(torch.float32, ones, ones, ones, None, None))
    assert_close(y, torch.full((2, 2), 140_001.0))
    with pytest.raises(ValueError, match="overflow"):
        int8.exact_matmul(a, a)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (67, 133, 33), (40, 64, 128)], ids=str)
@pytest.mark.runs("int8_matmul", only=["triton"])
def test_a_t4_leaves_the_product_to_pytorch(backend_device, monkeypatch, sizes):
    def strict_int_mm(a, b):
        """With the limits that it has on such a GPU."""
        assert (len(a) > 16, a.shape[1] % 8, b.shape[1] % 8) == (True, 0, 0)
        assert a.is_contiguous() & b.T.is_contiguous()
        return torch._int_mm(a, b)

    module = importlib.import_module("kbit.kernels.triton.int8_matmul")
    monkeypatch.setattr(module.gpu, "precedes_ampere", lambda _: True)
    monkeypatch.setattr(module, "int_mm", spy := mock.Mock(side_effect=strict_int_mm))
    rows, height, width = sizes
    x = torch.randn(rows, width, device=backend_device).half() * 3
    b = torch.randint(-128, 128, (height, width), dtype=torch.int8, device=backend_device)
    a, a_scales, outliers = dispatch.quantize_rows(x, None, 6.0)
    b_scales, bias = torch.rand(2, height, device=backend_device)
    scaling = Scaling(x.dtype, a_scales, b_scales, bias.half(), x, outliers)
    assert_equal(dispatch.int8_matmul(a, b, None), reference.int8_matmul(a, b, None))
    assert_close(dispatch.int8_matmul(a, b, scaling), reference.int8_matmul(a, b, scaling))
    assert spy.call_count == 2
