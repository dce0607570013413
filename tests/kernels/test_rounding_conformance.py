"""Every backend's fake quantization against the reference."""

import pytest
import torch
from support import DTYPES, assert_close, assert_equal

from kbit.formats import grid
from kbit.kernels import dispatch
from kbit.kernels.interface import Rounding
from kbit.kernels.reference import rounding as reference
from kbit.ops.rounding import fake_quantize

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # NumPy meets a NaN
GRIDS = {"int4": grid.integers(4), "signs": grid.SIGNS, "unsigned": grid.Grid(0, 3, scale=0.3)}


def moved(how, device):
    return Rounding(*(part.to(device) if torch.is_tensor(part) else part for part in how))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("name", "count", "block_size"),
    [("int4", 1001, 27), ("int4", 70000, 40000), ("signs", 4096, 64), ("unsigned", 9001, 9001)],
)
@pytest.mark.runs("fake_quantize", "fake_quantize_backward")
def test_values_and_gradients(backend_device, dtype, name, count, block_size):
    x, grad = torch.randn(2, count).to(dtype)
    blocks = -(-count // block_size)
    scales = None if name == "unsigned" else torch.rand(blocks) / 2 + 0.1
    zeros = torch.randint(-3, 3, (blocks,)).float() if block_size == 27 else None
    how = Rounding(GRIDS[name], block_size, scales, zeros)
    there = x.to(backend_device), moved(how, backend_device)
    assert_equal(dispatch.fake_quantize(*there), reference.fake_quantize(x, how))
    mask = name != "signs" or dtype == torch.float32
    got = dispatch.fake_quantize_backward(grad.to(backend_device), *there, mask)
    want = reference.fake_quantize_backward(grad, x, how, mask)
    assert_equal(got[0], want[0])
    assert_close(got[1], want[1], 1e-5)  # sums of terms that mostly cancel


@pytest.mark.parametrize("name", ["int4", "signs"])
@pytest.mark.runs("fake_quantize")
def test_ties_and_special_values(backend_device, name):
    x = torch.tensor([0.5, 1.5, -2.5, 7.5, -8.5, 0, -0.0, 1e30, -torch.inf, torch.nan, 1, 0])
    how = Rounding(GRIDS[name], 10, torch.tensor([1.0, 0.0]))
    there = x.to(backend_device), moved(how, backend_device)
    levels = [0, 2, -2, 7, -8, 0, 0, 7, -8] if name == "int4" else [1, 1, -1, 1, -1, 1, 1, 1, -1]
    got = dispatch.fake_quantize(*there)
    assert_equal(got, torch.tensor([*levels, torch.nan, 0, 0]))


@pytest.mark.runs("fake_quantize", "fake_quantize_backward")
def test_saved_tensors_may_come_back_with_other_strides(backend_device):
    def gradient(unpack):
        x = values.clone().requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, unpack):
            y = fake_quantize(x, Rounding(grid.integers(2), 64, scales))
        return torch.autograd.grad(y.sum(), x)[0]

    values, scales = torch.randn(8, 64).to(backend_device), torch.rand(8).to(backend_device)
    strided = gradient(lambda saved: torch.stack([saved, -saved], -1)[..., 0])
    assert_equal(strided, gradient(lambda saved: saved))
