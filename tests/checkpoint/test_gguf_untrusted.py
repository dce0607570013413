"""Damaged and hostile GGUF files. As a program, this fuzzes some under caps on memory and time."""

import collections
import json
import random
import struct
import sys
from pathlib import Path

import gguf
import pytest
from gguf_support import quantized, saved, sentencepiece_tokenizer, tiny_model
from support import run_python

import kbit
from kbit.checkpoint.gguf import container, open_gguf
from kbit.checkpoint.inventory import inventory

HUGE = 2**60
ODD_NUMBERS = (
    0,
    1,
    2,
    3,
    9,
    31,
    255,
    2**16,
    2**31 - 1,
    2**31,
    2**32 - 1,
    0x7FC00000,
    HUGE,
    2**64 - 1,
)
SPARE_BYTES, CPU_SECONDS = 2**30, 120


def string(text):
    return struct.pack("<Q", len(text)) + text


def tensor(name=b"t", shape=(32,), kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def header(keys=(), tensors=(), version=3, counts=None):
    counts = counts or (len(tensors), len(keys))
    return b"GGUF" + struct.pack("<IQQ", version, *counts) + b"".join((*keys, *tensors))


def array(kind, count):
    return string(b"k") + struct.pack("<IIQ", 9, kind, count)


def number(key, value):
    return string(key) + struct.pack("<II", 4, value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs", "is not a GGUF file"),
        (header(version=1), "of version 1"),
        (header(version=3 << 24), "big-endian"),
        (header(counts=(HUGE, 0)), f"lists {HUGE} tensors"),
        (header(counts=(0, HUGE)), f"lists {HUGE} keys"),
        (header([struct.pack("<Q", HUGE)]), "the name of key 0 .* bytes long"),
        (header([number(b"\xff", 1)]), "not UTF-8"),
        (header([number(b"k", 1)] * 2), "k in .* listed twice"),
        (header([array(0, HUGE)]), f"k in .* has {HUGE} items"),
        (header([array(8, 2**21)]), "k in .* beyond the file's end"),
        (header([array(9, 1)]), "k in .* array of arrays"),
        (header([array(99, 1)]), "k in .* unknown type"),
        (header([number(b"general.alignment", 0)]), "general.alignment .* power of two"),
        (header([number(b"split.count", 2**20)]), "split.count .* at most"),
        (header([], [tensor(shape=(1,) * 5)]), "t in .* 5 dimensions"),
        (header([], [tensor(shape=(0, HUGE))]), "t in .* cannot have"),
        (header([], [tensor(shape=(33,), kind=2)]), "t in .* Q4_0 cannot have"),
        (header([], [tensor(shape=(2**32, 2**32))]), "t in .* beyond the file's end"),
        (header([], [tensor(kind=99)]), "t in .* unknown type 99"),
        (header([], [tensor(offset=HUGE)]), "t in .* beyond the file's end"),
        (header([], [tensor(offset=4)]), "t in .* multiple of 32"),
        (header([], [tensor(), tensor(b"u", offset=32)]), "t in .* overlaps u"),
        (header([], [tensor(b"\x1b[2J", kind=99)]), "\ufffd"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_refused_with_its_entry(content, message, tmp_path):
    (file := tmp_path / "bad.gguf").write_bytes(content + bytes(512))
    with pytest.raises(kbit.CheckpointError, match=message):
        kbit.load(file)


def test_the_header_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "MAX_HEADER_BYTES", 100)
    (file := tmp_path / "long.gguf").write_bytes(header([array(0, 200)]) + bytes(512))
    with pytest.raises(kbit.CheckpointError, match="larger than 100 bytes"):
        open_gguf(file)


def fuzz(file, rounds):
    """Change a field of the header, or some bytes anywhere, or cut the file short."""
    content, rng, reader = file.read_bytes(), random.Random(0), gguf.GGUFReader(file)
    fields = [*reader.fields.values(), *(each.field for each in reader.tensors[:12])]
    parts = [part for field in fields for part in field.parts[:7] if part.itemsize > 1]
    places = [(part.ctypes.data - reader.data.ctypes.data, part.itemsize) for part in parts]
    outcomes, target = collections.Counter(), file.with_name("fuzzed.gguf")
    for _ in range(rounds):
        changed, (start, size), how = bytearray(content), rng.choice(places), rng.random()
        if how < 0.7:
            changed[start : start + size] = rng.choice(ODD_NUMBERS).to_bytes(8, "little")[:size]
        elif how < 0.95:
            for _ in range(rng.randint(1, 3)):
                changed[rng.randrange(reader.data_offset + 256)] = rng.randrange(256)
        else:
            del changed[rng.randrange(len(content)) :]
        target.write_bytes(changed)
        for read in inventory, kbit.load, kbit.load_tokenizer:
            try:
                read(target)
                outcomes["opened"] += 1
            except kbit.CheckpointError:
                outcomes["refused"] += 1
    return outcomes


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_fuzzed_files_open_or_are_refused_within_the_caps(tmp_path):
    moe = quantized(tiny_model("qwen3-moe", 32, num_hidden_layers=1), "q4_1")
    llama = tiny_model("llama-3", 32, num_hidden_layers=1)
    files = saved(moe, tmp_path), saved(llama, tmp_path, sentencepiece_tokenizer(), "llama.gguf")
    printed = run_python(__file__, 120, *files, PYTHONPATH=str(Path(__file__).parents[1]))
    for outcomes in map(json.loads, printed.splitlines()[-2:]):
        assert min(outcomes["opened"], outcomes["refused"]) > 30


if __name__ == "__main__":
    import resource

    rounds, *files = int(sys.argv[1]), *map(Path, sys.argv[2:])
    for file in files:  # so that all is imported before the cap
        kbit.load(file), kbit.load_tokenizer(file)
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (held + SPARE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS,) * 2)
    for file in files:
        print(json.dumps(fuzz(file, rounds)))
