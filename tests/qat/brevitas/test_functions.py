import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_equal

from kbit import qat

INF, NAN = math.inf, math.nan
VALUES = [-2.5, -1.5, -0.5, -0.3, -0.0, 0.0, 0.5, 1.5, 2.5, INF, -INF, NAN]
EXPECTED = {
    "round": [-2, -2, -0.0, -0.0, -0.0, 0, 0, 2, 2, INF, -INF, NAN],
    "ceil": [-2, -1, -0.0, -0.0, -0.0, 0, 1, 2, 3, INF, -INF, NAN],
    "floor": [-3, -2, -1, -1, -0.0, 0, 0, 1, 2, INF, -INF, NAN],
    "round_to_zero": [-2, -1, -0.0, -0.0, 0, 0, 0, 1, 2, INF, -INF, NAN],
    "dpu_round": [-2, -1, -0.0, -0.0, -0.0, 0, 0, 2, 2, INF, -INF, NAN],
    "binary_sign": [-1, -1, -1, -1, 1, 1, 1, 1, 1, 1, -1, -1],
    "ternary_sign": [-1, -1, -1, -1, 0, 0, 1, 1, 1, 1, -1, 0],
    "tensor_clamp": [-1, -1, -0.5, -0.3, -0.0, 0, 0.5, 1.5, 1.5, 1.5, -1, NAN],
    "scalar_clamp": [-1, -1, -0.5, -0.3, -0.0, 0, 0.5, 1.5, 1.5, 1.5, -1, NAN],
    "scalar_clamp_min": [-1, -1, -0.5, -0.3, -0.0, 0, 0.5, 1.5, 2.5, INF, -1, NAN],
}
BOUNDS = {
    "tensor_clamp": (torch.tensor(-1.0), torch.tensor(1.5)),
    "scalar_clamp": (-1.0, 1.5),
    "scalar_clamp_min": (-1.0,),
}
FLOATS = st.lists(st.floats(width=32), min_size=1, max_size=20).map(torch.tensor)
PROPERTY = settings(max_examples=40, deadline=None, derandomize=True)


def assert_values(got, want):
    want = got.new_tensor(want)
    assert_equal(got, want)
    assert_equal(got.signbit()[want == 0], want.signbit()[want == 0])


def gradient(y, x):
    """For incoming gradients of 1, 2, 3 and so on, divided by those."""
    incoming = torch.arange(1, y.numel() + 1).to(y)
    return torch.autograd.grad(y, x, incoming)[0] / incoming


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_straight_through_values_and_gradients(device, name, dtype):
    x = torch.tensor(VALUES, dtype=dtype, device=device, requires_grad=True)
    for function in getattr(qat, f"{name}_ste"), getattr(qat, f"{name}_ste_impl"):
        y = function(x, *BOUNDS.get(name, ()))
        assert y.dtype == dtype
        assert_values(y, EXPECTED[name])
        assert_values(gradient(y, x), [1] * len(x))


@pytest.mark.parametrize("name", ["round_to_zero", "dpu_round", "binary_sign"])
def test_plain_ops_pass_no_gradient(device, name):
    x = torch.tensor(VALUES, device=device, requires_grad=True)
    y = getattr(qat, name)(x)
    assert_values(y, EXPECTED[name])
    assert not y.requires_grad if name == "binary_sign" else not gradient(y, x).any()


def test_abs_has_a_slope_at_zero(device):
    x = torch.tensor([-2, -0.0, 0, 3, NAN], device=device, requires_grad=True)
    y = qat.abs_binary_sign_grad(x)
    assert_values(y, [2, 0, 0, 3, NAN])
    assert_values(gradient(y, x), [-1, 1, 1, 1, -1])


def test_clamps_and_their_bounds(device):
    x, low, high = (
        torch.tensor(values, device=device, requires_grad=True)
        for values in ([-2.0, -1, 0, 1, 2], [-1.0] * 5, [1.0] * 5)
    )
    grads = torch.autograd.grad(qat.tensor_clamp(x, low, high).sum(), [x, low, high])
    assert [g.tolist() for g in grads] == [[0, 1, 1, 1, 0], [1, 0, 0, 0, 0], [0, 0, 0, 0, 1]]
    qat.tensor_clamp_ste(x, low, high).sum().backward()
    assert (low.grad, high.grad) == (None, None)
    assert_values(qat.tensor_clamp(x, high, low), [1] * 5)
    assert_values(qat.scalar_clamp_ste(x, 1.0, -1.0), [-1] * 5)

    with pytest.raises(RuntimeError, match="no gradient"):
        qat.tensor_clamp_(x, low, high)
    plain = x.detach().clone()
    assert qat.tensor_clamp_(plain, low.detach(), high.detach()) is plain
    y = qat.tensor_clamp_ste_(x, low, high)
    for clamped in plain, x, y:
        assert_values(clamped, [-1, -1, 0, 1, 1])
    assert_values(gradient(y, x), [1] * 5)
    assert qat.identity(x) is x


@pytest.mark.parametrize(
    ("signed", "narrow", "lowest", "highest"),
    [(True, False, -8, 7), (True, True, -7, 7), (False, False, 0, 15), (False, True, 0, 14)],
)
def test_integer_ranges(device, signed, narrow, lowest, highest):
    for bits in torch.tensor(4, device=device), torch.tensor(4.0, device=device).requires_grad_():
        assert qat.min_int(signed, narrow, bits) == lowest
        assert qat.max_int(signed, narrow, bits) == highest
    (slope,) = torch.autograd.grad(qat.max_int(signed, narrow, bits), bits)
    assert slope.item() == pytest.approx(math.log(2) * (8 if signed else 16))


@PROPERTY
@given(FLOATS, st.sampled_from(list(EXPECTED)))
def test_any_op_is_idempotent_monotonic_and_transparent(x, name):
    def function(x):
        return getattr(qat, f"{name}_ste")(x, *BOUNDS.get(name, ()))

    before, y = x.clone(), function(x.requires_grad_())
    assert_equal(x, before)
    assert_equal(function(y), y)
    assert (gradient(y, x) == 1).all()
    ordered = function(x[~x.isnan()].sort().values)
    assert (ordered[1:] >= ordered[:-1]).all()


@PROPERTY
@given(st.lists(st.integers(-4000, 4000), min_size=1).map(lambda n: [i / 4 for i in n]))
def test_roundings_agree_with_python(values):
    x = torch.tensor(values)
    for name, rule in ("round", round), ("ceil", math.ceil), ("round_to_zero", math.trunc):
        assert getattr(qat, f"{name}_ste")(x).tolist() == [rule(v) for v in values]
    assert qat.dpu_round(x).tolist() == [math.floor(v + 0.5) if v < 0 else round(v) for v in values]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_gradients_survive_transforms(device):
    def function(x):
        return (qat.round_ste(x) * qat.binary_sign_ste(x)).sum()

    x = torch.tensor([[-1.7, 0.2], [2.4, 3.6]], device=device)
    want = x.round() + x.sign()
    assert_equal(torch.vmap(torch.func.grad(function))(x), want)
    x.requires_grad_()
    for transformed in torch.compile(function, fullgraph=True), torch.jit.trace(function, x):
        for _ in range(3):  # a trace is optimized after its first calls
            assert transformed(x) == 8
            assert_equal(torch.autograd.grad(transformed(x), x)[0], want)
