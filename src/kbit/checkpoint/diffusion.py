"""Save and build a model of the diffusers library: a denoiser, or another part of a pipeline."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kbit._extras import require
from kbit.checkpoint import configuration
from kbit.checkpoint.description import describe
from kbit.checkpoint.files import CONFIG
from kbit.checkpoint.installer import load_into
from kbit.checkpoint.reader import Checkpoint
from kbit.layouts.untrusted import CheckpointError
from kbit.tree.dense import follow_dtype
from kbit.tree.running import temporarily

CLASS_NAME = "_class_name"  # the setting by which a folder is one of diffusers'


def save_diffusers(save: Callable[..., Any], model: Any, *args: Any, **options: Any) -> Any:
    """Call diffusers' own `save`, with a configuration that says how the model is quantized."""
    if options.get("variant") or not options.get("safe_serialization", True):
        raise ValueError("a quantized model is saved as safetensors, and without a variant")
    description = describe(model, model.state_dict())
    config = {**model.config, **({"quantization_config": description} if description else {})}
    with temporarily(model, _internal_dict=type(model.config)(config), hf_quantizer=None):
        return save(model, *args, **options)


def load_diffusers(
    folder: Path, config: dict[str, Any], checkpoint: Checkpoint, dtype: torch.dtype | None
) -> Any:
    """Its float weights are never allocated where the checkpoint has packed ones."""
    diffusers, name = require("diffusers"), config[CLASS_NAME]
    kind: Any = getattr(diffusers, name, None) if isinstance(name, str) else None
    if diffusers.ModelMixin not in getattr(kind, "__mro__", ()):
        raise CheckpointError(
            f"{folder / CONFIG} names {name!r:.80}, which is no model of diffusers"
        )
    settings = {key: value for key, value in config.items() if key != "quantization_config"}
    build = functools.partial(kind.from_config, settings)
    configuration.outline(build, checkpoint, folder)
    with require("accelerate").init_empty_weights():
        model = build()
    load_into(model, checkpoint)
    if dtype:
        kept = set(model._keep_in_fp32_modules or ())
        wide = [(p, p.data) for n, p in model.named_parameters() if kept.intersection(n.split("."))]
        nn.Module.to(model, dtype)
        for parameter, values in wide:
            parameter.data = values
    follow_dtype(model)
    return model.eval()
