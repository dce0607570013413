"""Save and load transformers models as bitsandbytes checkpoints, without bitsandbytes."""

import copy
import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.serialization import CheckpointError, dtype_name, quantized_keys, read_tensor
from kbit.model import hub, layers
from kbit.model.files import read_json


def save_pretrained(model: Any, state: dict[str, Tensor], folder: Path) -> None:
    keys = quantized_keys(state)
    description = _describe(model, state, keys) if keys else None
    # The model's own names: converting back to a hub's layout may split or transpose a weight.
    model.save_pretrained(folder, state_dict=state, save_original_format=False)
    if description:
        config = read_json(folder / hub.CONFIG) | {"quantization_config": description}
        (folder / hub.CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _describe(model: Any, state: dict[str, Tensor], keys: list[str]) -> dict[str, Any]:
    """The `quantization_config` from which transformers rebuilds the same layers."""
    first = read_tensor(state, keys[0]).format
    packed = {key.removesuffix(".weight") for key in keys}
    dense = [n for n, m in model.named_modules() if layers.is_linear(m) and n not in packed]
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "load_in_8bit": False,
        "_load_in_4bit": True,
        "_load_in_8bit": False,
        "bnb_4bit_compute_dtype": dtype_name(model.dtype),
        "bnb_4bit_quant_storage": dtype_name(state[keys[0]].dtype),
        "bnb_4bit_quant_type": first.name,
        "bnb_4bit_use_double_quant": first.nested,
        "llm_int8_enable_fp32_cpu_offload": False,
        "llm_int8_has_fp16_weight": False,
        "llm_int8_skip_modules": [_skip_pattern(name, packed) for name in dense],
        "llm_int8_threshold": 6.0,
    }


def _skip_pattern(name: str, packed: set[str]) -> str:
    """transformers matches these as prefixes and as suffixes, so anchor an ambiguous one."""
    ambiguous = any(other.startswith(name) or other.endswith(name) for other in packed)
    return re.escape(name) + "$" if ambiguous else name


def load_pretrained(
    folder: Path,
    dense: dict[str, Tensor],
    packed: dict[str, QuantizedTensor],
    dtype: torch.dtype | None,
) -> Any:
    """Build the model in `folder` from its tensors. `packed` weights never become dense.

    transformers renames keys, ties weights and makes buffers. In each packed weight's place it gets
    a placeholder of one element, which shows afterwards in which layer that weight belongs.
    """
    model_class, config = hub.read_config(folder)
    _take_quantization_config(config, bool(packed))
    dtype = dtype or config.dtype or stored_dtype(dense)
    transposed = _transposed_keys(model_class, config) if packed else ()
    placeholders = {
        key: torch.zeros(1, dtype=dtype, device="cpu").expand(
            weight.shape[:: -1 if f".{key}".endswith(transposed) else 1]
        )
        for key, weight in packed.items()
    }
    model, info = model_class.from_pretrained(
        None,
        config=config,
        state_dict=dense | placeholders,
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    for key, found, expected in sorted(info["mismatched_keys"]):
        raise CheckpointError(
            f"{key} has shape {tuple(found)}, but the model's is {tuple(expected)}"
        )
    if missing := sorted(info["missing_keys"]):
        more = f" and {len(missing) - 1} more are" if len(missing) > 1 else " is"
        raise CheckpointError(f"{missing[0]}{more} missing from {folder}")

    places: dict[int, list[str]] = {}
    for module, names in layers.module_names(model).items():
        if layers.is_plain_linear(module):
            places.setdefault(layers.dense_weight(module).data_ptr(), []).extend(names)
    for key, weight in packed.items():
        if placeholders[key].data_ptr() not in places:
            raise CheckpointError(f"{key} is quantized, but is no linear layer's weight")
        weight = dataclasses.replace(weight, dtype=dtype)
        layers.replace(model, places[placeholders[key].data_ptr()], weight)

    if model.can_generate() and (folder / "generation_config.json").is_file():
        read_json(folder / "generation_config.json")
        model.generation_config = type(model.generation_config).from_pretrained(folder)
    model.name_or_path = model.config.name_or_path = str(folder)
    return model


def _take_quantization_config(config: Any, has_packed: bool) -> None:
    """Check it and remove it, or transformers would call on bitsandbytes."""
    description = vars(config).pop("quantization_config", None)
    if description is None:
        return
    if not isinstance(description, dict):
        raise CheckpointError(f"quantization_config in {hub.CONFIG} is not a JSON object")
    if not description.get("load_in_4bit"):
        kind = "int8" if description.get("load_in_8bit") else description.get("quant_method")
        raise CheckpointError(f"this checkpoint is quantized as {kind}; kbit reads nf4 and fp4")
    if not has_packed:
        raise CheckpointError(f"{hub.CONFIG} says 4 bits, but no weight has quantization state")


def stored_dtype(dense: dict[str, Tensor]) -> torch.dtype:
    floats = [tensor for tensor in dense.values() if tensor.is_floating_point()]
    return max(floats, key=Tensor.numel).dtype if floats else torch.float32


def _transposed_keys(model_class: Any, config: Any) -> tuple[str, ...]:
    """The ends of the keys of `Conv1D` weights, with or without the base model's prefix."""
    with torch.device("meta"):
        skeleton = model_class(copy.deepcopy(config))
    names = [name for name, module in skeleton.named_modules() if layers.is_transposed(module)]
    return tuple(f".{name.removeprefix(skeleton.base_model_prefix + '.')}.weight" for name in names)
