"""Find the layers whose parameters a model's own code uses, past their `forward`."""

import dis
import functools
import inspect
import re
from collections.abc import Iterator

from torch import nn

_HARMLESS = "device", "is_cuda", "is_meta"
# Code that has one of these knows that a weight's dtype may be that of codes.
_GUARDS = {"int8", "uint8", "_is_quantized", "is_floating_point", "quantization_config"}
_ANY = "*"
# `next(self.part.parameters()).dtype`, as the names that it loads.
_FIRST_DTYPE = re.compile(r" next(?: iter)? self((?: \w+)*?) parameters dtype\b")


def giving_dtypes(module: nn.Module) -> Iterator[nn.Module]:
    """The layers from whose first parameter its code takes a dtype, which must not be of codes."""
    kind: type = type(module)
    for path in _parts_asked_for_dtype(kind):
        part: object = module
        for name in path:
            part = getattr(part, name, None)
        if isinstance(part, nn.Module) and (first := next(part.named_parameters(), None)):
            yield part.get_submodule(first[0].rpartition(".")[0])


@functools.cache
def _parts_asked_for_dtype(kind: type) -> list[list[str]]:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    methods = (inspect.unwrap(getattr(member, "fget", member)) for member in members)
    paths = []
    for code in (method.__code__ for method in methods if inspect.isfunction(method)):
        if {"next", "parameters", "dtype"} <= {*code.co_names}:
            loads = (step for step in dis.get_instructions(code) if "LOAD_" in step.opname)
            names = "".join(f" {step.argval}" for step in loads)
            paths += [path.split() for path in _FIRST_DTYPE.findall(names)]
    return paths


def read_directly(model: nn.Module) -> set[str]:
    """The linear layers whose `weight` is read, which in a layer of bitsandbytes is bytes."""
    giving = {layer for module in model.modules() for layer in giving_dtypes(module)}
    found = {n for n, m in model.named_modules() if m in giving and isinstance(m, nn.Linear)}
    for prefix, module in model.named_modules():
        if getattr(module, "slow_but_exact", None) is False:  # BLOOM reads them only if this is set
            continue
        kind: type = type(module)
        if read := _attributes_read(kind):
            for name, layer in module.named_modules():
                own = name.rpartition(".")[2]
                is_read = own in read or (_ANY in read and name.count(".") <= own.isdigit())
                if name and is_read and isinstance(layer, nn.Linear):
                    found.add(f"{prefix}.{name}".lstrip("."))
    return found


@functools.cache
def _attributes_read(kind: type) -> frozenset[str]:
    """Each `name` in `self.name.weight`, in `forward` and the methods that it calls."""
    found: set[str] = set()
    waiting, seen = ["forward"], set()
    while waiting:
        seen.add(name := waiting.pop())
        method = inspect.unwrap(inspect.getattr_static(kind, name, object))
        if inspect.isfunction(method) and not method.__module__.startswith(("torch.", "kbit.")):
            found.update(_reads([*dis.get_instructions(method)], method.__code__.co_names))
            waiting += set(method.__code__.co_names) - seen
    return frozenset(found)


def _reads(code: list[dis.Instruction], names: tuple[str, ...]) -> Iterator[str]:
    for before, load, after in zip(code, code[1:], code[2:], strict=False):
        if (load.opname, load.argval) != ("LOAD_ATTR", "weight") or after.argval in _HARMLESS:
            continue
        if after.argval == "dtype" and _GUARDS.intersection(names):
            continue
        if before.opname == "LOAD_ATTR":
            yield before.argval
        elif before.argval != "self":  # a local variable or an item, which may be any child
            yield _ANY
