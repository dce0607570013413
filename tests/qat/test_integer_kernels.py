import copy

import pytest
import torch
from support import assert_close
from torch.profiler import profile

from kbit import qat
from kbit.ops.integer import has_integer_convolution

SHIFTED = qat.Scheme("int8", zero_point=True)
needs_onednn = pytest.mark.skipif(not has_integer_convolution(), reason="needs AVX2 and oneDNN")


def frozen(layer, x):
    """With the largest codes throughout, whose products saturate in a kernel that lets them."""
    layer.weight.data = layer.weight.data.sign() + 0.01 * layer.weight.data
    qat.calibrate(layer, x)
    want = layer.eval()(x)
    qat.freeze(layer)
    return want


@needs_onednn
@pytest.mark.parametrize("activations", ["int8", SHIFTED, "int4"], ids=str)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (qat.Conv2d, {"padding": 1, "stride": 2}),
        (qat.Conv2d, {"padding": 2, "dilation": 2, "groups": 8, "bias": False}),
        (qat.Conv2d, {"padding": 1, "padding_mode": "reflect", "groups": 2}),
        (qat.Conv1d, {"padding": "same"}),
        (qat.Conv3d, {"padding": (0, 1, 1), "weights": "int7"}),
    ],
)
def test_convolutions_are_exact_and_keep_the_memory_format(kind, options, activations):
    layer = kind(8, 8, 3, **{"weights": "int8"} | options, activations=activations)
    x = torch.rand(2, 8, *(6, 5, 4)[: len(layer.stride)]) - 0.2
    want, last = frozen(layer, x), x.movedim(1, -1).contiguous().movedim(-1, 1)
    with torch.no_grad():
        assert_close(layer._in_integers(x, layer._activations.grid), want, 1e-5)
        assert layer(x).is_contiguous()
        assert_close(layer(last), want, 1e-5)
        assert x.dim() == 3 or layer(last).stride(1) == 1
        assert_close(layer(x[0]), want[0], 1e-5)
        assert_close(layer(x[:1]), want[:1], 1e-5)


@needs_onednn
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_convolution_follows_its_weight(mode):
    x = torch.randn(1, 4, 5, 5)
    with mode():
        layer, other = (qat.Conv2d(4, 4, 3, weights="int8", activations="int8") for _ in range(2))
        _, want = frozen(layer, x), frozen(other, x)
        with profile() as calls:
            layer(x)
        names = {event.name for event in calls.events()}
        assert "onednn::qconv_pointwise" in names
        assert "aten::convolution" not in names
        layer.load_state_dict(other.state_dict())
        assert_close(layer(x), want, 1e-5)
        assert_close(copy.deepcopy(layer)(x), want, 1e-5)


def test_awkward_inputs_of_a_convolution():
    layer, x = qat.Conv2d(4, 4, 1, weights="int8", activations="int8"), torch.randn(3, 4, 2, 2)
    frozen(layer, x)
    assert layer(x.clone().requires_grad_()).grad_fn
    with torch.no_grad():
        x[0, 0] = torch.inf
        assert_close(layer(x), layer(x.clamp_max(1e6)), 1e-6)
        x[1, 0] = torch.nan
        assert layer(x).isnan().flatten(1).all(1).tolist() == [False, True, False]
        assert layer(x[:0]).shape == (0, 4, 2, 2)
        with pytest.raises(RuntimeError, match="4 channels"):
            layer(x[:, :3])
        frozen(
            wide := qat.Conv2d(4, 4, 3, 2, weights="int8", activations="int8"),
            torch.rand(1, 4, 3, 3),
        )
        with pytest.raises(RuntimeError, match="Kernel size"):
            wide(x[2:])


@pytest.mark.parametrize(
    "activations", ["int8", SHIFTED, qat.Scheme("int8", signed=False)], ids=str
)
def test_large_matmuls_are_exact(activations):
    layer = qat.Linear(520, 512, weights="int8", activations=activations)
    want = frozen(layer, x := torch.rand(2, 128, 520) - 0.2)
    with torch.no_grad():
        assert_close(layer._in_integers(x, layer.bias, layer._activations.grid), want, 1e-5)
        assert_close(layer(x), want, 1e-5)
