import copy
import pickle

import pytest
import torch
from qat_support import Sequences, train
from support import assert_close, assert_equal
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from kbit import qat
from kbit.nn.unfused import unfuse


def assert_unfused_is_the_same(layer, *args, **kwargs):
    unfuse(twin := copy.deepcopy(layer))
    torch.testing.assert_close(twin(*args, **kwargs), layer(*args, **kwargs))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_first": True, "bias": False},
        {"kdim": 6, "vdim": 4, "add_bias_kv": True, "add_zero_attn": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("need_weights", [False, True])
def test_attention_computes_as_pytorch_does(options, need_weights):
    layer = nn.MultiheadAttention(8, 2, **options)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.3)
    inputs = torch.randn(3, 2, 8), torch.randn(5, 2, layer.kdim), torch.randn(5, 2, layer.vdim)
    batch = [x.transpose(0, 1) if layer.batch_first else x for x in inputs]
    padding, later = torch.arange(5) >= torch.tensor([[5], [3]]), torch.ones(3, 5).triu(1).bool()
    for masks in [
        {},
        {"key_padding_mask": padding, "attn_mask": later},
        {"attn_mask": torch.randn(4, 3, 5), "average_attn_weights": False},
    ]:
        assert_unfused_is_the_same(layer, *batch, need_weights=need_weights, **masks)
    assert_unfused_is_the_same(layer, *(x[:, 0] for x in inputs), padding[1], need_weights)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "proj_size": 3}),
        (nn.LSTM, {"batch_first": True, "bias": False}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers_compute_as_pytorch_does(kind, options):
    layer, x = kind(4, 6, **options), torch.randn(5, 5, 4)
    packed = pack_padded_sequence(x, [2, 5, 1, 5, 3], enforce_sorted=False)
    for given in x, x[0], packed:
        assert_unfused_is_the_same(layer, given)
        assert_unfused_is_the_same(layer, given, layer(given)[1])
    unfuse(layer)
    with pytest.raises(RuntimeError, match="hidden state has shapes"):
        layer(x, layer(x[:2, :2])[1])


def test_they_train_and_freeze(device):
    plain, x = Sequences().to(device), torch.randn(8, 3, 8, device=device)
    report = qat.prepare(model := copy.deepcopy(plain), "int8", "int8", example=x, all_layers=True)
    assert (len(report.quantized), report.skipped, report.folded) == (13, (), {"norm": "up"})
    assert train(model, x, 10)[-1] < 1.5
    assert all(p.grad.any() for name, p in model.named_parameters() if "weight" in name)
    model.load_state_dict(plain.state_dict())
    qat.calibrate(model, x)
    with torch.no_grad():
        assert_close(want := model.eval()(x), plain.eval()(x), 0.05)
        qat.freeze(model)
        assert_close(model(x), want, 2e-3)
        assert_equal(pickle.loads(pickle.dumps(model))(x), model(x))


@pytest.mark.parametrize("activations", ["int4", qat.Scheme("int4", scale="statistics")], ids=str)
def test_a_recurrent_layer_can_be_recomputed_from_its_first_step(activations):
    qat.prepare(plain := nn.GRU(4, 6), "int4", activations, all_layers=True)
    saving = copy.deepcopy(plain)
    for x in torch.randn(3, 5, 2, 4):
        plain(x)[0].sum().backward()
        checkpoint(saving, x, use_reentrant=False)[0].sum().backward()
        assert_equal(saving.hh_l0.weight.grad, plain.hh_l0.weight.grad)
        assert_equal(saving.state_dict(), plain.state_dict())


def test_a_transposed_convolution_has_a_scale_for_each_output_channel():
    layer, x = qat.ConvTranspose2d(4, 6, 3, 2, 1, 1, 2, weights="int8"), torch.randn(2, 4, 5, 5)
    layer.weight.data[:2, 0] *= 1000
    want = torch.conv_transpose2d(x, layer.weight, layer.bias, 2, 1, 1, 2)
    qat.freeze(layer)
    assert_close(layer(x)[:, 1:], want[:, 1:], 0.02)
    assert layer.weight.shape == (4, 3, 3, 3)


def test_layers_that_stay_float_stay_as_they_were():
    model = Sequences()
    nn.utils.parametrizations.weight_norm(model.lstm, "weight_hh_l0")
    report = qat.prepare(model, overrides={"gru": None, "self_attn": None}, all_layers=True)
    assert set(report.quantized) == {"up", *(f"encoder.layers.0.linear{n}" for n in (1, 2))}
    assert type(model.gru) is nn.GRU
    assert model.encoder.layers[0].self_attn.in_proj_weight.shape == (24, 8)
    assert model(torch.randn(2, 3, 8)).shape == (2, 6, 8)


@pytest.mark.parametrize("options", [(4, 4, 3), (4, 6, 3, 1, 0, 0, 2)])
def test_a_frozen_transposed_convolution_loads_a_float_weight(options):
    plain, x = nn.ConvTranspose2d(*options), torch.randn(2, 4, 5, 5)
    qat.freeze(layer := qat.ConvTranspose2d(*options, weights="int8"))
    layer.load_state_dict(plain.state_dict())
    assert_close(layer(x), plain(x), 0.02)
    with pytest.raises(RuntimeError, match=r"weight has shape \(6, 2, 3, 3\)"):
        layer.load_state_dict({"weight": torch.ones(6, 2, 3, 3), "bias": plain.bias})


def test_attention_refuses_shapes_that_pytorch_refuses():
    unfuse(layer := nn.MultiheadAttention(8, 2))
    query, key = torch.randn(3, 2, 8), torch.randn(5, 2, 8)
    for name, shape in ("key_padding_mask", (5, 2)), ("attn_mask", (5, 3)):
        with pytest.raises(RuntimeError, match=f"{name} has shape"):
            layer(query, key, key, **{name: torch.zeros(shape)})
    with pytest.raises(RuntimeError, match="batch size"):
        layer(query, key[:, :1], key[:, :1])


def test_attention_with_a_computed_output_weight_stays_float():
    model = nn.Sequential(nn.MultiheadAttention(8, 2), nn.Linear(8, 8))
    nn.utils.parametrizations.weight_norm(model[0].out_proj)
    report = qat.prepare(model, all_layers=True)
    assert set(report.quantized) == {"1"}
    assert "tied or computed" in str(report)
