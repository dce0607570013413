import pytest
import torch
from support import assert_close, assert_equal, exact_linear
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import kbit
from kbit.kernels import backends, dispatch
from kbit.ops import planning


@pytest.fixture
def weight(device):
    return kbit.quantize_tensor(torch.randn(48, 64, device=device))


@pytest.mark.parametrize("shape", [(64,), (0, 64), (2, 0, 64), (2, 3, 4, 64)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_any_leading_shape(weight, shape, dtype):
    x = torch.randn(shape, dtype=dtype, device=weight.device, requires_grad=True)
    bias = torch.randn(48, dtype=dtype, device=weight.device, requires_grad=True)
    y = kbit.linear(x, weight, bias)
    assert_close(y, exact_linear(x, weight, bias))
    y.sum().backward()
    assert x.grad.shape == shape
    assert (bias.grad == y.numel() // 48).all()


def test_weight_without_columns_gives_the_bias(device):
    bias, weight = torch.randn(3, device=device), torch.empty(3, 0, device=device)
    y = kbit.linear(torch.empty(2, 0, device=device), kbit.quantize_tensor(weight), bias)
    assert_equal(y, bias.expand(2, 3))


@pytest.fixture(params=["in C++", "in Python"])
def _either_guard(request, monkeypatch):
    backends.plans.clear()
    if request.param == "in Python":
        monkeypatch.setattr(planning, "TensorGuards", None)


@pytest.mark.usefixtures("_either_guard")
def test_a_plan_serves_only_calls_like_its_own(weight, monkeypatch):
    x = torch.randn(64, 64, device=weight.device)
    for view, bias in (x, x[0, :48]), (x.T, x[0, :48]), (x, x[:48, 0]), (x.half(), None):
        assert_close(kbit.linear(view, weight, bias), exact_linear(view, weight, bias))
    kbit.linear(x[None, :1], weight)
    monkeypatch.setattr(dispatch, "plan_linear", None)  # a stride that is never taken is no change
    assert_close(kbit.linear(x[None, :9][:, -1:], weight)[0], exact_linear(x[8:9], weight), 1e-4)


@pytest.mark.usefixtures("_either_guard")
def test_bad_arguments_are_refused_even_after_a_good_call(weight):
    x = torch.randn(2, 64, device=weight.device)
    kbit.linear(x, weight, x[0, :48])
    with pytest.raises(ValueError, match="takes 64 features"):
        kbit.linear(x[:, :48], weight)
    with pytest.raises(ValueError, match="bias must have shape"):
        kbit.linear(x, weight, x[0, :47])
    with pytest.raises(ValueError, match="is on meta"):
        kbit.linear(x.to("meta"), weight)
    with pytest.raises(TypeError, match="int64"):
        kbit.linear(x.long(), weight)
    with pytest.raises(ValueError, match="2 dimensions"):
        kbit.linear(x, kbit.quantize_tensor(x[0]))


@pytest.mark.gpu
def test_input_on_another_device():
    with pytest.raises(ValueError, match="x is on cuda:0, but the weight is on cpu"):
        kbit.linear(torch.ones(1, 64).cuda(), kbit.quantize_tensor(torch.ones(8, 64)))


def test_first_and_second_derivatives(weight):
    inputs = [torch.randn(s, dtype=torch.float64, device=weight.device) for s in [(2, 64), 48]]
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda x, b: kbit.linear(x, weight, b), [t.requires_grad_() for t in inputs])


def test_forward_mode_is_refused_and_not_dropped(weight):
    x = torch.randn(2, 64, device=weight.device)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        kbit.linear(forward_ad.make_dual(x, x), weight)


def test_backward_keeps_only_the_packed_weight(weight):
    x, saved = torch.randn(100, 64, device=weight.device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), lambda t: t):
        kbit.linear(x, weight)
    assert sum(saved) == weight.nbytes


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_tracers_see_the_call(weight, pre_dispatch):
    x, other = torch.randn(2, 3, 64, device=weight.device)
    graph = make_fx(lambda x: kbit.linear(x, weight), pre_dispatch=pre_dispatch)(x)
    assert_equal(graph(other), kbit.linear(other, weight))
