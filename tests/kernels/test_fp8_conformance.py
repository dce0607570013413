"""FP8 activations on each backend, against the reference on the CPU."""

import dataclasses

import pytest
import torch
from gpu_support import gpu_architecture
from support import DTYPES, assert_close, assert_equal, exact_linear

import kbit
from kbit.formats.codebooks import FINITE_E4M3
from kbit.kernels import dispatch
from kbit.kernels.reference.rounding import rounded_to_fp8
from kbit.kernels.steps import RoundToFp8

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # NumPy meets a NaN


def awkward_rows(dtype, width=800):
    """Every level and tie with its neighbours, under scales of any size; zeros; and no numbers."""
    levels = torch.tensor(FINITE_E4M3).unique()
    ties = (levels[1:] + levels[:-1]) / 2
    row = torch.cat([ties, ties.nextafter(ties * 0), ties.nextafter(ties * 2), levels])
    info = torch.finfo(dtype)
    sizes = torch.tensor([1, 1, 1, 1, 0, 0.37, info.tiny / 448, info.tiny, info.max / 449])
    x = row.repeat(9, width // len(row) + 1)[:, :width] * sizes[:, None]
    x[0], x[1, 3], x[2, -1] = torch.randn(width), torch.nan, -torch.inf
    x[3, -1] = 448
    return x.to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [5, 1024, 9001])
@pytest.mark.runs("rounded_to_fp8")
def test_rounding(backend_device, dtype, width):
    x = awkward_rows(dtype, width).view(3, 3, width)
    assert_equal(dispatch.rounded_to_fp8(x.to(backend_device)), rounded_to_fp8(x))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.runs("plan_step", only=["triton"])
def test_as_a_step(backend_device, dtype):
    x = awkward_rows(dtype).to(backend_device)
    for run in dispatch.plan_steps([RoundToFp8(x, out := torch.empty_like(x))]):
        run()
    assert_equal(out, rounded_to_fp8(x.cpu()))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.runs("rounded_to_fp8", only=["triton"])
def test_codes_and_scales_decode_to_the_rounded_values(backend_device, dtype):
    from kbit.kernels.triton.fp8_codec import fill_with_fp8

    x = awkward_rows(dtype, 5000).to(backend_device)
    codes, scales = torch.empty_like(x, dtype=torch.uint8), x.new_empty(9, 1, dtype=torch.float32)
    fill_with_fp8(x, codes, scales)
    decoded = codes.view(torch.float8_e4m3fn).float() * scales
    assert_equal(decoded.to(dtype), dispatch.rounded_to_fp8(x))


def w8a8(device, height=48, width=160, name="fp8_w8a8", block_size=None):
    values = torch.randn(height, width) * (torch.rand(height, 1) + 0.2)
    return kbit.quantize_tensor(values, name, block_size=block_size or width).to(device)


def check_layer(weight, rows, dtype):
    (height, width), device = weight.shape, weight.device
    x = (torch.randn(2, rows // 2, width) * torch.rand(2, rows // 2, 1)).to(device, dtype)
    bias = torch.randn(height + 1).to(device, dtype)[1:]
    layer = kbit.nn.QuantLinear.from_quantized(weight, bias)
    want = exact_linear(rounded_to_fp8(x), weight, bias)
    with torch.no_grad():
        assert_close(layer(x), want)
    y, grad = layer(x.requires_grad_()), torch.randn_like(want)
    assert_close(y, want)
    assert_close(torch.autograd.grad(y, x, grad.to(y))[0], grad @ weight.dequantize().double())


@pytest.fixture
def half(backend_device):
    """The one that has an FP8 matmul wherever there is any."""
    return torch.float16 if backend_device.type == "cpu" else torch.bfloat16


@pytest.mark.skipif(
    torch.cuda.is_available() and gpu_architecture() < 89, reason="needs FP8 tensor cores"
)
@pytest.mark.skipif(
    torch.__version__ < (2, 13) and not torch.cuda.is_available(),
    reason="an older PyTorch may lack the FP8 matmul with row-wise scales on a CPU",
)
@pytest.mark.parametrize("name", ["fp8_w8a8", "fp8_w8a8-fp16"])
@pytest.mark.runs("plan_fp8_linear")
def test_many_rows_are_multiplied_in_fp8(backend_device, half, name):
    weight = w8a8(backend_device, name=name)
    shifted = torch.cat([weight.codes[:1], weight.codes])[1:]
    check_layer(dataclasses.replace(weight, codes=shifted), 66, half)


@pytest.mark.parametrize(
    ("rows", "sizes", "is_wide"),
    [(2, {}, False), (66, {"height": 9}, False), (66, {"block_size": 32}, False), (66, {}, True)],
)
@pytest.mark.runs("plan_fp8_linear", declined=lambda backend, **_: True)
def test_others_are_rounded_for_the_usual_matmul(backend_device, rows, sizes, is_wide):
    check_layer(w8a8(backend_device, **sizes), rows, DTYPES[0] if is_wide else torch.float16)
