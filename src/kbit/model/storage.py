"""`kbit.save`, `kbit.load` and `kbit.load_tokenizer`."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.types import Device

from kbit._torch import uncompiled
from kbit.checkpoint import files, gguf, hub
from kbit.checkpoint.diffusion import CLASS_NAME, load_diffusers
from kbit.checkpoint.files import CONFIG
from kbit.checkpoint.installer import load_into
from kbit.checkpoint.pretrained import in_own_names, load_pretrained
from kbit.checkpoint.reader import read_checkpoint
from kbit.checkpoint.writer import write_checkpoint
from kbit.formats.tensor import FLOAT_TYPES
from kbit.layouts.untrusted import CheckpointError
from kbit.tree.checks import check_model
from kbit.tree.dense import mark
from kbit.tree.layers import is_pretrained


def save(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    layout: str | None = None,
    pre_tokenizer: str | None = None,
) -> None:
    """Save a model as safetensors or GGUF. If this is interrupted, `path` keeps what it had.

    By default, a quantized transformers model becomes an ordinary bitsandbytes checkpoint if that
    library can run it, and otherwise one in kbit's own layout. `load` opens all of them.

    Args:
        model: Any module, quantized or not.
        path: A folder, in which other files are kept; a `.safetensors` file for tensors alone; or a
            `.gguf` file for llama.cpp.
        tokenizer: Saved in the folder or the GGUF file too. GGUF needs one.
        layout: `"compressed-tensors"` for vLLM, or `"gguf"`, which a `.gguf` path implies.
        pre_tokenizer: For GGUF, llama.cpp's name for the way in which the tokenizer splits text,
            such as `"llama-bpe"`. By default it is detected.

    Raises:
        ValueError: The layout cannot hold the model exactly; or the model has adapters from
            transformers' `add_adapter`, and `path` is a folder.
        FileExistsError: `path` holds the model that this one wraps or adapts, which would be lost.

    Examples:
        ```python
        import kbit

        name = "HuggingFaceTB/SmolLM2-135M"
        model = kbit.load(name)
        kbit.quantize(model, "q4_0", method="rtn")
        kbit.save(model, "model.gguf", tokenizer=kbit.load_tokenizer(name))
        ```
    """
    check_model(model)
    target = Path(path).expanduser()
    if target.suffix.lower() == ".gguf" and layout not in (None, "gguf"):
        raise ValueError(f"a .gguf file cannot have the layout {layout!r}")
    if layout == "gguf" or target.suffix.lower() == ".gguf":
        return gguf.save(uncompiled(model), target, tokenizer, pre_tokenizer)
    if pre_tokenizer is not None:
        raise ValueError("pre_tokenizer is only for GGUF")
    return write_checkpoint(uncompiled(model), target, tokenizer, layout)


def load(
    path: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    device: Device = None,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> Any:
    """Load a floating-point or quantized checkpoint. Nothing is unpickled, and no remote code runs.

    It may be kbit's own, or in the layout of bitsandbytes, GGUF, compressed-tensors, GPTQ, AWQ, FP8
    or MXFP4. Quantized weights stay quantized, and are not rounded again.

    Args:
        path: A folder, a `.safetensors` or GGUF file, or the name of a model on the Hugging Face
            Hub. `"org/repo:Q4_K_M"` chooses one of several GGUF files, and downloads that alone.
        model: The module to load into: in floating point, quantized or on the meta device. Its
            layers are replaced where the checkpoint's are quantized. A GGUF file, or a folder of
            transformers or diffusers, needs none.
        device: Where to put the model. By default it stays where it is, or on the CPU.
        dtype: The dtype for all that is not quantized. By default, the model's or checkpoint's.
            Quantized GGUF has none: it gets float32, or 16 bits if `device` is a CUDA GPU.
        revision: A branch, tag or commit of a model on the Hub.
        subfolder: The folder within `path` that has the model, such as a pipeline's `"unet"`.

    Returns:
        `model` if it was given, and otherwise a new transformers or diffusers model.

    Raises:
        CheckpointError: The checkpoint is damaged or does not fit. `model` is then unchanged.
        TypeError: `dtype` is not a floating-point dtype, or `model` is not a module.

    Examples:
        >>> import kbit, tempfile
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(64, 8))
        >>> report = kbit.quantize(model, "nf4")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     kbit.save(model, folder)
        ...     loaded = kbit.load(folder, nn.Sequential(nn.Linear(64, 8)))
        >>> loaded[0].format.name
        'nf4'
    """
    if dtype is not None and dtype not in FLOAT_TYPES:
        raise TypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    location = hub.locate(path, revision, subfolder)
    if (is_gguf := gguf.is_gguf(location)) and model is None:
        return gguf.load(location, dtype, torch.device("cpu" if device is None else device)).to(
            device
        )
    checkpoint = gguf.read_checkpoint(location) if is_gguf else read_checkpoint(location)
    if model is not None:
        if is_pretrained(own := uncompiled(model)) and (location / CONFIG).is_file():
            checkpoint = in_own_names(own, location, checkpoint)
        load_into(own, checkpoint)
        mark(model)
        return model.to(device, dtype)
    if not (location / CONFIG).is_file():
        raise CheckpointError(f"{path} has no {CONFIG}; pass the module: kbit.load(path, model)")
    if CLASS_NAME in (config := files.read_json(location / CONFIG)):
        return load_diffusers(location, config, checkpoint, dtype).to(device)
    checkpoint = checkpoint._replace(dense=files.private_copies(checkpoint.dense))
    return load_pretrained(location, checkpoint, dtype).to(device)


def load_tokenizer(
    path: str | os.PathLike[str], *, revision: str | None = None, subfolder: str | None = None
) -> Any:
    """Load the tokenizer of anything that `kbit.load` opens. No remote code runs.

    Args:
        path: A folder, a GGUF file or the name of a model on the Hugging Face Hub.
        revision: A branch, tag or commit of a model on the Hub.
        subfolder: The folder within `path` that has the tokenizer.

    Returns:
        A transformers tokenizer.

    Raises:
        CheckpointError: There is no tokenizer, or it is damaged or of an unknown kind.
    """
    tokenizer = hub.read_tokenizer(hub.locate(path, revision, subfolder, tokenizer_only=True))
    if tokenizer is None:
        raise CheckpointError(f"{path} has no tokenizer")
    return tokenizer
