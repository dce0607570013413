"""A conformance case runs once for each backend that has its operations, and must reach them."""

import importlib
import os
from importlib.util import find_spec

import pytest
import torch
from gpu_support import gpu_architecture

import kbit
from kbit.kernels import cpu
from kbit.kernels.interface import OFFERED_WITH

_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_SETS = [*cpu.library.available()]
_BACKENDS = ["reference", *(f"cpu-{name}" for name in _SETS), "triton"]
_BACKENDS += [] if _INTERPRETED else ["reference-gpu", "cuda"]
# What dispatch puts an operation together from, for a backend that lacks it.
_INSTEAD = {"nest": "quantize", "plan_rounded_linear": "plan_linear"}
_INSTEAD |= {"plan_linear": "plan_dequantize", "plan_grouped": "plan_dequantize"}


def _module(backend):
    return importlib.import_module(f"kbit.kernels.{backend.partition('-')[0]}")


def _own_operation(backend, operation):
    while operation and OFFERED_WITH.get(operation, operation) not in _module(backend).OFFERS:
        operation = _INSTEAD.get(operation)
    return operation


def _is_on_gpu(backend):
    return backend in ("cuda", "reference-gpu") or (backend == "triton" and not _INTERPRETED)


@pytest.fixture(scope="session", autouse=_INTERPRETED and bool(find_spec("triton")))
def _quicker_interpreter():
    """It patches Triton's language anew for each call within a kernel, in half of its time."""
    from triton.runtime import interpreter

    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def launch_afresh(*arguments, **options):
        scopes.clear()
        return launch(*arguments, **options)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
        monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
        yield


def pytest_generate_tests(metafunc):
    if "backend_device" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("runs")
        cases = [
            pytest.param(backend, marks=[pytest.mark.gpu] * _is_on_gpu(backend))
            for backend in _BACKENDS
            if all(_own_operation(backend, operation) for operation in mark.args)
            and backend in mark.kwargs.get("only", _BACKENDS)
        ]
        absent = pytest.param("cuda", marks=pytest.mark.gpu)  # left out later, rather than skipped
        metafunc.parametrize("backend_device", cases or [absent], indirect=True)


def pytest_collection_modifyitems(items):
    """Triton's interpreter and a T4 have no bfloat16, and the CUDA kernels have no float32."""
    lacking = [("cuda", torch.float32), *[("triton", torch.bfloat16)] * _INTERPRETED]
    lacking += [("cuda", torch.bfloat16)] * (0 < gpu_architecture() < 80)

    def can_run(item):
        params = getattr(getattr(item, "callspec", None), "params", {})
        is_here = params.get("instruction_set", _SETS[0]) in _SETS
        return is_here and (params.get("backend_device"), params.get("dtype")) not in lacking

    items[:] = filter(can_run, items)


def _use_instruction_set(name, monkeypatch):
    monkeypatch.setattr(cpu, "_best", lambda: (name, cpu.library.available()[name]))
    for reason in "_dense_wins", "_lags_behind_pytorch":
        monkeypatch.setattr(cpu, reason, lambda *_: False)


@pytest.fixture(params=_SETS, ids="cpu-{}".format)
def instruction_set(request, monkeypatch):
    """Forces each build of the CPU kernels in turn."""
    _use_instruction_set(request.param, monkeypatch)
    with kbit.use_backend("cpu"):
        yield


def _recording(function, operation, ran, is_kernel=False):
    """A plan counts once its kernel is called, and any other call unless it declines."""

    def call(*arguments):
        result = function(*arguments)
        if callable(result):
            return _recording(result, operation, ran, is_kernel=True)
        if result is not None or is_kernel or operation == "update":
            ran.add(operation)
        return result

    return call


@pytest.fixture
def backend_device(request, monkeypatch):
    """Forces each backend in turn, and gives the device that it runs on.

    `runs(..., declined=f)` names cases that a tuned kernel must leave alone: those for which
    `f(backend, **parameters)` is true. They check that what runs in its place is right.
    `only` lists the backends, for cases that others have elsewhere.
    """
    name, _, variant = request.param.partition("-")
    if name == "cpu":
        _use_instruction_set(variant, monkeypatch)
    module, mark, ran = _module(name), request.node.get_closest_marker("runs"), set()
    for operation in {*module.OFFERS, *OFFERED_WITH} & vars(module).keys():
        recorded_as = "quantize" if operation == "quantize_rows" else operation
        function = _recording(getattr(module, operation), recorded_as, ran)
        monkeypatch.setattr(module, operation, function)
    with kbit.use_backend(name):
        yield torch.device("cuda" if _is_on_gpu(request.param) else "cpu")
    wanted = {_own_operation(name, operation) for operation in mark.args}
    declined = mark.kwargs.get("declined")
    if name != "reference" and declined and declined(name, **request.node.callspec.params):
        assert not wanted & ran, f"{name} took a case that it is said to decline"
    else:
        assert wanted <= ran, f"{name} did not run {wanted - ran}"
