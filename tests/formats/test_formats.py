import dataclasses
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_equal, assert_same_tensor

import kbit
from kbit.formats import packing
from kbit.formats.serialization import quantized_keys, read_tensor, write_tensor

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


@pytest.fixture
def entries():
    return write_tensor(kbit.quantize_tensor(torch.randn(8, 64), nested=True), "weight")


def test_entries_round_trip(entries):
    assert quantized_keys(entries) == ["weight"]
    assert_equal(write_tensor(read_tensor(entries, "weight"), "weight"), entries)


def test_every_missing_or_short_entry_is_named(entries):
    for key in entries:
        for broken in (
            {k: v for k, v in entries.items() if k != key},
            entries | {key: entries[key][:-1]},
        ):
            with pytest.raises(kbit.CheckpointError, match=key):
                read_tensor(broken, "weight")


@pytest.mark.parametrize(
    "change",
    [
        {"blocksize": 128},
        {"blocksize": 0},
        {"quant_type": "fp4"},
        {"dtype": "load"},
        {"shape": [8, -64]},
        {"shape": [2**62, 2**62]},
        {"shape": "8x64"},
        {"nested_blocksize": 64},
        {"nested_offset": float("nan")},
        {"nested_offset": 10**400},
        {"surprise": 1},
    ],
)
def test_bad_header_is_refused(entries, change):
    header = json.loads(bytes(entries[HEADER].tolist())) | change
    entries[HEADER] = torch.tensor(list(json.dumps(header).encode()), dtype=torch.uint8)
    with pytest.raises(kbit.CheckpointError, match="weight"):
        read_tensor(entries, "weight")


@pytest.mark.parametrize("blob", [b"", b"\xff", b"[]", b"[" * 4000, b" " * 5000])
def test_unreadable_header_is_refused(entries, blob):
    entries[HEADER] = torch.tensor(list(blob), dtype=torch.uint8)
    with pytest.raises(kbit.CheckpointError, match=HEADER):
        read_tensor(entries, "weight")
