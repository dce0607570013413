"""Write a model and its tokenizer as a GGUF file, one tensor at a time."""

import collections
import contextlib
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kbit._extras import require
from kbit.checkpoint import atomic
from kbit.checkpoint.gguf import rope, settings, tokenizer_out
from kbit.checkpoint.gguf.architectures import (
    EMBEDDING,
    HEAD,
    Architecture,
    Entry,
    entries_of,
    head_size,
)
from kbit.formats import QuantizedTensor
from kbit.formats.blocks import CHUNK
from kbit.layouts.gguf import FLOATS, to_blocks
from kbit.layouts.gguf_fitting import fitted, type_for
from kbit.nn import QuantExperts
from kbit.nn.base import PackedLayer
from kbit.nn.lazy_weight import decoded
from kbit.nn.subclasses import has_own_weight
from kbit.tree import layers
from kbit.tree.dense import packed_weight
from kbit.tree.memory import memory_key

_FLOAT_NAMES = {dtype: name for name, dtype in FLOATS.items()}
_FILE_TYPES = {"f32": "ALL_F32", "mxfp4": "MOSTLY_MXFP4_MOE"}
_IN_SIZES = "q3_k", "q4_k", "q5_k"  # these name a file as small, or with wider layers as medium

_Weight = Tensor | QuantizedTensor


class _Plan(NamedTuple):
    architecture: Architecture
    metadata: dict[str, Any]
    weights: dict[Entry, _Weight]


def check_exportable(model: Any, tokenizer: Any, pre_tokenizer: str | None = None) -> None:
    """Raise a ValueError unless `save` can write them, given layers in types that GGUF has.

    It reads no weight.
    """
    _plan(model, tokenizer, pre_tokenizer)


def check_types(model: Any, tokenizer: Any, pre_tokenizer: str | None = None) -> None:
    """Like `check_exportable`, for a model whose layers keep their formats."""
    weights = _plan(model, tokenizer, pre_tokenizer).weights
    with _refusing():
        for entry, weight in weights.items():
            _type_of(entry, weight, is_quantized=False)


def metadata_bytes(model: Any, tokenizer: Any, pre_tokenizer: str | None = None) -> int:
    """At most what `save` writes of settings and tokenizer."""

    def size(value: Any) -> int:
        if isinstance(value, list | tuple | dict):
            items = value.items() if isinstance(value, dict) else value
            return 32 + sum(map(size, items))
        return 8 + len(value.encode()) if isinstance(value, str) else 4

    return size(_plan(model, tokenizer, pre_tokenizer)[1])


def drop_vision(model: Any) -> None:
    """In place. A file has only the language model, so no more is quantized or counted."""
    if layers.is_pretrained(model) and _has_vision(model):
        model.model.vision_tower = model.model.multi_modal_projector = None


def save(model: Any, path: Path, tokenizer: Any, pre_tokenizer: str | None = None) -> None:
    """The file decodes to exactly the model's weights. If it could not, nothing is written."""
    if (path := Path(path)).is_dir():
        raise IsADirectoryError(f"{path} is a folder, and GGUF is one file, such as model.gguf")
    architecture, metadata, weights = _plan(model, tokenizer, pre_tokenizer)
    is_quantized = any(isinstance(weight, QuantizedTensor) for weight in weights.values())
    with _refusing():
        types = {entry: _type_of(entry, weight, is_quantized) for entry, weight in weights.items()}
    if _has_vision(model):
        warnings.warn("the language model is written without its vision encoder", stacklevel=3)
    gguf = require("gguf")
    with (
        atomic.replacing_file(path) as staged,
        contextlib.closing(gguf.GGUFWriter(staged, architecture.name)) as writer,
    ):
        writer.add_type("model")
        writer.add_file_type(gguf.LlamaFileType[_file_type(types)])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in metadata.items():
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind
            )
        for entry, name in types.items():
            kind, shape = gguf.GGMLQuantizationType[name.upper()], entry.stored_shape
            nbytes = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
            for stored in entry.names:
                writer.add_tensor_info(stored, shape, None, nbytes, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for entry, weight in weights.items():
            for rows in entry.to_file(_rows(entry, weight, types[entry])):
                writer.write_tensor_data(rows.contiguous().view(torch.uint8).cpu().numpy())


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"this model cannot be written as GGUF: {error}") from None


@_refusing()
def _plan(model: Any, tokenizer: Any, pre_tokenizer: str | None) -> _Plan:
    if any(hasattr(module, "base_layer") for module in model.modules()):
        raise ValueError("it has adapters; merge them with kbit.merge_lora(model, requantize=True)")
    if not layers.is_pretrained(model):
        raise ValueError(f"{type(model).__name__} is not a model of transformers")
    config = model.config.text_config if _has_vision(model) else model.config
    architecture = settings.architecture_of(config)
    if model.get_output_embeddings() is None:
        raise ValueError(f"{type(model).__name__} is not a causal language model")
    metadata = settings.metadata_of(config, architecture)
    weights = _weights(model, architecture, config)
    if (factors := rope.factors_of(config.rope_parameters, head_size(config))) is not None:
        weights[Entry(rope.FACTORS, tuple(factors.shape), (rope.FACTORS,))] = factors
    ends = getattr(getattr(model, "generation_config", config), "eos_token_id", None)
    ends = [ends] if isinstance(ends, int) else [*(ends or ())]
    metadata |= tokenizer_out.metadata_of(tokenizer, config.vocab_size, ends, pre_tokenizer)
    return _Plan(architecture, metadata, weights)


def _has_vision(model: Any) -> bool:
    return bool(model.config.model_type == "gemma3")


def _weights(model: Any, architecture: Architecture, config: Any) -> dict[Entry, _Weight]:
    """Of the language model alone."""
    parts = nn.ModuleDict({"model": model.get_decoder(), "lm_head": model.get_output_embeddings()})
    held = dict(_held(parts))
    if {HEAD, EMBEDDING} <= held.keys() and _memory(held[HEAD]) == _memory(held[EMBEDDING]):
        del held[HEAD]
    entries = {entry.key: entry for entry in entries_of(architecture, config, HEAD not in held)}
    for key in sorted(held.keys() ^ entries.keys()):
        raise ValueError(f"llama.cpp has no {key}" if key in held else f"it has no {key}")
    for key, entry in entries.items():
        own, (*rows, width) = tuple(held[key].shape), entry.shape
        if own not in (entry.shape, (math.prod(rows), width)):
            raise ValueError(f"{key} has shape {own}, but by its configuration {entry.shape}")
        if held[key].device.type == "meta":
            raise ValueError(f"{key} is on the meta device, and has no data")
    return {entry: held[key] for key, entry in entries.items()}


def _held(model: nn.Module) -> Iterator[tuple[str, _Weight]]:
    """Each weight by the name that it has as a float parameter."""
    for name, module in model.named_modules(remove_duplicate=False):
        own: dict[str, Any] = dict(module.named_parameters(name, recurse=False))
        if packed := packed_weight(module):
            assert isinstance(module, PackedLayer)
            if module._activations.grid:
                raise ValueError(f"{name} rounds its input to a trained grid")
            own = {key: value for key, value in own.items() if key == f"{name}.bias"}
            own[name if isinstance(module, QuantExperts) else f"{name}.weight"] = packed
        elif has_own_weight(module):
            raise ValueError(f"{name} is a {type(module).__name__}, and not a plain or kbit layer")
        yield from own.items()


def _memory(weight: _Weight) -> object:
    return memory_key(weight.codes if isinstance(weight, QuantizedTensor) else weight)


def _type_of(entry: Entry, weight: _Weight, is_quantized: bool) -> str:
    if isinstance(weight, QuantizedTensor):
        try:
            return type_for(weight)
        except ValueError as error:
            advice = "quantize the float model to one of GGUF's types, such as q4_k or q8_0"
            raise ValueError(f"{entry.key} is {weight.format.name}: {error}; {advice}") from None
    if weight.dtype not in _FLOAT_NAMES:
        raise ValueError(f"{entry.key} is {weight.dtype}")
    if not entry.may_be_packed:
        return "f32"
    # A quantized file is opened in float32, and its 16-bit layers are not to double in size.
    if is_quantized and weight.dtype == torch.float32:
        runs = decoded(weight).detach().flatten().split(CHUNK)
        for dtype in torch.float16, torch.bfloat16:
            if all(run.to(dtype).float().equal(run) for run in runs):
                return _FLOAT_NAMES[dtype]
    return _FLOAT_NAMES[weight.dtype]


def _rows(entry: Entry, weight: _Weight, kind: str) -> Tensor:
    if isinstance(weight, QuantizedTensor):
        return to_blocks(fitted(weight)).view(*entry.shape[:-1], -1)
    values = decoded(weight).detach().to(FLOATS[kind])
    return values + entry.added if entry.added else values


def _file_type(types: dict[Entry, str]) -> str:
    """The label that tools show: the type of most of the blocks' weights."""
    counts = collections.Counter[str]()
    for entry, kind in types.items():
        if entry.may_be_packed and entry.key not in (EMBEDDING, HEAD):
            counts[kind] += math.prod(entry.shape)
    kind = counts.most_common(1)[0][0]
    size = ("_M" if len(counts) > 1 else "_S") if kind in _IN_SIZES else ""
    return _FILE_TYPES.get(kind, f"MOSTLY_{kind.upper()}{size}")
