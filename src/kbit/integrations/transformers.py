"""kbit as a quantization method of transformers. Importing this registers it."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from kbit.formats import Format, QuantizedTensor
from kbit.formats.format import as_format
from kbit.formats.serialization import (
    DTYPES_BY_NAME,
    VERSION,
    CheckpointError,
    check_version,
    quantized_keys,
    read_input_grid,
    read_tensor,
    state_keys,
)
from kbit.model import dense, experts, files, layers
from kbit.model.checks import check_options, is_finite
from kbit.model.pretrained import checked_threshold
from kbit.model.selection import select
from kbit.ops import quantize_tensor


@register_quantization_config("kbit")
class KbitConfig(QuantizationConfigMixin):
    """For `from_pretrained(name, quantization_config=...)`, with `kbit.quantize`'s arguments.

    Each weight is quantized as it is read, so the float model is never in memory.
    """

    def __init__(
        self,
        format: Format | str = "nf4",
        *,
        block_size: int | None = None,
        nested: bool | None = None,
        method: str = "search",
        threshold: float | None = None,
        skip: str | Sequence[str] = (),
    ) -> None:
        format = as_format(format, block_size, nested)
        self.llm_int8_threshold = check_options(format, method, threshold)
        if method == "gptq":
            raise ValueError("gptq needs the whole float model; load it, and call kbit.quantize")
        self.quant_method, self.version = "kbit", VERSION  # type: ignore[assignment]
        self.format, self.block_size, self.nested = format.name, format.block_size, format.nested
        self.codebook = list(format._table) or None
        self.method, self.skip = method, [skip] if isinstance(skip, str) else list(skip)

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        """A checkpoint's tensors describe themselves, so the rest is only a record."""
        check_version(config_dict.get("version"))
        config = cls()
        vars(config).update(dict.fromkeys(("format", "block_size", "nested", "method")))
        vars(config).update({key: config_dict[key] for key in vars(config) if key in config_dict})
        checked_threshold(config.llm_int8_threshold)
        unused = config.update(**kwargs)  # type: ignore[no-untyped-call]
        return (config, unused) if return_unused_kwargs else config


@register_quantizer("kbit")
class _Quantizer(HfQuantizer):
    """The model stays float and on the meta device until the loader comes to each weight.

    A quantized checkpoint takes the same way: there, the packed tensor is read in place of
    quantizing. So the loader is never told that it is one.
    """

    quantization_config: KbitConfig
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: KbitConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._is_stored, self.pre_quantized = self.pre_quantized, False
        self._entries: dict[str, Tensor] = {}
        self._layers: dict[str, str] = {}  # by the float parameter's name
        self._keys: dict[str, str] = {}  # in a quantized checkpoint, by layer
        self._bytes: dict[str, float] = {}  # for each value

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError("a model with KbitConfig cannot be offloaded to the CPU or the disk")

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        stacks, config = experts.all_stacks(model), self.quantization_config
        if self._is_stored:
            sizes = self._open_checkpoint(model, kwargs.get("checkpoint_files") or ())
        else:
            names = [name for name, *others in select(model, config.skip)[0] if not others]
            sizes = dict.fromkeys(names, self._format().bits_per_weight / 8)
        self._layers = {name if name in stacks else f"{name}.weight": name for name in sizes}
        self._bytes = sizes

    def _format(self) -> Format:
        config = self.quantization_config
        return Format(config.format, config.block_size, config.nested, codebook=config.codebook)

    def _open_checkpoint(self, model: Any, paths: Sequence[str]) -> dict[str, float]:
        for path in paths:
            self._entries |= files.read_tensors(Path(path))
        if not (keys := quantized_keys(self._entries)):
            raise CheckpointError("the configuration says quantized, but no weight is")
        known = {name for name, m in model.named_modules() if layers.is_replaceable(m)}
        stacks, prefix, sizes = experts.all_stacks(model), f"{model.base_model_prefix}.", {}
        for key in keys:
            stored, weight = key.removesuffix(".weight"), read_tensor(self._entries, key)
            for name in {stored, prefix + stored, stored.removeprefix(prefix)} & {*known, *stacks}:
                self._keys[name], sizes[name] = key, weight.nbytes / max(weight.numel(), 1)
        # The loader is to pass over the scales, and to take a stack's codes for the stack.
        ignored = [re.escape(name) + "$" for key in keys for name in state_keys(self._entries, key)]
        before = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*before, *ignored}
        self._stack_keys = {key: name for name, key in self._keys.items() if name in stacks}
        return sizes

    def update_weight_conversions(self, weight_conversions: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_stored:
            return weight_conversions
        from transformers.core_model_loading import WeightRenaming

        return [WeightRenaming(f"^{key}$", name) for key, name in self._stack_keys.items()]

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self._layers

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self._bytes.get(self._layers.get(param_name, ""), param.element_size())

    def get_quantize_ops(self) -> Any:
        return self

    def convert(
        self, values: dict[str, Any], model: Any, missing_keys: set[str] | None, **kwargs: Any
    ) -> dict[str, Any]:
        """The loader's step for weights that need quantization. It returns those that do not."""
        for key in values.keys() & self._layers.keys():
            name, value = self._layers[key], values.pop(key)
            value = value[0] if isinstance(value, list) else value
            weight = self._packed(model, name, value)
            layers.replace(model, [name], weight, self.quantization_config.llm_int8_threshold)
            if self._is_stored:
                grid = read_input_grid(self._entries, self._keys[name])
                layers.set_input_grid(model.get_submodule(name), grid)
            if missing_keys:
                missing_keys.discard(key)
        return values

    def _packed(self, model: Any, name: str, value: Tensor) -> QuantizedTensor:
        if self._is_stored:
            weight = read_tensor(self._entries, self._keys[name]).to(value.device, copy=True)
            weight = dataclasses.replace(weight, dtype=value.dtype)
        elif is_finite(value):
            method = self.quantization_config.method
            rows = layers.weight_of(model, name, value)
            weight = quantize_tensor(rows, self._format(), method=method)
        else:
            raise CheckpointError(f"{name} has a NaN or an infinity")
        if weight.shape != (expected := layers.weight_of(model, name).shape):
            raise CheckpointError(f"{name} has shape {tuple(weight.shape)}, not {tuple(expected)}")
        return weight

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        self._entries = {}
        model._weight_conversions = []  # a packed weight cannot be split back to a hub's layout
        return model

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        dense.dequantize(model, DTYPES_BY_NAME.get(dtype, dtype))  # saving makes it a name
        return model
