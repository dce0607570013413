"""transformers renames, splits and merges tensors as it loads. A packed one can only be renamed."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from transformers.core_model_loading import WeightRenaming, rename_source_key

from kbit.layouts.untrusted import CheckpointError
from kbit.tree import experts

STATE_KEY_ENDINGS = r"weight\.[\w.]+$|\.(SCB|weight_format)$"


def find_parameters(
    model: Any, keys: Iterable[str], conversions: Sequence[Any]
) -> tuple[dict[str, str], list[Any]]:
    """The parameter that each packed weight stands for, and the conversions that get it there."""
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    state, stacks, names, shortened = model.state_dict(), experts.all_stacks(model), {}, []
    converters = [each for each in conversions if each not in renamings]
    unused = set()
    for key in keys:
        stack = key.removesuffix(".weight")  # a stack of experts is stored as if it were a layer
        for stored, rules in itertools.product((key, stack), (renamings, [])):
            name = rename_source_key(stored, rules, [], model.base_model_prefix, state)[0]
            if name in (state if stored == key else stacks):
                names[key] = name
                shortened += [WeightRenaming(f"^{key}$", stack)] * (stored != key)
                break
        renamed = names.get(key) or rename_source_key(key, renamings, [])[0]
        touching = {each for each in converters if each.rename_source_key(renamed)[1]}
        if touching and key not in names:
            raise CheckpointError(f"{key} is quantized, but the model has it split or merged")
        unused |= touching
    return names, shortened + [each for each in conversions if each not in unused]
