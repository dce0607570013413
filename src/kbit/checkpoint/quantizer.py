"""kbit as a quantization method of transformers. Importing this registers it."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from kbit.checkpoint import files
from kbit.checkpoint.installer import check_place, install, with_ties
from kbit.checkpoint.reader import Checkpoint, PackedWeight, checked_threshold, parse
from kbit.checkpoint.renaming import STATE_KEY_ENDINGS, find_parameters
from kbit.formats import Format
from kbit.layouts.header import DTYPES_BY_NAME, VERSION, check_version
from kbit.layouts.untrusted import CheckpointError
from kbit.methods import quantize_tensor
from kbit.ptq.recipe import make_recipe
from kbit.tree import dense, layers
from kbit.tree.checks import is_finite
from kbit.tree.selection import select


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
        recipe = make_recipe(format, block_size, nested, method, None, threshold, skip)
        if recipe.needs_data or not recipe.format:
            raise ValueError(
                f"{method} needs the whole float model; load it, and call kbit.quantize"
            )
        self.llm_int8_threshold = recipe.activations.threshold
        format = recipe.format
        self.quant_method, self.version = "kbit", VERSION  # type: ignore[assignment]
        self.format, self.block_size, self.nested = format.name, format.block_size, format.nested
        self.codebook = list(format._table) or None
        self.method, self.skip = method, recipe.skip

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

    @classmethod
    def _reading(cls, checkpoint: Checkpoint) -> "KbitConfig":
        """Hands the quantizer a checkpoint that `kbit.load` has opened."""
        config = cls.from_dict({"version": VERSION})
        config._checkpoint = checkpoint
        return config  # type: ignore[no-any-return]


@register_quantizer("kbit")
class _Quantizer(HfQuantizer):
    """The loader builds a float model, with a stand-in of one element for each packed weight.

    So it ties and initialises as it always does, and the packed weights are installed afterwards.
    It is never told that a checkpoint is quantized: there, a weight is read in place of quantizing.
    """

    quantization_config: KbitConfig
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: KbitConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._checkpoint: Checkpoint | None = vars(quantization_config).pop("_checkpoint", None)
        self._is_stored, self.pre_quantized = self.pre_quantized, False
        self._model: Any = None
        self._keys: dict[str, str] = {}  # of each packed weight, by its float parameter's name
        self._packed: dict[str, PackedWeight] = {}

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError("a model with KbitConfig cannot be offloaded to the CPU or the disk")

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._model, self._shapes = model, {k: v.shape for k, v in model.state_dict().items()}
        if self._is_stored:
            entries: dict[str, Tensor] = {}
            for path in kwargs.get("checkpoint_files") or ():
                entries |= files.read_tensors(Path(path))
            self._checkpoint = parse(entries, self.quantization_config.to_dict())
            if not self._checkpoint.packed:
                raise CheckpointError("the configuration says quantized, but no weight is")
        elif not self._checkpoint:
            for names in select(model, self.quantization_config.skip)[0]:
                self._keys |= {self._parameter(name): f"{names[0]}.weight" for name in names}

    def _parameter(self, layer: str) -> str:
        return layer if layer in self._shapes else f"{layer}.weight"

    def update_weight_conversions(self, weight_conversions: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._checkpoint:
            return weight_conversions
        names, conversions = find_parameters(
            self._model, self._checkpoint.packed, weight_conversions
        )
        for stored, name in names.items():
            key = self._keys[name] = f"{name.removesuffix('.weight')}.weight"
            self._packed[key] = self._checkpoint.packed[stored]
            try:
                check_place(self._model, key, self._packed[key])
            except CheckpointError as error:  # the loader's own misfits are RuntimeErrors
                raise RuntimeError(error) from None
        ignored = self._model._keys_to_ignore_on_load_unexpected or ()
        self._model._keys_to_ignore_on_load_unexpected = {*ignored, STATE_KEY_ENDINGS}
        return conversions

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self._keys

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if param_name not in self._keys:
            return param.element_size()
        stored = self._packed.get(self._keys[param_name])
        return (stored.tensor.format if stored else self._format()).bits_per_weight / 8

    def _format(self) -> Format:
        config = self.quantization_config
        return Format(config.format, config.block_size, config.nested, codebook=config.codebook)

    def get_quantize_ops(self) -> Any:
        return self

    def convert(self, values: dict[str, Any], model: Any, **kwargs: Any) -> dict[str, Any]:
        """The loader's step for the weights that need quantization."""
        for name in values.keys() & self._keys.keys():
            key, config = self._keys[name], self.quantization_config
            value = values[name][0] if isinstance(values[name], list) else values[name]
            if self._checkpoint:
                tensor = self._packed[key].tensor.to(value.device, copy=True)
                tensor = dataclasses.replace(tensor, dtype=value.dtype)
                self._packed[key] = self._packed[key]._replace(tensor=tensor)
            elif is_finite(value):
                rows = layers.weight_of(model, key.removesuffix(".weight"), value)
                tensor = quantize_tensor(rows, self._format(), method=config.method)
                self._packed[key] = PackedWeight(tensor, None, config.llm_int8_threshold)
                check_place(model, key, self._packed[key])
            else:
                raise CheckpointError(f"{name} has a NaN or an infinity")
            values[name] = value.new_zeros(1).expand(self._shapes[name])
        return values

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        for (
            key,
            value,
        ) in model.state_dict().items():  # with a quantizer, older loaders do not check
            if value.shape != (shape := self._shapes.get(key, value.shape)):
                raise RuntimeError(
                    f"{key} has shape {(*value.shape,)}, but the model's is {(*shape,)}"
                )
        packed = with_ties(model, self._packed)
        for key in packed.keys() - self._packed.keys():
            check_place(model, key, packed[key])
        install(model, packed, copy=False)
        self._model, self._checkpoint, self._shapes, self._keys, self._packed = (
            None,
            None,
            {},
            {},
            {},
        )
        model._weight_conversions = []  # a packed weight cannot be split back to a hub's layout
        return model

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        dense.dequantize(model, DTYPES_BY_NAME.get(dtype, dtype))  # saving makes it a name
        return model
