"""Threads and processes, which the small cases of the conformance suite do not reach."""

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
from kbit.kernels.cpu import library


@pytest.fixture
def _three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("_three_threads", "instruction_set")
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
            y = kbit.linear(x, weight)
            with kbit.use_backend("reference"):
                assert_close(y, kbit.linear(x, weight))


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
