import os

import pytest
import torch

import kbit
from kbit.kernels import cpu

_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def _use_instruction_set(name, monkeypatch):
    if name not in cpu.library.available():
        pytest.skip(f"this processor has no {name}")
    monkeypatch.setattr(cpu, "_best", lambda: (name, cpu.library.available()[name]))
    monkeypatch.setattr(cpu, "_dense_wins", lambda *_: False)


@pytest.fixture(params=cpu.library.INSTRUCTION_SETS, ids="cpu-{}".format)
def instruction_set(request, monkeypatch):
    """Forces each build of the CPU kernels in turn."""
    _use_instruction_set(request.param, monkeypatch)
    with kbit.use_backend("cpu"):
        yield


@pytest.fixture(
    params=[
        "reference",
        *(f"cpu-{name}" for name in cpu.library.INSTRUCTION_SETS),
        "triton",
        pytest.param("reference-gpu", marks=pytest.mark.gpu),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def backend_device(request, monkeypatch):
    """Forces each backend in turn, and gives the device that it runs on."""
    name, _, variant = request.param.partition("-")
    if name == "cpu":
        _use_instruction_set(variant, monkeypatch)
    if name == "triton":
        pytest.importorskip("triton")
        dtype = getattr(request.node, "callspec", None) and request.node.callspec.params.get(
            "dtype"
        )
        if _INTERPRETED and dtype == torch.bfloat16:
            pytest.skip("Triton's interpreter has no bfloat16")
    on_gpu = name == "cuda" or variant == "gpu" or (name == "triton" and not _INTERPRETED)
    with kbit.use_backend(name):
        yield torch.device("cuda" if on_gpu else "cpu")
