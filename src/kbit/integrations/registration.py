"""Make kbit's checkpoints known to transformers, without importing it."""

import importlib
import importlib.util
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_REGISTRY = "transformers.quantizers.auto"


def _register() -> None:
    try:
        importlib.import_module("kbit.checkpoint.quantizer")
    except ImportError as error:  # of a version that kbit does not know, which must still import
        warnings.warn(f"transformers will not open kbit's checkpoints: {error}", stacklevel=2)


class _Watcher:
    """Lets the registry be imported as usual, and then registers. It does so once."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != _REGISTRY:
            return None
        # In a copy of the list, since the import system is going through it.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        spec: Any = importlib.util.find_spec(name)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _REGISTRY:
                _register()

        spec.loader.exec_module = execute_and_register
        found: ModuleSpec = spec
        return found


def register_when_imported() -> None:
    if _REGISTRY in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _Watcher())
