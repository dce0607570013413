"""What a long run has finished, kept beside its output so that `--resume` can go on from there."""

import contextlib
import hashlib
import json
import shutil
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from kbit.checkpoint import atomic, files, gguf

_SETTINGS = "settings.json"
_OF_A_MODEL = ".safetensors", ".json", ".jinja", ".model", ".txt"


def digest(pieces: Iterable[bytes]) -> str:
    total = hashlib.sha256()
    for piece in pieces:
        total.update(piece)
    return total.hexdigest()[:24]


def digest_of_model(source: Path) -> str:
    if gguf.is_gguf(source):
        paths = {source, *(each.file for each in gguf.open_gguf(source).tensors.values())}
    else:
        paths = {path for path in source.iterdir() if path.suffix in _OF_A_MODEL and path.is_file()}

    def pieces() -> Iterable[bytes]:
        for path in sorted(paths):
            with path.open("rb") as file:
                yield from iter(lambda: file.read(2**20), b"")

    return digest(pieces())


class Journal:
    """Runs with other settings have folders of their own, so that none overwrites another's."""

    def __init__(self, output: Path, settings: Mapping[str, str], resume: bool) -> None:
        output, self._settings = output.expanduser().resolve(), json.dumps(settings)
        self._root = output.parent / f".{output.name}.kbit-resume"
        self._folder = self._root / digest([self._settings.encode()])
        self._recalls, self._keeps = resume, True
        earlier = [files.read_json(file) for file in sorted(self._root.glob(f"*/{_SETTINGS}"))]
        if resume and not earlier:
            warnings.warn("there is no run to resume, so this one starts afresh", stacklevel=1)
        elif resume and settings not in earlier:
            changes = [[k for k in settings if own.get(k) != settings[k]] for own in earlier]
            fewest = min(changes, key=len)
            raise ValueError(
                f"the interrupted run differs in {', '.join(fewest)}; repeat its command with "
                "--resume, or leave that out to start afresh"
            )
        elif settings in earlier and not resume:
            warnings.warn("starting afresh; --resume would continue the last run", stacklevel=1)

    def remember(self, name: str, work: Callable[[], Any]) -> Any:
        file = self._folder / f"{digest([name.encode()])}.pt"
        if self._recalls and file.is_file():
            try:
                return torch.load(file, map_location="cpu", weights_only=True)
            except Exception:  # damage shows as any of several errors
                warnings.warn(f"{file} is damaged, so its part is done again", stacklevel=1)
        result = work()
        if self._keeps:
            try:
                self._keep(file, result)
            except (OSError, RuntimeError) as error:  # torch.save raises the latter on a full disk
                warnings.warn(f"this run cannot be resumed from here on: {error}", stacklevel=1)
                self._keeps = False
        return result

    def _keep(self, file: Path, result: Any) -> None:
        if not (self._folder / _SETTINGS).is_file():
            with atomic.replacing_file(self._folder / _SETTINGS) as staged:
                staged.write_text(self._settings, "utf-8")
        with atomic.replacing_file(file) as staged:
            torch.save(result, staged)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            shutil.rmtree(self._root)
