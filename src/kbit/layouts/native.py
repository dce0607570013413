"""kbit's own layout: codes under the weight's key, and each other part below it, by its name."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor
from kbit.formats.grid import Grid
from kbit.formats.tensor import PART_NAMES, TensorSpec, part_names, part_specs, spec_of
from kbit.layouts.header import (
    DTYPES_BY_NAME,
    FIELDS,
    VERSION,
    check_header,
    check_version,
    decode_json,
    encode_json,
    make_header,
)
from kbit.layouts.untrusted import CheckpointError, flaw_of

PART_KEYS: Mapping[str, str] = {name: name for name in PART_NAMES[1:]}
_HEADER, INPUT_GRID = "quant_state.kbit", "input_grid"


def holds(format: Format) -> bool:
    """What bitsandbytes has is left to its layouts."""
    return not format._parts.codes.absmax


def keys(key: str) -> list[str]:
    return [f"{key}.{name}" for name in (*PART_KEYS, _HEADER)]


def write(tensor: QuantizedTensor, key: str) -> dict[str, Tensor]:
    parts = {f"{key}.{name}": getattr(tensor, name) for name in part_names(tensor.format)[1:]}
    header = encode_json({"version": VERSION} | make_header(spec_of(tensor), tensor.dtype))
    return {key: tensor.codes.view(-1, 1), **parts, f"{key}.{_HEADER}": header}


def read(entries: Mapping[str, Any], key: str) -> tuple[TensorSpec, torch.dtype, list[Tensor]]:
    try:
        header = decode_json(entries.get(f"{key}.{_HEADER}"))
        check_version(header.pop("version", None))
        check_header(header, FIELDS)
        nested = any(f"{key}.{name}" in entries for name in ("scale_codebook", "scale_offset"))
        format = Format(header["quant_type"], header["blocksize"], nested)
        if not holds(format):
            raise ValueError(f"{format.name} is not stored this way")
    except ValueError as error:
        raise CheckpointError(f"{key}.{_HEADER} is not valid: {error}") from None
    specs, state = part_specs(format, ()), []
    for name in PART_KEYS:
        part: Any = entries.get(f"{key}.{name}")
        if name in specs and getattr(part, "dtype", None) != specs[name][0]:
            raise CheckpointError(f"{key}.{name} is missing, or has been cast")
        if name not in specs and part is not None:
            raise CheckpointError(f"{key}.{name} is there, but {format.name} has none")
        state += [part] * (name in specs)
    is_computed = format.bits in (5, 6) and not state[1].is_meta  # kernels do not look these up
    if is_computed and (*state[1].flatten()[:65].tolist(),) != format.codebook:
        raise CheckpointError(f"{key}.codebook is not that of {format.name}")
    if "columns" in specs and not (state[-1].is_meta or _is_permutation(state[-1].flatten())):
        raise CheckpointError(f"{key}.columns does not have each column once")
    spec = TensorSpec(format.name, format.block_size, format.nested, tuple(header["shape"]))
    return spec, DTYPES_BY_NAME[header["dtype"]], state


def _is_permutation(places: Tensor) -> bool:
    return places.sort().values.equal(torch.arange(len(places)).to(places))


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
