"""What `--for` means: the format and layout that a runtime takes, and the command to serve it."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from kbit.checkpoint import compressed_tensors, gguf
from kbit.checkpoint.description import unfit_for_bitsandbytes
from kbit.cli import terminal
from kbit.formats import Format
from kbit.layouts import bnb_4bit, bnb_int8
from kbit.layouts.compressed_tensors.schemes import METHOD
from kbit.layouts.compressed_tensors.writing import GROUP_SIZES
from kbit.layouts.gguf import TYPES
from kbit.nn.stored import StoredWeightLayer
from kbit.ptq.choices import LLAMA_CPP, VLLM
from kbit.ptq.mixes import plain_mix
from kbit.ptq.plan import Plan, make_plan
from kbit.ptq.recipe import Recipe, make_recipe
from kbit.tree import experts, layers

TRANSFORMERS = "transformers"
RUNTIMES = VLLM, LLAMA_CPP, TRANSFORMERS
GGUF = "gguf"
_INTEGERS = re.compile(r"[us]?int[2-6]|[us]int8")
_OF_BITSANDBYTES = "nf4", "fp4", "int8"
_THROUGH_BFLOAT16 = "mxfp4", "nvfp4"


class Choice(NamedTuple):
    recipe: Recipe
    plan: Plan
    layout: str | None
    """None for that of bitsandbytes, or where that cannot hold the model, kbit's own."""


def runtime_of(name: str | None, output: Path) -> str | None:
    if name not in (None, *RUNTIMES):
        raise ValueError(f"--for takes {', '.join(RUNTIMES)}, not {name!r}")
    if output.suffix.lower() != ".gguf":
        return name
    if name not in (None, LLAMA_CPP):
        raise ValueError(f"a .gguf file is for llama.cpp; for {name}, --output names a folder")
    return LLAMA_CPP


def choose(
    runtime: str | None,
    model: Any,
    tokenizer: Any,
    pre_tokenizer: str | None,
    asked: dict[str, Any],
) -> Choice:
    """Fill in the arguments of `make_recipe` that were not `asked` for, and check the result.

    The model loses the parts that the runtime's file has no place for.
    """
    layout, name = None, asked["format"]
    if runtime == LLAMA_CPP:
        gguf.drop_vision(model)
    if runtime and (asked["bits"] or asked.get("size")):
        layout, among = (GGUF, LLAMA_CPP) if runtime == LLAMA_CPP else (METHOD, VLLM)
        asked = asked | {"among": among}
    elif runtime == LLAMA_CPP:
        layout, asked = GGUF, asked | {"format": name or "q4_k_m"}
    elif runtime == VLLM or (runtime and not _suits_bitsandbytes(model, name)):
        layout, asked = METHOD, _for_compressed_tensors(model, asked)
    recipe = make_recipe(**asked)
    if layout == GGUF and name in TYPES and recipe.format:
        recipe = recipe._replace(mix=plain_mix(recipe.format))
    plan = make_plan(model, recipe)
    if layout == GGUF:
        reserved = gguf.metadata_bytes(model, tokenizer, pre_tokenizer)  # which checks too
        recipe = recipe._replace(reserved=reserved)
        if others := {format.name for format in plan.formats.values()} - TYPES.keys():
            raise ValueError(f"GGUF has no {min(others)}; choose from q4_k_m, {', '.join(TYPES)}")
    elif layout and plan.sharers and runtime == TRANSFORMERS:
        if any(experts.is_stack(model, name) for name in plan.undecided):
            raise ValueError(
                "transformers reads the experts of all layers in one format, so --bits and --size "
                "cannot choose theirs; give --format"
            )
        compressed_tensors.check_for_transformers(model, _by_every_name(plan))
    elif layout and plan.sharers:
        compressed_tensors.check_plan(model, _by_every_name(plan))
    elif runtime:
        _check_for_bitsandbytes(model, plan)
    return Choice(recipe, plan, layout)


def _by_every_name(plan: Plan) -> dict[str, Format]:
    """Of the formats that a layer may get, any will do for a check."""
    formats = plan.formats | {name: own[0] for names, own in plan.choices.items() for name in names}
    return {name: formats[first] for first, names in plan.sharers.items() for name in names}


def _suits_bitsandbytes(model: nn.Module, name: str | None) -> bool:
    return name in _OF_BITSANDBYTES if name else not experts.all_stacks(model)


def _for_compressed_tensors(model: Any, asked: dict[str, Any]) -> dict[str, Any]:
    """Scales in the dtype that it will run in, and groups that divide every row."""
    name = asked["format"] or "int4"
    if name == "fp8":
        return asked | {"activations": "fp8"}
    if name == "int8":  # W8A8 has no outlier columns
        return asked | {"threshold": asked["threshold"] or 0.0}
    if not _INTEGERS.fullmatch(name):
        return asked
    asked = asked | {"format": name + ("-fp16" if model.dtype == torch.float16 else "-bf16")}
    if asked["block_size"] is not None:
        return asked
    plan = make_plan(model, recipe := make_recipe(**asked))
    own = (name for name, format in plan.formats.items() if format == recipe.format)
    widths = {layers.outline_of(model, name).shape[-1] for name in own}
    fitting = (size for size in GROUP_SIZES if all(width % size == 0 for width in widths))
    return asked | {"block_size": next(fitting, GROUP_SIZES[-1])}


def _check_for_bitsandbytes(model: nn.Module, plan: Plan) -> None:
    unfit, modules = unfit_for_bitsandbytes(model), dict(model.named_modules())
    for name, format in plan.formats.items():
        is_plain = type(modules.get(name)) is nn.Linear or layers.is_transposed(
            modules.get(name, model)
        )
        is_held = bnb_4bit.holds(format) or bnb_int8.holds(format)
        if not (is_plain and is_held) or name in unfit or len(plan.sharers[name]) > 1:
            raise ValueError(
                f"without kbit, transformers cannot run {name} in {format.name}; "
                "leave it float, or give --format int4"
            )
    if len({format.bits for format in plan.formats.values()}) > 1:
        raise ValueError("without kbit, transformers cannot mix 4 and 8 bits; give --format int4")


def serving(runtime: str, model: Any, path: Path) -> str:
    """The command, for a shell."""
    name = f"./{path}" if str(path).startswith("-") else str(path)
    if runtime == LLAMA_CPP:
        return terminal.for_shell(["llama-server", "--model", name])
    packed = [m for m in model.modules() if isinstance(m, StoredWeightLayer)]
    if runtime == TRANSFORMERS:  # it decodes these to bfloat16, whatever the model's dtype
        has_fp4 = any(layer.format.name in _THROUGH_BFLOAT16 for layer in packed)
        dtype = ["--dtype", "bfloat16"] * (has_fp4 and model.dtype != torch.bfloat16)
        return terminal.for_shell(["transformers", "serve", name, *dtype])
    # It runs a float32 model in 16 bits, and would round scales of the other kind.
    in_half = any(layer.format._parts.scales.dtype == torch.float16 for layer in packed)
    dtype = ["--dtype", "float16" if in_half else "bfloat16"] * (model.dtype == torch.float32)
    return terminal.for_shell(["vllm", "serve", name, *dtype])
