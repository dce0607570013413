"""`kbit merge`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from kbit._extras import require
from kbit.checkpoint import atomic, files, gguf, hub
from kbit.checkpoint.publishing import carry_files
from kbit.checkpoint.writer import save_pretrained
from kbit.cli import card, options, terminal
from kbit.integrations.lora import merge_lora
from kbit.layouts.untrusted import CheckpointError
from kbit.model import load

_SETTINGS, _WEIGHTS = files.ADAPTER_CONFIG, "adapter_model.safetensors"


def merge(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="[MODEL] ADAPTER",
            help="The base model and its peft adapter, as paths or names on the Hugging Face Hub. "
            "Without MODEL, the one in the adapter's configuration is used.",
        ),
    ],
    output: options.OutputOrFile,
    requantize: Annotated[
        bool,
        typer.Option(
            "--requantize", help="Keep the result quantized. By default it is in floating point."
        ),
    ] = False,
    original: Annotated[
        str | None,
        typer.Option(
            help="The unquantized model that MODEL was made from. The adapter is then merged into "
            "its weights, which is more accurate with --requantize."
        ),
    ] = None,
    pre_tokenizer: options.PreTokenizer = None,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    device: Annotated[str | None, typer.Option(help=options.DEVICES)] = "cpu",
    as_json: options.Json = False,
) -> None:
    """Merge a LoRA adapter into its base model, and save the result."""
    if len(sources) > 2:
        raise ValueError(f"expected a model and an adapter, not {len(sources)} names")
    target, as_gguf = options.parse_device(device), output.suffix.lower() == ".gguf"
    destination = options.new_output(output, as_gguf, pre_tokenizer)
    options.quiet_transformers()
    peft, adapter = require("peft"), hub.locate(sources[-1])
    for name in _SETTINGS, _WEIGHTS:  # without its safetensors, peft would unpickle a file
        if not (adapter / name).is_file():
            raise CheckpointError(f"{sources[-1]} has no {name}, so kbit cannot read the adapter")
    named = files.read_json(adapter / _SETTINGS).get("base_model_name_or_path")
    model = sources[0] if len(sources) == 2 else named
    if not isinstance(model, str) or not model:
        raise ValueError(f"{sources[-1]} does not name its model; give that first")
    source = hub.locate(model, revision, subfolder, whole=True)
    base_name = model if Path(model).expanduser().exists() else model.rsplit(":", 1)[0]
    if base_name != model and Path(base_name).expanduser().exists():
        model = str(source)  # so that the card has the chosen file's name, and not a private path
    # Training may have changed the chat template. A folder's own tokenizer is carried as it is.
    tokenizer = hub.read_tokenizer(adapter)
    if tokenizer is None and (as_gguf or gguf.is_gguf(source)):
        tokenizer = hub.read_tokenizer(source)
    try:
        base = load(source, device=target)
        if as_gguf:
            check = gguf.check_types if requantize else gguf.check_exportable
            check(base, tokenizer, pre_tokenizer)
        adapted = peft.PeftModel.from_pretrained(base, adapter, torch_device=str(target))
        _check_all_used(adapted, adapter)
        merged, report = merge_lora(adapted, requantize=requantize, original=original)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"{sources[-1]} cannot be merged into {model}: {error}") from None

    command = ["kbit", "merge", *map(card.public_name, (model, sources[-1]))]
    command += ["--requantize"] if requantize else []
    command += ["--original", card.public_name(original)] if original else []
    command += ["--output", destination.resolve().name]
    if as_gguf:
        gguf.save(merged, destination, tokenizer, pre_tokenizer)
    else:
        with atomic.replacing_folder(destination, outdated=None) as staged, files.as_os_error():
            save_pretrained(merged, merged.state_dict(), staged, max_shard_size=files.SHARD_BYTES)
            if tokenizer is not None:
                tokenizer.save_pretrained(staged)
            if source.is_dir():
                carry_files(source, hub.root_of(source, subfolder), staged)
            inherited = card.inherited_card(staged, base_name, "finetune")
            text = card.with_section(inherited, "Merged adapter", command, report)
            card.write(staged / card.README, text)
    if as_json:
        places = {"model": model, "adapter": sources[-1], "output": str(output)}
        terminal.show_json(places | vars(report))
    else:
        terminal.show(f"{report}\nSaved to {output}")


def _check_all_used(model: Any, adapter: Path) -> None:
    """peft drops what it has no place for, such as another task's head, and only warns of gaps."""
    own = require("peft").get_peft_model_state_dict(model, save_embedding_layers=False).keys()
    stored = files.read_tensors(adapter / _WEIGHTS).keys()
    for key in sorted(own ^ stored):
        if key in own or ("base_layer" not in key and key not in model.state_dict()):
            raise TypeError(f"{key} is not in the {'adapter' if key in own else 'model'}")
