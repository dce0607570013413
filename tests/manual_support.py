"""The manual's code blocks: finding them, running them, and checking them without running."""

import ast
import importlib
import inspect
import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import typer

import kbit
from kbit import cli

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
_FENCE = re.compile(r"^(<!-- not run: .+ -->\n)? *```(\w*)\n((?s:.*?))^ *```$", re.MULTILINE)
_COMMANDS = typer.main.get_command(cli._app).commands
_TARGETS = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)


class Block(NamedTuple):
    language: str
    code: str
    can_run: bool
    is_quick: bool


def blocks(text):
    """A block may go on from earlier ones, so none is quick once a model was downloaded."""
    has_model = False
    for mark, language, code in _FENCE.findall(text):
        has_model |= not mark and "HuggingFaceTB/" in code
        can_run = not mark and language != "text"
        is_quick = can_run and language == "python" and not has_model
        yield Block(language, textwrap.dedent(code), can_run, is_quick)


def run(chosen):
    """In order and in the working directory, as a reader would."""
    names = {}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for block in chosen:
        if block.language == "python":
            exec(block.code, names)
        else:
            script = block.code.replace(" examples/", f" {shlex.quote(str(ROOT))}/examples/")
            subprocess.run(["bash", "-ec", script], env=os.environ | {"PATH": path}, check=True)


def _resolve(name):
    value = kbit
    for part in name.split(".")[1:]:
        if inspect.ismodule(value) and not hasattr(value, part):
            value = importlib.import_module(f"{value.__name__}.{part}")
        else:
            value = getattr(value, part)
    return value


def python_faults(code):
    """Names that kbit lacks, and calls that do not fit its signatures."""
    for node in ast.walk(ast.parse(code)):
        is_call = isinstance(node, ast.Call)
        name = ast.unparse(node.func if is_call else node)
        if isinstance(node, ast.Call | ast.Attribute) and re.fullmatch(r"kbit(\.\w+)+", name):
            try:
                value = _resolve(name)
                if is_call:
                    keywords = {each.arg: None for each in node.keywords if each.arg}
                    inspect.signature(value).bind_partial(*node.args, **keywords)
            except (AttributeError, ImportError, TypeError):
                yield ast.unparse(node)


def shell_faults(line):
    """Commands, flags and make targets that do not exist."""
    words = shlex.split(line, comments=True)
    if words[:1] == ["make"]:
        yield from (word for word in words[1:] if "=" not in word and word not in _TARGETS)
    elif words[:1] == ["kbit"] and words[1:] and words[1] not in ("COMMAND", "--version"):
        if words[1] not in _COMMANDS:
            yield words[1]
            return
        options = _COMMANDS[words[1]].params
        flags = {"--help", *(flag for each in options for flag in each.opts + each.secondary_opts)}
        yield from (word for word in words[2:] if word[0] == "-" and word not in flags)


def faults(text):
    """In blocks, whether they run or not, and in the code within sentences."""
    for block in blocks(text):
        if block.language == "python":
            yield from python_faults(block.code)
        elif block.language == "sh":
            for line in block.code.splitlines():
                yield from shell_faults(line)
        elif block.language != "text":
            yield f"a block in {block.language!r}"
    for span in re.findall(r"`([^`]+)`", _FENCE.sub("", text)):
        if span.startswith(("kbit ", "make ")):
            yield from shell_faults(span)
        elif name := re.match(r"kbit(\.\w+)+", span):
            yield from python_faults(name[0])
