"""Compile CUDA C++ with NVRTC, through a cache on disk. No GPU is needed."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from kbit.kernels.interface import BackendUnavailableError, KernelError, failure

_DIGEST_BYTES = 32


def checked(result: tuple[Any, ...]) -> Any:
    """Unwrap the `(status, *values)` that each call of cuda-bindings returns."""
    status, *values = result
    if status != 0:
        raise failure(f"CUDA call failed: {status.name}")
    return values[0] if len(values) == 1 else values


def version() -> tuple[int, int]:
    try:
        major, minor = checked(nvrtc.nvrtcVersion())
    except RuntimeError as error:
        raise BackendUnavailableError(f"NVRTC did not load: {str(error).splitlines()[0]}") from None
    return major, minor


def architectures() -> list[int]:
    return list(checked(nvrtc.nvrtcGetSupportedArchs()))


def cache_folder() -> Path:
    if chosen := os.environ.get("KBIT_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "kbit"


def compile_cubin(file: str, defines: Mapping[str, int], arch: int) -> bytes:
    """Machine code for `sm_<arch>` from a source file of this package."""
    folder = Path(__file__).parent
    source = (folder / file).read_bytes()
    headers = {path.name.encode(): path.read_bytes() for path in sorted(folder.glob("*.cuh"))}
    target = "sm_90a" if arch == 90 else f"sm_{arch}"  # with the instructions of that one alone
    defines = {"ARCH": arch, **defines}
    options = [f"-arch={target}", "-std=c++17", *(f"-D{k}={v}" for k, v in defines.items())]
    key = hashlib.sha256(repr((source, headers, options, version())).encode()).hexdigest()
    path = cache_folder() / f"{key}.cubin"
    cubin = _read(path)
    if cubin is None:
        cubin = _run_nvrtc(file, source, headers, options)
        _write(path, cubin)
    return cubin


def _run_nvrtc(file: str, source: bytes, headers: dict[bytes, bytes], options: list[str]) -> bytes:
    included = len(headers), [*headers.values()], [*headers]
    program = checked(nvrtc.nvrtcCreateProgram(source, file.encode(), *included))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status != 0:
            log = bytes(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise KernelError(f"NVRTC cannot compile {file}: {log[:-1].decode(errors='replace')}")
        cubin = bytes(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(path: Path) -> bytes | None:
    """A cached file starts with the digest of the rest, so that a damaged one is never loaded."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    digest, cubin = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return cubin if hashlib.sha256(cubin).digest() == digest else None


def _write(path: Path, cubin: bytes) -> None:
    with contextlib.suppress(OSError):  # a read-only cache only costs the next process some time
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(cubin).digest() + cubin)
        try:
            os.replace(file.name, path)
        except OSError:
            os.unlink(file.name)
