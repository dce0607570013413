"""Save and load transformers models as bitsandbytes checkpoints, wherever those can hold them."""

import contextlib
import dataclasses
import json
import re
import threading
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.formats.format import is_own
from kbit.formats.grid import Grid
from kbit.formats.serialization import (
    INPUT_GRID,
    VERSION,
    CheckpointError,
    check_version,
    dtype_name,
    quantized_keys,
    read_tensor,
)
from kbit.formats.tensor import FLOAT_TYPES
from kbit.formats.untrusted import misfit_of, printable
from kbit.model import configuration, experts, hub, layers
from kbit.model.files import read_json
from kbit.nn.linear import DEFAULT_THRESHOLD

_LOADING = threading.Lock()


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
    formats = [read_tensor(state, key).format for key in keys]
    thresholds = set(layers.thresholds(model).values()) or {DEFAULT_THRESHOLD}
    owners = [model.get_submodule(key.rpartition(".")[0]) for key in keys]
    foreign = any(f"{key}.{INPUT_GRID}" in state for key in keys) or any(map(is_own, formats))
    foreign = foreign or len({format.bits for format in formats}) > 1
    if len(thresholds) == 1 and (foreign or not all(hasattr(o, "in_features") for o in owners)):
        return {"quant_method": "kbit", "version": VERSION, "llm_int8_threshold": thresholds.pop()}
    if len(thresholds) > 1:
        raise ValueError(
            "a transformers checkpoint has one outlier threshold; "
            "save this model to a .safetensors file"
        )
    first, is_int8 = formats[0], formats[0].bits == 8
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


@contextlib.contextmanager
def _in_turn() -> Iterator[None]:
    """transformers patches global functions while it loads. Two loads would leave them patched."""
    with _LOADING:
        yield


@_in_turn()
def load_pretrained(
    folder: Path,
    dense: dict[str, Tensor],
    packed: dict[str, QuantizedTensor],
    grids: dict[str, Grid | None],
    dtype: torch.dtype | None,
) -> Any:
    """Build the model in `folder` from its tensors. `packed` weights never become dense.

    transformers renames keys, ties weights and makes buffers. In each packed weight's place it gets
    a placeholder of one element, which shows afterwards in which layer that weight belongs.
    """
    for key in (*dense, *packed):  # transformers would log it as it is
        if printable(key) != key:
            raise CheckpointError(f"{key} is in {folder}, but not in the model")
    model_class, config = configuration.read_config(folder)
    threshold = _take_quantization_config(config, bool(packed))
    keep_dtypes, dtype = dtype is None and bool(packed), dtype or _stored_dtype(dense)
    stored: list[Any] = [*dense.values(), *packed.values()]
    skeleton = configuration.outline(model_class, config, stored, folder)
    _check_dtypes(skeleton, dense)
    placeholders, given = {}, dict(dense)
    transposed = _endings(
        skeleton, [n for n, m in skeleton.named_modules() if layers.is_transposed(m)]
    )
    stacks = experts.all_stacks(skeleton)
    stack_shapes = dict(
        zip(_endings(skeleton, stacks), (s.shape for s in stacks.values()), strict=True)
    )
    for key, weight in packed.items():
        name, shape = key, weight.shape[:: -1 if f".{key}".endswith(transposed) else 1]
        for ending in filter(f".{key}".endswith, stack_shapes):
            name, shape = key.removesuffix(".weight"), stack_shapes[ending]
        placeholders[key] = given[name] = torch.zeros(1, dtype=dtype, device="cpu").expand(shape)
    try:
        model, info = model_class.from_pretrained(
            None,
            config=config,
            state_dict=given,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            use_kernels=False,  # they are code from the Hub
        )
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise CheckpointError(f"{folder} cannot be loaded: {error!r}") from error
    _check_loading(info, folder, is_quantized=bool(packed))
    if keep_dtypes:  # a model may keep some tensors in a wider dtype than the rest
        for name, parameter in model.named_parameters():
            if name in dense and dense[name].dtype != parameter.dtype:
                parameter.data = dense[name]

    places: dict[int, list[str]] = {}
    for module, names in layers.module_names(model).items():
        if layers.is_replaceable(module):
            places.setdefault(layers.dense_weight(module).data_ptr(), []).extend(names)
    places |= {stack.data_ptr(): [name] for name, stack in experts.all_stacks(model).items()}
    for key, weight in packed.items():
        if placeholders[key].data_ptr() not in places:
            raise CheckpointError(f"{key} is quantized, but is no replaceable layer's weight")
        weight = dataclasses.replace(weight, dtype=dtype)
        names = places[placeholders[key].data_ptr()]
        if weight.shape != (expected := layers.weight_of(model, names[0]).shape):
            raise CheckpointError(f"{key} has shape {tuple(weight.shape)}, not {tuple(expected)}")
        layers.replace(model, names, weight, threshold)
        for name in names:
            layers.set_input_grid(model.get_submodule(name), grids[key])

    if model.can_generate() and (file := folder / "generation_config.json").is_file():
        read_json(file)
        try:
            model.generation_config = type(model.generation_config).from_pretrained(folder)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise CheckpointError(f"{file} cannot be used: {error!r}") from None
    model.name_or_path = model.config.name_or_path = str(folder)
    return model


def _check_dtypes(skeleton: Any, dense: dict[str, Tensor]) -> None:
    """transformers would cast codes that have lost their scales to floats."""
    for name, parameter in skeleton.named_parameters(remove_duplicate=False):
        for key in dense.keys() & {name, name.removeprefix(skeleton.base_model_prefix + ".")}:
            if dense[key].shape == parameter.shape and (why := misfit_of(dense[key], parameter)):
                raise CheckpointError(f"{key} {why}")


def _check_loading(info: dict[str, Any], folder: Path, is_quantized: bool) -> None:
    def some(keys: Iterable[str]) -> str:
        first, *others = sorted(keys)
        return f"{first} and {len(others)} more are" if others else f"{first} is"

    for key, found, expected in sorted(info["mismatched_keys"]):
        raise CheckpointError(
            f"{key} has shape {tuple(found)}, but the model's is {tuple(expected)}"
        )
    if info["missing_keys"]:
        raise CheckpointError(f"{some(info['missing_keys'])} missing from {folder}")
    if info["unexpected_keys"]:
        message = f"{some(info['unexpected_keys'])} in {folder}, but not in the model"
        if is_quantized:
            raise CheckpointError(f"{message}; pass one that fits: kbit.load(path, model)")
        # Published float checkpoints often carry the heads of other tasks.
        warnings.warn(f"{message}, and so left out", stacklevel=5)


def _take_quantization_config(config: Any, has_packed: bool) -> float:
    """Check it and remove it, or transformers would call on bitsandbytes. Gives the threshold."""
    description = vars(config).pop("quantization_config", None)
    if description is None:
        return DEFAULT_THRESHOLD
    if not isinstance(description, dict):
        raise CheckpointError(f"quantization_config in {hub.CONFIG} is not a JSON object")
    if description.get("quant_method") == "kbit":
        check_version(description.get("version"))
    elif not (description.get("load_in_4bit") or description.get("load_in_8bit")):
        kind = description.get("quant_method")
        raise CheckpointError(
            f"this checkpoint is quantized as {kind}; kbit reads its own and bitsandbytes'"
        )
    if not has_packed and not description.get("llm_int8_has_fp16_weight"):
        raise CheckpointError(f"{hub.CONFIG} says quantized, but no weight has quantization state")
    return checked_threshold(description.get("llm_int8_threshold", DEFAULT_THRESHOLD))


def checked_threshold(value: object) -> float:
    if not isinstance(value, int | float) or not 0 <= value < 2**127:
        raise CheckpointError(f"the checkpoint's outlier threshold is {value!r}")
    return float(value)


def _stored_dtype(dense: dict[str, Tensor]) -> torch.dtype:
    floats = [tensor for tensor in dense.values() if tensor.dtype in FLOAT_TYPES]
    return max(floats, key=Tensor.numel).dtype if floats else torch.float32


def _endings(model: Any, names: Iterable[str]) -> tuple[str, ...]:
    """Of the keys of these layers' weights, with or without the base model's prefix."""
    return tuple(f".{name.removeprefix(model.base_model_prefix + '.')}.weight" for name in names)
