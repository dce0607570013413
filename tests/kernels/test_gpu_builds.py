"""The GPU kernels compile, which needs no GPU."""

from pathlib import Path

import pytest
import torch
from support import run_python

from kbit import Format

pytest.importorskip("cuda.bindings")
from kbit.kernels.cuda import compiler, linear

SMALL = linear.defines(linear.Tiling(1, 1, 16, 2), 64, Format("nf4"), torch.float16)


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KBIT_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("arch", [80, 90])
def test_triton_compiles(arch):
    pytest.importorskip("triton")
    printed = run_python(Path(__file__).with_name("compile_triton.py"), arch, TRITON_INTERPRET=None)
    assert {line.split()[0] for line in printed.splitlines()} == {
        "quantize_kernel",
        "dequantize_kernel",
        "linear_kernel",
        "absmax_rows_kernel",
        "encode_tiles_kernel",
        "list_kernel",
        "gather_kernel",
        "int8_matmul_kernel",
        "update_kernel",
        "rounding_kernel",
        "search_kernel",
    }


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize(
    ("rows", "shape", "format", "dtype"),
    [
        (1, (14336, 4096), Format("nf4"), torch.bfloat16),
        (8, (4096, 14336), Format("int8"), torch.bfloat16),
        (40, (1536, 576), Format("int8"), torch.float16),
        (16, (1536, 576), Format("nf4", 32, True), torch.float16),
        (1, (14336, 4096), Format("binary"), torch.bfloat16),
        (9, (1536, 576), Format("int3", 576), torch.float16),
        (2, (4096, 4096), Format("ternary"), torch.float16),
        (3, (4096, 4096), Format("nvfp4"), torch.bfloat16),
        (20, (1536, 576), Format("fp8"), torch.float16),
        (100, (4096, 11008), Format("nf4", 256, True), torch.bfloat16),
    ],
)
def test_cuda_compiles(arch, rows, shape, format, dtype):
    tiling = linear.choose_tiling(rows, shape, format, 108, 163 * 1024)
    cubin = compiler.compile_cubin(
        "linear.cu", linear.defines(tiling, shape[1], format, dtype), arch
    )
    assert cubin.startswith(b"\x7fELF")


def test_tiling_fits_a_small_gpu_or_declines():
    limit = 99 * 1024
    tiling = linear.choose_tiling(1, (8192, 28672), Format("nf4"), 82, limit)
    assert linear.shared_bytes(tiling, 28672, Format("nf4")) <= limit
    assert linear.choose_tiling(1, (16, 2**20), Format("nf4"), 82, limit) is None


def test_cache_is_used_and_repaired(tmp_path, monkeypatch):
    cubin = compiler.compile_cubin("linear.cu", SMALL, 80)
    (cached,) = tmp_path.iterdir()
    cached.write_bytes(cached.read_bytes()[:-10])
    assert compiler.compile_cubin("linear.cu", SMALL, 80) == cubin
    monkeypatch.setattr(compiler, "_run_nvrtc", None)
    assert compiler.compile_cubin("linear.cu", SMALL, 80) == cubin


def test_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KBIT_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert compiler.compile_cubin("linear.cu", SMALL, 80).startswith(b"\x7fELF")
