"""The 4-bit layout of bitsandbytes: codes under the weight's key, and all else below it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor
from kbit.formats.scales import SCALES_PER_OUTER
from kbit.formats.tensor import TensorSpec, parts_of, spec_of
from kbit.layouts.header import (
    DTYPES_BY_NAME,
    FIELDS,
    check_header,
    decode_json,
    encode_json,
    make_header,
)
from kbit.layouts.untrusted import CheckpointError, check_entry

FOUR_BIT_NAMES = ("nf4", "fp4")
PART_KEYS: Mapping[str, str] = {
    "scales": "absmax",
    "codebook": "quant_map",
    "outer_scales": "nested_absmax",
    "scale_codebook": "nested_quant_map",
}
_HEADER = "quant_state.bitsandbytes__"
_NESTED_FIELDS = {"nested_blocksize": int, "nested_dtype": str, "nested_offset": (int, float)}


def holds(format: Format) -> bool:
    return format.name in FOUR_BIT_NAMES


def keys(key: str) -> list[str]:
    headers = (_HEADER + name for name in FOUR_BIT_NAMES)
    return [f"{key}.{name}" for name in (*PART_KEYS.values(), *headers)]


def four_bit_format(name: str, block_size: int | None = None, nested: bool = False) -> Format:
    if name not in FOUR_BIT_NAMES:
        raise ValueError(f"unknown 4-bit format {name!r}; choose from {', '.join(FOUR_BIT_NAMES)}")
    return Format(name, block_size, nested)


def fields_of(spec: TensorSpec, dtype: torch.dtype, state: list[Tensor]) -> dict[str, Any]:
    """bitsandbytes refuses any others."""
    if not spec.nested:
        return make_header(spec, dtype)
    nested = SCALES_PER_OUTER, "float32", 0.0 if state[-1].is_meta else state[-1].item()
    return make_header(spec, dtype) | dict(zip(_NESTED_FIELDS, nested, strict=True))


def write_state(spec: TensorSpec, dtype: torch.dtype, state: list[Tensor]) -> dict[str, Tensor]:
    """Entries, keyed relative to the weight, for all parts but the codes."""
    entries = dict(zip(PART_KEYS.values(), state, strict=False))
    return entries | {_HEADER + spec.format_name: encode_json(fields_of(spec, dtype, state))}


def write(tensor: QuantizedTensor, key: str) -> dict[str, Tensor]:
    codes, *state = parts_of(tensor)
    entries = write_state(spec_of(tensor), tensor.dtype, state)
    return {key: codes.view(-1, 1)} | {f"{key}.{name}": part for name, part in entries.items()}


def read(entries: Mapping[str, Any], key: str = "") -> tuple[TensorSpec, torch.dtype, list[Tensor]]:
    """The header's fields may also stand among the entries, unpacked."""
    prefix = key and key + "."
    header = _read_header(entries, prefix)
    nested = "nested_offset" in header
    state = []
    for index, name in enumerate(PART_KEYS.values()):
        part = entries.get(prefix + name)
        if index < 2 or nested:
            if not isinstance(part, Tensor):
                raise CheckpointError(f"{prefix}{name} is missing")
            if part.dtype not in (torch.float32, torch.uint8):
                raise CheckpointError(f"{prefix}{name} has been cast to {part.dtype}")
            check_entry(prefix + name, part, may_be_meta=True)
            state.append(part)
        elif part is not None:
            raise CheckpointError(f"{prefix}{name} is there, but the header has no nested scales")
    if nested:
        offset = [header["nested_offset"]]
        state.append(torch.tensor(offset, dtype=torch.float32, device=state[0].device))
    spec = TensorSpec(header["quant_type"], header["blocksize"], nested, tuple(header["shape"]))
    return spec, DTYPES_BY_NAME[header["dtype"]], state


def _read_header(entries: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    keys = [key for name in FOUR_BIT_NAMES if (key := prefix + _HEADER + name) in entries]
    if len(keys) > 1:
        raise CheckpointError(f"{' and '.join(keys)} describe the same weight")
    if not keys and prefix + "quant_type" not in entries:
        raise CheckpointError(f"{prefix}{_HEADER}nf4 (or fp4) is missing")
    try:
        if keys:
            header = decode_json(entries[keys[0]])
        else:
            fields = FIELDS | _NESTED_FIELDS
            header = {name: entries[prefix + name] for name in fields if prefix + name in entries}
        _check(header)
        if keys and keys[0] != prefix + _HEADER + header["quant_type"]:
            raise ValueError(f"it holds {header['quant_type']}")
    except ValueError as error:
        where = keys[0] if keys else "the quantization state"
        raise CheckpointError(f"{where} is not valid: {error}") from None
    return header


def _check(header: dict[str, Any]) -> None:
    nested = any(name in header for name in _NESTED_FIELDS)
    check_header(header, FIELDS | _NESTED_FIELDS if nested else FIELDS)
    four_bit_format(header["quant_type"], header["blocksize"])
    if nested and header["nested_blocksize"] != SCALES_PER_OUTER:
        raise ValueError(f"nested_blocksize is {header['nested_blocksize']}, not 256")
    if nested and not abs(header["nested_offset"]) <= torch.finfo(torch.float32).max:
        raise ValueError(f"nested_offset is {header['nested_offset']}")
