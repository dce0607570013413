import pytest
import torch
from support import DTYPES, assert_close, assert_equal, matmul_tolerance

import kbit
from kbit import functional as F


@pytest.fixture
def values(device):
    return torch.randn(32, 128, device=device)


@pytest.mark.parametrize("name", ["nf4", "fp4"])
def test_named_functions_and_tables(values, name):
    packed, state = getattr(F, f"quantize_{name}")(values, blocksize=128)
    assert (packed.shape, packed.dtype, state.quant_type) == ((2048, 1), torch.uint8, name)
    assert_equal(state.code, F.get_4bit_type(name, "cpu"))
    expected = kbit.quantize_tensor(values, name, block_size=128).dequantize()
    dequantize = getattr(F, f"dequantize_{name}")
    assert_equal(dequantize(packed, state), expected)
    assert_equal(dequantize(packed.t(), state), expected.t())
    assert_equal(dequantize(packed, None, state.absmax, torch.empty_like(values), 128), expected)


@pytest.mark.parametrize("storage", [*DTYPES, torch.int8, torch.int32])
def test_storage_dtypes_hold_the_same_bytes(values, storage):
    packed, state = F.quantize_4bit(values, quant_storage=storage)
    assert packed.dtype == storage
    assert_equal(F.dequantize_4bit(packed, state), F.dequantize_4bit(*F.quantize_4bit(values)))


def test_storage_that_does_not_divide():
    with pytest.raises(ValueError, match="do not divide"):
        F.quantize_4bit(torch.ones(6), quant_storage=torch.float32)


def test_buffers_are_filled_or_refused(values):
    packed, state = F.quantize_4bit(values)
    out, absmax = torch.zeros_like(packed), torch.zeros_like(state.absmax)
    assert F.quantize_4bit(values, absmax, out)[0] is out
    assert_equal([out, absmax], [packed, state.absmax])
    with pytest.raises(ValueError, match="absmax must have shape"):
        F.quantize_4bit(values, absmax[1:])
    with pytest.raises(ValueError, match="out must have shape"):
        F.dequantize_4bit(packed, state, out=values.t())
    with pytest.raises(ValueError, match="quant_state"):
        F.dequantize_4bit(packed)


def test_matmul(values):
    packed, state = F.quantize_4bit(values, compress_statistics=True)
    x, bias, dense = values[:3], values[0, :32], F.dequantize_4bit(packed, state)
    strided = packed.repeat(1, 2)[:, :1]
    for codes in (packed, packed.t(), strided):
        assert_close(kbit.matmul_4bit(x, codes, state, bias=bias), x @ dense.T + bias)
    out = values.new_empty(1, 32)
    assert F.gemv_4bit(x[:1], packed.t(), out, state=state) is out
    assert_close(out, x[:1] @ dense.T, matmul_tolerance(x[:1]))
    with pytest.warns(DeprecationWarning, match=r"as \(in, out\)"):
        assert_close(kbit.matmul_4bit(x[:, :32], packed, state), x[:, :32] @ dense)
    with pytest.raises(ValueError, match="cannot transpose"):
        F.gemv_4bit(x, packed, transposed_B=True, state=state)


def test_state_that_was_changed_after_use_is_checked_again(values):
    packed, state = F.quantize_4bit(values)
    kbit.matmul_4bit(values, packed, state)
    state.absmax = state.absmax[:2]
    with pytest.raises(ValueError, match="scales has 2 elements"):
        kbit.matmul_4bit(values, packed, state)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_state_through_a_dict(values, nested, packed):
    state = F.quantize_nf4(values, compress_statistics=nested)[1]
    entries = {f"layer.weight.{key}": value for key, value in state.as_dict(packed).items()}
    keys = list(entries)
    assert F.QuantState.from_dict(entries, values.device) == state
    assert list(entries) == keys
    assert state != F.quantize_nf4(values * 2, compress_statistics=nested)[1]


def test_state_as_a_list_and_moved(values):
    state = F.quantize_nf4(values, compress_statistics=True)[1]
    absmax, shape, dtype, blocksize, (offset, inner), name = state
    assert (shape, dtype, blocksize, name) == (values.shape, torch.float32, 64, "nf4")
    assert (absmax.dtype, offset.shape, inner.blocksize) == (torch.uint8, (), 256)
    state.to("meta")
    assert all(t.is_meta for t in (state.absmax, state.code, state.offset, state.state2.absmax))
