"""A GPU kernel that does not compile or start costs one warning, and changes no result."""

import collections
import importlib
import json
import warnings
from unittest import mock

import pytest
import torch
from gpu_support import GPUS
from support import assert_close, exact_linear

import kbit
from kbit.cli import trials
from kbit.cli.doctor import doctor
from kbit.kernels import backends, dispatch, failures, steps

triton = pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")
from kbit.kernels import cuda  # noqa: E402
from kbit.kernels.cuda import compiler, driver, grouped, launcher, linear  # noqa: E402
from kbit.kernels.triton import launcher as triton_launcher  # noqa: E402
from kbit.kernels.triton.rows import gate_kernel  # noqa: E402

int8_matmul = importlib.import_module("kbit.kernels.cuda.int8_matmul")  # a function hides it
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
OUT_OF_RESOURCES = 701  # CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES


@pytest.fixture
def warned(monkeypatch):
    """Starts with nothing planned or failed, and gives a function that lists kbit's warnings."""
    monkeypatch.setattr(failures, "causes", {})
    monkeypatch.setattr(backends, "plans", {})
    monkeypatch.setattr(triton_launcher, "launchers", {})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(each.message) for each in caught if "kbit" in str(each.message)]


def assert_right(*names):
    for name in names or trials.TRIALS:
        assert trials.fault_of(name, DEVICE, torch.float16) is None


def replace_triton_run(monkeypatch, replacement):
    real = type(gate_kernel).run
    monkeypatch.setattr(type(gate_kernel), "run", lambda *a, **k: replacement(real, *a, **k))


def raising(error):
    def run(*args, **options):
        raise error

    return run


def test_triton_does_not_compile(monkeypatch, warned):
    tried = collections.Counter()

    def run(real, kernel, *args, **options):
        tried[kernel.__name__] += 1
        raise triton.CompilationError(None, None) from ValueError("no such instruction")

    replace_triton_run(monkeypatch, run)
    with kbit.use_backend("triton"):
        assert_right()
        before = tried.total()
        assert_right()
    assert tried.total() == before
    (message,) = warned()
    assert "quantize_kernel: ValueError: no such instruction" in message
    # So `kbit doctor` tries everything that Triton offers, but what PyTorch multiplies.
    offered = backends.status("triton").backend.OFFERS
    assert {site.operation for site in failures.causes} >= offered.keys() - {"plan_fp8_linear"}
    left = {*offered["plan_step"]} - {site.kind for site in failures.causes}
    assert left == {steps.Project, steps.Experts, steps.Prefill}


def test_triton_does_not_launch_a_kernel_that_ran_before(monkeypatch, warned):
    def run(real, *args, **options):
        real(*args, **options)
        return mock.Mock(run=raising(RuntimeError("too many resources")))

    replace_triton_run(monkeypatch, run)
    monkeypatch.setattr(triton_launcher, "current_stream", lambda device: 0)
    monkeypatch.setattr(
        triton_launcher, "current_gpu", lambda: torch.ones(1).to(DEVICE).get_device()
    )
    with kbit.use_backend("reference"):
        weight = kbit.quantize_tensor(torch.randn(8, 64, device=DEVICE))
    x, out = torch.randn(1, 64, device=DEVICE), torch.ones(1, 64, device=DEVICE)
    down, up = torch.randn(4, 64, device=DEVICE), torch.randn(64, 4, device=DEVICE)
    want = exact_linear(x, weight)
    with kbit.use_backend("triton"):
        (adapt,) = dispatch.plan_step(steps.Adapt(x, down, up, 1.0, out))
        for count in 1, 2, 3:
            assert_close(kbit.linear(x, weight), want, 1e-4)
            adapt()  # it adds in place, and so must run exactly once
            assert_close(out, 1 + count * x @ down.T @ up.T)
            assert len(warned()) == (count > 1)
        assert not kbit.which_backend(x, weight).fused
    assert "too many resources" in warned()[0]


def test_a_small_gpu_gets_a_shorter_pipeline(monkeypatch, warned):
    def run(real, *args, num_stages=3, **options):
        if num_stages > 1:
            raise triton.OutOfResources(num_stages * 2**15, 2**15, "shared memory")
        return real(*args, num_stages=num_stages, **options)

    replace_triton_run(monkeypatch, run)
    with kbit.use_backend("triton"):
        assert_right("int8 matmul")
        assert not warned()
        triton_launcher.launchers.clear()
        replace_triton_run(monkeypatch, raising(triton.OutOfResources(2, 1, "shared memory")))
        assert_right("int8 matmul")
    assert "shared memory" in warned()[0]


def test_attention_that_fell_back_is_not_captured(monkeypatch, warned):
    x, slots = torch.randn(1, 64, device=DEVICE), steps.Slots(1, DEVICE)
    slots.mask, slots.layers = x > 0, [(x.new_empty(1, 1, 1, 64), x.new_empty(1, 1, 1, 64), 0, 9)]
    step = steps.Attend(x, x, x, None, None, None, 64, 1.0, 0.0, slots, 0, torch.empty_like(x))
    replace_triton_run(monkeypatch, raising(RuntimeError("no driver")))
    with kbit.use_backend("triton"):
        assert dispatch.can_capture([step])
        dispatch.plan_step(step)[0]()
        assert not dispatch.can_capture([step])
    assert_close(step.out, x)


def test_doctor_says_which_and_why(monkeypatch, warned, capsys):
    replace_triton_run(monkeypatch, raising(RuntimeError("ptxas [is] missing")))
    monkeypatch.setitem(backends._PREFERENCE, "cpu", ("triton", "cpu"))
    doctor(as_json=True)
    failed = json.loads(capsys.readouterr().out)["failed_kernels"]
    cause = "gate_kernel: RuntimeError: ptxas [is] missing"
    assert [str(DEVICE), "triton", "the fused step Gate", cause] in [[*f.values()] for f in failed]
    doctor()
    assert cause in capsys.readouterr().out


@pytest.fixture
def _cuda_first(monkeypatch, tmp_path):
    """Without a GPU, the backend takes CPU tensors as an H100's, and its driver does nothing."""
    monkeypatch.setenv("KBIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(launcher, "_function", launcher._function.__wrapped__)
    monkeypatch.setattr(int8_matmul, "_plan", int8_matmul._plan.__wrapped__)
    if DEVICE.type == "cuda":
        return
    monkeypatch.setitem(backends._statuses, "cuda", backends.Status(cuda, ""))
    monkeypatch.setitem(backends._PREFERENCE, "cpu", ("cuda", "cpu"))
    monkeypatch.setattr(cuda, "runs_on", lambda _: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    for module in launcher, linear, grouped, int8_matmul, cuda.steps:
        monkeypatch.setattr(module, "properties", lambda _: driver.Device(*GPUS["sm_90"]))
    for module in driver, launcher, cuda.tensor_maps:
        monkeypatch.setattr(module, "entry_point", lambda *_: lambda *_: 0)
    monkeypatch.setattr(driver, "_context", lambda _: None)
    monkeypatch.setattr(launcher, "current_stream", lambda _: 0)
    monkeypatch.setattr(launcher, "current_gpu", lambda: None)
    for module in linear, int8_matmul:
        monkeypatch.setattr(
            module, "allocator", lambda shape, dtype, _: lambda: torch.empty(shape, dtype=dtype)
        )


@pytest.mark.usefixtures("_cuda_first")
@pytest.mark.parametrize("stage", ["compile", "launch"])
def test_cuda_fails(monkeypatch, warned, stage):
    if stage == "compile":
        run, cause = compiler._run_nvrtc, "NVRTC cannot compile few_rows.cu"
        monkeypatch.setattr(compiler, "_run_nvrtc", lambda file, _, *rest: run(file, b"?", *rest))
    else:
        cause = "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"
        monkeypatch.setattr(launcher, "entry_point", lambda *_: lambda *_: OUT_OF_RESOURCES)
        monkeypatch.setattr(launcher, "_function", lambda *_: None)
    assert_right("matmul", "int8 matmul", "experts", "generation")
    (message,) = warned()
    assert cause in message
    is_hopper = linear.properties(DEVICE.index).architecture == 90
    wanted = cuda.OFFERS.keys() - ({"int8_matmul", "plan_llm_int8"} if not is_hopper else set())
    assert {(site.backend, site.operation) for site in failures.causes} == {
        ("cuda", operation) for operation in wanted
    }


@pytest.mark.parametrize(
    ("status", "text", "kind"),
    [
        (2, "out of memory", torch.OutOfMemoryError),
        (700, "an illegal memory access was encountered", RuntimeError),
        (710, "device-side assert triggered", RuntimeError),
        (901, "operation failed due to a previous error during capture", RuntimeError),
    ],
)
def test_the_state_of_the_gpu_is_not_blamed_on_a_kernel(monkeypatch, warned, status, text, kind):
    replace_triton_run(monkeypatch, raising(RuntimeError(f"Triton Error [CUDA]: {text}")))
    with kbit.use_backend("triton"), pytest.raises(kind, match=text) as by_triton:
        kbit.quantize_tensor(torch.randn(8, 64, device=DEVICE))
    with pytest.raises(kind) as by_cuda:
        driver.check(status)
    assert (by_triton.type, by_cuda.type, failures.causes) == (kind, kind, {})


def test_bad_input_is_not_blamed_on_a_kernel(warned):
    x, weight = torch.randn(1, 64, device=DEVICE), torch.randn(8, 64, device=DEVICE)
    with kbit.use_backend("triton"):
        weight = kbit.quantize_tensor(weight)
        x.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="has no memory"):
            kbit.linear(x, weight)
    assert not failures.causes
