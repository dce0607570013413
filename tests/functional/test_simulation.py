import pytest
import torch
from support import assert_close, assert_equal, relative_error

from kbit import functional as F


def test_fake_quantize_levels_and_gradient(device):
    x = (torch.randn(64, 512) * torch.logspace(-3, 0, 64)[:, None]).to(device).requires_grad_()
    whole, by_row = F.fake_quantize_int8(x), F.fake_quantize_int8(x, 1)
    assert len(whole.unique()) <= 255
    assert ((by_row - x).abs() <= x.abs().amax(1, True) / 254 * 1.001).all()
    grad = torch.randn_like(x)
    assert_equal(torch.autograd.grad(by_row, x, grad)[0], grad)
    assert not F.fake_quantize_int8(x * 0, 1, trim=3).any()


def test_trimming_spares_the_bulk(device):
    x = torch.randn(10_000, device=device)
    x[0] = 100
    trimmed = F.fake_quantize_int8(x, trim=3)
    assert_close(trimmed.max(), 3 * x.std(correction=0))
    assert (
        relative_error(trimmed[1:], x[1:]) < relative_error(F.fake_quantize_int8(x)[1:], x[1:]) / 10
    )


def test_stochastic_rounding_keeps_the_mean(device):
    x = torch.full((100_000,), 0.3, device=device)
    x[0] = 127
    assert not F.fake_quantize_int8(x)[1:].any()
    assert F.fake_quantize_int8(x, stochastic=True)[1:].mean().item() == pytest.approx(
        0.3, abs=0.01
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"exponent_bits": 3}, {"code": "quantile"}, {"stochastic": True}, {"keep_top": 5}],
    ids=str,
)
def test_storage_is_simulated_in_place(device, options):
    original = torch.randn(100, 30, device=device).t()
    original[0] = 0
    weight = torch.nn.Parameter(original.clone())
    assert F.simulate_8bit_storage_(weight, block_size=256, **options) is weight
    assert 0.002 < relative_error(weight, original) < 0.04
    assert not weight[0].any()


def test_top_magnitudes_stay_exact_and_out_of_the_scale(device):
    original = torch.randn(4, 256, device=device)
    original[:, 7] = 1e6
    weight = F.simulate_8bit_storage_(original.clone(), block_size=256, keep_top=2)
    top = original.abs().topk(2).indices
    assert_equal(weight.gather(1, top), original.gather(1, top))
    assert_close(weight[:, 8:], original[:, 8:], 0.02)
