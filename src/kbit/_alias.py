"""Answer to `import bitsandbytes` with kbit's own modules.

The `.pth` hook runs this file at start-up, by its path, so it imports neither PyTorch nor kbit.
"""

import importlib
import importlib.metadata
import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

NAME, RELEASE = "bitsandbytes", "0.50.2"
VERSION = f"{RELEASE}+kbit"
# Modules of bitsandbytes whose names are elsewhere in kbit.
MOVED = {f".optim.{name}": ".optim" for name in ("adagrad", "adamw", "lars")}
# Those that kbit has only for the alias, beside the top module.
OWN_MODULES = "autograd", "cextension", "cuda_specs", "utils"
_TOP = Path(__file__).with_name("_bitsandbytes") / "__init__.py"
# The probes that libraries cache.
_PROBES = {
    "transformers.utils.import_utils": ("is_bitsandbytes_available",),
    "peft.import_utils": ("is_bnb_available", "is_bnb_4bit_available"),
}


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        metadata = f"Metadata-Version: 2.1\nName: {NAME}\nVersion: {VERSION}\n"
        return {"METADATA": metadata, "top_level.txt": NAME}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class Redirect:
    """An import hook that answers to some modules' names with other modules."""

    def _target(self, name: str) -> str | None:
        raise NotImplementedError

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        loader: Any = self
        own = self._target(name)
        return ModuleSpec(name, loader, loader_state=own, is_package=True) if own else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        """The import statement returns what it finds in `sys.modules` afterwards."""
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


class _Finder(Redirect):
    """It also gives the metadata that libraries check versions by."""

    answers_as = NAME  # marks one, also if it is of the copy of this class that the hook made

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name == NAME:
            return importlib.util.spec_from_file_location(name, _TOP)
        return super().find_spec(name, path, target)

    def _target(self, name: str) -> str | None:
        top, *inner = name.split(".")
        if top != NAME or inner[0] in (*OWN_MODULES, "__main__"):  # Python finds those itself
            return None
        rest = name.removeprefix(NAME)
        own = "kbit" + MOVED.get(rest, rest)
        return own if importlib.util.find_spec(own) else None

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        if (getattr(context, "name", None) or NAME).lower() == NAME:
            yield _Distribution()

    def invalidate_caches(self) -> None:
        """There are none."""


def is_active() -> bool:
    return any(getattr(finder, "answers_as", None) == NAME for finder in sys.meta_path)


def as_bitsandbytes() -> None:
    """Make `import bitsandbytes` give kbit, whether or not that package is installed.

    Programs written for bitsandbytes then run unchanged. Call it before importing the libraries
    that are to use kbit, such as transformers and peft. To reach subprocesses too, set
    `KBIT_AS_BITSANDBYTES=1` instead.

    Raises:
        RuntimeError: The real bitsandbytes has been imported already.
    """
    if is_active():
        return
    if sys.modules.get(NAME) is not None:
        raise RuntimeError(
            "bitsandbytes is imported already, so kbit cannot take its place; call "
            "kbit.as_bitsandbytes() before other imports, or set KBIT_AS_BITSANDBYTES=1"
        )
    sys.modules.pop(NAME, None)
    sys.meta_path.insert(0, _Finder())
    _tell_loaded_libraries()


def follow_environment() -> None:
    if re.fullmatch("1|true|yes|on", os.environ.get("KBIT_AS_BITSANDBYTES", ""), re.IGNORECASE):
        as_bitsandbytes()


def _tell_loaded_libraries() -> None:
    for module, probes in _PROBES.items():
        for probe in probes:
            if clear := getattr(getattr(sys.modules.get(module), probe, None), "cache_clear", None):
                clear()
    if integration := sys.modules.get("transformers.integrations.bitsandbytes"):
        vars(integration)["bnb"] = importlib.import_module(NAME)
    if late := [name for name in ("diffusers", "peft", "trl") if name in sys.modules]:
        warnings.warn(
            f"{' and '.join(late)} looked for bitsandbytes when imported, so some parts may not "
            "find kbit; call kbit.as_bitsandbytes() first",
            RuntimeWarning,
            stacklevel=3,
        )
