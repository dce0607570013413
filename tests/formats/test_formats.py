import copy
import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, assert_equal, assert_same_tensor, exact_linear, relative_error

import kbit
from kbit.formats import packing
from kbit.formats.presets import PRESETS, Codes, Preset
from kbit.formats.scales import Scales

HEADER = "weight.quant_state.bitsandbytes__nf4"


@settings(derandomize=True, deadline=None)
@given(st.data(), st.integers(1, 8))
def test_packing_is_a_big_endian_bit_stream(data, bits):
    codes = data.draw(st.lists(st.integers(0, 2**bits - 1), max_size=40))
    stream = "".join(f"{code:0{bits}b}" for code in codes)
    expected = [int(stream[i : i + 8].ljust(8, "0"), 2) for i in range(0, len(stream), 8)]
    packed = packing.pack(torch.tensor(codes, dtype=torch.uint8), bits)
    assert packed.tolist() == expected
    assert packing.unpack(packed, bits, len(codes)).tolist() == codes


@pytest.mark.parametrize("size", [0, 16, 48, 8192, 2**64, 64.0, "64"])
def test_bad_block_size(size):
    with pytest.raises(ValueError, match="power of two"):
        kbit.Format("nf4", size)


def test_unknown_format_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'nf5'.*nf4, fp4"):
        kbit.Format("nf5")


@pytest.mark.parametrize("nested", [False, True])
def test_size_matches_bits_per_weight(nested):
    q = kbit.quantize_tensor(torch.randn(512, 512), nested=nested)
    tables = 16 * 4 + nested * (256 * 4 + 4)
    assert q.nbytes == 512 * 512 * q.format.bits_per_weight / 8 + tables


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scales": torch.ones(3)}, "scales has 3 elements"),
        ({"scales": torch.ones(4).half()}, "scales is torch.float16"),
        ({"scales": torch.ones(8)[::2]}, "contiguous"),
        ({"scales": torch.ones(4, device="meta")}, "is on meta"),
        ({"outer_scales": torch.ones(1)}, "has none"),
        ({"shape": torch.Size([2**40, 64])}, "codes has 128 elements"),
        ({"format": kbit.Format("nf4", nested=True)}, "must be torch.uint8"),
    ],
)
def test_parts_must_fit(change, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(kbit.quantize_tensor(torch.randn(4, 64)), **change)


def test_moves_but_does_not_cast(device):
    q = kbit.quantize_tensor(torch.randn(4, 64), nested=True)
    assert_same_tensor(q.to(device).to("cpu"), q)
    with pytest.raises(TypeError, match="dequantize"):
        q.to(torch.float16)


@pytest.mark.parametrize("bits", [6, 7])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_new_format_is_a_row_of_parts(monkeypatch, tmp_path, device, bits, dtype):
    """Wider codes and 16-bit scales need nothing else to be filled, run, cast and stored."""
    name, table = f"new{bits}{dtype}", tuple(range(-(2 ** (bits - 1)), 2 ** (bits - 1)))
    monkeypatch.setitem(PRESETS, name, Preset(Codes(bits, table), 32, scales=Scales(dtype)))
    assert kbit.Format(name).bits_per_weight == bits + 0.5
    x, errors = torch.randn(256, 8) @ torch.randn(8, 64) + torch.randn(256, 64), []
    dense, x = torch.nn.Sequential(torch.nn.Linear(64, 48)).to(device), x.to(device)
    for method in "rtn", "search", "gptq":
        model, data = copy.deepcopy(dense), [x] if method == "gptq" else None
        kbit.quantize(model, name, method=method, calibration=data)
        weight = model[0].quantized_weight
        assert weight.nbytes == 48 * 64 * (bits + 0.5) / 8 + 4 * 2**bits
        assert_close(model(x), exact_linear(x, weight, model[0].bias))
        kbit.save(model.double().float(), tmp_path)
        assert_equal(kbit.load(tmp_path, copy.deepcopy(dense))(x), model(x))
        errors.append(relative_error(model(x), dense(x)))
    assert errors[2] < errors[1] < errors[0] < 2 ** (0.5 - bits)
