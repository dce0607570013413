"""The one writer: a model as a file or a folder that holds all that it replaces."""

import copy
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kbit._extras import require
from kbit.checkpoint import atomic, compressed_tensors, files
from kbit.checkpoint.description import describe
from kbit.checkpoint.diffusion import save_diffusers
from kbit.checkpoint.files import CONFIG, read_json
from kbit.checkpoint.reader import THRESHOLD
from kbit.layouts import quantized_keys, state_keys
from kbit.layouts.compressed_tensors.schemes import METHOD
from kbit.layouts.header import VERSION
from kbit.tree import layers
from kbit.tree.running import temporarily


def write_checkpoint(model: Any, target: Path, tokenizer: Any, layout: str | None = None) -> None:
    check_layout(layout)
    state, is_file = model.state_dict(), target.suffix == ".safetensors"
    for key, value in state.items():
        if not isinstance(value, Tensor) or value.is_meta or value.is_sparse:
            raise ValueError(f"{key} cannot be saved: it is not a dense tensor with data")
    _check_nothing_is_lost(model, state, target, is_file)
    description = None
    if layout:
        if is_file:
            raise ValueError(f"{layout} needs a folder, not a .safetensors file")
        compressed_tensors.check_model(model)
        state, description = compressed_tensors.convert(model, _entries_to_save(model, state))
    if is_file:
        if tokenizer is not None:
            raise ValueError("a tokenizer needs a folder, not a .safetensors file")
        with atomic.replacing_file(target) as file:
            files.write_tensors(_with_thresholds(model, state), file)
        return
    outdated = files.DIFFUSERS_FILES if layers.is_diffusers(model) else files.WEIGHT_FILES
    with atomic.replacing_folder(target, outdated) as folder, files.as_os_error():
        if description:
            model.save_pretrained(folder, state_dict=state, save_original_format=False)
            _describe_in(folder, description)
        elif layers.is_pretrained(model):
            save_pretrained(model, state, folder)
        elif layers.is_diffusers(model) and not _has_adapters(model):
            save_diffusers(inspect.unwrap(type(model).save_pretrained), model, folder)
        else:
            files.write_tensors(_with_thresholds(model, state), folder / files.WEIGHTS)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)


def check_layout(layout: str | None) -> None:
    if layout not in (None, METHOD):
        raise ValueError(f'unknown layout {layout!r}; choose "{METHOD}", or None for kbit\'s own')


def _has_adapters(model: nn.Module) -> bool:
    return any(hasattr(module, "base_layer") for module in model.modules())


def _check_nothing_is_lost(
    model: nn.Module, state: dict[str, Tensor], target: Path, is_file: bool
) -> None:
    """Adapters and wrappers rename a model's weights, so that its folder would no longer open."""
    advice = "merge the adapters with kbit.merge_lora, or save them alone with save_pretrained"
    if getattr(model, "_hf_peft_config_loaded", False) and not is_file:
        raise ValueError(f"a transformers folder holds a model or its adapters, not both; {advice}")
    is_wrapper = not layers.is_pretrained(model) and any(map(layers.is_pretrained, model.modules()))
    has_adapters, folder = _has_adapters(model), target.parent if is_file else target
    replaced = [target] if is_file else folder.glob("*.safetensors")
    if not (is_wrapper or has_adapters) or not (folder / CONFIG).is_file():
        return
    for file in replaced:
        holds_model = file.is_file() and files.DIFFUSERS_FILES.fullmatch(file.name)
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


def save_pretrained(model: Any, state: dict[str, Tensor], folder: Path, **options: Any) -> None:
    description = describe(model, state)
    # With kbit's own layers, this comes to `save_transformers`. Others keep the model's own names,
    # since converting back to the published ones may split or transpose a weight.
    may_convert = layers.has_packed(model) or not description
    model.save_pretrained(folder, state_dict=state, save_original_format=may_convert, **options)
    if description:
        _describe_in(folder, description)


def _describe_in(folder: Path, description: dict[str, Any]) -> None:
    config = read_json(folder / CONFIG) | {"quantization_config": description}
    files.write_json(config, folder / CONFIG)


def save_transformers(save: Callable[..., Any], model: Any, *args: Any, **options: Any) -> Any:
    """Call transformers' own `save`, with the entries and the description that load again."""
    given = options.get("state_dict")
    state = dict(model.state_dict() if given is None else given)
    own, description = getattr(model.config, "quantization_config", None), describe(model, state)
    # The configuration that it was quantized by stays: a `KbitConfig`, or that of the alias.
    is_aliased = hasattr(own, "load_in_4bit") and not layers.has_packed(model)
    if getattr(own, "format", None):
        version = (description or {}).get("version", VERSION)
        description = copy.copy(own)
        vars(description).update(version=version)
    elif is_aliased and "load_in_4bit" in (description or ()):
        description = own
    state = _entries_to_save(model, state, options.get("save_original_format", True))
    with (
        temporarily(model, hf_quantizer=None),
        temporarily(model.config, quantization_config=description),
    ):
        return save(model, *args, **options | {"state_dict": state, "save_original_format": False})


def _entries_to_save(
    model: Any, state: dict[str, Tensor], as_published: bool = True
) -> dict[str, Tensor]:
    """With a tied weight under one of its names."""
    unsaved = model._keys_to_ignore_on_save or ()
    state = {key: value for key, value in state.items() if key not in unsaved}
    scales = {key: state_keys(state, key) for key in quantized_keys(state)}
    held = {key: {name: state.pop(name) for name in names} for key, names in scales.items()}
    state = require("transformers.modeling_utils").remove_tied_weights_from_state_dict(state, model)
    for key in held.keys() & state.keys():
        state |= held[key]
    is_offloaded = any(tensor.is_meta for tensor in state.values())  # and found by its own name
    if as_published and not is_offloaded:
        state = require("kbit.checkpoint.renaming").as_published(model, state)
    return dict(state)
