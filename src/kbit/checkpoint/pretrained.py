"""Build a transformers model from a folder, by way of transformers' own loader."""

import threading
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kbit._extras import require
from kbit.checkpoint import configuration
from kbit.checkpoint.files import CONFIG, read_json
from kbit.checkpoint.reader import Checkpoint, read_checkpoint
from kbit.formats.tensor import FLOAT_TYPES
from kbit.layouts.header import check_version
from kbit.layouts.untrusted import CheckpointError, misfit_of, printable
from kbit.tree.dense import unmark

# transformers patches global functions while it loads. Two loads would leave them patched.
_LOADING = threading.Lock()


def open_float_model(folder: Path) -> Any:
    """The model in its stored dtype, which leaves its weights mapped from disk and unread."""
    if (checkpoint := read_checkpoint(folder)).packed:
        raise CheckpointError(f"{folder} is quantized already; start from the float model")
    return load_pretrained(folder, checkpoint, None)


def load_pretrained(folder: Path, checkpoint: Checkpoint, dtype: torch.dtype | None) -> Any:
    """Packed weights take the same way as in `from_pretrained`, and never become dense."""
    dense, packed = checkpoint
    for key in (*dense, *packed):  # transformers would log it as it is
        if printable(key) != key:
            raise CheckpointError(f"{key} is in {folder}, but not in the model")
    with _LOADING:
        model_class, config = configuration.read_config(folder)
        _take_quantization_config(config, bool(packed))
        stored: list[Any] = [*dense.values(), *(weight.tensor for weight in packed.values())]
        _check_dtypes(configuration.outline(model_class, config, stored, folder), dense)
        reading = require("kbit.checkpoint.quantizer").KbitConfig._reading
        try:
            model, info = model_class.from_pretrained(
                None,
                config=config,
                state_dict=dense | dict.fromkeys(packed, torch.empty(0, device="cpu")),
                quantization_config=reading(checkpoint) if packed else None,
                dtype=dtype or _stored_dtype(dense),
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                use_kernels=False,  # they are code from the Hub
            )
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            raise CheckpointError(f"{folder} cannot be loaded: {error!r}") from error
    unmark(model)
    _check_loading(info, folder, is_quantized=bool(packed))
    if packed and not dtype:  # a model may keep some tensors in a wider dtype than the rest
        for name, parameter in model.named_parameters():
            if name in dense and dense[name].dtype != parameter.dtype:
                parameter.data = dense[name]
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
        warnings.warn(f"{message}, and so left out", stacklevel=4)


def _take_quantization_config(config: Any, has_packed: bool) -> None:
    """Check it and remove it, or transformers would call on bitsandbytes."""
    description = vars(config).pop("quantization_config", None)
    if description is None:
        return
    if not isinstance(description, dict):
        raise CheckpointError(f"quantization_config in {CONFIG} is not a JSON object")
    if description.get("quant_method") == "kbit":
        check_version(description.get("version"))
    elif not (description.get("load_in_4bit") or description.get("load_in_8bit")):
        kind = description.get("quant_method")
        raise CheckpointError(
            f"this checkpoint is quantized as {kind}; kbit reads its own and bitsandbytes'"
        )
    if not has_packed and not description.get("llm_int8_has_fp16_weight"):
        raise CheckpointError(f"{CONFIG} says quantized, but no weight has quantization state")


def _stored_dtype(dense: dict[str, Tensor]) -> torch.dtype:
    floats = [tensor for tensor in dense.values() if tensor.dtype in FLOAT_TYPES]
    return max(floats, key=Tensor.numel).dtype if floats else torch.float32
