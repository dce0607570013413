import json

import pytest
import torch
from support import assert_equal

import kbit
from kbit.layouts import quantized_keys, read_tensor, write_tensor

HEADER = "weight.quant_state.bitsandbytes__nf4"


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
