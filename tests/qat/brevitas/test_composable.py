import math
import pickle

import pytest
import torch
from support import assert_equal
from torch.testing import assert_close

from kbit import qat


def rescaling(narrow=False, signed=True, width=None, scaling=None):
    return qat.RescalingIntQuant(
        qat.IntQuant(narrow, signed, qat.Identity()),
        scaling or qat.ParameterScaling(1.0),
        qat.IntScaling(narrow),
        qat.ZeroZeroPoint(),
        width or qat.BitWidthConst(4),
    )


def slopes(y, *inputs):
    """For each input, the derivative of each output by it, or by its own element."""
    rows = [torch.autograd.grad(v, inputs, retain_graph=True, materialize_grads=True) for v in y]
    return [pytest.approx([g.sum().item() for g in column]) for column in zip(*rows, strict=True)]


def test_constant_width(device):
    width = qat.BitWidthConst(4, device=device)
    assert_close(width(), torch.tensor(4.0, device=device))
    assert not width.state_dict()
    for impossible in 4.0, 0, -1:
        with pytest.raises((TypeError, ValueError), match="bit_width"):
            qat.BitWidthConst(impossible)


@pytest.mark.parametrize(
    ("offset", "value", "slope"),
    [(0.5, 2, 1), (1.5, 4, 1), (2.5, 4, 1), (-1.2, 3, -1), (100, 102, 1), (-0.0, 2, 1)],
)
def test_learned_width(device, offset, value, slope):
    width = qat.BitWidthParameter(5, device=device)
    assert (width.bit_width_base, width.bit_width_offset, width()) == (2, 3, 5)
    width.bit_width_offset.data.fill_(offset)
    width().backward()
    assert (width(), width.bit_width_offset.grad) == (value, slope)


def test_learned_width_limits_and_loading():
    assert qat.BitWidthParameter(8, bit_width_offset_max_val=6)() == 6
    assert qat.BitWidthParameter(2, bit_width_offset_min_val=3)() == 3
    with pytest.raises(RuntimeError, match="below"):
        qat.BitWidthParameter(1)
    for override, expected in (False, 7), (True, 4):
        for state in {"bit_width": torch.tensor(7.0)}, qat.BitWidthParameter(7).state_dict():
            width = qat.BitWidthParameter(4, override_pretrained_bit_width=override)
            width.load_state_dict(state)
            assert width() == expected


@pytest.mark.parametrize(
    ("make", "values", "by_x", "by_scale", "bits"),
    [
        (qat.BinaryQuant, [-2, -2, 2, 2, 2], [2] * 5, [-1, -1, 1, 1, 1], 1),
        (qat.ClampedBinaryQuant, [-2, -2, 2, 2, 2], [0, 2, 2, 2, 0], [-3, -1, 1, 1, 3], 1),
        (
            lambda scaling: qat.ClampedBinaryQuant(scaling, qat.TensorClampSte()),
            *([-2, -2, 2, 2, 2], [2] * 5, [-1, -1, 1, 1, 1], 1),
        ),
        (
            lambda scaling: qat.TernaryQuant(scaling, 0.5),
            *([-2, 0, 0, 2, 2], [2, 0, 0, 2, 2], [-1, 0, 0, 1, 1], 2),
        ),
    ],
)
def test_binary_and_ternary(device, make, values, by_x, by_scale, bits):
    quantizer = make(qat.ParameterScaling(2.0)).to(device)
    x = torch.tensor([-3.0, -1, 0, 2, 2.5], device=device, requires_grad=True)
    y, *rest = quantizer(x)
    assert y.tolist() == values
    assert rest == [2, 0, bits] == [2, quantizer.zero_point(), quantizer.bit_width()]
    assert slopes(y, x, quantizer.scaling_impl.value) == [by_x, by_scale]
    assert quantizer(x * math.nan)[0][0] == (-2 if bits == 1 else 0)


def test_integers(device):
    scale, zero, bits, x = (
        torch.tensor(value, device=device, requires_grad=True)
        for value in (2.0, 0.0, 3.0, [-12.0, -9, 1, 6.5, 7])
    )
    quantizer, edge = qat.IntQuant(False, True, qat.Identity()), 2 * math.log(2) * 4
    assert quantizer.to_int(scale, zero, bits, x).tolist() == [-4, -4, 0, 3, 3]
    assert (quantizer.min_int(bits), quantizer.max_int(bits)) == (-4, 3)
    assert slopes(quantizer(scale, zero, bits, x), x, scale, zero, bits) == [
        [0, 1, 1, 1, 0],
        [-4, 0.5, -0.5, -0.25, 3],
        [-2, 0, 0, 0, -2],
        [-edge, 0, 0, 0, edge],
    ]
    unmasked = qat.IntQuant(False, True, tensor_clamp_impl=qat.TensorClampSte())
    assert slopes(unmasked(scale, zero, bits, x), x, scale, zero, bits) == [
        *([1] * 5, [2, 0.5, -0.5, -0.25, -0.5], [0] * 5, [0] * 5)
    ]
    ties = x.new_tensor([1, 3, math.nan])
    assert_equal(quantizer(scale, zero + 1, bits, ties), x.new_tensor([2, 2, math.nan]))
    assert not quantizer(scale * 0, zero, bits, x * 0).any()


@pytest.mark.parametrize(
    ("narrow", "signed", "steps"),
    [(True, True, 7), (False, True, 8), (False, False, 15), (True, False, 14)],
)
def test_rescaling(device, narrow, signed, steps):
    y, scale, zero, bits = rescaling(narrow, signed).to(device)(torch.ones(2, device=device))
    assert (scale.item(), zero, bits) == (pytest.approx(1 / steps), 0, 4)
    assert y.tolist() == pytest.approx([0.875 if steps == 8 else 1] * 2)


def test_scaling(device):
    x, threshold = torch.zeros(3, device=device), torch.tensor(4.0, device=device)
    fixed = qat.ConstScaling(-2.0, device=device)
    assert (fixed(x).tolist(), fixed(x, threshold).tolist(), fixed.state_dict()) == ([2], 0.5, {})
    assert qat.ConstScaling(3.0, qat.PowerOfTwoRestrictValue(), device=device)(x) == 4
    logarithmic = qat.ParameterScaling(8.0, (2, 1), qat.LogFloatRestrictValue(), device=device)
    assert (logarithmic.value.tolist(), logarithmic(x).tolist()) == ([[3], [3]], [[8], [8]])
    start = torch.tensor([-2, 0, 0.1, 3])
    learned = qat.ParameterScaling(start, scaling_min_val=0.5, device=device)
    assert learned(x, threshold).tolist() == [0.5, 0.125, 0.125, 0.75]
    assert slopes(learned(x, threshold), learned.value) == [[-0.25, 0, 0.25, 0.25]]


def test_first_calls_are_delayed(device):
    quantizer = qat.BinaryQuant(qat.ConstScaling(1.0), quant_delay_steps=2).to(device)
    x = torch.tensor([0.25], device=device)
    assert [quantizer(x)[0].item() for _ in range(4)] == [0.25, 0.25, 1, 1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: qat.BinaryQuant(qat.ConstScaling(1.0), signed=False), "unsigned"),
        (lambda: qat.TernaryQuant(qat.ConstScaling(1.0), -1), "threshold"),
        (lambda: qat.ParameterScaling(torch.ones(3), (2,)), "shape"),
        (lambda: qat.ConstScaling(-1.0, qat.LogFloatRestrictValue()), "cannot hold"),
        (lambda: rescaling(narrow=True, width=qat.BitWidthConst(1)), "single level"),
    ],
)
def test_refusals(make, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        make()


@pytest.mark.parametrize(
    "make",
    [
        lambda: qat.ClampedBinaryQuant(qat.ParameterScaling(0.5), quant_delay_steps=1),
        lambda: qat.TernaryQuant(qat.ParameterScaling(0.5), 0.5),
        lambda: rescaling(width=qat.BitWidthParameter(3)),
    ],
)
def test_any_dtype_pickle_and_compile(device, make):
    quantizer, x = make().to(device), torch.randn(4, 8, device=device, requires_grad=True)
    for dtype in torch.bfloat16, torch.float16, torch.float64:
        assert quantizer(x.to(dtype))[0].dtype == dtype
    twin = pickle.loads(pickle.dumps(quantizer))
    results = []
    for module in quantizer, torch.compile(twin, fullgraph=True, backend="aot_eager"):
        y = module(x)[0]
        results.append([y, *torch.autograd.grad(y.sum(), [x, *module.parameters()])])
    assert_close(*results)
