"""The GPU kernels compile, which needs no GPU."""

from pathlib import Path

import pytest
import torch
from support import run_python

from kbit import Format

pytest.importorskip("cuda.bindings")
from kbit.kernels import cuda
from kbit.kernels.cuda import compiler, few_rows, many_rows
from kbit.kernels.cuda.driver import Device
from kbit.kernels.cuda.int8_matmul import choose, choose_gather

DEVICES = {80: Device(80, 108, 163 * 1024), 90: Device(90, 132, 227 * 1024)}
SMALL = few_rows.choose(1, (16, 64), Format("nf4"), torch.float16, DEVICES[80])


def build(kernel, arch=80):
    assert kernel.shared_bytes <= DEVICES[arch].shared_limit
    cubin = compiler.compile_cubin(f"{kernel.name}.cu", kernel.defines, arch)
    assert cubin.startswith(b"\x7fELF")
    return cubin


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KBIT_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("arch", DEVICES)
@pytest.mark.slow
def test_triton_compiles(arch):
    pytest.importorskip("triton")
    printed = run_python(Path(__file__).with_name("compile_triton.py"), arch, TRITON_INTERPRET=None)
    assert {line.split()[0] for line in printed.splitlines()} == {
        "quantize_kernel",
        "sum_kernel",
        "nest_kernel",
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
        "add_norm_kernel",
        "gate_kernel",
        "rotate_kernel",
        "norm_gradient_kernel",
        "gate_gradient_kernel",
        "attend_kernel",
        "merge_kernel",
        "down_kernel",
        "up_kernel",
        "sort_kernel",
        "grouped_kernel",
        "route_kernel",
        "combine_kernel",
        "fp8_rows_kernel",
    }


@pytest.mark.parametrize("arch", DEVICES)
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
        (1, (4096, 4096), Format("q5_k"), torch.bfloat16),
        (9, (1536, 576), Format("uint4-fp16", 64), torch.float16),
    ],
)
def test_few_rows_compiles(arch, rows, shape, format, dtype):
    build(few_rows.choose(rows, shape, format, dtype, DEVICES[arch]), arch)


@pytest.mark.parametrize(
    ("rows", "shape", "format", "dtype"),
    [
        (256, (14336, 4096), Format("nf4", nested=True), torch.bfloat16),
        (40, (4096, 14336), Format("int8"), torch.float16),
        (100, (1536, 1056), Format("nvfp4"), torch.float16),
        (64, (4096, 4096), Format("int4", 4096), torch.bfloat16),
        (256, (14336, 4096), Format("fp8"), torch.float16),
        (100, (4096, 4096), Format("nf3"), torch.bfloat16),
        (256, (14336, 4096), Format("binary"), torch.bfloat16),
        (64, (4096, 4096), Format("q5_k"), torch.float16),
    ],
)
def test_many_rows_compiles_for_sm_90_alone(rows, shape, format, dtype):
    build(many_rows.choose(rows, shape, format, dtype, DEVICES[90]), 90)
    assert many_rows.choose(rows, shape, format, dtype, DEVICES[80]) is None


@pytest.mark.parametrize(("rows", "dtype"), [(300, torch.float16), (4096, torch.bfloat16)])
def test_int8_matmul_compiles(rows, dtype):
    build(choose(rows, 4096, dtype, DEVICES[90]), 90)
    build(choose_gather(4096, dtype, DEVICES[90]), 90)


@pytest.mark.parametrize("arch", DEVICES)
def test_few_rows_compiles_for_several_weights(arch):
    kernel = few_rows.choose(1, (6144, 4096), Format("nf4"), torch.bfloat16, DEVICES[arch])
    build(few_rows.for_step(kernel, [4096, 1024, 1024]), arch)


@pytest.mark.parametrize("arch", DEVICES)
@pytest.mark.parametrize("format", [Format("nf4", nested=True), Format("int8")], ids=str)
def test_few_rows_compiles_for_experts(arch, format):
    build(few_rows.for_pairs(8, (1536, 2048), format, torch.bfloat16, DEVICES[arch]), arch)


def test_tiling_fits_a_small_gpu_or_declines():
    case = Format("nf4"), torch.float16, Device(86, 82, 99 * 1024)
    assert few_rows.choose(1, (8192, 28672), *case).shared_bytes <= 99 * 1024
    assert few_rows.choose(1, (16, 2**20), *case) is None


def test_cache_is_used_and_repaired(tmp_path, monkeypatch):
    cubin = build(SMALL)
    (cached,) = tmp_path.iterdir()
    cached.write_bytes(cached.read_bytes()[:-10])
    assert build(SMALL) == cubin
    monkeypatch.setattr(compiler, "_run_nvrtc", None)
    assert build(SMALL) == cubin


def test_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KBIT_CACHE_DIR", str(tmp_path / "file" / "cache"))
    build(SMALL)


@pytest.mark.parametrize(
    ("capability", "runs"), [((7, 5), False), ((8, 0), True), ((99, 0), False)]
)
def test_other_gpus_are_left_to_triton(capability, runs, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert cuda.runs_on(torch.device("cuda")) == runs
