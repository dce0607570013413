"""Build a transformers model from a folder, by way of transformers' own loader."""

import copy
import threading
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kbit._extras import require
from kbit.checkpoint import configuration
from kbit.checkpoint.files import read_json
from kbit.checkpoint.installer import check_dtypes
from kbit.checkpoint.reader import Checkpoint, parse, read_checkpoint
from kbit.formats.tensor import FLOAT_TYPES
from kbit.layouts.untrusted import CheckpointError, printable
from kbit.tree.dense import mark, unmark
from kbit.tree.experts import all_stacks

# transformers patches global functions while it loads. Two loads would leave them patched.
_LOADING = threading.Lock()


def open_float_model(folder: Path) -> Any:
    """The model in its stored dtype, which leaves its weights mapped from disk and unread."""
    if folder.is_file():
        raise CheckpointError(f"{folder} is a file; start from the folder of the float model")
    if (checkpoint := read_checkpoint(folder, sizes_only=True)).packed:
        raise CheckpointError(f"{folder} is quantized already; start from the float model")
    return load_pretrained(folder, checkpoint, None, lazy=True)


def in_own_names(model: Any, folder: Path, checkpoint: Checkpoint) -> Checkpoint:
    """A folder has the names that a model was published with, which its class may not have."""
    dense, packed, is_copy = checkpoint
    state, stored = model.state_dict(), [*dense, *packed]
    keys = {*state, *(f"{name}.weight" for name in all_stacks(model))}
    loader = require("kbit.checkpoint.conversions").Loader(model, keys, stored)
    places = {key: (key, False) if key in keys else loader.place(key) for key in stored}
    stacks = require("kbit.checkpoint.stacks").Stacks(model, loader)
    pieces = stacks.among([*packed])
    places = {k: v for k, v in places.items() if not any(k in own for own in pieces.values())}
    if any(is_rearranged for _, is_rearranged in places.values()):
        threshold = next((weight.threshold for weight in packed.values()), None)
        description = None if threshold is None else {"llm_int8_threshold": threshold}
        return parse(load_pretrained(folder, checkpoint, None, model).state_dict(), description)
    joined = {f"{name}.weight": stacks.joined(own, packed) for name, own in pieces.items()}
    names = {key: name or key for key, (name, _) in places.items()}
    # The copy of a published checkpoint has the spare tensors of that one.
    used = {names[key]: value for key, value in dense.items() if places[key][0] or not is_copy}
    unsaved = {key: state[key] for key in model._keys_to_ignore_on_save or () if key in state}
    computed = {key: value for key, value in unsaved.items() if not value.is_meta}
    others = {names[key]: weight for key, weight in packed.items() if key in names}
    return Checkpoint(computed | used, others | joined)


def load_pretrained(
    folder: Path,
    checkpoint: Checkpoint,
    dtype: torch.dtype | None,
    like: Any = None,
    lazy: bool = False,
    described: tuple[Any, Any] | None = None,
) -> Any:
    """Packed weights take the same way as in `from_pretrained`, and never become dense.

    The class and configuration are the folder's, those of the model `like`, or as `described`.
    If `lazy`, float stacks of experts that would have to be put together stay on disk.
    """
    dense, packed, copied_in = checkpoint
    for key in (*dense, *packed):  # transformers would log it as it is
        if printable(key) != key:
            raise CheckpointError(f"{key} is in {folder}, but not in the model")
    with _LOADING:
        if like is None:
            model_class, config = described or configuration.read_config(folder)
        else:
            model_class, config = type(like), copy.deepcopy(like.config)
        for each in config, config.get_text_config(decoder=True):
            vars(each).pop("quantization_config", None)  # or it would call on bitsandbytes
        outline = configuration.outline(
            lambda: model_class(copy.deepcopy(config)), checkpoint, folder
        )
        stored = [*dense, *packed]
        loader = require("kbit.checkpoint.conversions").Loader(
            outline, outline.state_dict(), stored
        )
        places = {key: loader.place(key) for key in dense}
        own = {name: dense[key] for key, (name, changed) in places.items() if name and not changed}
        check_dtypes(outline, own)
        stacks, given = require("kbit.checkpoint.stacks"), dict(dense)
        unread = stacks.Stacks(outline, loader).unread(dense) if lazy else {}
        dtype_to_load = dtype or copied_in or _stored_dtype(checkpoint, config.dtype)
        for name, (keys, _) in unread.items():
            for key in keys:
                del given[key]
            shape = outline.get_parameter(name).shape
            given[name] = torch.zeros((), dtype=dtype_to_load, device="cpu").expand(shape)
        reading = require("kbit.checkpoint.quantizer").KbitConfig._reading
        try:
            model, info = model_class.from_pretrained(
                None,
                config=config,
                state_dict=given | dict.fromkeys(packed, torch.empty(0, device="cpu")),
                quantization_config=reading(checkpoint) if packed else None,
                dtype=dtype_to_load,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                use_kernels=False,  # they are code from the Hub
            )
        except CheckpointError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            raise CheckpointError(f"{folder} cannot be loaded: {error!r}") from error
    for name, (keys, convert) in unread.items():
        stacks.leave_on_disk(model, name, convert, [dense[key] for key in keys])
    unmark(model)
    mark(model)
    # Published float checkpoints often carry the heads of other tasks, and their copies do too.
    has_spares = not packed or (copied_in and packed.keys().isdisjoint(info["unexpected_keys"]))
    _check_loading(info, folder, bool(has_spares))
    if packed and not (dtype or copied_in):  # a model may have some tensors in a wider dtype
        for name, parameter in model.named_parameters():
            if name in own and own[name].dtype != parameter.dtype:
                parameter.data = own[name]
    if model.can_generate() and (file := folder / "generation_config.json").is_file():
        read_json(file)
        try:
            model.generation_config = type(model.generation_config).from_pretrained(folder)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise CheckpointError(f"{file} cannot be used: {error!r}") from None
    model.name_or_path = model.config.name_or_path = str(folder)
    return model


def _check_loading(info: dict[str, Any], folder: Path, has_spares: bool) -> None:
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
        if not has_spares:
            raise CheckpointError(f"{message}; pass one that fits: kbit.load(path, model)")
        warnings.warn(f"{message}, and so left out", stacklevel=4)


def _stored_dtype(checkpoint: Checkpoint, configured: torch.dtype) -> torch.dtype:
    """That of the largest float tensor, unless even the embeddings are packed."""
    floats = [tensor for tensor in checkpoint.dense.values() if tensor.dtype in FLOAT_TYPES]
    largest = max(floats, key=Tensor.numel, default=torch.empty(0, dtype=torch.float32))
    is_mostly_packed = any(w.tensor.numel() > largest.numel() for w in checkpoint.packed.values())
    if is_mostly_packed and configured in ({tensor.dtype for tensor in floats} or FLOAT_TYPES):
        return configured
    return largest.dtype
