"""Have transformers and diffusers save, load, count and run a model that kbit has changed."""

import copy
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kbit import _alias
from kbit._extras import require
from kbit.checkpoint import files
from kbit.checkpoint.description import unfit_for_bitsandbytes
from kbit.checkpoint.diffusion import save_diffusers
from kbit.checkpoint.writer import save_transformers
from kbit.fused.generation import sample
from kbit.fused.hooks import FLAG
from kbit.integrations.patching import around, when_defined
from kbit.layouts.header import VERSION
from kbit.model import load
from kbit.nn.base import PackedLayer
from kbit.tree.dense import packed_weight
from kbit.tree.layers import has_packed
from kbit.tree.memory import packed_surplus
from kbit.tree.running import temporarily

_Method = Callable[..., Any]
_QUANTIZERS = "transformers.quantizers.auto"
_TRANSFORMERS, _DIFFUSERS = "transformers.modeling_utils", "diffusers.models.modeling_utils"


@when_defined(_QUANTIZERS, "get_hf_quantizer")
def _register(_: object) -> None:
    importlib.import_module("kbit.checkpoint.quantizer")


@around(_QUANTIZERS, "AutoHfQuantizer.from_config")
def _quantizer_for(original: _Method, cls: type, *args: Any, **options: Any) -> Any:
    """kbit opens a checkpoint of bitsandbytes if nothing answers to that name."""
    quantizer = original(cls, *args, **options)
    config = quantizer.quantization_config
    is_stored = config.quant_method == "bitsandbytes" and quantizer.pre_quantized
    if not is_stored or require("transformers.utils").is_bitsandbytes_available():
        return quantizer
    record = {"version": VERSION, "llm_int8_threshold": config.llm_int8_threshold}
    return original(
        cls, require("kbit.checkpoint.quantizer").KbitConfig.from_dict(record), **options
    )


@around("transformers.quantizers.base", "HfQuantizer.preprocess_model")
def _leave_unfit_layers(
    original: _Method, quantizer: Any, model: Any, *args: Any, **options: Any
) -> Any:
    """Under the alias, layers are bitsandbytes' kind, whose `weight` is bytes."""
    config = quantizer.quantization_config
    is_new = config.quant_method == "bitsandbytes" and not quantizer.pre_quantized
    if is_new and _alias.is_active() and (unfit := unfit_for_bitsandbytes(model)):
        usual = quantizer.get_modules_to_not_convert(model, config.llm_int8_skip_modules)
        quantizer.quantization_config = config = copy.copy(config)
        config.llm_int8_skip_modules = sorted({*usual, *(f"{name}$" for name in unfit)})
    return original(quantizer, model, *args, **options)


@around(_TRANSFORMERS, "PreTrainedModel.save_pretrained")
def _save_transformers(original: _Method, model: Any, *args: Any, **options: Any) -> Any:
    saves_adapters = getattr(model, "_hf_peft_config_loaded", False)
    if saves_adapters or not any(isinstance(layer, PackedLayer) for layer in model.modules()):
        return original(model, *args, **options)
    return save_transformers(original, model, *args, **options)


@around("transformers.generation.utils", "GenerationMixin._sample")
def _generate(original: _Method, model: Any, *args: Any, **options: Any) -> Any:
    result = sample(model, *args, **options) if FLAG in vars(model) else None
    return original(model, *args, **options) if result is None else result


@around(_TRANSFORMERS, "ModuleUtilsMixin.dtype")
def _dtype(original: _Method, model: Any) -> Any:
    """If its norms have no weights, a model may have no float parameter left."""
    try:
        return original(model)
    except StopIteration:
        return next(weight.dtype for weight in map(packed_weight, model.modules()) if weight)


@around(_TRANSFORMERS, "PreTrainedModel.num_parameters")
@around(_DIFFUSERS, "ModelMixin.num_parameters")
def _count(
    original: _Method, model: Any, only_trainable: bool = False, exclude_embeddings: bool = False
) -> Any:
    if not has_packed(model):
        return original(model, only_trainable, exclude_embeddings)
    # With this flag, the original would import bitsandbytes.
    with temporarily(
        model, is_loaded_in_4bit=any(hasattr(p, "quant_state") for p in model.parameters())
    ):
        count = original(model, only_trainable, exclude_embeddings)
    return count if only_trainable else count + packed_surplus(model, not exclude_embeddings)


@around(_DIFFUSERS, "ModelMixin.save_pretrained")
def _save_diffusers(original: _Method, model: Any, *args: Any, **options: Any) -> Any:
    if has_packed(model):
        return save_diffusers(original, model, *args, **options)
    return original(model, *args, **options)


@around(_DIFFUSERS, "ModelMixin.from_pretrained")
def _load_diffusers(
    original: _Method, cls: type, pretrained_model_name_or_path: Any, **options: Any
) -> Any:
    """A pipeline gives each of its parts a folder on disk, also if it comes from the Hub."""
    folder = Path(pretrained_model_name_or_path or "", options.get("subfolder") or "")
    config = files.read_json(folder / files.CONFIG) if (folder / files.CONFIG).is_file() else {}
    if (config.get("quantization_config") or {}).get("quant_method") != "kbit":
        return original(cls, pretrained_model_name_or_path, **options)
    dtype, places = options.get("dtype") or options.get("torch_dtype"), options.get("device_map")
    return load(folder, dtype=dtype, device=places.get("") if isinstance(places, dict) else places)
