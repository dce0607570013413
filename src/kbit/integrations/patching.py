"""Adapt other libraries to packed layers when they are imported, without importing them.

They know quantized layers only by bitsandbytes' class names, and have no hooks for others. So a few
of their methods are wrapped. Each wrapper leaves a model without kbit's layers to the original.
"""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])
_waiting: list[tuple[str, str, Callable[[Any], None]]] = []


def when_defined(module: str, name: str) -> Callable[[_Function], _Function]:
    """Call the decorated function with what `module` defines as `name`, once it has."""

    def register(action: _Function) -> _Function:
        _waiting.append((module, name, action))
        return action

    return register


def around(module: str, method: str) -> Callable[[_Function], _Function]:
    """Have the decorated function stand in for `Class.method`. It is given the original first."""
    owner, name = method.split(".")

    def register(function: _Function) -> _Function:
        @when_defined(module, owner)
        def wrap(cls: type) -> None:
            if (found := inspect.getattr_static(cls, name, None)) is None:
                return
            original = getattr(found, "__func__", getattr(found, "fget", found))

            @functools.wraps(original)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                return function(original, *args, **kwargs)

            setattr(cls, name, wrapper if found is original else type(found)(wrapper))

        return function

    return register


def _catch_up() -> None:
    for entry in list(_waiting):
        module, name, action = entry
        found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        if found is not None and entry in _waiting:
            _waiting.remove(entry)
            try:
                action(found)
            except ImportError as error:  # of a version that kbit does not know, which must import
                warnings.warn(f"{module} will not know kbit's models: {error}", stacklevel=2)


class _Watcher:
    """Lets modules be imported as usual, and catches up after each of those that matter."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if all(name != module for module, *_ in _waiting):
            _catch_up()  # on one that was half way through its own import when kbit's began
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        specs = (each.find_spec(name, path, target) for each in others)
        spec: Any = next(filter(None, specs), None)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_catch_up(module: ModuleType) -> None:
            execute(module)
            _catch_up()

        spec.loader.exec_module = execute_and_catch_up
        found: ModuleSpec = spec
        return found


def adapt_libraries() -> None:
    sys.meta_path.insert(0, _Watcher())
    _catch_up()
