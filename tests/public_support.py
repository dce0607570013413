"""The public interface as text. `python tests/public_support.py` rewrites `public.txt`."""

import dataclasses
import functools
import importlib
import inspect
from pathlib import Path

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
    return lines


if __name__ == "__main__":
    PINNED.write_text("\n".join(describe()) + "\n")
