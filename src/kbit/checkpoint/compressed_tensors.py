"""Export a transformers model as compressed-tensors, or say why vLLM could not run the result."""

import contextlib
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from kbit._extras import require
from kbit.checkpoint import transformers_limits, vllm
from kbit.formats import Format, QuantizedTensor
from kbit.formats.activations import WEIGHT_ONLY
from kbit.formats.rows import split_rows
from kbit.layouts import quantized_keys, read_tensor, state_keys
from kbit.layouts.compressed_tensors import writing
from kbit.layouts.compressed_tensors.schemes import FP8, METHOD, MIXED, NVFP4, Scheme, write_scheme
from kbit.nn import QuantExperts
from kbit.ptq.choices import fused_sets
from kbit.tree import experts, grouping, layers
from kbit.tree.dense import packed_weight

_EXPERT = re.compile(r"(.*experts)\.\d+\.\w+")


def check_plan(model: Any, formats: Mapping[str, Format]) -> None:
    """Raise a ValueError unless vLLM could run the model once it is quantized.

    `formats` has the `Format` that each named float layer or stack of experts will get.
    """
    _schemes(model, formats)


def check_for_transformers(model: Any, formats: Mapping[str, Format]) -> None:
    """As `check_plan`, and also unless transformers would load the right weights."""
    schemes = _schemes(model, formats)
    own = [schemes[name] for name in _published(model, _stacks(model))]
    reason = transformers_limits.why_unread(own, schemes.values())
    if reason := reason or transformers_limits.why_misread(own):
        raise ValueError(f"without kbit, transformers {reason}; quantize all of them to int4")
    if transformers_limits.needs_dequantizing(model, schemes):
        raise ValueError(
            f"without kbit, transformers loads a {model.config.model_type} model in this format "
            "only with dequantize=True; give --format fp8, or --for vllm and load it that way"
        )


def check_model(model: Any) -> None:
    if any(hasattr(module, "base_layer") for module in model.modules()):
        raise ValueError(f"{METHOD} holds no adapters; merge them with kbit.merge_lora")
    if not layers.is_pretrained(model):
        raise ValueError(f"{METHOD} is for transformers models, not a {type(model).__name__}")


def convert(model: Any, stored: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The entries and the `quantization_config`, from kbit's entries under published names."""
    schemes, entries = _schemes(model, {}), dict(stored)
    _warn_of_readers(model, schemes)
    owners = _Owners(model, stored)
    weights: dict[str, tuple[str, QuantizedTensor]] = {}
    for key in quantized_keys(stored):
        codes = key if key in stored else key.removesuffix(".weight")
        entries[key] = entries.pop(codes)
        weights |= owners.layers_of(key, read_tensor(entries, key))
        for name in key, *state_keys(entries, key):
            del entries[name]
    ignore = _float_layers(model, schemes, entries, owners)
    targets: dict[Scheme, dict[str, None]] = defaultdict(dict)
    for names in fused_sets(weights):
        scheme = schemes[weights[names[0]][0]]
        assert scheme is not None
        fused = [weights[name][1] for name in names]
        outer = writing.shared_outer(fused) if scheme.format == NVFP4 else None
        for name in names:
            owner, weight = weights[name]
            with _naming(name, weight.format):
                parts = writing.write(weight, scheme, model.dtype, outer)
            entries |= {f"{name}.{part}": tensor.cpu() for part, tensor in parts.items()}
            targets[scheme] |= dict.fromkeys(owners.targets(name, owner))
    return entries, _description(model, targets, ignore)


@contextlib.contextmanager
def _naming(name: str, format: Format) -> Iterator[None]:
    try:
        yield
    except writing.Unfit as error:
        raise ValueError(f"{name} ({format}) cannot be written as {METHOD}: {error}") from None


def _heads(model: Any) -> list[str]:
    head = model.get_output_embeddings()
    return [name for name, module in model.named_modules() if module is head]


def _stacks(model: nn.Module) -> dict[str, Any]:
    packed = {name: m for name, m in model.named_modules() if isinstance(m, QuantExperts)}
    return experts.all_stacks(model) | packed


def _published(model: Any, stacks: Mapping[str, Any]) -> Collection[str]:
    """Those stacks that are published as a layer for each expert."""
    sizes = {name: len(each) for name, each in stacks.items()}
    return [*require("kbit.checkpoint.renaming").expert_keys(model, sizes)]


def _schemes(model: Any, formats: Mapping[str, Format]) -> dict[str, Scheme | None]:
    """Of each linear layer and stack of experts, with None if it is float. All is checked."""
    check_model(model)
    modules, stacks = dict(model.named_modules(remove_duplicate=False)), _stacks(model)
    linear = {name: m for name, m in modules.items() if isinstance(m, nn.Linear)}
    packed = {name: held for name, m in modules.items() if (held := packed_weight(m))}
    weights: dict[str, QuantizedTensor | Format] = {**packed, **formats}
    if not weights:
        raise ValueError(f"the model has no quantized layer to write as {METHOD}")
    schemes: dict[str, Scheme | None] = dict.fromkeys([*linear, *stacks])
    for name, weight in weights.items():
        layer, format = modules.get(name), weight if isinstance(weight, Format) else weight.format
        with _naming(name, format):
            if name not in schemes or (layer is not None and layers.was_transposed(layer)):
                raise writing.Unfit("it is neither an nn.Linear nor experts; leave it float")
            if getattr(layer, "_activations", WEIGHT_ONLY).grid:
                raise writing.Unfit("it rounds its input to a grid that was trained")
            shape = (packed[name] if name in packed else layers.outline_of(model, name)).shape
            scheme = vllm.runnable_scheme(weight, shape[-1], model.dtype)
        # vLLM has no kernel for FP8 experts with a float input.
        if scheme.format == FP8 and name in stacks:
            scheme = scheme._replace(rounds_input=True)
        schemes[name] = scheme
    _check_untied(model, schemes)
    vllm.check_fused({name: schemes[name] for name in linear}, linear)
    _check_experts(model, stacks, schemes)
    return schemes


def _check_untied(model: Any, schemes: Mapping[str, Scheme | None]) -> None:
    is_tied = getattr(model.config.get_text_config(), "tie_word_embeddings", False)
    if is_tied and (head := next(filter(schemes.get, _heads(model)), None)):
        raise ValueError(
            f"vLLM would use the embeddings in place of {head}; leave it float, or set "
            "tie_word_embeddings to False in the model's configuration"
        )
    for key, source in model.all_tied_weights_keys.items():
        first, second = (each.removesuffix(".weight") for each in (key, source))
        if schemes.get(first) and schemes.get(second):
            raise ValueError(f"{first} and {second} share a weight, which must stay float")


def _check_experts(
    model: Any, stacks: Mapping[str, Any], schemes: Mapping[str, Scheme | None]
) -> None:
    holders = defaultdict(list)
    for name in stacks:
        holders[name.rpartition(".")[0]].append(name)
    published = _published(model, stacks)
    for holder, names in holders.items():
        vllm.check_alike({name: schemes[name] for name in names}, "runs as one mixture")
        if grouping.is_llama4(model.get_submodule(holder)):  # readers expect layers, also in float
            raise ValueError(f"kbit cannot write Llama 4's experts, {holder}, as {METHOD}")
        if (scheme := schemes[names[0]]) is None:
            continue
        if f"{holder}.down_proj" not in names or not all(name in published for name in names):
            raise ValueError(
                f"{METHOD} has a layer for each expert, and {model.config.model_type} is not "
                f"published so; leave {holder} float"
            )
        vllm.check_experts(holder, scheme, *stacks[f"{holder}.down_proj"].shape[1:])


def _warn_of_readers(model: Any, schemes: Mapping[str, Scheme | None]) -> None:
    """Where one would, in silence, compute something else than kbit does."""
    if name := next((name for name, limit in layers.thresholds(model).items() if limit), None):
        warnings.warn(
            f"{name} keeps outlier features in floating point, and vLLM will round them to int8 "
            "too; quantize with threshold=0 to measure that",
            stacklevel=2,
        )
    stacks = {own.format: name for name in _stacks(model) if (own := schemes[name])}
    if FP8 in stacks and model.get_submodule(stacks[FP8])._activations.int8 != "fp8":
        warnings.warn(f"vLLM will round the input of {stacks[FP8]} to FP8 too", stacklevel=2)
    if reason := transformers_limits.why_misread([schemes[name] for name in _stacks(model)]):
        warnings.warn(
            f"transformers 5.27 {reason}, and so gives wrong results; run this checkpoint with "
            "vLLM or kbit",
            stacklevel=2,
        )


class _Owners:
    """Which of a model's layers or stacks each stored key belongs to."""

    def __init__(self, model: Any, stored: Mapping[str, Tensor]) -> None:
        loader = require("kbit.checkpoint.conversions").Loader(model, model.state_dict(), stored)
        self._model, self._loader = model, loader
        self._stacks = require("kbit.checkpoint.stacks").Stacks(model, loader)
        self._sizes = {name: len(each) for name, each in _stacks(model).items()}

    def of(self, key: str) -> str:
        piece = self._stacks.piece(key) or self._stacks.piece(key.removesuffix(".weight"))
        own: str = piece.stack if piece else self._loader.place(key)[0] or key
        return own.removesuffix(".weight")

    def layers_of(
        self, key: str, weight: QuantizedTensor
    ) -> dict[str, tuple[str, QuantizedTensor]]:
        """The layers that a weight becomes, by their stored names, each with its owner."""
        name, owner = key.removesuffix(".weight"), self.of(key)
        if owner not in self._sizes or _EXPERT.fullmatch(name):
            return {name: (owner, weight)}
        renaming = require("kbit.checkpoint.renaming")
        keys = renaming.expert_keys(self._model, {owner: self._sizes[owner]})[owner]
        pieces = split_rows(weight, len(keys))
        assert pieces is not None
        tails = (".".join(each.split(".")[-3:-1]) for each in keys)
        holder = name.rpartition(".")[0]
        return {f"{holder}.{t}": (owner, piece) for t, piece in zip(tails, pieces, strict=True)}

    def targets(self, name: str, owner: str) -> list[str]:
        """vLLM matches stored names, and transformers those of its modules."""
        if owner not in self._sizes:
            return [name, owner]
        holder = match[1] if (match := _EXPERT.fullmatch(name)) else name.rpartition(".")[0]
        return [rf"re:{re.escape(holder)}\.\d+\."]


def _float_layers(
    model: Any, schemes: Mapping[str, Scheme | None], dense: Mapping[str, Tensor], owners: _Owners
) -> list[str]:
    """With the routers, which are linear layers to vLLM."""
    modules = dict(model.named_modules(remove_duplicate=False))
    names = [name for name, scheme in schemes.items() if not scheme and name in modules]
    for key, tensor in dense.items():
        if tensor.dim() > 1 and "bias" not in key:
            owner = owners.of(key)
            is_matrix = key.endswith(".weight") and tensor.dim() == 2
            if owner in schemes or (is_matrix and not isinstance(modules.get(owner), nn.Embedding)):
                names += owners.targets(key.removesuffix(".weight"), owner)
    return [*dict.fromkeys(names)]


def _description(
    model: Any, targets: Mapping[Scheme, Mapping[str, None]], ignore: list[str]
) -> dict[str, Any]:
    if len(targets) == 1:  # to vLLM, the head is of another class
        ((scheme, names),) = targets.items()
        groups = [write_scheme(scheme, ["Linear", *filter(names.__contains__, _heads(model))])]
    else:  # transformers knows the experts' group by its pattern, and wants the layers' apart
        groups = [
            write_scheme(scheme, own)
            for are_patterns in (False, True)
            for scheme, names in targets.items()
            if (own := [name for name in names if name.startswith("re:") == are_patterns])
        ]
    first, *others = {scheme.format for scheme in targets}
    return {
        "quant_method": METHOD,
        "quantization_status": "compressed",
        "format": MIXED if others else first,
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": ignore,
    }
