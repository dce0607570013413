"""The one writer: a model as a file or a folder that holds all that it replaces."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kbit.checkpoint import atomic, files
from kbit.checkpoint.files import CONFIG, read_json
from kbit.checkpoint.reader import THRESHOLD
from kbit.formats.activations import DEFAULT_THRESHOLD
from kbit.layouts import bnb_int8, native, quantized_keys, read_tensor
from kbit.layouts.header import VERSION, dtype_name
from kbit.layouts.native import INPUT_GRID
from kbit.tree import layers


def write_checkpoint(model: nn.Module, target: Path, tokenizer: Any) -> None:
    state, is_file = model.state_dict(), target.suffix == ".safetensors"
    for key, value in state.items():
        if not isinstance(value, Tensor) or value.is_meta or value.is_sparse:
            raise ValueError(f"{key} cannot be saved: it is not a dense tensor with data")
    _check_nothing_is_lost(model, state, target, is_file)
    if is_file:
        if tokenizer is not None:
            raise ValueError("a tokenizer needs a folder, not a .safetensors file")
        with atomic.replacing_file(target) as file:
            files.write_tensors(_with_thresholds(model, state), file)
        return
    with atomic.replacing_folder(target, outdated=files.WEIGHT_FILES) as folder:
        if layers.is_pretrained(model):
            _save_pretrained(model, state, folder)
        else:
            files.write_tensors(_with_thresholds(model, state), folder / files.WEIGHTS)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)


def _check_nothing_is_lost(
    model: nn.Module, state: dict[str, Tensor], target: Path, is_file: bool
) -> None:
    """Adapters and wrappers rename a model's weights, so that its folder would no longer open."""
    advice = "merge the adapters with kbit.merge_lora, or save them alone with save_pretrained"
    if getattr(model, "_hf_peft_config_loaded", False) and not is_file:
        raise ValueError(f"a transformers folder holds a model or its adapters, not both; {advice}")
    is_wrapper = not layers.is_pretrained(model) and any(map(layers.is_pretrained, model.modules()))
    has_adapters = any(hasattr(module, "base_layer") for module in model.modules())
    folder = target.parent if is_file else target
    replaced = [target] if is_file else folder.glob("*.safetensors")
    if not (is_wrapper or has_adapters) or not (folder / CONFIG).is_file():
        return
    for file in replaced:
        holds_model = file.is_file() and files.WEIGHT_FILES.fullmatch(file.name)
        old = files.read_tensors(file) if holds_model else {}
        if lost := [key for key in old if key.endswith("weight") and key not in state]:
            raise FileExistsError(
                f"{folder} has a model whose {min(lost)} this {type(model).__name__} has under "
                f"another name; save elsewhere, or {advice if has_adapters else 'unwrap it'}"
            )


def _with_thresholds(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Without a configuration file, each int8 layer's threshold is an entry of its own."""
    keys = {f"{name}.weight".lstrip("."): value for name, value in layers.thresholds(model).items()}
    return state | {
        key + THRESHOLD: torch.tensor([value], dtype=torch.float64, device="cpu")
        for key, value in keys.items()
    }


def _save_pretrained(model: Any, state: dict[str, Tensor], folder: Path) -> None:
    keys = quantized_keys(state)
    description = _describe(model, state, keys) if keys else None
    # The model's own names: converting back to a hub's layout may split or transpose a weight.
    model.save_pretrained(folder, state_dict=state, save_original_format=False)
    if description:
        config = read_json(folder / CONFIG) | {"quantization_config": description}
        (folder / CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _describe(model: Any, state: dict[str, Tensor], keys: list[str]) -> dict[str, Any]:
    """The `quantization_config` from which transformers rebuilds the same layers."""
    formats = [read_tensor(state, key).format for key in keys]
    thresholds = set(layers.thresholds(model).values()) or {DEFAULT_THRESHOLD}
    owners = [model.get_submodule(key.rpartition(".")[0]) for key in keys]
    foreign = any(f"{key}.{INPUT_GRID}" in state for key in keys) or any(map(native.holds, formats))
    foreign = foreign or len({format.bits for format in formats}) > 1
    if len(thresholds) == 1 and (foreign or not all(hasattr(o, "in_features") for o in owners)):
        return {"quant_method": "kbit", "version": VERSION, "llm_int8_threshold": thresholds.pop()}
    if len(thresholds) > 1:
        raise ValueError(
            "a transformers checkpoint has one outlier threshold; "
            "save this model to a .safetensors file"
        )
    first, is_int8 = formats[0], bnb_int8.holds(formats[0])
    packed = {key.removesuffix(".weight") for key in keys}
    dense = [n for n, m in model.named_modules() if layers.is_linear(m) and n not in packed]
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
        "llm_int8_skip_modules": [_skip_pattern(name, packed) for name in dense],
        "llm_int8_threshold": float(thresholds.pop()),
    }


def _skip_pattern(name: str, packed: set[str]) -> str:
    """transformers matches these as prefixes and as suffixes, so anchor an ambiguous one."""
    ambiguous = any(other.startswith(name) or other.endswith(name) for other in packed)
    return re.escape(name) + "$" if ambiguous else name
