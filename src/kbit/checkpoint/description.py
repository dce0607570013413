"""The `quantization_config` from which a checkpoint's reader rebuilds the same layers."""

import re
from collections import defaultdict
from typing import Any

from torch import Tensor, nn

from kbit._extras import require
from kbit.formats.activations import DEFAULT_THRESHOLD
from kbit.layouts import bnb_int8, native, quantized_keys, read_tensor
from kbit.layouts.header import FOLDER_VERSION, VERSION, dtype_name
from kbit.layouts.native import INPUT_GRID
from kbit.tree import layers
from kbit.tree.memory import memory_key
from kbit.tree.readers import read_directly


def describe(model: Any, state: dict[str, Tensor]) -> dict[str, Any] | None:
    """As a checkpoint of bitsandbytes if that library would run it rightly, and else as kbit's."""
    if not (keys := quantized_keys(state)):
        return None
    threshold, *others = set(layers.thresholds(model).values()) or {DEFAULT_THRESHOLD}
    if others:
        raise ValueError(
            "a transformers checkpoint has one outlier threshold; "
            "save this model to a .safetensors file"
        )
    if not (layers.is_pretrained(model) and _suits_bitsandbytes(model, state, keys)):
        owners = (model.get_submodule(key.rpartition(".")[0]) for key in keys)
        version = VERSION if all(isinstance(o, nn.Linear) for o in owners) else FOLDER_VERSION
        return {"quant_method": "kbit", "version": version, "llm_int8_threshold": threshold}
    first = read_tensor(state, keys[0]).format
    is_int8, packed = bnb_int8.holds(first), {key.removesuffix(".weight") for key in keys}
    dense = [n for n, m in model.named_modules() if layers.is_linear(m) and n not in packed]
    skipped = [*(_skip_pattern(name, packed) for name in dense), _all_but(packed, model)]
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": not is_int8,
        "load_in_8bit": is_int8,
        "_load_in_4bit": not is_int8,
        "_load_in_8bit": is_int8,
        "bnb_4bit_compute_dtype": dtype_name(model.dtype),
        "bnb_4bit_quant_storage": "uint8" if is_int8 else dtype_name(state[keys[0]].dtype),
        "bnb_4bit_quant_type": "fp4" if is_int8 else first.name,
        "bnb_4bit_use_double_quant": first.nested,
        "llm_int8_enable_fp32_cpu_offload": False,
        "llm_int8_has_fp16_weight": False,
        "llm_int8_skip_modules": skipped,
        "llm_int8_threshold": float(threshold),
    }


def _suits_bitsandbytes(model: Any, state: dict[str, Tensor], keys: list[str]) -> bool:
    """It has one width for all layers, replaces only plain linear ones, and shows them as bytes."""
    formats = [read_tensor(state, key).format for key in keys]
    names = [key.rpartition(".")[0] for key in keys]
    owners = [*map(model.get_submodule, names)]
    converts = require("transformers.quantizers.quantizers_utils").should_convert_module
    # For bitsandbytes, transformers builds some stacks of experts as a layer for each.
    rebuilt = require("transformers.quantizers.base").MODULES_TO_PATCH_FOR_QUANTIZATION
    return (
        not any(map(native.holds, formats))
        and rebuilt.keys().isdisjoint(type(module).__name__ for module in model.modules())
        and len({format.bits for format in formats}) == 1
        and not any(f"{key}.{INPUT_GRID}" in state for key in keys)
        and all(isinstance(o, nn.Linear) and not hasattr(o, "_float_class") for o in owners)
        and len({memory_key(state[key]) for key in keys}) == len(keys)
        and all(converts(name, list(model._keep_in_fp32_modules or ())) for name in names)
        and unfit_for_bitsandbytes(model).isdisjoint(names)
    )


def unfit_for_bitsandbytes(model: nn.Module) -> set[str]:
    """The layers that break as its kind. transformers takes "weight" in a name for the tensor."""
    linear = (name for name, layer in model.named_modules() if isinstance(layer, nn.Linear))
    return read_directly(model) | {name for name in linear if "weight" in name}


def _skip_pattern(name: str, packed: set[str]) -> str:
    """transformers matches these as prefixes and as suffixes, so anchor an ambiguous one."""
    ambiguous = any(other.startswith(name) or other.endswith(name) for other in packed)
    return re.escape(name) + "$" if ambiguous else name


def _all_but(packed: set[str], model: Any) -> str:
    """A pattern for all other layers, so that the head for another task also stays float."""
    prefix, numbers = f"{model.base_model_prefix}.", defaultdict(list)
    for name in sorted(packed):
        before, number, after = re.split(r"(\d+|$)", name.removeprefix(prefix), maxsplit=1)
        numbers[before, after].append(number)
    choices = (
        f"{re.escape(before)}(?:{'|'.join(each)}){re.escape(after)}"
        for (before, after), each in numbers.items()
    )
    return f"(?!(?:{re.escape(prefix)})?(?:{'|'.join(choices)})$).+"
