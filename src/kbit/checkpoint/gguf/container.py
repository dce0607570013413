"""Read the metadata and tensor table of a GGUF file that nobody vouches for.

`gguf.GGUFReader` trusts every count, and makes arrays for each token of a vocabulary.
"""

import itertools
import math
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from kbit._extras import require
from kbit.layouts.untrusted import CheckpointError

SUFFIX = ".gguf"
PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
MAX_HEADER_BYTES, MAX_ITEMS = 2**26, 2**22  # the items of all of a file's arrays together
MAX_KEYS, MAX_TENSORS, MAX_NAME_BYTES, MAX_PARTS = 2**12, 2**16, 256, 2**10

_MAGIC, _VERSIONS, _MAX_DIMENSIONS = b"GGUF", (2, 3), 4
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))  # as `struct` has them
_ENDS: dict[type, float] = {int: 2**32, float: 2.0**128}
_REQUIRED: Any = object()


class StoredTensor(NamedTuple):
    name: str
    type: str
    """In lower case, such as `"q4_k"` or `"f16"`."""
    shape: tuple[int, ...]
    """In PyTorch's order."""
    file: Path
    start: int
    nbytes: int

    def read(self) -> Tensor:
        """The bytes of each row. They are not mapped, so that they leave memory when done with."""
        data = torch.empty(self.nbytes, dtype=torch.uint8, device="cpu")
        with self.file.open("rb") as stream:
            stream.seek(self.start)
            if stream.readinto(data.numpy().data) != self.nbytes:
                raise CheckpointError(f"{self.file} ends within {self.name}")
        return data.view(*self.shape[:-1], -1)


class Contents(NamedTuple):
    """Of a file, or of all parts of a split one."""

    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        """A value of this kind. A number is not negative, and 32 bits can hold it."""
        if key not in self.metadata:
            if default is _REQUIRED:
                raise self.error(key, "is missing")
            return default
        value, end = self.metadata[key], _ENDS.get(kind)
        if type(self.metadata[key]) is not kind or (end and not 0 <= value < end):
            raise self.error(key, f"is {value!r:.60}, which is not a valid {kind.__name__}")
        return value

    def items(self, key: str, kind: type, count: int | None = None) -> list[Any]:
        """An array of this kind, with `count` items if that is given."""
        values: list[Any] = self.get(key, list)
        if values and type(values[0]) is not kind:
            raise self.error(key, f"is not an array of {kind.__name__}")
        if count not in (None, len(values)):
            raise self.error(key, f"has {len(values)} items, and not {count}")
        return values

    def error(self, subject: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{subject} in {self.path} {problem}")


def is_gguf(path: Path) -> bool:
    """By its name or its first bytes, since some tools store files under their hashes."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return path.suffix.lower() == SUFFIX or stream.read(len(_MAGIC)) == _MAGIC


def open_gguf(path: Path) -> Contents:
    """Each tensor is known to lie within its file, and to share no bytes with another."""
    own = _open_one(path)
    if (count := own.get("split.count", int, 1)) <= 1:
        return own
    if count > MAX_PARTS:
        raise own.error("split.count", f"is {count}, and may be at most {MAX_PARTS}")
    if not (match := PART.search(path.name)) or int(match[2]) != count:
        ending = f"-00001-of-{count:05}{SUFFIX}"
        raise CheckpointError(f"{path} is one of {count} parts, whose names must end like {ending}")
    parts = _parts(path, count)
    whole = next(parts)
    for part in parts:
        for name in part.tensors.keys() & whole.tensors.keys():
            raise part.error(name, "is in an earlier part too")
        whole.tensors.update(part.tensors)
        if len(whole.tensors) > MAX_TENSORS:
            raise CheckpointError(f"the parts of {path} have more than {MAX_TENSORS} tensors")
    if (total := whole.get("split.tensors.count", int)) != len(whole.tensors):
        raise whole.error("split.tensors.count", f"is {total}, but there are {len(whole.tensors)}")
    return whole


def _parts(path: Path, count: int) -> Iterator[Contents]:
    for index in range(count):
        file = path.with_name(PART.sub(f"-{index + 1:05}-of-{count:05}", path.name))
        if not file.is_file():
            raise CheckpointError(f"{file} is missing; it is one of the model's {count} parts")
        part = _open_one(file)
        if (part.get("split.no", int), part.get("split.count", int)) != (index, count):
            raise part.error("split.no", f"is not that of part {index + 1} of {count}")
        yield part


def _open_one(path: Path) -> Contents:
    with path.open("rb") as stream:
        header = _Header(stream, path)
        tensor_count, key_count = header.counts()
        metadata = header.table(key_count, "key", header.value)
        table = header.table(tensor_count, "tensor", header.tensor)
        contents, end = Contents(path, metadata, {}), stream.tell()
    alignment = contents.get("general.alignment", int, 32)
    if alignment.bit_count() != 1:
        raise contents.error("general.alignment", f"is {alignment}, and not a power of two")
    for name, (kind, shape, offset, nbytes) in table.items():
        start = end + -end % alignment + offset
        if offset % alignment:
            raise contents.error(name, f"does not start at a multiple of {alignment} bytes")
        if start + nbytes > header.size:
            raise contents.error(name, "goes beyond the file's end; was it downloaded in full?")
        contents.tensors[name] = StoredTensor(name, kind, shape, path, start, nbytes)
    for first, second in itertools.pairwise(sorted(contents.tensors.values(), key=_start)):
        if first.start + first.nbytes > second.start:
            raise contents.error(first.name, f"overlaps {second.name}")
    return contents


def _start(tensor: StoredTensor) -> int:
    return tensor.start


class _Header:
    """Reads what comes before the tensors' data, and knows which entry it is at for its errors."""

    def __init__(self, stream: BinaryIO, path: Path) -> None:
        self._stream, self._path, self._subject = stream, path, "the header"
        self.size, self._position, self._items = path.stat().st_size, 0, 0

    def counts(self) -> tuple[int, int]:
        if self.size < len(_MAGIC) or self._take(len(_MAGIC)) != _MAGIC:
            raise CheckpointError(f"{self._path} is not a GGUF file")
        version, tensors, keys = self._number("I"), self._number("Q"), self._number("Q")
        if version not in _VERSIONS:
            variant = "big-endian" if version and not version % 2**16 else f"of version {version}"
            raise CheckpointError(f"{self._path} is {variant}; kbit reads GGUF 2 and 3")
        for count, most, what in (tensors, MAX_TENSORS, "tensors"), (keys, MAX_KEYS, "keys"):
            if count > most:
                raise self._error(f"lists {count} {what}, and may list at most {most}")
        return tensors, keys

    def table(self, count: int, what: str, read: Any) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for index in range(count):
            self._subject = f"the name of {what} {index}"
            self._subject = name = self._string(MAX_NAME_BYTES)
            if name in entries:
                raise self._error("is listed twice")
            entries[name] = read()
        return entries

    def value(self) -> Any:
        if (kind := self._number("I")) != _ARRAY:
            return self._values(kind, 1)[0]
        kind, count = self._number("I"), self._number("Q")
        self._items += count
        if self._items > MAX_ITEMS:
            raise self._error(f"has {count} items, and all arrays may have {MAX_ITEMS} together")
        return self._values(kind, count)

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        """Its type, shape, offset and bytes."""
        if not 1 <= (dimensions := self._number("I")) <= _MAX_DIMENSIONS:
            raise self._error(f"has {dimensions} dimensions")
        shape = tuple(reversed([self._number("Q") for _ in range(dimensions)]))
        number, offset, gguf = self._number("I"), self._number("Q"), require("gguf")
        if number not in gguf.GGML_QUANT_SIZES:
            raise self._error(f"has the unknown type {number}")
        kind = gguf.GGMLQuantizationType(number).name
        values, nbytes = gguf.GGML_QUANT_SIZES[number]
        if not all(shape) or shape[-1] % values:
            raise self._error(f"has shape {shape}, which {kind} cannot have")
        return kind.lower(), shape, offset, math.prod(shape) // values * nbytes

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self._string(MAX_HEADER_BYTES) for _ in range(count)]
        if kind not in _NUMBERS:
            raise self._error("is an array of arrays" if kind == _ARRAY else "has an unknown type")
        layout = f"<{count}{_NUMBERS[kind]}"
        return [*struct.unpack(layout, self._take(struct.calcsize(layout)))]

    def _number(self, code: str) -> int:
        return int.from_bytes(self._take(struct.calcsize(f"<{code}")), "little")

    def _string(self, most: int) -> str:
        if (length := self._number("Q")) > most:
            raise self._error(f"is {length} bytes long, and may be at most {most}")
        try:
            return self._take(length).decode()
        except UnicodeDecodeError:
            raise self._error("is not UTF-8") from None

    def _take(self, count: int) -> bytes:
        self._position += count
        if self._position > self.size:
            raise self._error("goes beyond the file's end; was it downloaded in full?")
        if self._position > MAX_HEADER_BYTES:
            raise self._error(f"makes the header larger than {MAX_HEADER_BYTES:,} bytes")
        return self._stream.read(count)

    def _error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self._subject} in {self._path} {problem}")
