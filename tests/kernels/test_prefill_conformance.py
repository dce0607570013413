"""Attention over a prompt, against PyTorch's in float64."""

import pytest
import torch
from support import assert_close, assert_equal
from torch.nn.functional import scaled_dot_product_attention

from kbit.kernels import cpu, dispatch
from kbit.kernels.steps import Prefill

pytestmark = pytest.mark.runs(
    "plan_step", only=["reference", *(f"cpu-{name}" for name in cpu.library.available())]
)


def attended(q, k, v):
    out = torch.full_like(q.transpose(1, 2), torch.nan, memory_format=torch.contiguous_format)
    dispatch.run_step(Prefill(q, k, v, 0.2, out))
    return out.transpose(1, 2)


@pytest.mark.parametrize(
    ("heads", "tokens", "size"), [((1, 1), 1, 64), ((6, 2), 133, 64), ((2, 2), 64, 21)]
)
def test_values(backend_device, heads, tokens, size):
    q = torch.randn(2, tokens, heads[0], size).transpose(1, 2)
    k, v = torch.randn(2, 2, heads[1], tokens + 3, size + 5)[..., :tokens, :size]
    wide = (each.double() for each in (q, k, v))
    want = scaled_dot_product_attention(*wide, is_causal=True, scale=0.2, enable_gqa=True)
    assert_close(attended(q, k, v), want)


def test_a_nan_in_a_query_stays_there(backend_device):
    q, k, v = torch.randn(3, 1, 1, 70, 16)
    q[0, 0, 40, 3] = torch.nan
    assert_equal(attended(q, k, v).isnan().any(3).flatten(), torch.arange(70) == 40)
