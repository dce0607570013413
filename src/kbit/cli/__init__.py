"""The `kbit` command."""

import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, NoReturn

import torch
import typer

from kbit._version import __version__
from kbit.cli.bench import bench
from kbit.cli.chat import chat
from kbit.cli.convert import convert
from kbit.cli.doctor import doctor
from kbit.cli.evaluate import evaluate
from kbit.cli.generate import generate
from kbit.cli.inspect import inspect
from kbit.cli.merge import merge
from kbit.cli.quantize import quantize
from kbit.cli.terminal import escape_what_cannot_be_encoded, printable
from kbit.kernels.interface import BackendUnavailableError

__all__ = ["main"]

_EXPECTED = (ValueError, OSError, ImportError, BackendUnavailableError, torch.OutOfMemoryError)

_app = typer.Typer(
    help="Quantize models to fewer bits, and evaluate, convert and run them.\n\n"
    "To begin: kbit quantize MODEL --output DIR. For a command's options: kbit COMMAND --help.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (quantize, convert, merge, evaluate, generate, chat, inspect, bench, doctor):
    _app.command("eval" if _command is evaluate else None)(_command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"kbit {__version__}")
        raise typer.Exit


@_app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command line. An expected failure is one line on standard error."""
    arguments = sys.argv[1:] if arguments is None else arguments
    escape_what_cannot_be_encoded()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _say("warning", str(message))
            status = _app(list(arguments) or ["--help"], prog_name="kbit", standalone_mode=False)
        sys.exit(status or 0)
    except _EXPECTED as error:
        message, status = str(error), 1
    except Exception as error:
        # A usage error. Its class is click's or typer's own, depending on typer's version.
        if not hasattr(error, "format_message"):
            raise
        message, status = error.format_message(), 2
    _say("error", message)
    sys.exit(status)


def _say(kind: str, message: str) -> None:
    print(f"kbit: {kind}:", printable(" ".join(message.split())), file=sys.stderr)
