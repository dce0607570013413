"""How a quantized tensor, or optimizer state, is arranged as the entries of a checkpoint."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor
from kbit.formats.tensor import PartError, TensorSpec, assemble, with_table
from kbit.layouts import bnb_4bit, bnb_int8, native
from kbit.layouts.native import INPUT_GRID
from kbit.layouts.untrusted import CheckpointError, check_entry


class Layout(Protocol):
    """The contents of each layout's module."""

    PART_KEYS: Mapping[str, str]
    """The names of parts below the weight's key, for errors."""

    def holds(self, format: Format) -> bool: ...

    def keys(self, key: str) -> list[str]:
        """All that it may store with the codes at `key`."""

    def write(self, tensor: QuantizedTensor, key: str) -> dict[str, Tensor]: ...

    def read(
        self, entries: Mapping[str, Any], key: str
    ) -> tuple[TensorSpec, torch.dtype, list[Tensor]]:
        """The description, and all parts but the codes. Their sizes are not checked yet."""


LAYOUTS: Sequence[Layout] = bnb_int8, bnb_4bit, native
_STATE_KEY = re.compile(
    rf"(.*weight)\.(quant_state\..*|{'|'.join(bnb_4bit.PART_KEYS.values())})"
    rf"|(.*\.|)({'|'.join(bnb_int8.KEYS)})",
    re.DOTALL,
)


def layout_for(format: Format) -> Layout:
    found = [layout for layout in LAYOUTS if layout.holds(format)]
    if not found:
        raise ValueError(f"{format.name} has no checkpoint layout, so layers cannot use it")
    return found[0]


def write_tensor(tensor: QuantizedTensor, key: str) -> dict[str, Tensor]:
    """All entries for `tensor`. They share its memory."""
    entries = layout_for(tensor.format).write(tensor, key)
    return {name: part.detach() for name, part in entries.items()}


def quantized_keys(entries: Iterable[str]) -> list[str]:
    """The key of each weight that has quantization state among `entries`."""
    found = filter(None, map(_STATE_KEY.fullmatch, entries))
    return list(dict.fromkeys(match[1] or match[3] + "weight" for match in found))


def state_keys(entries: Container[str], key: str) -> list[str]:
    """The keys among `entries` that hold the state of the weight at `key`."""
    keys = [*(name for layout in LAYOUTS for name in layout.keys(key)), f"{key}.{INPUT_GRID}"]
    return [name for name in keys if name in entries]


def read_tensor(entries: Mapping[str, Any], key: str) -> QuantizedTensor:
    """Invert `write_tensor`. An error names the key that is wrong."""
    codes = entries.get(key)
    for each in (key, *state_keys(entries, key)):
        if isinstance(entries.get(each), Tensor):
            check_entry(each, entries[each], getattr(codes, "is_meta", True))
    layout = next((it for it in LAYOUTS if any(k in entries for k in it.keys(key))), bnb_4bit)
    spec, dtype, state = layout.read(entries, key)
    if not isinstance(codes, Tensor):
        raise CheckpointError(f"{key} is missing")
    try:
        return with_table(assemble(spec, [codes, *(p.to(codes.device) for p in state)], dtype))
    except PartError as error:
        name = layout.PART_KEYS.get(error.part)
        raise CheckpointError(f"{f'{key}.{name}' if name else key} {error.problem}") from None
    except ValueError as error:
        raise CheckpointError(f"{key} is not valid: {error}") from None
