"""What only the C++ core has: threads, processes, its builds and their special paths."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import (
    assert_close,
    assert_equal,
    assert_same_tensor,
    exact_linear,
    matmul_tolerance,
    run_python,
)

import kbit
from kbit.formats.tensor import parts_of, spec_of
from kbit.kernels import cpu, dispatch, interface
from kbit.kernels.cpu import library
from kbit.kernels.steps import Matrix, Project


@pytest.mark.usefixtures("_several_threads", "instruction_set")
def test_work_split_among_threads():
    values = torch.randn(1001, 1120)
    weight = kbit.quantize_tensor(values, nested=True)
    with kbit.use_backend("reference"):
        assert_same_tensor(weight, kbit.quantize_tensor(values, nested=True))
        dense = weight.dequantize()
    assert_equal(weight.dequantize(), dense)
    for rows in (1, 5, 140):
        x = torch.randn(rows, 1120)
        assert_close(kbit.linear(x, weight), exact_linear(x, weight), matmul_tolerance(x))
        with kbit.int8_activations():
            if kbit.which_backend(x, weight).int8_activations:
                y = kbit.linear(x, weight)
                with kbit.use_backend("reference"):
                    assert_close(y, kbit.linear(x, weight))


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("name", ["normal4", "nf3", "int2", "binary", "affine4", "sint8", "fp8"])
@pytest.mark.parametrize(("width", "block_size"), [(2088, 2088), (96, 32), (8, 8)])
def test_bfloat16_at_the_ends_of_rows(name, width, block_size):
    weight = kbit.quantize_tensor(torch.randn(21, width), name, block_size=block_size)
    for rows in (1, 3, 11):
        x = torch.randn(rows, width).bfloat16()
        assert_close(kbit.linear(x, weight), exact_linear(x, weight))


@pytest.mark.usefixtures("instruction_set")
def test_int8_matmul_is_exact_at_both_ends_of_the_range():
    a = torch.tensor([-128, 127, -127], dtype=torch.int8)[:, None].repeat(1, 70001)
    assert_equal(kbit.functional.int8_linear_matmul(a, a), a.int() @ a.int().T)


@pytest.mark.usefixtures("_several_threads", "instruction_set")
@pytest.mark.parametrize("name", ["normal4", "nf3", "binary", "affine4", "sint8", "affine8", "fp8"])
@pytest.mark.parametrize(("width", "block_size"), [(1320, 1320), (672, 32), (8, 8)])
def test_many_rows_at_the_ends_of_tiles(name, width, block_size):
    weight = kbit.quantize_tensor(torch.randn(203, width), name, block_size=block_size)
    for rows, dtype in (97, torch.half), (290, torch.float32), (70, torch.bfloat16):
        x, bias = torch.randn(rows, width).to(dtype), torch.randn(203).to(dtype)
        assert_close(kbit.linear(x, weight, bias), exact_linear(x, weight, bias))


@pytest.mark.usefixtures("_several_threads", "instruction_set")
@pytest.mark.parametrize("name", ["nf4", "nf3", "affine4", "int8", "q4_k", "q6_k", "fp8_tiles"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_threads_share_the_products_of_one_row(name, dtype):
    x, heights = torch.randn(1, 768).to(dtype), (203, 37, 290)
    weights = [kbit.quantize_tensor(torch.randn(n, 768).to(dtype), name) for n in heights]
    biases = [torch.randn(n).to(dtype) for n in heights]
    outs = [x.new_zeros(1, n) for n in heights]
    matrices = [Matrix(spec_of(w), parts_of(w), b) for w, b in zip(weights, biases, strict=True)]
    cpu.plan_step(Project(x, matrices, outs))()
    for out, weight, bias in zip(outs, weights, biases, strict=True):
        assert_close(out, exact_linear(x, weight, bias), matmul_tolerance(x))


@pytest.mark.usefixtures("instruction_set")
def test_integer_sums_of_one_row_do_not_overflow():
    weight = kbit.quantize_tensor(torch.tensor([[1.0], [-1.0]]).repeat(1, 1088), "nf4")
    for x in torch.ones(1, 1088), torch.rand(1, 1088) + 1, torch.rand(1, 1088) * -1e34:
        assert_close(kbit.linear(x, weight), exact_linear(x, weight), matmul_tolerance(x))


@pytest.mark.parametrize("name", library.available())
def test_an_instruction_set_can_be_forced(name, monkeypatch):
    monkeypatch.setenv("KBIT_CPU_CAPABILITY", name)
    assert cpu._best.__wrapped__()[0] == name
    monkeypatch.setenv("KBIT_CPU_CAPABILITY", "sse")
    with pytest.raises(ValueError, match="choose from avx512, avx512bw"):
        cpu._best.__wrapped__()


def test_pytorchs_instruction_set_is_the_limit(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    allowed = [name for name in library.available() if not name.startswith("avx512")]
    assert cpu._best.__wrapped__()[0] == allowed[0]


@pytest.mark.parametrize(
    ("unit", "dtype", "most_rows"),
    [
        ("amx_bf16", torch.bfloat16, 32),
        ("avx512_bf16", torch.bfloat16, 64),
        ("amx_bf16", torch.float32, None),
        (None, torch.bfloat16, None),
    ],
)
def test_many_rows_go_to_a_faster_dense_matmul(unit, dtype, most_rows, monkeypatch):
    monkeypatch.setattr(interface, "BFLOAT16_UNIT", unit)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", cpu.load().upper)
    weight = kbit.quantize_tensor(torch.randn(8, 256), "sint8")  # which is never taken in pairs
    for rows in 32, 33, 64, 65, 1024:
        kernel = cpu.plan_linear(torch.zeros(rows, 256, dtype=dtype), weight)
        assert (kernel is not None) == (most_rows is None or rows <= most_rows)
    is_fast = dispatch.dense_dtype(torch.zeros(1, dtype=dtype)) == torch.bfloat16
    assert is_fast == (most_rows is not None)


def test_core_from_other_source_is_refused(monkeypatch):
    monkeypatch.setattr(library, "_INTERFACE_VERSION", 1)
    with pytest.raises(kbit.BackendUnavailableError, match="out of date"):
        library._library.__wrapped__()


def test_calls_from_several_threads(device):
    weight = kbit.quantize_tensor(torch.randn(256, 512, device=device))
    inputs = torch.randn(32, 2, 512, device=device).half().unbind()
    expected = [kbit.linear(x, weight) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert_equal(list(pool.map(lambda x: kbit.linear(x, weight), inputs)), expected)


def test_forked_child_does_not_wait_for_its_parents_threads():
    code = """
import os, signal, torch, kbit
torch.set_num_threads(2)
x, weight = torch.randn(1, 1024), kbit.quantize_tensor(torch.randn(1024, 1024))
y = kbit.linear(x, weight)
if os.fork() == 0:
    signal.alarm(20)
    os._exit(0 if torch.equal(kbit.linear(x, weight), y) else 1)
print(os.wait()[1])
"""
    assert run_python("-c", code).strip() == "0"
