"""Run the source of the CUDA matmuls on a CPU, behind the backend's own planning.

Each `asm` statement becomes a call into cuda_emulator.h, and g++ builds the rest as it stands. That
checks indices, arguments and arithmetic. It shows nothing about speed, and little about races.
"""

import ctypes
import functools
import re
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

pytest.importorskip("cuda.bindings")
from kbit.kernels import cuda
from kbit.kernels.cuda import grouped, linear, many_rows, steps

_OUTCOMES = "done", "deadlock", "unknown instruction", "past shared memory", "misaligned"
_OPTIONS = "-std=c++17", "-w", "-Wno-psabi", "-shared", "-fPIC", "-fno-gnu-unique", "-x", "c++", "-"
_STRING = r'"(?:[^"\\]|\\.)*"'
_ENTRY = """
extern "C" int launch(const void* args, u32 x, u32 y, u32 threads, u32 shared_bytes) {
  return emulator::launch(%s, args, {x, y}, threads, shared_bytes);
}
"""


def _as_call(match):
    """The text, outputs and inputs lie between the colons that are outside all brackets."""
    sections, depth = [""], 0
    for token in re.findall(rf"{_STRING}|.", match[1], re.DOTALL):
        depth += {"(": 1, ")": -1}.get(token, 0)
        if token == ":" and not depth:
            sections.append("")
        else:
            sections[-1] += token
    text, *operands = sections[:3]
    return f"emulator::ptx({', '.join([text, *(f'{{{each}}}' for each in operands)])});"


def _for_the_host(source):
    source = re.sub(r'"[=+][rfl]"\(', "asm_output(", source)
    source = re.sub(r'(?<=[\s:])"[rflhn]"\(', "asm_input(", source)
    return re.sub(rf'\basm(?: volatile)?\(((?:{_STRING}|[^";])*)\);', _as_call, source)


@functools.cache
def _build(name, defines, architecture):
    with tempfile.TemporaryDirectory() as folder:
        for path in Path(cuda.__file__).parent.glob("*.cu*"):
            Path(folder, path.name).write_text(_for_the_host(path.read_text()))
        header = Path(__file__).with_suffix(".h")
        source = f'#include "{header}"\n#include "{name}.cu"\n{_ENTRY % name}'
        options = [f"-D{key}={value}" for key, value in defines]
        options += [f"-DARCH={architecture}", "-I", folder, "-o", f"{folder}/kernel.so"]
        subprocess.run(["g++", *_OPTIONS, *options], input=source, text=True, check=True)
        return ctypes.CDLL(f"{folder}/kernel.so").launch


def emulate(monkeypatch, device):
    """Make the CUDA backend take CPU tensors, as `device`. The list gets each kernel that runs."""
    launched = []

    def launcher(kernel, _):
        assert kernel.shared_bytes <= device.shared_limit
        function = _build(kernel.name, (*kernel.defines.items(),), device.architecture)

        def launch(args):
            launched.append(kernel)
            outcome = function(args, *kernel.grid, kernel.threads, kernel.shared_bytes)
            assert _OUTCOMES[outcome] == "done"

        return launch

    def mapper(_, shape, box, item_bytes=1):
        return lambda address: struct.pack("5Q88x", address, *shape, box[0], item_bytes)

    def allocator(shape, dtype, _):
        return lambda: torch.full(shape, torch.nan, dtype=dtype)

    for module in linear, grouped, steps:
        monkeypatch.setattr(module, "launcher", launcher)
        monkeypatch.setattr(module, "properties", lambda _: device)
    monkeypatch.setattr(linear, "allocator", allocator)
    for module in linear, many_rows:
        monkeypatch.setattr(module, "mapper", mapper)
    return launched
