"""Stacks of experts as they are published: under another name, or as a layer for each expert."""

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack

from kbit.checkpoint.conversions import Loader
from kbit.checkpoint.reader import PackedWeight
from kbit.formats import QuantizedTensor
from kbit.formats.rows import join_rows, split_rows
from kbit.formats.tensor import FLOAT_TYPES
from kbit.layouts import write_tensor
from kbit.layouts.untrusted import CheckpointError
from kbit.nn import QuantExperts
from kbit.nn.lazy_weight import LazyWeight
from kbit.tree import experts
from kbit.tree.heap import trim_heap

_MERGES = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])
# How tools that quantize only linear layers name an expert's, whatever was published.
_USUAL_LAYER = re.compile(r"(.*\.)\d+\.(gate|up|down)_proj\.weight")
_USUAL_PARTS = {"gate": ("gate_up_proj", 0, 2), "up": ("gate_up_proj", 1, 2)}
_USUAL_PARTS["down"] = "down_proj", 0, 1


class Piece(NamedTuple):
    """A stored tensor that is one `of` so many equal runs of a stack's rows."""

    stack: str
    place: int
    of: int


class Stacks:
    """Where stored tensors belong in a model's stacks, be those float or packed now."""

    def __init__(self, model: nn.Module, loader: Loader) -> None:
        packed = {name: m for name, m in model.named_modules() if isinstance(m, QuantExperts)}
        self._sizes = {
            name: len(each) for name, each in (experts.all_stacks(model) | packed).items()
        }
        self._model, self._loader = model, loader

    def piece(self, key: str) -> Piece | None:
        if not self._sizes:
            return None
        if (name := self._loader.renamed(key) or "") in self._sizes:
            return Piece(name, 0, 1)
        name, converter, pattern = self._loader.conversion(key)
        steps = [
            (type(op).__name__, vars(op).get("dim")) for op in getattr(converter, "operations", ())
        ]
        if steps in _MERGES:
            part, parts = converter.source_patterns.index(pattern), len(converter.source_patterns)
        elif not name and (match := _USUAL_LAYER.fullmatch(key)):
            own, part, parts = _USUAL_PARTS[match[2]]
            name = self._loader.renamed(match[1] + own) or ""
        else:
            return None
        numbers = re.findall(r"\.(\d+)(?=\.)", key)
        if name not in self._sizes or not numbers:
            return None
        if not getattr(experts.holder_of(self._model, name)[0], "is_concatenated", True):
            return None
        return Piece(name, int(numbers[-1]) * parts + part, self._sizes[name] * parts)

    def among(self, keys: Sequence[str]) -> dict[str, dict[str, Piece]]:
        """For each stack, its keys in the order of its rows. A packed one may have a layer's."""
        found: dict[str, dict[str, Piece]] = defaultdict(dict)
        for key in keys:
            if piece := self.piece(key) or self.piece(key.removesuffix(".weight")):
                found[piece.stack][key] = piece
        return {
            name: dict(sorted(own.items(), key=lambda item: item[1])) for name, own in found.items()
        }

    def joined(
        self, pieces: Mapping[str, Piece], packed: Mapping[str, PackedWeight]
    ) -> PackedWeight:
        """The weight of one stack."""
        first, (name, _, count) = next(iter(pieces.items()))
        if [piece.place for piece in pieces.values()] != [*range(count)]:
            raise CheckpointError(
                f"{first} is one of {count} matrices that make up {name}, but {len(pieces)} of "
                "those are quantized, or they are numbered otherwise"
            )
        if count == 1 and self._sizes[name] > 1:
            return packed[first]
        try:
            rows = join_rows([packed[key].tensor for key in pieces])
        except ValueError as error:
            raise CheckpointError(
                f"{first} and the other experts cannot be stacked: {error}"
            ) from None
        if packed[first].is_private:
            _point_into(rows, [packed[key].tensor for key in pieces])
        tensor = experts.as_stored(self._model, name, rows)
        return packed[first]._replace(tensor=tensor, is_private=True)

    def unread(self, dense: Mapping[str, Tensor]) -> dict[str, tuple[list[str], Any]]:
        """The float stacks that the loader would put together: their keys, and how to do that."""
        sources = defaultdict(list)
        for key in dense if self._sizes else ():
            name, converter, _ = self._loader.conversion(key)
            if name in self._sizes and converter and len(converter.target_patterns) == 1:
                sources[name].append(key)
        found = {}
        for name, keys in sources.items():
            own = {key: dense[key] for key in keys}
            try:
                trial = self._loader.convert({key: own[key].to("meta") for key in keys})
            except (RuntimeError, ValueError):  # the loader will say what is wrong
                continue
            fits = trial.shape == self._model.get_parameter(name).shape
            if fits and all(each.dtype in FLOAT_TYPES for each in own.values()):
                found[name] = keys, functools.partial(self._loader.convert, own)
        return found


def _point_into(rows: QuantizedTensor, pieces: Sequence[QuantizedTensor]) -> None:
    """The checkpoint still holds the pieces. As views of the whole, they take no memory.

    A part that is itself a view would keep its base, so the readers make none.
    """
    for name in ("codes", "scales") if rows.format == pieces[0].format else ("codes",):
        for piece, view in zip(pieces, getattr(rows, name).chunk(len(pieces)), strict=True):
            getattr(piece, name).set_(view)
    trim_heap()


def leave_on_disk(model: nn.Module, name: str, convert: Any, sources: list[Tensor]) -> None:
    """Make a float stack one that is put together anew for each use."""
    holder, own = experts.holder_of(model, name)
    like = torch.empty(getattr(holder, own).shape, dtype=getattr(holder, own).dtype, device="meta")
    lazy = LazyWeight(lambda: convert().to(like.dtype).contiguous(), like, torch.device("cpu"))
    lazy._sources, holder._parameters[own] = sources, lazy


def entries_of(weight: QuantizedTensor, keys: Sequence[str]) -> dict[str, Tensor] | None:
    """A packed stack with its codes under these keys, or None if it cannot be split so."""
    if len(keys) == 1:
        key = f"{keys[0].removesuffix('.weight')}.weight"
        entries = write_tensor(weight, key)
        return {keys[0]: entries.pop(key)} | entries
    rows = torch.Size((weight.numel() // weight.shape[-1], weight.shape[-1]))
    pieces = split_rows(dataclasses.replace(weight, shape=rows), len(keys))
    if pieces is None or pieces[0].format != weight.format:  # it would come back larger
        return None
    entries = {}
    for key, piece in zip(keys, pieces, strict=True):
        entries |= write_tensor(piece, key)
    # transformers would copy all views of one storage, and drop all but one of equal tensors.
    seen: set[int] = set()
    for key, tensor in entries.items():
        is_table = tensor.data_ptr() in seen
        entries[key] = tensor.clone() if is_table else from_dlpack(tensor)
        seen.add(tensor.data_ptr())
    return entries
