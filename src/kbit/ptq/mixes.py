"""GGUF's types for the layers of a model: the named mixes, and what a row's length allows."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from kbit.formats import Format
from kbit.formats.presets import GGUF_PRESETS, SUPER_BLOCK

_Rule = Callable[[int, int], str | None]
"""From a block's index and the number of blocks to a type, or None for the mix's usual one."""

# For rows that super-blocks do not divide. None of them has fewer bits.
_IN_BLOCKS_OF_32 = dict.fromkeys(("q2_k", "q3_k", "iq4_xs"), "iq4_nl")
_IN_BLOCKS_OF_32 |= {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}


class Mix(NamedTuple):
    usual: str
    rules: Mapping[str, _Rule]
    """By the last part of a layer's name."""
    head: str = "q6_k"

    def format_of(self, name: str, blocks: int) -> Format:
        rule, index = self.rules.get(name.rpartition(".")[2]), block_index(name)
        return Format((rule and index is not None and rule(index, blocks)) or self.usual)


def block_index(name: str) -> int | None:
    return int(found[1]) if (found := re.search(r"(?:^|\.)(\d+)\.", name)) else None


def _ends_and_every_third(index: int, count: int) -> str | None:
    eighth = count // 8
    return (
        "q6_k" if index < eighth or index >= 7 * count // 8 or (index - eighth) % 3 == 2 else None
    )


_MEDIUM = dict.fromkeys(("v_proj", "down_proj"), _ends_and_every_third)
MIXES = {
    "q3_k_s": Mix("q3_k", {}),
    "q3_k_m": Mix(
        "q3_k",
        {
            "v_proj": lambda index, _: "q5_k" if index < 2 else "q4_k",
            "o_proj": lambda *_: "q4_k",
            "down_proj": lambda index, count: "q5_k" if index < count // 16 else "q4_k",
        },
    ),
    "q3_k_l": Mix("q3_k", dict.fromkeys(("v_proj", "o_proj", "down_proj"), lambda *_: "q5_k")),
    "q4_k_s": Mix(
        "q4_k",
        {
            "v_proj": lambda index, _: "q5_k" if index < 4 else None,
            "down_proj": lambda index, count: "q5_k" if index < count // 8 else None,
        },
    ),
    "q4_k_m": Mix("q4_k", _MEDIUM),
    "q5_k_s": Mix("q5_k", {}),
    "q5_k_m": Mix("q5_k", _MEDIUM),
}


def plain_mix(format: Format) -> Mix:
    """That of a file which is named after one type."""
    return Mix(format.name, {}, format.name if format.bits == 8 else "q6_k")


def for_rows(format: Format, width: int) -> Format | None:
    """In a GGUF file a row is whole blocks. None if no type's are so short."""
    if format.name not in GGUF_PRESETS or width % SUPER_BLOCK == 0:
        return format
    return None if width % 32 else Format(_IN_BLOCKS_OF_32.get(format.name, format.name))
