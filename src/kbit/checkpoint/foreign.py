"""Read the checkpoints of other libraries, repacking one weight at a time."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kbit.checkpoint import files
from kbit.checkpoint.pages import MappedFiles
from kbit.formats import QuantizedTensor
from kbit.formats.tensor import FLOAT_TYPES
from kbit.layouts import auto_round
from kbit.layouts.awq import Awq
from kbit.layouts.block_fp8 import BlockFp8
from kbit.layouts.compressed_tensors.reading import CompressedTensors
from kbit.layouts.compressed_tensors.schemes import METHOD
from kbit.layouts.foreign import Layer, Reader, Settings
from kbit.layouts.gpt_oss import GptOss
from kbit.layouts.gptq import Gptq
from kbit.layouts.header import dtype_name
from kbit.layouts.untrusted import CheckpointError
from kbit.tree.heap import trim_heap

READERS: dict[str, Callable[[Settings], Reader]] = {
    METHOD: CompressedTensors,
    "gptq": Gptq.of,
    "awq": Awq.of,
    "auto-round": auto_round.reader_of,
    "fp8": BlockFp8,
    "mxfp4": GptOss,
}
GPTQ_SETTINGS = "quantize_config.json"
# kbit leaves activations and the KV cache in floating point.
_FOR_ACTIVATIONS = re.compile(
    r"\.((input|output|[qkv]|kv|prob)_(global_scale|scale|zero_point)|activation_scale)$"
)
_FOR_WEIGHTS = re.compile(r"\.(qzeros|g_idx|weight_(zero_point|g_idx|shape|global_scale|scale))$")
_RELEASE_BYTES, _RELEASE_TENSORS = 2**25, 256  # read before their pages are given back


def with_gptq_settings(description: Any, folder: Path, entries: dict[str, Tensor]) -> Any:
    """Older GPTQ checkpoints have some or all of their settings in a file of their own."""
    file = folder / GPTQ_SETTINGS
    is_gptq = description is None or (
        isinstance(description, dict) and description.get("quant_method") == "gptq"
    )
    if is_gptq and file.is_file() and any(key.endswith(".qweight") for key in entries):
        return {"quant_method": "gptq"} | files.read_json(file) | (description or {})
    return description


def take_weights(
    entries: dict[str, Tensor], description: dict[str, Any]
) -> Iterator[tuple[str, QuantizedTensor]]:
    """Yield each quantized weight with its key, and leave the other tensors in `entries`."""
    method = description["quant_method"]
    reader = READERS[method](Settings(method, description))
    marks, separator = reader.MARKS, reader.MARKS[0][0]
    names = {key.removesuffix(mark) for key in entries for mark in marks if key.endswith(mark)}
    if not names:
        raise CheckpointError(f"this checkpoint is quantized as {method}, but has no *{marks[0]}")
    if len({id(tensor) for tensor in entries.values()}) < len(entries):  # each would be repacked
        raise CheckpointError(f"a tensor has several names, which {method} does not allow")
    dtype, mapped, unreleased = _float_dtype(entries), MappedFiles(), list[Tensor]()
    for name in sorted(names):
        weight = reader.read(layer := Layer(entries, name + separator))
        if f"{name}.weight" in entries:
            raise CheckpointError(f"{name}.weight is stored both quantized and as it is")
        yield f"{name}.weight", dataclasses.replace(weight, dtype=dtype)
        unreleased += layer.taken
        size = sum(tensor.nbytes for tensor in unreleased)
        if size > _RELEASE_BYTES or len(unreleased) > _RELEASE_TENSORS:
            _release(mapped, unreleased)
    _release(mapped, unreleased)
    for key in [*filter(_FOR_ACTIVATIONS.search, entries)]:
        del entries[key]
    for key, tensor in entries.items():
        if tensor.is_floating_point() and tensor.dtype not in FLOAT_TYPES:
            raise CheckpointError(f"{key} is {dtype_name(tensor.dtype)}, with no known scales")
        if _FOR_WEIGHTS.search(key):
            raise CheckpointError(f"{key} belongs to no weight that is quantized as {method}")


def _float_dtype(entries: dict[str, Tensor]) -> torch.dtype:
    """These layouts do not record what was quantized, so it is that of what was not."""
    floats = [v for k, v in entries.items() if v.dtype in FLOAT_TYPES and k.endswith("weight")]
    return max(floats, key=Tensor.numel).dtype if floats else torch.float32


def _release(mapped: MappedFiles, tensors: list[Tensor]) -> None:
    mapped.release_files(tensors)
    tensors.clear()
    trim_heap()
