"""GPTQ's layout: matrices of (in, out), with codes packed along the first side in int32 words.

Settings may differ by layer, under regular expressions. Those are never run: a layer's shapes say
which of the declared widths and group sizes it has.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.blocks import ceil_div
from kbit.layouts.foreign import Layer, Settings, column_order, integers
from kbit.layouts.streams import codes_from, codes_from_words, unpack_rows

WORDS = (torch.int32,)
_BITS = 2, 3, 4, 8
_MAX_VARIANTS, _SHORTEST_RUN = 64, 8


class Variants(NamedTuple):
    """All that any layer is declared to have."""

    bits: frozenset[int]
    group_sizes: frozenset[int | None]
    symmetric: frozenset[bool]

    @classmethod
    def of(cls, settings: Settings, overrides: str, symmetric: bool) -> "Variants":
        bits, size = settings.choice("bits", _BITS), settings.group_size(128)
        own = settings.each_in(overrides)
        own = [each for each in own if each.values.get("bits") not in (16, 32)]  # those are float
        sizes = frozenset([size, *(each.group_size(size) for each in own)])
        if len(sizes) > _MAX_VARIANTS:
            settings.refuse("group sizes that number", len(sizes), f"up to {_MAX_VARIANTS}")
        return cls(
            frozenset([bits, *(each.choice("bits", _BITS, bits) for each in own)]),
            sizes,
            frozenset([symmetric, *(each.choice("sym", (True, False), symmetric) for each in own)]),
        )

    def group_size(self, layer: Layer, width: int, groups: int) -> int:
        """A row's last group may be short."""
        sizes = {min(size or width, width) for size in self.group_sizes}
        fitting = [size for size in sizes if ceil_div(width, size) == groups]
        if len(fitting) != 1 or math.gcd(fitting[0], width) < min(fitting[0], _SHORTEST_RUN):
            declared = f"the group size is one of {sorted(sizes)}"
            layer.refuse("scales", f"has {groups} groups for {width} columns, but {declared}")
        return fitting[0]

    def matrix(
        self,
        layer: Layer,
        codes: Tensor,
        bits: int,
        width: int,
        scales: Tensor,
        zeros: Tensor,
        columns: Tensor | None = None,
    ) -> QuantizedTensor:
        """`scales` and `zeros` have the shape (groups, rows)."""
        is_centred = bool((zeros == 1 << bits - 1).all())
        if self.symmetric == {True} and not is_centred:  # some readers would not look at them
            layer.refuse("qzeros", "has zero points, although GPTQ's `sym` setting is true")
        if width % (size := self.group_size(layer, width, len(scales))):
            groups = torch.arange(0, width, math.gcd(size, width), device="cpu") // size
            scales, zeros = scales[groups], zeros[groups]
        points = None if is_centred and True in self.symmetric else zeros.t()
        return integers(codes, bits, width, scales.t(), points, columns)


class Gptq:
    MARKS: tuple[str, ...] = (".qweight",)

    def __init__(self, variants: Variants, version: int) -> None:
        self._variants, self._version = variants, version

    @classmethod
    def of(cls, settings: Settings) -> "Gptq":
        settings.forbid("is_marlin_format", "rotation", "adapter")
        settings.choice("pack_dtype", ("int32", "torch.int32"), "int32")
        stated = settings.choice("checkpoint_format", (None, "gptq", "gptq_v2"))
        name = settings.choice(
            "format", [stated] if stated else ["gptq", "gptq_v2"], stated or "gptq"
        )
        variants = Variants.of(settings, "dynamic", settings.choice("sym", (True, False), True))
        return cls(variants, 1 if name == "gptq" else 2)

    def read(self, layer: Layer) -> QuantizedTensor:
        words = layer.take("qweight", WORDS, None, None).t()
        scales = layer.take_scales("scales", None, height := len(words))
        packed_zeros = layer.take("qzeros", WORDS, len(scales), None)
        bits, rest = divmod(packed_zeros.shape[1] * 32, height)
        if rest or bits not in self._variants.bits:
            layer.refuse("qzeros", f"has no {height} fields of {sorted(self._variants.bits)} bits")
        width, rest = divmod(words.shape[1] * 32, bits)
        if rest:
            layer.refuse("qweight", f"has no whole number of {bits}-bit codes")
        size = self._variants.group_size(layer, width, len(scales))
        if (columns := column_order(layer, "g_idx", width, size)) is None:
            codes = codes_from_words(words, bits, width)
        else:
            codes = codes_from(
                lambda rows: unpack_rows(words[rows], bits, width).index_select(1, columns),
                (height, width),
                bits,
            )
        zeros = self._zeros(packed_zeros, bits, height)
        return self._variants.matrix(layer, codes, bits, width, scales, zeros, columns)

    def _zeros(self, words: Tensor, bits: int, count: int) -> Tensor:
        """Version 1 stores each less 1. GPTQModel subtracts from whole words, which borrows."""
        if self._version == 2:
            return unpack_rows(words, bits, count)
        if bits == 3:
            return (unpack_rows(words, bits, count) + 1) & 7
        ones = sum(1 << bit for bit in range(0, 32, bits))
        return unpack_rows((words.long() + ones).int(), bits, count)
