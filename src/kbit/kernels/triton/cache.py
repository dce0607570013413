"""Triton raises if its cache on disk is read-only or damaged. That should only cost time."""

import atexit
import functools
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import triton


def despite_cache(compiles: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call it, and if the cache fails, again with an empty one for the rest of the process."""
    try:
        return compiles(*args, **kwargs)
    except (OSError, json.JSONDecodeError, UnicodeDecodeError) as error:
        if (usual := triton.knobs.cache.dir) != (spare := _spare_folder()):
            message = f"Triton cannot use its cache in {usual}, so it compiles afresh: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            triton.knobs.cache.dir = spare
    return compiles(*args, **kwargs)


@functools.cache
def _spare_folder() -> str:
    folder, owner = tempfile.mkdtemp(prefix="kbit-triton-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # and not a forked child
            shutil.rmtree(folder, ignore_errors=True)

    return folder
