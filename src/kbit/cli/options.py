"""Options that several commands share."""

import functools
import logging
import os
import re
import sys
from pathlib import Path
from typing import Annotated

import torch
import typer

from kbit._extras import require
from kbit.checkpoint import atomic
from kbit.layouts.header import DTYPES_BY_NAME

# llama.cpp spells its types in capitals.
format_option = functools.partial(typer.Option, callback=lambda name: name and name.lower())
SOURCES = "a folder, a GGUF file, or a name on the Hugging Face Hub."
Model = Annotated[str, typer.Argument(metavar="MODEL", help=f"The model: {SOURCES}")]
FORMATS = (
    "How weights are stored: nf4, fp4, int8, nf3, mxfp4, nvfp4, fp8, int2 to int6, ternary, "
    "binary, or a GGUF type or mix, such as q8_0 or q4_k_m."
)
FormatName = Annotated[str, format_option("--format", help=FORMATS)]
BlockSize = Annotated[
    int | None,
    typer.Option(help="The group size: how many weights share a scale. [default: by format]"),
]
Nested = Annotated[
    bool, typer.Option("--nested", help="Double quantization: store the scales in 8 bits.")
]
Output = Annotated[
    Path, typer.Option("--output", "-o", help="Where to save: a new or empty folder.")
]
OutputOrFile = Annotated[
    Path,
    typer.Option(
        "--output", "-o", help="Where to save: a new or empty folder, or a new .gguf file."
    ),
]
Runtime = Annotated[
    str | None,
    typer.Option(
        "--for",
        metavar="RUNTIME",
        help="What will run the result: vllm, llama.cpp or transformers. "
        "The format and the file layout are chosen to suit it.",
    ),
]
PreTokenizer = Annotated[
    str | None,
    typer.Option(
        help="For GGUF: llama.cpp's name for how the tokenizer splits text, such as llama-bpe. "
        "[default: detected]"
    ),
]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of MODEL on the Hub.")]
Subfolder = Annotated[
    str | None, typer.Option(help="The folder within MODEL that has the weights, such as unet.")
]
DEVICES = "Where to compute: cpu, cuda, cuda:N, mps or xpu."
DeviceName = Annotated[
    str | None,
    typer.Option(help=f"{DEVICES} [default: cuda if available]"),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Text = Annotated[
    Path | None,
    typer.Option(
        help="The text to evaluate on: a file, a folder or a dataset on the Hub. "
        "[default: a built-in text]"
    ),
]
Inputs = Annotated[
    Path | None,
    typer.Option(
        help="If the model does not generate text: a file or folder of images, recordings or "
        "texts to evaluate on. [default: a built-in sample]"
    ),
]


def parse_size(text: str) -> float:
    """In bytes."""
    if not (found := re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([kmgt])(i?)b?", text.strip().lower())):
        raise ValueError(f"--size takes a number and a unit, as in 4GB or 700MiB, not {text!r}")
    return float(found[1]) * float(1024 if found[3] else 1000) ** " kmgt".index(found[2])


def parse_device(name: str | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    counts = {"cuda": torch.cuda.device_count(), "xpu": torch.xpu.device_count()}
    counts["mps"] = int(torch.backends.mps.is_available())
    known = [
        "cpu",
        *(f"{kind}:{index}" for kind, count in counts.items() for index in range(count)),
    ]
    if name not in known and f"{name}:0" not in known:
        raise ValueError(f"there is no device {name!r}; choose from {', '.join(known)}")
    return torch.device(name)


def new_folder(output: Path) -> Path:
    if output.suffix == ".safetensors":
        raise ValueError("--output names a folder, not a .safetensors file")
    atomic.check_new_folder(folder := output.expanduser())
    return folder


def new_output(output: Path, is_gguf: bool, pre_tokenizer: str | None) -> Path:
    """GGUF is one file. In a folder, it gets the folder's name."""
    if pre_tokenizer is not None and not is_gguf:
        raise ValueError("--pre-tokenizer is only for GGUF")
    if is_gguf and output.suffix.lower() == ".gguf":
        if (file := output.expanduser()).exists():
            raise FileExistsError(f"{output} exists already")
        return new_folder(file)  # for the checks that it can be written
    folder = new_folder(output)
    return folder / f"{folder.resolve().name}.gguf" if is_gguf else folder


def parse_dtype(name: str) -> torch.dtype:
    if name not in DTYPES_BY_NAME:
        raise ValueError(f"unknown dtype {name!r}; choose from {', '.join(DTYPES_BY_NAME)}")
    return DTYPES_BY_NAME[name]


def quiet_transformers() -> None:
    """Its reports and bars would bury ours. A download still shows its progress on a terminal."""
    transformers = require("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    # datasets logs an error and then raises it. Its level is set when it is imported.
    os.environ.setdefault("DATASETS_VERBOSITY", "critical")
    if sys.stderr.isatty():
        require("huggingface_hub.utils").enable_progress_bars()
