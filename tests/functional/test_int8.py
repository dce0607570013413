import pytest
import torch
from support import assert_close, assert_equal

import kbit
from kbit import functional as F


@pytest.fixture
def integers(device):
    return lambda *shape: torch.randint(-128, 128, shape, dtype=torch.int8, device=device)


def exact(equation, a, b):
    return torch.einsum(equation, a.double(), b.double()).int()


def test_igemm(integers):
    a, b, stack, other = integers(5, 33), integers(33, 7), integers(2, 5, 33), integers(2, 5, 9)
    product = exact("mk,kn->mn", a, b)
    for left in (a, a.t().contiguous().t()):
        for right in (b, b.t().contiguous().t()):
            assert_equal(F.igemm(left, right), product)
    out = torch.empty_like(product)
    assert F.igemm(a.t(), b.t(), out, transposed_A=True, transposed_B=True) is out
    assert_equal(out, product)
    assert_equal(F.igemm(stack, b), exact("bsk,kn->bsn", stack, b))
    assert_equal(F.igemm(stack, other), exact("bso,bsi->oi", stack, other))
    assert_equal(F.batched_igemm(stack.mT, other), exact("bso,bsi->boi", stack, other))
    assert_equal(F.int8_linear_matmul(stack, a), exact("bsk,nk->bsn", stack, a))


def test_bad_operands(integers):
    with pytest.raises(ValueError, match="cannot multiply"):
        F.igemm(integers(2, 3), integers(4, 5))
    with pytest.raises(TypeError, match="int8 operands"):
        F.igemm(integers(2, 3).float(), integers(3, 5))
    with pytest.raises(ValueError, match="batches"):
        F.batched_igemm(integers(2, 3, 3), integers(3, 3, 3))


def test_steps_of_a_matmul(device):
    x, weight, bias = (torch.randn(s, device=device) for s in [(2, 5, 64), (7, 64), 7])
    (a, a_stats, none), (b, b_stats, _) = map(F.int8_vectorwise_quant, (x, weight))
    assert none is None
    assert_close(F.int8_vectorwise_dequant(a, a_stats), x, 0.01)
    y = F.int8_mm_dequant(F.int8_linear_matmul(a, b), a_stats, b_stats, bias=bias)
    assert y.dtype == torch.float16
    assert_close(y, x @ weight.T + bias, 0.015)


def test_double_quant(device):
    x = torch.randn(9, 16, device=device).clamp(-4, 4)
    x[2, 5] = 8
    out_col = torch.empty_like(x, dtype=torch.int8)
    by_row, by_column, rows, columns, outliers = F.int8_double_quant(
        x, out_col=out_col, threshold=6
    )
    small = x.masked_fill(x > 6, 0)
    assert (outliers.tolist(), by_column is out_col, by_row[:, 5].any()) == ([5], True, False)
    assert_equal([rows, columns], [small.abs().amax(1), small.abs().amax(0)])
    assert_close(by_column * columns / 127, small, 0.01)


@pytest.mark.parametrize("threshold", [0.0, 3.0])
def test_same_codes_as_bitsandbytes(bnb, threshold):
    x = torch.randn(64, 512).half()
    ours, theirs = (lib.functional.int8_vectorwise_quant(x, threshold) for lib in (kbit, bnb))
    assert_equal(ours, theirs)


def test_each_decodes_the_others_blocks(bnb, device):
    values = torch.randn(64, 512, device=device)
    for writer, reader in [(F, bnb.functional), (bnb.functional, F)]:
        codes, state = writer.quantize_blockwise(values, blocksize=256)
        got = reader.dequantize_blockwise(codes, None, state.absmax, state.code, blocksize=256)
        assert_equal(got, writer.dequantize_blockwise(codes, state))


@pytest.mark.parametrize("rows", [3, 600])
def test_matmul_with_a_float_or_an_int8_weight(device, rows):
    x, weight = torch.randn(rows, 64, device=device), torch.randn(7, 64, device=device)
    x[0, 9] = 1000
    state = kbit.MatmulLtState()
    assert_close(kbit.matmul(x, weight, state=state, threshold=6.0)[1:], x[1:] @ weight.T, 0.015)
    assert state.idx.tolist() == [9]
    assert_close(kbit.matmul(x, state.CB, state=state), x @ weight.T, 0.015)
    assert_close(kbit.matmul(x, state.CB.t(), state=state), x @ weight.T, 0.015)
    square = torch.randn(64, 64, device=device)
    kbit.matmul(x, square, state=(other := kbit.MatmulLtState(threshold=6.0)))
    assert_close(kbit.matmul(x, other.CB.t(), state=other), x @ square.T, 0.015)
    codes = state.CB
    state.reset_grads()
    assert (state.CB, state.SCB, state.idx) == (None, None, None)
    with pytest.raises(ValueError, match="row scales"):
        kbit.matmul(x, codes, state=state)
