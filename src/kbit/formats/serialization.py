"""A quantized tensor as checkpoint entries, as bitsandbytes has them where it can."""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kbit.formats.format import FOUR_BIT_NAMES, SCALES_PER_OUTER, Format, four_bit_format, is_own
from kbit.formats.grid import Grid
from kbit.formats.tensor import (
    FLOAT_TYPES,
    PART_NAMES,
    Layout,
    PartError,
    QuantizedTensor,
    assemble,
    int8_codes,
    int8_layout,
    layout_of,
    part_names,
    parts_of,
    with_table,
)
from kbit.formats.untrusted import flaw_of, printable

# The codes go under the weight's own key and all else under `<that key>.<name>`.
STATE_KEYS = {
    "scales": "absmax",
    "codebook": "quant_map",
    "outer_scales": "nested_absmax",
    "scale_codebook": "nested_quant_map",
}
HEADER_KEY = "quant_state.bitsandbytes__"
# kbit's own formats have this header, and their parts under their own names.
_OWN_HEADER, _OWN_PARTS, VERSION = "quant_state.kbit", PART_NAMES[1:], 1
INPUT_GRID = "input_grid"  # how a layer rounds its input, if it does
# int8 has these beside the weight's key, not under it.
_INT8_SCALES, _INT8_ORDER = "SCB", "weight_format"

_MAX_HEADER_BYTES = 4096  # a real one has about 170
_MAX_DIMENSIONS = 64
_FIELDS = {"quant_type": str, "blocksize": int, "dtype": str, "shape": (list, tuple)}
_NESTED_FIELDS = {"nested_blocksize": int, "nested_dtype": str, "nested_offset": (int, float)}


class CheckpointError(ValueError):
    """A checkpoint is damaged, incomplete or not of a kind that kbit reads."""

    __module__ = "kbit"

    def __str__(self) -> str:
        return printable(super().__str__())  # it quotes names from the checkpoint


def check_entry(key: str, value: object, may_be_meta: bool, shape: object = None) -> None:
    if flaw := flaw_of(value, may_be_meta, shape):
        raise CheckpointError(f"{key} {flaw}")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


DTYPES_BY_NAME = {dtype_name(dtype): dtype for dtype in FLOAT_TYPES}


def make_header(layout: Layout, dtype: torch.dtype, offset: Tensor | None) -> dict[str, Any]:
    """The fields that describe a tensor. bitsandbytes refuses any others."""
    header: dict[str, Any] = {
        "quant_type": layout.format_name,
        "blocksize": layout.block_size,
        "dtype": dtype_name(dtype),
        "shape": tuple(layout.shape),
    }
    if offset is not None:
        header["nested_blocksize"] = SCALES_PER_OUTER
        header["nested_dtype"] = "float32"
        header["nested_offset"] = 0.0 if offset.is_meta else offset.item()
    return header


def write_state(layout: Layout, dtype: torch.dtype, state: list[Tensor]) -> dict[str, Tensor]:
    """Entries, keyed relative to the weight, for all parts but the codes."""
    entries = dict(zip(STATE_KEYS.values(), state, strict=False))
    header = make_header(layout, dtype, state[-1] if layout.nested else None)
    return entries | {HEADER_KEY + layout.format_name: _encode_json(header)}


def _encode_json(header: dict[str, Any]) -> Tensor:
    return torch.tensor(list(json.dumps(header).encode()), dtype=torch.uint8, device="cpu")


def write_tensor(tensor: QuantizedTensor, key: str) -> dict[str, Tensor]:
    """All entries for `tensor`. They share its memory."""
    if tensor.format.block_size is None:
        scales, order = _int8_keys(key)
        row_major = torch.tensor(0, dtype=torch.uint8, device="cpu")
        return {key: int8_codes(tensor).detach(), scales: tensor.scales.detach(), order: row_major}
    codes, *state = (part.detach() for part in parts_of(tensor))
    if is_own(tensor.format):
        header = {"version": VERSION} | make_header(layout_of(tensor), tensor.dtype, None)
        entries = dict(zip(part_names(tensor.format)[1:], state, strict=True))
        entries[_OWN_HEADER] = _encode_json(header)
    else:
        entries = write_state(layout_of(tensor), tensor.dtype, state)
    return {key: codes.view(-1, 1)} | {f"{key}.{name}": part for name, part in entries.items()}


def _int8_keys(key: str) -> tuple[str, str]:
    prefix = key.removesuffix("weight")
    return prefix + _INT8_SCALES, prefix + _INT8_ORDER


def quantized_keys(entries: Mapping[str, object]) -> list[str]:
    """The key of each weight that has quantization state among `entries`."""
    found: dict[str, None] = {}
    for key in entries:
        if (name := key.rpartition(".")[2]) in (_INT8_SCALES, _INT8_ORDER):
            found[key.removesuffix(name) + "weight"] = None
        for marker in (".quant_state.", *(f".{name}" for name in STATE_KEYS.values())):
            weight, is_state, rest = key.rpartition(marker)
            if is_state and weight.endswith("weight") and (marker.endswith(".") or not rest):
                found[weight] = None
    return list(found)


def state_keys(entries: Mapping[str, object], key: str) -> list[str]:
    """The keys among `entries` that hold the state of the weight at `key`."""
    headers = (_OWN_HEADER, *(HEADER_KEY + name for name in FOUR_BIT_NAMES))
    names = (*STATE_KEYS.values(), *_OWN_PARTS, *headers, INPUT_GRID)
    keys = (*(f"{key}.{name}" for name in names), *_int8_keys(key))
    return [name for name in keys if name in entries]


def read_state(
    entries: Mapping[str, Any], prefix: str = ""
) -> tuple[Layout, torch.dtype, list[Tensor]]:
    """Invert `write_state`. The header's fields may also stand among the entries, unpacked."""
    header = _read_header(entries, prefix)
    nested = "nested_offset" in header
    state = []
    for index, name in enumerate(STATE_KEYS.values()):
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
    layout = Layout(header["quant_type"], header["blocksize"], nested, tuple(header["shape"]))
    return layout, DTYPES_BY_NAME[header["dtype"]], state


def read_tensor(entries: Mapping[str, Any], key: str) -> QuantizedTensor:
    """Invert `write_tensor`. An error names the key that is wrong."""
    codes = entries.get(key)
    for each in (key, *state_keys(entries, key)):
        if isinstance(entries.get(each), Tensor):
            check_entry(each, entries[each], getattr(codes, "is_meta", True))
    if any(name in entries for name in _int8_keys(key)):
        return _read_int8(entries, key)
    own = f"{key}.{_OWN_HEADER}" in entries
    layout, dtype, state = (_read_own_state if own else read_state)(entries, key + ".")
    if not isinstance(codes, Tensor):
        raise CheckpointError(f"{key} is missing")
    try:
        tensor = assemble(layout, [codes, *(part.to(codes.device) for part in state)], dtype)
        return with_table(tensor)
    except PartError as error:
        name = error.part if own else STATE_KEYS.get(error.part)
        where = f"{key}.{name}" if name and name != "codes" else key
        raise CheckpointError(f"{where} {error.problem}") from None
    except ValueError as error:
        raise CheckpointError(f"{key} is not valid: {error}") from None


def _read_own_state(
    entries: Mapping[str, Any], prefix: str
) -> tuple[Layout, torch.dtype, list[Tensor]]:
    try:
        header = decode_json(entries[prefix + _OWN_HEADER])
        check_version(header.pop("version", None))
        _check_header(header, own=True)
        format = Format(
            header["quant_type"], header["blocksize"], prefix + "outer_scales" in entries
        )
    except ValueError as error:
        raise CheckpointError(f"{prefix}{_OWN_HEADER} is not valid: {error}") from None
    layout = Layout(format.name, format.block_size, format.nested, tuple(header["shape"]))
    names = part_names(layout.format)[1:]
    for name in _OWN_PARTS:
        part = entries.get(prefix + name)
        if name in names and getattr(part, "dtype", None) not in (torch.float32, torch.uint8):
            raise CheckpointError(f"{prefix}{name} is missing, or has been cast")
        if name not in names and part is not None:
            raise CheckpointError(f"{prefix}{name} is there, but {layout.format_name} has none")
    return layout, DTYPES_BY_NAME[header["dtype"]], [entries[prefix + name] for name in names]


def check_version(version: object) -> None:
    if type(version) is not int or not 1 <= version <= VERSION:
        raise CheckpointError(f"its format version is {version!r}; this kbit reads up to {VERSION}")


def write_input_grid(grid: Grid | None, key: str) -> dict[str, Tensor]:
    if grid is None:
        return {}
    numbers = [grid.scale, grid.lowest, grid.highest, grid.kind == "signs"]
    return {f"{key}.{INPUT_GRID}": torch.tensor(numbers, dtype=torch.float32, device="cpu")}


def read_input_grid(entries: Mapping[str, Any], key: str) -> Grid | None:
    if (stored := entries.get(name := f"{key}.{INPUT_GRID}")) is None:
        return None
    if not flaw_of(stored) and (stored.dtype, stored.shape) == (torch.float32, (4,)):
        scale, lowest, highest, signs = stored.tolist()
        whole = lowest % 1 == highest % 1 == 0 and -256 <= lowest <= 0 <= highest <= 256
        if (
            whole
            and 0 < scale < math.inf
            and (signs == 0 or (-lowest, highest, signs) == (1, 1, 1))
        ):
            return Grid(lowest, highest, "signs" if signs else "integers", scale)
    raise CheckpointError(f"{name} is not a float32 scale, two levels and a flag")


def _read_int8(entries: Mapping[str, Any], key: str) -> QuantizedTensor:
    """The layout records no dtype, so the tensor says float32."""
    scales_key, order_key = _int8_keys(key)
    codes, scales, order = entries.get(key), entries.get(scales_key), entries.get(order_key, 0)
    if not isinstance(codes, Tensor) or not isinstance(scales, Tensor):
        raise CheckpointError(f"{scales_key if isinstance(codes, Tensor) else key} is missing")
    if (order.reshape(-1)[:2].tolist() if isinstance(order, Tensor) else order) not in (
        [0],
        0,
        "row",
    ):
        raise CheckpointError(f"{order_key} is {order}; only row-major int8 weights (0) are read")
    if codes.dtype != torch.int8 or codes.dim() < 2:
        raise CheckpointError(f"{key} is not an int8 matrix, although {scales_key} is there")
    rows = math.prod(codes.shape[:-1])  # a convolution has more than two dimensions
    if (scales.dtype, scales.shape) != (torch.float32, (rows,)):
        found = f"is {scales.dtype} of shape {tuple(scales.shape)}"
        raise CheckpointError(f"{scales_key} {found}, not float32 of shape ({rows},)")
    return assemble(int8_layout(codes.shape), [codes, scales.to(codes.device)], torch.float32)


def _read_header(entries: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    keys = [key for name in FOUR_BIT_NAMES if (key := prefix + HEADER_KEY + name) in entries]
    if len(keys) > 1:
        raise CheckpointError(f"{' and '.join(keys)} describe the same weight")
    if not keys and prefix + "quant_type" not in entries:
        raise CheckpointError(f"{prefix}{HEADER_KEY}nf4 (or fp4) is missing")
    try:
        if keys:
            header = decode_json(entries[keys[0]])
        else:
            fields = _FIELDS | _NESTED_FIELDS
            header = {name: entries[prefix + name] for name in fields if prefix + name in entries}
        _check_header(header)
        if keys and keys[0] != prefix + HEADER_KEY + header["quant_type"]:
            raise ValueError(f"it holds {header['quant_type']}")
    except ValueError as error:
        where = keys[0] if keys else "the quantization state"
        raise CheckpointError(f"{where} is not valid: {error}") from None
    return header


def decode_json(blob: object) -> dict[str, Any]:
    if not isinstance(blob, Tensor) or blob.dtype != torch.uint8 or flaw_of(blob):
        raise ValueError("it is not a uint8 tensor with data")
    if blob.numel() > _MAX_HEADER_BYTES:
        raise ValueError(f"it is longer than {_MAX_HEADER_BYTES} bytes")
    try:
        header = json.loads(bytes(blob.reshape(-1).tolist()))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(header, dict):
        raise ValueError("it is not a JSON object")
    return header


def check_shape(shape: Any) -> None:
    """A size of zero does not excuse the others, whose product PyTorch needs for strides."""
    whole = all(type(size) is int and size >= 0 for size in shape)
    if not whole or len(shape) > _MAX_DIMENSIONS or math.prod(filter(None, shape)) >= 2**60:
        raise ValueError(f"shape is {shape!r}")


def _check_header(header: dict[str, Any], own: bool = False) -> None:
    nested = not own and any(name in header for name in _NESTED_FIELDS)
    fields: dict[str, Any] = _FIELDS | _NESTED_FIELDS if nested else _FIELDS
    if odd := header.keys() ^ fields.keys():
        raise ValueError(f"missing or unknown fields {sorted(odd)}")
    for name, kind in fields.items():
        if not isinstance(header[name], kind):
            raise ValueError(f"{name} is {header[name]!r}")
    if not own:
        four_bit_format(header["quant_type"], header["blocksize"])
    elif not is_own(Format(header["quant_type"], header["blocksize"])):
        raise ValueError(f"{header['quant_type']} is not stored this way")
    if header["dtype"] not in DTYPES_BY_NAME:
        raise ValueError(f"dtype is {header['dtype']!r}")
    check_shape(header["shape"])
    if nested and header["nested_blocksize"] != SCALES_PER_OUTER:
        raise ValueError(f"nested_blocksize is {header['nested_blocksize']}, not 256")
    if nested and not abs(header["nested_offset"]) <= torch.finfo(torch.float32).max:
        raise ValueError(f"nested_offset is {header['nested_offset']}")
