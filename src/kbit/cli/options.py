"""Options that several commands share."""

import logging
import sys
from typing import Annotated

import torch
import typer

from kbit._extras import require
from kbit.layouts.header import DTYPES_BY_NAME

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A folder, or a name on the Hub.")]
FORMATS = "nf4, fp4, int8, nf3, mxfp4, nvfp4, fp8, int2 to int4, ternary or binary."
FormatName = Annotated[str, typer.Option("--format", help=FORMATS)]
BlockSize = Annotated[int | None, typer.Option(help="Weights per scale. [default: by format]")]
Nested = Annotated[bool, typer.Option("--nested", help="Store scales in 8 bits.")]
DeviceName = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N. [default: a GPU if any]")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def parse_device(name: str | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    known = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name not in known and f"{name}:0" not in known:
        raise ValueError(f"there is no device {name!r}; choose from {', '.join(known)}")
    return torch.device(name)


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
    if sys.stderr.isatty():
        require("huggingface_hub.utils").enable_progress_bars()
