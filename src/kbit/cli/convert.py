"""`kbit convert`."""

from typing import Annotated, Any

import typer

from kbit.checkpoint import atomic, compressed_tensors, gguf, hub, vllm
from kbit.checkpoint.description import describe
from kbit.checkpoint.publishing import carry_files
from kbit.checkpoint.writer import write_checkpoint
from kbit.cli import card, options, runtimes, terminal
from kbit.layouts.compressed_tensors.schemes import METHOD
from kbit.layouts.compressed_tensors.writing import Unfit
from kbit.layouts.untrusted import CheckpointError
from kbit.model import load
from kbit.model.quantization import follow_recipe
from kbit.nn import QuantEmbedding
from kbit.ptq.choices import LLAMA_CPP
from kbit.ptq.job import Job
from kbit.tree import dense
from kbit.tree.memory import memory_key

_LOSSLESS = "Every weight keeps its value."


def convert(
    context: typer.Context,
    model: options.Model,
    output: options.OutputOrFile,
    runtime: options.Runtime = None,
    requantize: Annotated[
        bool,
        typer.Option(
            "--requantize", help="Dequantize the weights and quantize them again, which adds error."
        ),
    ] = False,
    format_name: Annotated[
        str | None,
        options.format_option(
            "--format", help="The new format, with --requantize. [default: nf4, or by --for]"
        ),
    ] = None,
    block_size: options.BlockSize = None,
    pre_tokenizer: options.PreTokenizer = None,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    as_json: options.Json = False,
) -> None:
    """Convert a checkpoint for another runtime.

    Every weight keeps its value, unless you give --requantize. Without --for or a .gguf output,
    the result is kbit's usual checkpoint.
    """
    if not requantize and (format_name or block_size):
        raise ValueError("--format and --block-size round the weights again; add --requantize")
    runtime = runtimes.runtime_of(runtime, output)
    target = options.new_output(output, runtime == LLAMA_CPP, pre_tokenizer)
    options.quiet_transformers()
    source = hub.locate(model, revision, subfolder, whole=True)
    network, tokenizer, report = load(source), hub.read_tokenizer(source), None
    if requantize:
        dense.dequantize(network)
        asked: dict[str, Any] = {
            "format": format_name,
            "block_size": block_size,
            "nested": None,
            "bits": None,
        }
        asked |= {"method": "search", "threshold": None, "skip": []}
        recipe, _, layout = runtimes.choose(runtime, network, tokenizer, pre_tokenizer, asked)
        report = follow_recipe(network, recipe, None, Job(), None)
    else:
        layout = _layout_for(runtime, network, tokenizer, pre_tokenizer)
    try:
        if layout == runtimes.GGUF:
            gguf.save(network, target, tokenizer, pre_tokenizer)
        else:
            if layout and runtime == runtimes.TRANSFORMERS:
                compressed_tensors.check_for_transformers(network, {})
            with atomic.replacing_folder(target, outdated=None) as staged:
                write_checkpoint(network, staged, None if source.is_dir() else tokenizer, layout)
                if source.is_dir():
                    carry_files(source, hub.root_of(source, subfolder), staged)
                inherited = card.inherited_card(staged, model, "quantized")
                command = card.command_of(context)
                text = card.with_section(inherited, "Conversion", command, report or _LOSSLESS)
                card.write(staged / card.README, text)
    except ValueError as error:
        if requantize or isinstance(error, CheckpointError):
            raise
        raise ValueError(f"{error}. Or add --requantize, which rounds the weights again") from None

    command_line = runtime and runtimes.serving(runtime, network, target)
    if as_json:
        result = {"model": model, "output": str(target), "layout": layout, "serve": command_line}
        terminal.show_json(result | {"requantized": report})
    else:
        terminal.show(f"{report or _LOSSLESS}\nSaved to {target}")
        if command_line:
            terminal.show(f"Serve it with: {command_line}")


def _layout_for(
    runtime: str | None, model: Any, tokenizer: Any, pre_tokenizer: str | None
) -> str | None:
    if runtime == LLAMA_CPP:
        gguf.check_exportable(model, tokenizer, pre_tokenizer)
        return runtimes.GGUF
    method = (describe(model, model.state_dict()) or {}).get("quant_method")
    if not (runtime and method) or (runtime, method) == (runtimes.TRANSFORMERS, "bitsandbytes"):
        return None
    _decode_tables(model)
    return METHOD


def _decode_tables(model: Any) -> None:
    """compressed-tensors has the embeddings in float, and so a head that is tied to them.

    So is a head that it cannot hold: llama.cpp gives one of Q6_K to files of most types.
    """
    weights = {layer: own for layer in model.modules() if (own := dense.packed_weight(layer))}
    tables = {memory_key(w.codes) for m, w in weights.items() if isinstance(m, QuantEmbedding)}
    if head := weights.get(model.get_output_embeddings()):
        try:
            vllm.runnable_scheme(head, head.shape[-1], model.dtype)
        except Unfit:
            tables.add(memory_key(head.codes))
    dense.decode_layers(model, [m for m, w in weights.items() if memory_key(w.codes) in tables])
