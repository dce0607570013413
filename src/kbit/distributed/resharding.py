"""A shard's state as `DTensor`s whose shapes do not depend on the number of ranks, and back.

Moments have their parameter's shape. But blocks start where each shard does, so even their number
varies. Scales are therefore saved by row: a row is what follows the last dimension that is cut, so
no shard ends inside one. It lists the scales of the blocks that it touches, and then how far into
the first of them it starts.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kbit._torch import is_sharded, local
from kbit.distributed import dtensor
from kbit.formats.blocks import CHUNK, ceil_div
from kbit.formats.moments import MOMENT_BLOCK
from kbit.layouts.moments import Entry, Slot, checked, stored
from kbit.layouts.untrusted import CheckpointError


def export_entry(param: dtensor.Sharded, entry: Entry, slots: Sequence[Slot]) -> Entry:
    """A new dict, which shares the moments' memory."""
    entry, dims = dict(entry), _row_dims(param)
    for slot in slots:
        (values, scales, _), stacked = slot.keys, bool(slot.stacked)
        if values in entry:
            shape = slot.shapes(param)[0]
            entry[values] = dtensor.spread_like(param, entry[values], shape, stacked)
        if scales in entry and dims:
            by_row = _by_row(entry[scales], local(param).shape, dims)
            shape = _scales_shape(param, slot, dims)
            entry[scales] = dtensor.spread_like(param, by_row, shape, stacked)
    return entry


def import_entry(param: Tensor, entry: Entry, slots: Sequence[Slot]) -> Entry:
    """The state of this rank's shard, or of a plain parameter, from sharded or whole state."""
    entry = dict(entry)
    for slot in [slot for slot in slots if slot.keys[0] in entry]:
        if is_sharded(param):
            _keep_own_rows(param, entry, slot)
        if _saved_row_dims(entry, slot):
            _restore_blocks(local(param), entry, slot)
    return entry


def _saved_row_dims(entry: Entry, slot: Slot) -> int:
    """0 unless the entry has scales by row."""
    return max(0, getattr(entry.get(slot.keys[1]), "ndim", 0) - 1 - bool(slot.stacked))


def _keep_own_rows(param: dtensor.Sharded, entry: Entry, slot: Slot) -> None:
    (values_key, scales_key, _), dims = slot.keys, _row_dims(param)
    shapes = {values_key: slot.shapes(param)[0]}
    if scales_key in entry and dims:
        shapes[scales_key] = _scales_shape(param, slot, dims)
        if not _saved_row_dims(entry, slot):  # the state of an unsharded parameter
            scales = stored(param, entry, slot, loading=True)[1]
            assert scales is not None
            entry[scales_key] = _by_row(scales, param.shape, dims)
    for key, shape in shapes.items():
        if (found := tuple(getattr(entry[key], "shape", ()))) != shape:
            raise CheckpointError(f"{key} has shape {found}, not {shape}")
        try:
            entry[key] = dtensor.shard_of(entry[key], param, bool(slot.stacked))
        except ValueError as error:
            raise CheckpointError(f"{key} {error}") from None


def _restore_blocks(shard: Tensor, entry: Entry, slot: Slot) -> None:
    """Codes stay as they are if their blocks do. Otherwise they are decoded, to be coded afresh."""
    (values_key, scales_key, table_key), dims = slot.keys, _saved_row_dims(entry, slot)
    by_row = checked(entry, scales_key, _scales_shape(shard, slot, min(dims, shard.dim()))).float()
    codes = checked(entry, values_key, slot.shapes(shard)[0], codes=True)
    if codes.dtype != torch.uint8:
        raise CheckpointError(f"{values_key} has scales, but was cast to {codes.dtype}")
    entry[scales_key] = _by_block(by_row, shard.shape, dims)
    again = _by_row(entry[scales_key], shard.shape, dims)
    if not torch.allclose(again, by_row, rtol=0, atol=0, equal_nan=True):
        entry[values_key] = _decode(codes, by_row, checked(entry, table_key, (256,)), scales_key)
        del entry[scales_key], entry[table_key]


def _row_dims(param: dtensor.Sharded) -> int:
    """How many leading dimensions count the rows."""
    return max((dim + 1 for _, dim in dtensor.splits(param)), default=min(1, int(param.dim())))


def _most_blocks(width: int) -> int:
    """That a row touches. It starts at a multiple of its width."""
    return ceil_div(MOMENT_BLOCK - math.gcd(width, MOMENT_BLOCK) + width, MOMENT_BLOCK)


def _scales_shape(param: Tensor, slot: Slot, dims: int) -> tuple[int, ...]:
    stack = (slot.stacked,) if slot.stacked else ()
    return *stack, *param.shape[:dims], _most_blocks(param.shape[dims:].numel()) + 1


def _by_row(scales: Tensor, shape: torch.Size, dims: int) -> Tensor:
    """A row that touches fewer blocks than the most repeats its last scale."""
    width, stack = shape[dims:].numel(), scales.shape[:-1]
    starts = torch.arange(shape[:dims].numel(), device=scales.device)[:, None] * width
    steps = torch.arange(_most_blocks(width), device=scales.device) * MOMENT_BLOCK
    blocks = (starts + steps).minimum(starts + width - 1) // MOMENT_BLOCK
    offsets = (starts % MOMENT_BLOCK).to(scales.dtype).expand(*stack, -1, -1)
    return torch.cat([scales[..., blocks], offsets], -1).view(*stack, *shape[:dims], len(steps) + 1)


def _by_block(by_row: Tensor, shape: torch.Size, dims: int) -> Tensor:
    """Invert `_by_row`."""
    width = shape[dims:].numel()
    firsts = torch.arange(0, shape.numel(), MOMENT_BLOCK, device=by_row.device)
    rows = firsts // width
    columns = firsts // MOMENT_BLOCK - rows * width // MOMENT_BLOCK
    return by_row.flatten(-1 - dims, -2)[..., rows, columns]


def _decode(codes: Tensor, by_row: Tensor, table: Tensor, key: str) -> Tensor:
    by_row, table = by_row.flatten(0, -2).to(codes.device), table.to(codes.device, torch.float32)
    rows = codes.reshape(len(by_row), -1)
    values, width = table.new_empty(rows.shape), rows.shape[1]
    offsets, unit = by_row[:, -1:], math.gcd(width, MOMENT_BLOCK)
    if not ((offsets >= 0) & (offsets < MOMENT_BLOCK) & (offsets % unit == 0)).all():
        raise CheckpointError(f"{key} has an offset at which no row can start")
    columns, height = torch.arange(width, device=codes.device), ceil_div(CHUNK, width)
    for start in range(0, len(rows), height):
        some = slice(start, start + height)
        blocks = (offsets[some].long() + columns) // MOMENT_BLOCK
        values[some] = table[rows[some].int()] * by_row[some].gather(1, blocks)
    return values.view(codes.shape)
