"""The API reference is built from docstrings, so all that is public must have a complete one.

A linter cannot check this: it goes by modules, and ours hold public and internal names alike.
"""

import importlib
import inspect
import pkgutil
import re

import pytest
from public_support import MODULES, describe


def _public():
    found = {}
    for name in (line.partition("(")[0] for line in describe() if line.startswith("kbit.")):
        *owner, member = name.split(".")
        # A dataclass's field is described by its class, and may be no attribute of that.
        value = getattr(pkgutil.resolve_name(".".join(owner)), member, None)
        if callable(value) or isinstance(value, property):
            value = getattr(value, "__func__", value)
            if not getattr(getattr(value, "fget", None), "__closure__", None):  # generated aliases
                found.setdefault(value, name)
    return {name: value for value, name in found.items()}


PUBLIC = _public()


def _parameters(value):
    if inspect.isclass(value):
        own = [base for base in value.__mro__ if base.__module__.startswith("kbit")] or [value]
        builders = (m for m in ("__new__", "__init__") if any(m in vars(base) for base in own))
        value = next((getattr(value, builder) for builder in builders), None)
    if not inspect.isfunction(value):
        return set()
    return {*inspect.signature(value).parameters} - {"self", "cls"}


def _listed(doc, title):
    section = re.search(rf"^{title}:\n((?: .*\n?)+)", doc, re.MULTILINE)
    return {*re.findall(r"^    \**(\w+):", section[1], re.MULTILINE)} if section else set()


def _referred_to(name, prose):
    """What the first line names, or a sentence about arguments."""
    summary, _, rest = prose.partition("\n")
    sentences = [summary, *(each for each in re.split(r"\.\s", rest) if "arguments" in each)]
    owner = name.rpartition(".")[0]
    for target in re.findall(r"`([\w.]+)`", " ".join(sentences)):
        for prefix in f"{owner}.", f"{owner.rpartition('.')[0]}.", "", "torch.":
            try:
                value = pkgutil.resolve_name(prefix + target)
            except (AttributeError, ImportError, ValueError):
                continue
            if value is not PUBLIC.get(name):
                yield value
            break


def _faults(name, value):
    if not (doc := inspect.cleandoc(value.__doc__ or "")):
        return ["no docstring"]
    prose, parameters = re.split(r"\n\w+:\n", doc)[0], _parameters(value)
    listed = _listed(doc, "Args")
    known = listed | _listed(doc, "Attributes") | {*re.findall(r"`(\w+)`", prose)}
    known = known.union(*map(_parameters, _referred_to(name, prose)))
    faults = [f"{each} is not described" for each in sorted(parameters - known)]
    faults += [f"{each} is no argument" for each in sorted(listed - parameters)]
    if inspect.isfunction(value) and "\n" in doc and "\nReturns:\n" not in doc:
        is_block = inspect.isgeneratorfunction(inspect.unwrap(value))
        if inspect.signature(value).return_annotation is not None and not is_block:
            faults.append("the result is not described")
    return faults


def test_all_that_is_public_is_documented():
    assert {"kbit.quantize", "kbit.Format.bits", "kbit.nn.QuantLinear.from_linear"} <= PUBLIC.keys()
    assert not {name: found for name, value in PUBLIC.items() if (found := _faults(name, value))}


@pytest.mark.parametrize("path", MODULES)
def test_each_package_is_documented(path):
    assert importlib.import_module(f"kbit{path}").__doc__


def test_gaps_are_found():
    def function(tensor, added) -> int:
        """`kbit.quantize_tensor`, and more.

        Args:
            removed: It is gone.
        """

    expected = ["added is not described", "removed is no argument", "the result is not described"]
    assert _faults("kbit.function", function) == expected
    assert _faults("kbit.function", lambda: 0) == ["no docstring"]
