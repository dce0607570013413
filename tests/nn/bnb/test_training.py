import copy

import pytest
import torch
from support import assert_close, assert_equal, relative_error, through_disk
from torch import nn
from torch.utils.checkpoint import checkpoint

from kbit.nn.bnb.linear8bit import Linear8bitLt
from kbit.nn.bnb.training import Int8TrainingLinear, SwitchBackLinear

VARIANTS = [{}, {"vectorize": True}, {"vector_wise_quantization": True, "mem_efficient": True}]


def results(layer, x, loss=lambda y: y.square().sum()):
    """The output, and the gradients of the input, the weight and the bias."""
    x = x.detach().requires_grad_()
    y = layer(x)
    return [y, *torch.autograd.grad(loss(y), [x, layer.weight, layer.bias])]


def twin(dense, kind, **options):
    layer = kind(dense.in_features, dense.out_features, **options)
    layer.to(dense.weight.device, dense.weight.dtype).load_state_dict(dense.state_dict())
    return layer


@pytest.mark.parametrize("vectorize", [False, True])
@pytest.mark.parametrize("width", [17, 83, 128])
@pytest.mark.parametrize("rows", [13, 128, 256])
def test_switchback_is_within_twice_the_error_of_llm_int8(device, vectorize, width, rows):
    errors = torch.zeros(2, 4)
    for _ in range(12):
        dense = nn.Linear(width, 4 * width, device=device).half()
        x = torch.randn(rows, width, device=device).half()
        layers = (
            twin(dense, SwitchBackLinear, vectorize=vectorize),
            twin(dense, Linear8bitLt),
            dense,
        )
        *found, exact = (results(f, x, lambda y: 1024 * y.abs().mean()) for f in layers)
        errors += torch.tensor(
            [
                [(a - b).detach().float().abs().mean() for a, b in zip(got, exact, strict=True)]
                for got in found
            ]
        )
    assert (errors[0] < 2 * errors[1]).all()


@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_switchback_under_autocast_checkpointing_and_compile(device, options):
    dense, x = nn.Linear(48, 32, device=device), torch.randn(2, 5, 48, device=device)
    layer = twin(dense, SwitchBackLinear, **options)
    eager = results(layer, x)
    with torch.autocast(device.type, torch.bfloat16):
        mixed = results(layer, x)
    assert [t.dtype for t in mixed] == [torch.bfloat16, *[torch.float32] * 3]
    for a, b, exact in zip(eager, mixed, results(dense, x), strict=True):
        assert_close(a, exact, 0.02)
        assert_close(b, exact, 0.03)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for run in (compiled, lambda x: checkpoint(layer, x, use_reentrant=False)):
        run.weight, run.bias = layer.weight, layer.bias
        torch.testing.assert_close(results(run, x), eager)


def test_mem_efficient_saves_the_int8_input(device):
    saved, x = [], torch.randn(1000, 48, device=device)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t), lambda t: t):
        SwitchBackLinear(48, 32, device=device, mem_efficient=True)(x)
    assert [t.dtype for t in saved if t.shape == x.shape] == [torch.int8]


@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_prepare_for_eval(device, options):
    layer, x = SwitchBackLinear(48, 32, device=device, **options), torch.randn(5, 48, device=device)
    y = layer(x)
    layer.prepare_for_eval()
    layer.prepare_for_eval()
    assert [p.dtype for p in layer.parameters()] == [torch.int8, torch.float32]
    fresh = SwitchBackLinear(48, 32, device=device)
    fresh.load_state_dict(through_disk(layer.state_dict()))
    for other in (layer, fresh, copy.deepcopy(layer).cpu().to(device)):
        assert_equal(other(x), y)
    assert torch.autograd.grad(layer(x.requires_grad_()).sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("scaling", ["tensor", "vector", "minmax"])
def test_each_mode_quantizes_its_own_matmuls(device, scaling):
    dense, x, grad = (
        nn.Linear(48, 32, device=device),
        *(torch.randn(40, n).to(device) for n in (48, 32)),
    )
    found = {
        mode: results(
            twin(dense, Int8TrainingLinear, mode=mode, scaling=scaling),
            x,
            lambda y: (y * grad).sum(),
        )
        for mode in ("off", "forward", "forward+wgrad", "full")
    }
    exact = results(dense, x, lambda y: (y * grad).sum())
    assert_equal(found["off"], exact)
    for mode, got in found.items():
        assert all(relative_error(a, b) < 0.02 for a, b in zip(got, exact, strict=True))
        assert (relative_error(got[2], exact[2]) > 1e-3) == (mode in ("forward+wgrad", "full"))
        assert torch.equal(got[1], found["forward"][1]) == mode.startswith("forward")


def test_minmax_suits_inputs_that_are_not_centred(device):
    dense, x = nn.Linear(64, 32, bias=False, device=device), torch.rand(40, 64, device=device) + 20
    dense.weight.data = (
        torch.randint(-127, 128, (32, 64), device=device)
        .float()
        .index_fill(1, torch.tensor([0], device=device), 127)
    )
    errors = [
        relative_error(twin(dense, Int8TrainingLinear, bias=False, scaling=s)(x), dense(x))
        for s in ("minmax", "vector")
    ]
    assert errors[0] < errors[1] / 20


@pytest.mark.parametrize("scaling", ["tensor", "minmax"])
def test_empty_batch_and_single_vector(device, scaling):
    layer = Int8TrainingLinear(8, 4, device=device, mode="full", scaling=scaling)
    assert not results(layer, torch.empty(0, 8, device=device))[2].any()
    assert layer(torch.ones(8, device=device)).shape == (4,)


def test_misspelt_options():
    for options in ({"mode": "all"}, {"scaling": "row"}):
        with pytest.raises(ValueError, match="must be one of"):
            Int8TrainingLinear(8, 8, **options)


def test_a_gradient_of_zeros_with_no_memory(device):
    x = torch.randn(8, 64, device=device, requires_grad=True)
    SwitchBackLinear(64, 64, device=device)(x).sgn().sum().backward()
    assert not x.grad.any()
