"""Write a file or a folder so that an interruption leaves what was there."""

import ctypes
import errno
import os
import re
import secrets
import shutil
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_STAGING_PREFIX = ".kbit-"


@contextmanager
def replacing_file(target: Path) -> Iterator[Path]:
    """Yield a path to write to, which then becomes `target`."""
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with _workspace(target.parent) as staged:
        yield staged / target.name
        _flush(staged)
        try:
            os.replace(staged / target.name, target)
        except PermissionError:
            if not target.is_file():
                raise
            # Windows cannot replace a file that is mapped, but can move it.
            _move_files(staged, target.parent, {target.name}, {target.name})


@contextmanager
def replacing_folder(target: Path, outdated: re.Pattern[str] | None) -> Iterator[Path]:
    """Yield an empty folder, whose files then appear in `target` together.

    Other files in `target` are kept, unless their names match `outdated`. Without that, `target`
    must still be empty by then, so that of two writers only one succeeds.
    """
    target = target.resolve()
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{target} is a file, not a folder")
    target.parent.mkdir(parents=True, exist_ok=True)
    swappable = not target.exists() or _can_swap(target)
    with _workspace(target.parent if swappable else target) as staged:
        yield staged
        _flush(staged)
        if outdated is None:
            _claim(staged, target, swappable)
            return
        if not target.exists():
            os.rename(staged, target)
            return
        written = set(os.listdir(staged))
        old = {name for name in os.listdir(target) if name in written or outdated.fullmatch(name)}
        if not (swappable and _swap(staged, target, old)):
            _move_files(staged, target, written, old)


def _claim(staged: Path, target: Path, swappable: bool) -> None:
    taken = FileExistsError(f"the output folder {target} is no longer empty")
    if swappable:
        try:
            if target.exists():
                shutil.copymode(target, staged)
                target.rmdir()
            return os.rename(staged, target)
        except PermissionError:  # Windows cannot remove a folder that a program has open
            if not target.is_dir():
                raise
        except OSError as error:
            raise taken if error.errno in (errno.ENOTEMPTY, errno.EEXIST) else error from None
    if set(os.listdir(target)) - {staged.parent.name}:
        raise taken
    return _move_files(staged, target, set(os.listdir(staged)), set())


def check_new_folder(target: Path) -> None:
    """Raise unless `target` is empty or absent, and can be written."""
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{target} is a file, not a folder")
    if target.exists() and any(target.iterdir()):
        raise FileExistsError(f"the output folder {target} is not empty")
    nearest = next(path for path in (target, *target.absolute().parents) if path.exists())
    try:
        with _workspace(nearest):
            pass
    except OSError as error:
        raise OSError(f"cannot write to {target}: {error.strerror}") from None


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """By default, SIGTERM ends the process with no chance to clean up."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def _workspace(parent: Path) -> Iterator[Path]:
    with _exiting_on_sigterm():
        hidden = _hidden_folder(parent)
        try:
            staged = hidden / "new"  # unlike its parent, made with the user's usual permissions
            staged.mkdir()
            yield staged
        finally:
            _remove(hidden)


def _hidden_folder(parent: Path, kind: str = "") -> Path:
    """On Windows, files would keep the private access rights of a `tempfile` folder for good."""
    folder = parent / f"{_STAGING_PREFIX}{kind}{secrets.token_hex(4)}"
    folder.mkdir(0o777 if sys.platform == "win32" else 0o700)
    return folder


def _remove(folder: Path) -> None:
    """Windows cannot delete a file that is open or mapped, which is no reason to fail."""
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        warnings.warn(f"{folder} is not needed, but could not be deleted yet", stacklevel=1)


def _flush(folder: Path) -> None:
    """Get the data to the disk before any rename, and undo safetensors' private permissions."""
    for path in folder.rglob("*"):
        if path.is_file():
            path.chmod(folder.stat().st_mode & 0o666)
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def _can_swap(folder: Path) -> bool:
    """Whether `folder` is a flat one that nothing depends on staying the same directory."""
    return (
        not os.path.ismount(folder)
        and folder != Path.cwd()
        and os.access(folder, os.W_OK)
        and os.access(folder.parent, os.W_OK)
        and not any(path.is_dir() for path in folder.iterdir())
    )


def _swap(staged: Path, target: Path, old: set[str]) -> bool:
    """Exchange the two folders in one step, which Linux can do on local file systems."""
    if sys.platform != "linux":
        return False
    at_cwd, exchange = -100, 2
    try:
        for name in set(os.listdir(target)) - old:
            os.link(target / name, staged / name, follow_symlinks=False)
        shutil.copymode(target, staged)
        renameat2 = ctypes.CDLL(None).renameat2
    except (OSError, AttributeError, NotImplementedError):
        return False
    return bool(renameat2(at_cwd, bytes(staged), at_cwd, bytes(target), exchange) == 0)


def _move_files(staged: Path, target: Path, written: set[str], old: set[str]) -> None:
    """Move the old files aside and then the new ones in, so that the two are never mixed.

    An exception undoes it. A kill within these few renames leaves the old files in a hidden folder.
    """
    aside = _hidden_folder(target, "old-")
    moves = [(target / name, aside / name) for name in sorted(old)]
    moves += [(staged / name, target / name) for name in sorted(written)]
    started = []
    try:
        for source, destination in moves:
            started.append((source, destination))
            os.replace(source, destination)
    except BaseException:
        for source, destination in reversed(started):
            if not os.path.lexists(source):
                os.rename(destination, source)
        aside.rmdir()
        raise
    _remove(aside)
