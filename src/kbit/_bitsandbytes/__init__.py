"""The top module that `import bitsandbytes` gives under the alias.

It has the version that kbit stands in for, and otherwise kbit's own names. The modules beside it
are those that only bitsandbytes has. They too are loaded under that name, never under kbit's.
"""

import importlib
from typing import Any

import kbit
from kbit import _alias
from kbit.nn import modules as modules
from kbit.optim import adam as adam

__version__ = _alias.RELEASE
__all__ = [*kbit.__all__]


def __getattr__(name: str) -> Any:
    if name in _alias.OWN_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    return getattr(kbit, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_alias.OWN_MODULES})


for _name in _alias.MOVED:  # so that they are attributes of their packages
    importlib.import_module(_alias.NAME + _name)
