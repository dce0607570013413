"""What Windows and macOS lack or forbid, simulated."""

import ctypes
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest
import torch
from support import assert_equal, run_python
from torch import nn

import kbit
from kbit.checkpoint import atomic, files, hub, pages
from kbit.cli import card, main, terminal
from kbit.formats import codebooks
from kbit.kernels.cpu import library
from kbit.ptq.text import read_text
from kbit.tree import heap

WEIGHTS = "model.safetensors"


def pretend(platform, monkeypatch):
    """Only kbit is told, since other packages would import that system's modules."""
    told = SimpleNamespace(**vars(sys) | {"platform": platform})
    for module in atomic, heap, pages, terminal, library:
        monkeypatch.setattr(module, "sys", told)

    def load(name, original=ctypes.CDLL):
        if name is None:
            raise TypeError("there is no C library by that name")
        return original(name)

    monkeypatch.setattr(ctypes, "CDLL", load)


class Windows:
    """A mapped file can be moved, but not deleted or replaced. An open one cannot even be moved."""

    def __init__(self, monkeypatch):
        pretend("win32", monkeypatch)
        monkeypatch.delattr(os, "register_at_fork", raising=False)
        self._mapped, self._open = set(), set()
        for name in "rename", "replace", "unlink", "rmdir":
            monkeypatch.setattr(os, name, self._limited(name, getattr(os, name)))

    def map(self, path):
        self._mapped.add(path.stat().st_ino)

    def open(self, path):
        self._open.add(path.stat().st_ino)

    def _limited(self, name, original):
        def call(*paths, **at):
            lost = paths[-1]
            if name == "rename" and os.path.lexists(lost):
                raise FileExistsError(17, "Cannot create a file when that file already exists")
            is_held = self._is_in(self._open, paths[0], at)
            is_held |= self._is_in(self._open | self._mapped, lost, at)
            if is_held or (name == "replace" and os.path.isdir(lost)):
                raise PermissionError(13, "Access is denied", os.fspath(paths[0]))
            return original(*paths, **at)

        return call

    def _is_in(self, inodes, path, at):
        return os.access(path, os.F_OK, **at) and os.stat(path, **at).st_ino in inodes


@pytest.fixture
def windows(monkeypatch):
    return Windows(monkeypatch)


def new_model():
    model = nn.Sequential(nn.Linear(64, 8))
    kbit.quantize(model)
    return model


def assert_holds(path, model):
    assert_equal(kbit.load(path, new_model()).state_dict(), model.state_dict())


@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_a_folder_is_saved_over_without_the_calls_of_linux(tmp_path, monkeypatch, platform):
    Windows(monkeypatch) if platform == "win32" else pretend(platform, monkeypatch)
    folder = tmp_path / "model"
    kbit.save(new_model(), folder)
    (folder / "notes.txt").write_text("mine")
    kbit.save(model := new_model(), folder)
    assert_holds(folder, model)
    assert {path.name for path in tmp_path.rglob("*")} == {"model", WEIGHTS, "notes.txt"}


@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_pages_are_left_to_the_system(tmp_path, monkeypatch, platform):
    files.write_tensors(stored := {"weight": torch.randn(2**15)}, tmp_path / WEIGHTS)
    pretend(platform, monkeypatch)
    heap.trim_heap()
    assert_equal(files.private_copies(files.read_tensors(tmp_path)), stored)


@pytest.mark.parametrize("name", ["", WEIGHTS])
def test_a_mapped_file_is_moved_aside(tmp_path, windows, name):
    kbit.save(old := new_model(), tmp_path / name)
    windows.map(tmp_path / WEIGHTS)
    with pytest.warns(UserWarning, match=r"\.kbit-old-\w+ is not needed"):
        kbit.save(model := new_model(), tmp_path / name)
    assert_holds(tmp_path / name, model)
    assert_holds(*tmp_path.glob(".kbit-*"), old)


@pytest.mark.parametrize("name", ["", WEIGHTS])
def test_an_open_file_stays_as_it_is(tmp_path, windows, name):
    kbit.save(old := new_model(), tmp_path / name)
    windows.open(tmp_path / WEIGHTS)
    with pytest.raises(PermissionError, match=WEIGHTS):
        kbit.save(new_model(), tmp_path / name)
    assert_holds(tmp_path / name, old)
    assert os.listdir(tmp_path) == [WEIGHTS]


def test_a_file_does_not_replace_a_folder(tmp_path, windows):
    (tmp_path / WEIGHTS / "mine").mkdir(parents=True)
    with pytest.raises(PermissionError):
        kbit.save(new_model(), tmp_path / WEIGHTS)
    assert (tmp_path / WEIGHTS / "mine").is_dir()


def test_an_open_folder_is_filled_by_one_writer(tmp_path, windows):
    def write(name):
        with atomic.replacing_folder(tmp_path, outdated=None) as staged:
            (staged / name).touch()

    windows.open(tmp_path)
    write("first")
    with pytest.raises(FileExistsError, match="no longer empty"):
        write("second")
    assert os.listdir(tmp_path) == ["first"]


def test_the_core_loads_without_fork(windows):
    assert library._library.__wrapped__().kbit_kernels(b"portable")


@pytest.mark.parametrize("subfolder", [r"..\other", r"C:\other", "C:other", r"\other"])
def test_a_subfolder_lies_within_the_model(tmp_path, monkeypatch, subfolder):
    monkeypatch.setattr(hub, "PurePath", PureWindowsPath)
    with pytest.raises(ValueError, match="lies within"):
        hub.locate(tmp_path, subfolder=subfolder)


def test_a_command_is_quoted_for_the_shell_of_windows(windows):
    words = ["vllm", r"C:\out", r"my models\out"]
    assert terminal.for_shell(words) == r'vllm C:\out "my models\out"'


def test_redirected_output_takes_any_character(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit):
        main(["--version"])
    terminal.show("é 語")
    assert written.getvalue().splitlines()[-1] == b"\xe9 \\u8a9e"


def test_text_files_do_not_depend_on_the_system(tmp_path, monkeypatch):
    def opened(file, mode="r", buffering=-1, encoding=None, errors=None, newline=None):
        if "b" not in mode:
            encoding = "cp1252" if encoding in (None, "locale") else encoding
            newline = newline or "\r\n"
        return open(file, mode, buffering, encoding, errors, newline)

    monkeypatch.setattr(Path, "open", opened)
    files.write_json({"a": 1}, tmp_path / "config.json")
    card.write(tmp_path / "README.md", "語\r\n")
    assert (tmp_path / "config.json").read_bytes() == b'{\n  "a": 1\n}\n'
    assert (tmp_path / "README.md").read_bytes() == "語\r\n".encode()


def test_records_are_read_without_the_privilege_to_link(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("A required privilege is not held by the client")

    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_dict({"text": ["one", "two"]}).to_parquet(tmp_path / "data.parquet")
    monkeypatch.setattr(Path, "symlink_to", refuse)
    assert read_text(tmp_path / "data.parquet") == "one two"


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_a_compiler_that_does_not_fit_is_passed_over(tmp_path):
    """As one that is too old would, this one refuses C++17."""
    compiler = tmp_path / "c++"
    compiler.write_text('#!/bin/sh\ncase "$*" in *++17*) exit 1;; esac\nexec c++ "$@"\n')
    compiler.chmod(0o755)

    def cmake(*arguments):
        options = {"env": os.environ | {"CXX": str(compiler)}, "capture_output": True, "text": True}
        return subprocess.run(["cmake", *arguments], check=True, **options).stderr

    said = cmake("-S", Path(__file__).parents[1], "-B", tmp_path / "build")
    assert "these are slower" in " ".join(said.split())
    cmake("--build", tmp_path / "build")
    cmake("--install", tmp_path / "build", "--prefix", tmp_path / "installed")
    assert os.listdir(tmp_path / "installed") == ["kbit-as-bitsandbytes.pth"]


def test_the_dynamic_code_does_not_depend_on_fused_multiply_adds():
    """PyTorch has none at its lowest level, nor on Windows."""
    code = "from kbit.formats.codebooks import dynamic; print(*dynamic(), *dynamic(False))"
    here = *codebooks.dynamic(), *codebooks.dynamic(False)
    assert tuple(map(float, run_python("-c", code, ATEN_CPU_CAPABILITY="default").split())) == here
