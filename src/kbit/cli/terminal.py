"""Output. Results go to standard output and progress to standard error."""

import dataclasses
import datetime
import io
import json
import math
import shlex
import subprocess
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    Task,
    TextColumn,
    TimeElapsedColumn,
)
from rich.table import Table
from rich.text import Text

from kbit.formats import Format
from kbit.layouts import untrusted


def printable(text: str) -> str:
    """Checkpoints and models can supply any text, which must not drive the terminal."""
    return untrusted.printable(text, keep="\n\t")


def escape_what_cannot_be_encoded() -> None:
    """A model may write any character, and redirected output on Windows has an 8-bit encoding."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.encoding.lower().startswith(
        "utf"
    ):
        sys.stdout.reconfigure(errors="backslashreplace")


def for_shell(words: Sequence[str]) -> str:
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def show(text: str = "") -> None:
    print(printable(text), flush=True)


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]], numeric: bool = True) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(
            Text(title), justify="right" if numeric and index else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(untrusted.printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 160).print(table)


def show_json(result: Any) -> None:
    print(json.dumps(_finite(result), indent=2))


def _finite(value: Any) -> Any:
    """As plain containers. JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Format):
        return {"name": value.name, "block_size": value.block_size, "nested": value.nested}
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class _TimeLeft(ProgressColumn):
    def render(self, task: Task) -> Text:
        seconds = None if task.finished else task.time_remaining
        return Text("" if seconds is None else f"{datetime.timedelta(seconds=int(seconds))} left")


def progress_bars() -> Progress:
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()
    # Redrawing takes the interpreter's lock, so it is kept rare while speed is measured.
    return Progress(
        *columns,
        TimeElapsedColumn(),
        _TimeLeft(),
        speed_estimate_period=math.inf,  # a block of a large model takes minutes
        console=Console(stderr=True),
        refresh_per_second=2,
        redirect_stdout=False,
    )
