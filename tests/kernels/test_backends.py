import sys
import warnings

import pytest
import torch
from support import assert_close, exact_linear, run_python

import kbit
from kbit.kernels import backends


@pytest.mark.parametrize("width", [576, 896, 11008])
@pytest.mark.parametrize("block_size", [32, 64, 4096])
def test_real_widths_take_the_tuned_path(device, width, block_size):
    weight = kbit.quantize_tensor(torch.randn(7, width, device=device), block_size=block_size)
    x = torch.empty(3, width, dtype=torch.bfloat16, device=device)
    assert kbit.which_backend(x, weight) == (device.type, True)


def test_other_shapes_say_that_they_are_not_fused():
    route = kbit.which_backend(torch.empty(1, 33), kbit.quantize_tensor(torch.randn(4, 33)))
    assert str(route) == "cpu + dense matmul"


def test_forcing_is_undone():
    x, weight = torch.empty(1, 64), kbit.quantize_tensor(torch.randn(4, 64))
    with kbit.use_backend("reference"):
        assert kbit.which_backend(x, weight).backend == "reference"
    assert kbit.which_backend(x, weight).backend == "cpu"


def test_forcing_by_environment():
    code = "import kbit, torch; print(kbit.quantize(torch.nn.Sequential(torch.nn.Linear(8, 8))))"
    assert "reference backend" in run_python("-c", code, KBIT_BACKEND="reference")


def test_forcing_what_cannot_work_raises():
    with pytest.raises(ValueError, match="unknown backend"), kbit.use_backend("tpu"):
        pass
    with pytest.raises(kbit.BackendUnavailableError, match="cuda"), kbit.use_backend("cuda"):
        kbit.quantize_tensor(torch.randn(64))


@pytest.mark.parametrize(("has_gpu", "cause"), [(True, "`gpu` extra"), (False, "finds no GPU")])
def test_a_missing_gpu_package_is_named_only_if_it_would_help(monkeypatch, has_gpu, cause):
    monkeypatch.setitem(sys.modules, "triton", None)
    for name in [name for name in sys.modules if name.startswith("kbit.kernels.triton")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(backends, "_statuses", {})
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    assert cause in backends.status("triton").detail


def test_missing_core_warns_once_and_falls_back(monkeypatch):
    monkeypatch.setitem(backends._statuses, "cpu", backends.Status(None, "it was not built"))
    monkeypatch.setattr(backends, "_warned", set())
    monkeypatch.setattr(backends, "plans", {})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        x, weight = torch.randn(2, 64), kbit.quantize_tensor(torch.randn(8, 64))
        assert_close(kbit.linear(x, weight), exact_linear(x, weight))
    assert ["it was not built" in str(warning.message) for warning in caught] == [True]
