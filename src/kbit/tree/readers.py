"""Find the layers whose `weight` a model's own code uses, past their `forward`.

kbit's layers serve such code. In those of bitsandbytes, it would get the packed bytes.
"""

import dis
import functools
import inspect
from collections.abc import Iterator

from torch import nn

_HARMLESS = "device", "is_cuda", "is_meta"
# Code that has one of these knows that a weight's dtype may be that of codes.
_GUARDS = {"int8", "uint8", "_is_quantized", "is_floating_point", "quantization_config"}
_ANY = "*"


def read_directly(model: nn.Module) -> set[str]:
    """The names of such linear layers, by their parents' code."""
    found = set()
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
