import pytest
import torch
from support import assert_close, assert_equal

import kbit
from kbit.formats.tensor import parts_of, spec_of
from kbit.nn import QuantExperts


@pytest.fixture
def experts(device):
    return QuantExperts(kbit.quantize_tensor(torch.randn(3 * 20, 64), "nf4"), 3).to(device)


def test_a_call_gives_each_row_its_experts(experts, device):
    x, ids = torch.randn(64, 5, device=device).T, torch.randint(3, (2, 5), device=device).T
    assert_close(experts(x, ids), torch.einsum("ri,rkoi->rko", x, experts[ids]), 2**-14)


def test_flat_ids_give_flat_products(experts, device):
    x, ids = torch.randn(5, 64, device=device), torch.randint(3, (5, 2), device=device)
    assert_equal(experts(x, ids.flatten()), experts(x, ids).flatten(0, 1))


def test_no_rows(experts, device):
    x = torch.empty(0, 64, device=device, requires_grad=True)
    y = experts(x, torch.empty(0, 2, dtype=torch.int64, device=device))
    y.sum().backward()
    assert (y.shape, x.grad.shape) == ((0, 2, 20), (0, 64))


def test_second_derivatives_in_float64(experts, device):
    x = torch.randn(2, 64, dtype=torch.float64, device=device, requires_grad=True)
    ids = torch.tensor([[0, 2], [2, 3]], device=device)
    assert torch.autograd.gradgradcheck(lambda x: experts(x, ids).square(), x, fast_mode=True)


def test_the_operator_traces(experts, device):
    weight, ids = experts.quantized_weight, torch.tensor([0, 2, 2, 1], device=device)
    x, bias = (
        torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 64), (3, 20))
    )
    arguments = x, ids, parts_of(weight), bias, 3, False, *spec_of(weight)
    torch.library.opcheck(torch.ops.kbit.grouped_linear, arguments)
    assert_equal(
        torch.ops.kbit.grouped_linear(*arguments), experts(x, ids.view(2, 2), bias).view(4, 20)
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": torch.ones(2, 32)}, "rows of 64"),
        ({"input": torch.ones(2, 64, dtype=torch.int32)}, "float32"),
        ({"ids": torch.zeros(3, 1, dtype=torch.int64)}, "same rows"),
        ({"ids": torch.zeros(3, dtype=torch.int64)}, "evenly"),
        ({"ids": torch.zeros(2, 1)}, "int64"),
        ({"bias": torch.zeros(20)}, r"shape \(3, 20\)"),
        ({"bias": torch.zeros(3, 20, device="meta")}, "meta"),
    ],
)
def test_bad_operands(experts, change, message):
    usual = {"input": torch.ones(2, 64), "ids": torch.zeros(2, 1, dtype=torch.int64)}
    with pytest.raises((ValueError, TypeError), match=message):
        experts.cpu()(**usual | change)
