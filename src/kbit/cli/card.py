"""The model card of a folder that a command writes: the source's own, and what was done to it."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

import typer

from kbit._extras import require
from kbit._version import __version__
from kbit.cli.terminal import printable
from kbit.ptq.text import decode

README = "README.md"
_NOT_OF_THE_RECIPE = "model", "output", "no_eval", "plot_file", "device", "as_json", "resume"


def public_name(source: object) -> str:
    """A name on the Hub as it is, and of a path only the end, since the rest is private."""
    path = Path(str(source)).expanduser()
    return path.resolve().name if path.exists() else str(source)


def command_of(context: typer.Context) -> list[object]:
    """The options that make the result what it is, without the paths of this machine."""
    words: list[object] = ["kbit", context.info_name, public_name(context.params["model"])]
    for option in context.command.params:
        value = context.params[option.name or ""]
        if option.name in _NOT_OF_THE_RECIPE or value is None or value is False:
            continue
        for each in value if isinstance(value, list | tuple) else [value]:
            is_path = option.name in ("calibration", "text", "inputs")
            shown = public_name(each) if is_path else each
            words += [option.opts[0]] if each is True else [option.opts[0], shown]
    return [*words, "--output", Path(context.params["output"]).expanduser().resolve().name]


def inherited_card(folder: Path, base: str, relation: str) -> str:
    """The card in `folder`, if any. If `base` is on the Hub, the metadata say how this relates."""
    file = folder / README
    text = decode(file.read_bytes(), file) if file.is_file() else ""
    chosen, base = base, base.partition(":")[0]  # a GGUF file may be chosen after a colon
    if any(Path(each).expanduser().exists() for each in (chosen, base)):
        return text
    try:
        card = require("huggingface_hub").ModelCard(
            text or "---\n{}\n---\n", ignore_metadata_errors=True
        )
    except (ValueError, require("yaml").YAMLError):  # its author's, and best left as it is
        return text
    card.data.base_model, card.data.base_model_relation = base, relation
    card.data.eval_results = None  # they are the original's
    return str(card)


def with_section(
    card: str,
    title: str,
    command: Sequence[object],
    report: object,
    rows: Sequence[Sequence[str]] = (),
    sample: str | None = None,
) -> str:
    parts = [card.rstrip("\n")] if card.strip() else []
    parts += [f"## {title}", f"This folder was made with kbit {__version__}, by this command:"]
    parts += [_fenced(shlex.join(map(str, command)), "sh"), _fenced(str(report))]
    if rows:
        header, *body = rows
        parts.append(
            "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))
        )
    if sample:
        parts += ["It was compared with the original on:", _fenced(sample)]
    loading = "after `import kbit` with `from_pretrained` or a pipeline"
    if (index := [*command, "--for"].index("--for")) < len(command):
        loading = f"with {command[index + 1]}"
    loading = f"Open it with `kbit.load`, or {loading}."
    return "\n\n".join([*parts, loading]) + "\n"


def write(file: Path, text: str) -> None:
    """Line ends stay as they are: Windows would double the returns of an inherited card."""
    file.write_bytes(text.encode())


def _fenced(text: str, language: str = "text") -> str:
    """Whatever a user has named a file or a layer stays text."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}{language}\n{printable(text)}\n{fence}"
