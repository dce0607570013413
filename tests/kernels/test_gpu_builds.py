"""The GPU kernels compile, which needs no GPU. `make test-gpu-builds` covers all architectures."""

import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from gpu_support import GPUS
from support import all_but, run_python

from kbit import Format

pytest.importorskip("cuda.bindings")
from kbit.kernels import backends, cuda, gpu
from kbit.kernels.cuda import compiler, few_rows, many_rows, persistent
from kbit.kernels.cuda.driver import Device
from kbit.kernels.cuda.int8_matmul import choose, choose_gather, choose_quantizer

DEVICES = {each.architecture: Device(*each) for each in GPUS.values() if each.architecture}
SMALL = few_rows.choose(1, (16, 64), Format("nf4"), torch.float16, DEVICES[80])


on_each_architecture = pytest.mark.parametrize("arch", all_but([75, 90], DEVICES))


def build(kernel, arch=80):
    assert kernel.shared_bytes <= DEVICES[arch].shared_limit
    cubin = compiler.compile_cubin(f"{kernel.name}.cu", kernel.defines, arch)
    assert cubin.startswith(b"\x7fELF")
    return cubin


def native(dtype, arch):
    return dtype if arch >= 80 else torch.float16


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KBIT_CACHE_DIR", str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "extent"),
    [
        *((name, "each") for name in ("sm_75", "sm_90")),
        *(pytest.param(name, "all", marks=pytest.mark.thorough) for name in GPUS),
    ],
)
def test_triton_compiles(name, extent):
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_triton.py")
    paths = os.pathsep.join(sys.path)
    printed = run_python(script, name, extent, TRITON_INTERPRET=None, PYTHONPATH=paths)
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
        "reorder_kernel",
        "merge_lora_kernel",
        "narrow_kernel",
        "outer_kernel",
        "cross_entropy_kernel",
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


@on_each_architecture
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
    build(few_rows.choose(rows, shape, format, native(dtype, arch), DEVICES[arch]), arch)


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
    others = [device for arch, device in DEVICES.items() if arch != 90]
    assert not any(many_rows.choose(rows, shape, format, dtype, device) for device in others)


@pytest.mark.parametrize("name", all_but(["nf4"], ["nf4", "int8", "fp8", "q4_k", "q6_k"]))
def test_persistent_compiles_for_sm_90_alone(name):
    case = 1024, (4096, 4096), Format(name), torch.bfloat16
    build(persistent._kernel(*case, DEVICES[90]), 90)
    assert not any(persistent.choose(*case, each) for each in DEVICES.values() if each[0] != 90)


@pytest.mark.parametrize(("rows", "dtype"), [(300, torch.float16), (4096, torch.bfloat16)])
def test_int8_matmul_compiles(rows, dtype):
    build(choose(rows, 4096, dtype, DEVICES[90]), 90)
    build(choose_gather(4096, dtype, DEVICES[90]), 90)
    build(choose_quantizer(rows, 4096, dtype), 90)


@on_each_architecture
def test_few_rows_compiles_for_several_weights(arch):
    kernel = few_rows.choose(1, (6144, 4096), Format("nf4"), torch.float16, DEVICES[arch])
    build(few_rows.for_step(kernel, [4096, 1024, 1024]), arch)


@on_each_architecture
@pytest.mark.parametrize("format", [Format("nf4", nested=True), Format("int8")], ids=str)
def test_few_rows_compiles_for_experts(arch, format):
    build(few_rows.for_pairs(8, (1536, 2048), format, torch.float16, DEVICES[arch]), arch)


@pytest.mark.parametrize("arch", [75, 86])
def test_older_paths_compile_for_a_newer_gpu(arch):
    kernel = few_rows.choose(1, (4096, 4096), Format("nf4"), torch.float16, DEVICES[arch])
    forced = kernel._replace(defines=kernel.defines | {"ARCH": arch})
    assert build(forced, 90) != build(kernel, 90)


@pytest.mark.parametrize(("forced", "want"), [("", 86), ("sm_75", 75), ("sm_89", 86)])
def test_an_older_architecture_can_be_forced(monkeypatch, forced, want):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    monkeypatch.setenv("KBIT_GPU_CAPABILITY", forced)
    assert gpu.architecture.__wrapped__(torch.device("cuda")) == want
    monkeypatch.setenv("KBIT_GPU_CAPABILITY", "turing")
    with pytest.raises(ValueError, match="sm_75, sm_80"):
        gpu.architecture.__wrapped__(torch.device("cuda"))


def test_an_amd_gpu_is_not_taken_for_the_nvidia_one_of_its_number(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    assert gpu.architecture.__wrapped__(torch.device("cuda")) == 0
    monkeypatch.setattr(backends, "_statuses", {"triton": backends.Status(mock.MagicMock(), "")})
    backends.status("triton").backend.OFFERS = {"plan_linear": [4]}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert backends.pick("plan_linear", torch.device("cuda"), 4)[0] == "triton"
    assert backends.status("cuda") == (None, "it needs an NVIDIA GPU")


@pytest.mark.parametrize("name", ["q2_k", "q6_k", "q8_0", "fp8_tiles"])
def test_formats_that_are_slow_to_decode_stay_fused_until_that_costs_more(name):
    case = (14336, 4096), Format(name), torch.bfloat16, DEVICES[90]
    assert [bool(persistent.choose(rows, *case)) for rows in (1024, 4096)] == [True, False]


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
    ("capability", "runs"), [((7, 0), False), ((7, 5), True), ((99, 0), False)]
)
def test_other_gpus_are_left_to_triton(capability, runs, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert cuda.runs_on(torch.device("cuda")) == runs
