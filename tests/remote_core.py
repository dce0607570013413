"""A pytest plugin that runs the C++ core in another process, which may emulate another platform.

`--driver` is the command that starts core_driver.cpp. Each call goes there with the tensors that
its arguments point into, and these come back changed. So the usual cases test a foreign build.
"""

import bisect
import ctypes
import functools
import shlex
import struct
import subprocess
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch

from kbit.kernels.cpu import library


class Memory:
    """The storages whose addresses have been asked for, and that are still alive."""

    def __init__(self):
        self._plain, self._tables = weakref.WeakSet(), weakref.WeakSet()

    def note(self, tensor):
        # Kernels read addresses from no other dtype.
        (self._tables if tensor.dtype == torch.int64 else self._plain).add(tensor.untyped_storage())

    def reached_from(self, arguments):
        """Views of the storages that `arguments` lead to, and the driver's `Link`s."""
        known = sorted({*self._plain, *self._tables}, key=torch.UntypedStorage.data_ptr)
        known = [storage for storage in known if storage.nbytes()]
        starts = [storage.data_ptr() for storage in known]
        blocks, numbers, links, unread = [bytearray(arguments)], {}, [], [0]
        for holder in unread:
            for word, (value,) in enumerate(struct.iter_unpack("Q", blocks[holder])):
                index = bisect.bisect_right(starts, value) - 1
                if index < 0 or (offset := value - starts[index]) >= known[index].nbytes():
                    continue
                if index not in numbers:
                    numbers[index] = len(blocks)
                    unread += [len(blocks)] * (known[index] in self._tables)
                    view = (ctypes.c_char * known[index].nbytes()).from_address(starts[index])
                    view.owner = known[index]
                    blocks.append(view)
                links.append((holder, 8 * word, numbers[index], offset))
        return blocks, links


class RemoteLibrary:
    """Stands in for the core's `ctypes.CDLL`."""

    def __init__(self, command, memory):
        self._name, self._memory, self._lock = command, memory, threading.Lock()
        self._process, self.kbit_kernels = None, functools.cache(self._kernels)

    def _kernels(self, name):
        found = {
            field: self._exchange(name, index, [], [])
            and functools.partial(self._call, name, index)
            for index, (field, _) in enumerate(library.Kernels._fields_)
        }
        return SimpleNamespace(contents=SimpleNamespace(**found)) if any(found.values()) else None

    def _call(self, name, index, arguments):
        return self._exchange(name, index, *self._memory.reached_from(arguments))

    def _exchange(self, name, index, blocks, links):
        def sized(data):
            return struct.pack("q", len(data)) + bytes(data)

        request = [sized(name), struct.pack("3q", index, torch.get_num_threads(), len(blocks))]
        request += [*map(sized, blocks), struct.pack("q", len(links))]
        request += [struct.pack("4q", *link) for link in links]
        with self._lock:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._process = self._process or subprocess.Popen(shlex.split(self._name), **pipes)
            self._process.stdin.write(b"".join(request))
            self._process.stdin.flush()
            if not (result := self._process.stdout.read(1)):
                raise RuntimeError(f"the driver ended with status {self.close()}")
            for block in blocks:
                assert self._process.stdout.readinto(block) == len(block)
        return result == b"\1"

    def close(self):
        process, self._process = self._process, None
        if process:
            process.communicate()
        return process and process.returncode


def pytest_addoption(parser):
    parser.addoption("--driver", help="the command that runs core_driver.cpp on a core")


def pytest_load_initial_conftests(early_config):
    """Before the kernels' conftest.py asks which instruction sets there are."""
    memory, patches = Memory(), pytest.MonkeyPatch()
    remote = RemoteLibrary(early_config.known_args_namespace.driver, memory)

    def data_ptr(tensor, original=torch.Tensor.data_ptr):
        if address := original(tensor):
            memory.note(tensor)
        return address

    patches.setattr(torch.Tensor, "data_ptr", data_ptr)
    patches.setattr(library, "_library", lambda: remote)
    early_config.add_cleanup(patches.undo)
    early_config.add_cleanup(remote.close)
