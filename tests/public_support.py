"""The public interface as text. `python tests/public_support.py` rewrites `public.txt`.

With a file as argument it writes a release's `promises`, which are never written again.
"""

import ast
import dataclasses
import functools
import importlib
import inspect
import re
import sys
from pathlib import Path

import torch
import typer
from optim_support import NAMES, start
from support import LAYER_FORMATS

import kbit
from kbit import cli

PINNED = Path(__file__).with_name("public.txt")
MODULES = ["", ".functional", ".model", ".nn", ".nn.parametrize", ".optim", ".qat"]


def _signature(function):
    """Without annotations, whose spelling depends on the version of Python."""
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty, default=_default(parameter.default))
        for parameter in signature.parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    return str(signature.replace(parameters=parameters, return_annotation=signature.empty))


def _default(value):
    """An object's repr may hold its address."""
    is_plain = value is inspect.Parameter.empty or " at 0x" not in repr(value)
    return value if is_plain else getattr(value, "__name__", type(value).__name__)


def _members(name, kind):
    """Those that kbit defines, and not the ones that come from PyTorch."""
    own = [base for base in kind.__mro__ if base.__module__.partition(".")[0] == "kbit"]
    built_by = [m for m in ("__new__", "__init__") if any(m in vars(base) for base in own)]
    yield name + (_signature(getattr(kind, built_by[0])) if built_by else "")
    fields = (
        [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    members = {member for base in own for member in vars(base)} | {*fields}
    foreign = {member for base in kind.__mro__ if base not in own for member in vars(base)}
    for member in sorted(members - (foreign - {"forward"})):
        if not member.startswith("_"):
            value = getattr(kind, member, None)
            yield f"{name}.{member}{_signature(value) if inspect.isroutine(value) else ''}"


@functools.cache
def describe():
    lines = []
    for path in MODULES:
        module = importlib.import_module(f"kbit{path}")
        for short in sorted([*module.__all__, *(() if path else ["KbitConfig"])]):
            name, value = f"kbit{path}.{short}", getattr(module, short)
            if inspect.isclass(value):
                lines += _members(name, value)
            else:
                lines.append(name + (_signature(value) if callable(value) else ""))
    return [*lines, *_commands()]


def _commands():
    for name, command in sorted(typer.main.get_command(cli._app).commands.items()):
        declared = inspect.signature(inspect.unwrap(command.callback)).parameters
        for position, option in enumerate(command.params):
            default = declared[option.name].default
            default = "required" if default is inspect.Parameter.empty else repr(default)
            for flag in option.opts + option.secondary_opts:
                yield f"kbit {name} {flag if flag[0] == '-' else position}: {default}"


def _arguments(line):
    """A line for each, so that a further optional one leaves the others as they were."""
    name, is_call, rest = line.partition("(")
    if not is_call or " " in name:
        return [line]
    pattern = r"<[^>]*>|\btorch\.\w+"  # reprs that are no expressions
    found = ast.parse(f"def f({re.sub(pattern, lambda m: repr(m[0]), rest)}: ...").body[0].args
    given = [*found.posonlyargs, *found.args]
    defaults = [None] * (len(given) - len(found.defaults)) + found.defaults
    places = [*zip(range(len(given)), given, defaults, strict=True)]
    places += [("keyword", *pair) for pair in zip(found.kwonlyargs, found.kw_defaults, strict=True)]
    return [name] + [
        f"{name} {place} {each.arg}" + (f"={ast.unparse(default)}" if default else ", required")
        for place, each, default in places
    ]


def _implied():
    """Defaults that no signature shows, and the operators that exported programs call."""
    for name in NAMES:
        options = {"momentum": 0.9} if name.startswith(("SGD", "LARS", "PytorchLARS")) else {}
        optimizer = getattr(kbit.optim, name)(start(), lr=1, **options)
        yield from (f"kbit.optim.{name}.defaults {k}={v!r}" for k, v in optimizer.defaults.items())
    for format in *LAYER_FORMATS, kbit.Format("dynamic8"):
        yield f"Format {format}: {format.bits} bits, {format.bits_per_weight:.4f} in all"
    yield from (f"KbitConfig {k}={v!r}" for k, v in kbit.KbitConfig().to_dict().items())
    for name in "quantize", "dequantize", "encode", "linear", "linear_forward", "embedding":
        yield str(getattr(torch.ops.kbit, name).default._schema)
    for name in "quantize_rows", "int8_matmul", "scaled_int8_matmul":
        yield str(getattr(torch.ops.kbit, name).default._schema)


def promises():
    return [*(each for line in describe() for each in _arguments(line)), *_implied()]


if __name__ == "__main__":
    file, lines = (Path(sys.argv[1]), promises()) if sys.argv[1:] else (PINNED, describe())
    file.write_text("\n".join(lines) + "\n")
