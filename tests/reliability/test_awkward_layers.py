"""Awkward inputs for every kind of linear layer, with few rows and with enough for LLM.int8."""

import copy

import pytest
import torch
from support import LAYER_FORMATS, assert_close, assert_equal, through_disk
from torch import nn

import kbit
from kbit.nn import QuantConv2d, QuantEmbedding, QuantLinear
from kbit.nn.bnb.linear4bit import LinearNF4
from kbit.nn.bnb.linear8bit import Linear8bitLt


def frozen_int8(*sizes):
    return Linear8bitLt(*sizes, has_fp16_weights=False, threshold=6.0)


KINDS = {
    "Linear4bit": LinearNF4,
    "Linear8bitLt": frozen_int8,
    "trainable": Linear8bitLt,
    "SwitchBack": kbit.nn.SwitchBackLinear,
    "int8 training": lambda *sizes: kbit.nn.Int8TrainingLinear(*sizes, mode="full"),
    "shardable 4": LinearNF4,
    "shardable 8": frozen_int8,
    "int8 activations": LinearNF4,
}


@pytest.fixture(params=KINDS)
def build(request, device):
    """Makes a layer, and its float twin. `build.error` bounds their difference."""

    def build(width=128, height=32, bias=True, dense=None):
        dense = dense or nn.Linear(width, height, bias)
        layer = KINDS[request.param](width, height, bias)
        layer.load_state_dict(dense.state_dict())
        layer.to(device).eval()
        if "shardable" in request.param:
            with pytest.MonkeyPatch.context() as patch:  # before 2.13, it could not be called
                patch.setattr(kbit.distributed.disguise, "NEEDED", False)
                kbit.make_shardable(layer)
        return layer, dense.to(device)

    build.error = 0.2 if KINDS[request.param] is LinearNF4 else 0.03
    with kbit.int8_activations(request.param == "int8 activations"):
        yield build


@pytest.fixture(params=["few", "many"])
def x(request, device):
    rows = 6 if request.param == "few" else 540 if device.type == "cuda" else 72
    x = torch.randn(rows, 128, device=device)
    x[:, 9] = 7
    return x


def test_ranks_and_strides(build, x):
    layer, dense = build()
    shifted = torch.cat([x[0, :1], x.view(-1)])[1:].view_as(x)
    views = x[0], x.view(2, -1, 128), x.view(2, 1, 3, -1, 128), x.T.contiguous().T, shifted
    for view in (*views, x.repeat(2, 1)[::2], x[:1].expand_as(x), x._neg_view()):
        before = view.clone()
        assert_close(layer(view), dense(view), build.error)
        assert_equal(view, before)


@pytest.mark.parametrize("format", ["nf4", "int8"])
def test_a_bias_and_an_input_whose_memory_is_not_their_value(x, format):
    layer, x = QuantLinear(128, 32, format=format, device=x.device), x * 3
    expected = layer(x)
    assert_equal(layer(x.neg()._neg_view()), expected)
    layer.bias = nn.Parameter(layer.bias.detach().neg()._neg_view())
    assert_equal(layer(x), expected)


def test_odd_sizes(build, x):
    for width, height in ((90, 21), (1, 12), (127, 1)):
        layer, dense = build(width, height)
        inputs = torch.randn(len(x) + 40, width, device=x.device)
        assert_close(layer(inputs), dense(inputs), build.error)


@pytest.mark.parametrize("training", [False, True])
def test_an_empty_batch(build, device, training):
    layer, x = build()[0].train(training), torch.empty(2, 0, 128, device=device).requires_grad_()
    (y := layer(x)).sum().backward()
    assert (y.shape, x.grad.shape) == ((2, 0, 32), x.shape)
    assert not layer.bias.grad.any()


def test_what_a_linear_layer_would_refuse(build, x):
    layer, _ = build(bias=False)
    for bad in (x[:, :32], x[:, :127], x.repeat(1, 2), x[0, 0], x.long(), x.cfloat()):
        with pytest.raises((ValueError, TypeError)):
            layer(bad)


def test_range(build, x):
    layer, dense = build(bias=False)
    spike = x.clone()
    spike[1, 2] = 3e7
    for values in ((x * 1e8).bfloat16(), (x * 1e-20).bfloat16(), spike.bfloat16(), x.double()):
        assert layer(values).dtype == values.dtype
        assert_close(layer(values), dense(values.float()), build.error)
    dense.weight.data[3, 9] = 2e6
    assert_close(build(bias=False, dense=dense)[0](x), dense(x), build.error)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_value_spoils_its_own_row(build, x, bad):
    layer, dense = build()
    x[0, 1] = bad
    y = layer(x)
    assert not y[0].isfinite().any()
    assert_close(y[1:], dense(x[1:]), build.error)


def test_copies_and_lenient_loading(build, x):
    (layer, _), (other, _) = build(), build()
    unused = copy.deepcopy(layer), through_disk(layer, weights_only=False)
    other(x)
    other.load_state_dict(through_disk(layer.state_dict()), strict=False)
    for each in (*unused, other):
        assert_equal(each(x), layer(x))


def test_quantizing_a_copy_leaves_the_original_float(device):
    layer = LinearNF4(64, 8)
    copy.deepcopy(layer).to(device)
    assert (layer.quant_state, layer.weight.dtype) == (None, torch.float32)


@pytest.mark.parametrize("kind", [kbit.nn.EmbeddingNF4, kbit.nn.Embedding8bit, QuantEmbedding])
def test_embeddings(device, kind):
    table, layer = torch.randn(9, 70), kind(9, 70)
    layer.load_state_dict({"weight": table})
    indices = torch.tensor([[8, 0], [8, 2]])
    layer.to(device).to(torch.bfloat16)
    assert_close(rows := layer(indices.to(device)), table[indices], 0.12)
    assert rows.dtype == torch.bfloat16
    assert layer(indices[:0].to(device)).shape == (0, 2, 70)


@pytest.mark.parametrize("format", LAYER_FORMATS, ids=str)
def test_every_layer_comes_back_in_every_format(device, tmp_path, format):
    def network():
        layers = nn.Embedding(9, 10), nn.Conv2d(2, 3, (2, 3)), nn.Linear(8, 5)
        return nn.Sequential(*layers).to(device)

    model, indices = network(), torch.randint(9, (4, 2, 3), device=device)
    model[0] = QuantEmbedding.from_embedding(model[0], format)
    model[1] = QuantConv2d.from_conv(model[1], format)
    model[2] = QuantLinear.from_linear(model[2], format)
    kbit.save(model, tmp_path / "model.safetensors")
    loaded = kbit.load(tmp_path / "model.safetensors", network())
    assert [layer.format for layer in loaded] == [format] * 3
    assert_equal(loaded(indices), model(indices))


@pytest.mark.parametrize("kind", ["Linear4bit", "Linear8bitLt", "SwitchBackLinear"])
def test_a_layer_can_stand_in_for_nn_linear(kind, monkeypatch):
    monkeypatch.setattr(torch.nn, "Linear", getattr(kbit.nn, kind))
    layer, x = torch.nn.Linear(64, 32), torch.randn(4, 64)
    want = x @ layer.weight.data.T + layer.bias.data
    assert_close(layer.to("cpu")(x), want, 0.2)
