"""The formats that `bits` and `size` choose among: kbit's own, or those that a runtime has."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from kbit.formats import Format
from kbit.formats.format import for_a_model
from kbit.ptq.mixes import for_rows
from kbit.tree import experts

VLLM, LLAMA_CPP = "vllm", "llama.cpp"
_OWN = (
    Format("int2", 64, nested=True),
    Format("nf3", 128, nested=True),
    Format("nf3", 32, nested=True),
    Format("nf4", 128, nested=True),
    Format("nf4", 32, nested=True),
    Format("int8"),
)
_OF_LLAMA_CPP = "q2_k", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k", "q8_0"
_OF_VLLM = ("int4", 128), ("int4", 64), ("int4", 32), ("sint8", 128), ("sint8", 64), ("sint8", 32)
# Siblings that become one matrix in vLLM, in their order there.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_SET_OF = {name: names for names in _FUSED for name in names}

Among = str | tuple[Format, ...] | None


def fused_sets(names: Iterable[str]) -> list[list[str]]:
    """The names, grouped by the matrix that they end up in."""
    sets = defaultdict(list)
    for name in names:
        parent, _, own = name.rpartition(".")
        siblings = _SET_OF.get(own, (own,))
        sets[parent, siblings].append((siblings.index(own), name))
    return [[name for _, name in sorted(members)] for members in sets.values()]


def alike_sets(model: Any, names: Sequence[str], among: Among) -> list[list[str]]:
    """The names, grouped by which must have one format."""
    if among != VLLM:
        return [[name] for name in names]
    stacks = defaultdict(list)
    for name in names:
        if experts.is_stack(model, name):
            stacks[name.rpartition(".")[0]].append(name)
    return [*fused_sets(n for n in names if not experts.is_stack(model, n)), *stacks.values()]


def formats_for(among: Among, widths: set[int], dtype: torch.dtype) -> tuple[Format, ...]:
    """Those that suit rows of these lengths."""
    if among == VLLM:
        suffix = "-fp16" if dtype == torch.float16 else "-bf16"
        fitting = ((name, size) for name, size in _OF_VLLM if not any(w % size for w in widths))
        return tuple(Format(name + suffix, size) for name, size in fitting)
    listed = among if isinstance(among, tuple) else map(Format, _OF_LLAMA_CPP) if among else _OWN
    found = filter(None, (for_rows(format, min(widths)) for format in listed))
    return tuple(dict.fromkeys(map(for_a_model, found)))
