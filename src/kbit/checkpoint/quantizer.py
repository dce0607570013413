"""kbit as a quantization method of transformers. Importing this registers it."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from kbit.checkpoint import files
from kbit.checkpoint.conversions import Loader
from kbit.checkpoint.installer import check_dtypes, check_place, install, with_ties
from kbit.checkpoint.reader import Checkpoint, PackedWeight, checked_threshold, parse, widened
from kbit.checkpoint.renaming import STATE_KEY_ENDINGS, StackRenaming, find_parameters
from kbit.formats import Format
from kbit.layouts.header import DTYPES_BY_NAME, FOLDER_VERSION, VERSION, check_version
from kbit.layouts.untrusted import CheckpointError
from kbit.methods import quantize_tensor
from kbit.ptq.plan import make_plan
from kbit.ptq.recipe import Recipe, make_recipe
from kbit.tree import dense, experts, layers
from kbit.tree.checks import is_finite
from kbit.tree.rewiring import rewire
from kbit.tree.running import temporarily

_KINDS = "head", "embeddings", "convolutions"


def _as_json(format: Format | None) -> dict[str, Any] | None:
    if format is None:
        return None
    sizes = {"name": format.name, "block_size": format.block_size, "nested": format.nested}
    return sizes | {"codebook": list(format._table) or None}


def _from_json(fields: dict[str, Any] | None) -> Format | None:
    return Format(**fields) if fields else None


@register_quantization_config("kbit")
class KbitConfig(QuantizationConfigMixin):
    """Quantize a transformers model while `from_pretrained` loads it.

    Each weight is quantized as it is read, so the floating-point model is never in memory. The
    arguments are those of `kbit.quantize`, without calibration and mixed precision.

    Raises:
        ValueError: An option is invalid, or `method` is not `"rtn"` or `"search"`.

    Examples:
        ```python
        import kbit, transformers

        model = transformers.AutoModelForCausalLM.from_pretrained(
            "HuggingFaceTB/SmolLM2-135M", quantization_config=kbit.KbitConfig("nf4", nested=True)
        )
        ```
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
        head: Format | str | None = None,
        embeddings: Format | str | None = None,
        convolutions: Format | str | None = None,
        overrides: Mapping[str, Format | str | None] | None = None,
        activations: str | None = None,
    ) -> None:
        others = head, embeddings, convolutions, overrides, activations
        recipe = make_recipe(format, block_size, nested, method, None, threshold, skip, *others)
        if recipe.needs_data or not recipe.format:
            raise ValueError(
                f"{method} needs the whole float model; load it, and call kbit.quantize"
            )
        self.llm_int8_threshold = recipe.activations.threshold
        mix, format = {"mix": format} if recipe.mix else {}, recipe.format
        self.quant_method, self.version = "kbit", VERSION  # type: ignore[assignment]
        self.format, self.block_size, self.nested = format.name, format.block_size, format.nested
        self.codebook = list(format._table) or None
        self.method, self.skip = method, recipe.skip
        # As JSON, and in a list of pairs, since keys get sorted and the order of overrides counts.
        kinds = {kind: _as_json(getattr(recipe, kind)) for kind in _KINDS if getattr(recipe, kind)}
        pairs = [[pattern, _as_json(format)] for pattern, format in recipe.overrides.items()]
        vars(self).update(kinds | mix | ({"overrides": pairs} if pairs else {}))

    def _recipe(self) -> Recipe:
        format = Format(self.format, self.block_size, self.nested, codebook=self.codebook)
        kinds = [_from_json(vars(self).get(kind)) for kind in _KINDS]
        overrides = {name: _from_json(own) for name, own in vars(self).get("overrides", ())}
        options = vars(self).get("mix", format), None, None, self.method, None, None, self.skip
        return make_recipe(*options, kinds[0], kinds[1], kinds[2], overrides)

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        """A checkpoint's tensors describe themselves, so the rest is only a record."""
        check_version(config_dict.get("version"), FOLDER_VERSION)
        config = cls()
        vars(config).update(dict.fromkeys(("format", "block_size", "nested", "method")))
        known = *vars(config), *_KINDS, "mix", "overrides"
        vars(config).update({key: config_dict[key] for key in known if key in config_dict})
        checked_threshold(config.llm_int8_threshold)
        unused = config.update(**kwargs)  # type: ignore[no-untyped-call]
        return (config, unused) if return_unused_kwargs else config

    @classmethod
    def _reading(cls, checkpoint: Checkpoint) -> "KbitConfig":
        """Hands the quantizer a checkpoint that `kbit.load` has opened."""
        config = cls.from_dict({"version": VERSION})
        config._checkpoint = checkpoint
        return config  # type: ignore[no-any-return]


@contextlib.contextmanager
def _tied(model: Any) -> Iterator[None]:
    """The loader ties weights only when it has read them, but the plan depends on the ties."""
    with contextlib.ExitStack() as ties:
        for target, source in model.all_tied_weights_keys.items():
            layer, _, name = target.rpartition(".")
            owner = model.get_submodule(layer)
            shared = owner._parameters | {name: model.get_parameter_or_buffer(source)}
            ties.enter_context(temporarily(owner, _parameters=shared))
        yield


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
        self._is_stored, self.pre_quantized = self.pre_quantized, False
        self._forget()
        self._checkpoint: Checkpoint | None = vars(quantization_config).pop("_checkpoint", None)

    def _forget(self) -> None:
        """What is needed for one load. The model keeps its quantizer afterwards."""
        self._model: Any = None
        self._checkpoint = None
        self._stored: set[str] = set()  # the keys in the files that the loader reads itself
        self._shapes: dict[str, torch.Size] = {}
        self._formats: dict[str, Format] = {}  # by the name of the float parameter
        self._packed: dict[str, PackedWeight] = {}  # by its key

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        entries: dict[str, Tensor] = {}
        if self._is_stored:
            for path in kwargs.get("checkpoint_files") or ():
                entries |= files.read_tensors(Path(path))
            self._checkpoint = parse(widened(entries), self.quantization_config.to_dict())
        if self._checkpoint:
            rewire(model, self._checkpoint.dense, self._checkpoint.packed)
        self._model, self._shapes = model, {k: v.shape for k, v in model.state_dict().items()}
        if self._is_stored and self._checkpoint:
            self._stored = set(entries)
            loader, stored = Loader(model, self._shapes, entries), self._checkpoint.dense
            check_dtypes(model, {loader.place(key)[0] or key: stored[key] for key in stored})
        elif not self._checkpoint:
            with _tied(model):
                plan = make_plan(model, self.quantization_config._recipe())
            for first, names in plan.sharers.items():
                self._formats |= dict.fromkeys(map(self._parameter, names), plan.formats[first])

    def _parameter(self, layer: str) -> str:
        return layer if layer in self._shapes else f"{layer}.weight"

    def _key(self, parameter: str) -> str:
        """A stack of experts is stored as if it were a layer."""
        return f"{parameter}.weight" if experts.is_stack(self._model, parameter) else parameter

    def update_weight_conversions(self, weight_conversions: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._checkpoint:
            return weight_conversions
        weights, conversions = find_parameters(
            self._model, self._checkpoint, self._stored, weight_conversions
        )
        for name, weight in weights.items():
            self._packed[key := self._key(name)] = weight
            self._formats[name] = weight.tensor.format
            try:
                check_place(self._model, key, self._packed[key])
            except CheckpointError as error:  # the loader's own misfits are RuntimeErrors
                raise RuntimeError(error) from None
        ignored = self._model._keys_to_ignore_on_load_unexpected or ()
        self._model._keys_to_ignore_on_load_unexpected = {*ignored, STATE_KEY_ENDINGS}
        return conversions

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self._formats

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        format = self._formats.get(param_name)
        return format.bits_per_weight / 8 if format else param.element_size()

    def get_quantize_ops(self) -> Any:
        return self

    def convert(self, values: dict[str, Any], model: Any, **kwargs: Any) -> dict[str, Any]:
        """The loader's step for the weights that need quantization."""
        for name in values.keys() & self._formats.keys():
            value = values[name][0] if isinstance(values[name], list) else values[name]
            key = self._key(name)
            if self._checkpoint:
                tensor = dataclasses.replace(self._packed[key].tensor, dtype=value.dtype)
                self._packed[key] = self._packed[key]._replace(tensor=tensor)
            else:
                self._packed[key] = self._quantized(name, value)
            values[name] = value.new_zeros(1).expand(self._shapes[name])
        return values

    def _quantized(self, name: str, value: Tensor) -> PackedWeight:
        if not is_finite(value):
            raise CheckpointError(f"{name} has a NaN or an infinity")
        config, key = self.quantization_config, self._key(name)
        rows = layers.weight_of(self._model, key.removesuffix(".weight"), value)
        tensor = quantize_tensor(rows, self._formats[name], method=config.method)
        if key != name:
            tensor = experts.as_stored(self._model, name, tensor)
        weight = PackedWeight(tensor, None, config.llm_int8_threshold)
        check_place(self._model, key, weight)
        return weight

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        for key, value in model.state_dict().items():  # older loaders leave this to a quantizer
            if (found := tuple(value.shape)) != (shape := tuple(self._shapes.get(key, found))):
                raise RuntimeError(f"{key} has shape {found}, but the model's is {shape}")
        packed = with_ties(model, self._packed)
        for key in packed.keys() - self._packed.keys():
            check_place(model, key, packed[key])
        install(model, packed, copy=self._checkpoint is not None)
        dense.mark(model)
        used = getattr(model, "_weight_conversions", None) or ()
        model._weight_conversions = [each for each in used if not isinstance(each, StackRenaming)]
        self._forget()
        return model

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        dense.dequantize(model, DTYPES_BY_NAME.get(dtype, dtype))  # saving makes it a name
        return model
