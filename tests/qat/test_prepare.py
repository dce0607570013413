import copy
import pickle

import pytest
import torch
from qat_support import PRESETS, Mixed, mlp, tokens, train
from support import assert_close, assert_equal, relative_error, through_disk
from torch import nn
from torch.utils.checkpoint import checkpoint

from kbit import qat
from kbit.qat import Scheme

STATISTICS = Scheme("int4", scale="statistics")
LEARNED_WIDTH = Scheme("int6", learn_bits=True)


def test_layers_keep_their_identity_parameters_and_hooks():
    model, calls = Mixed().eval(), []
    before, layer = dict(model.named_parameters()), model.conv2
    layer.register_forward_hook(lambda *_: calls.append(1))
    report = qat.prepare(model, "ternary", "int4")
    assert model.conv2 is layer
    assert (type(layer), layer.input_quantizer.training) == (qat.Conv2d, False)
    assert all(model.get_parameter(name) is parameter for name, parameter in before.items())
    assert report.quantized["embed"] == "weights ternary; activations float"
    assert "conv1, conv2, conv3 and 2 more: weights ternary; activations int4" in str(report)
    model.train()(tokens())
    assert calls == [1]


@pytest.mark.parametrize("format", PRESETS)
def test_every_format_trains(device, format):
    model, x = mlp(device), torch.randn(16, 32, device=device)
    qat.prepare(model, format, None if format == "nf4" else format)
    losses = train(model, x, 60)
    assert losses[-1] < losses[0] / 2
    assert all(parameter.grad.any() for parameter in model.parameters())
    levels = {"binary": 2, "ternary": 3}.get(format) or 2 ** int(format[-1])
    assert max(len(row.unique()) for row in model[2].quantized_weight()) <= levels


def test_a_trained_model_stays_close_and_finer_scales_stay_closer():
    weight = torch.randn(16, 256) * torch.rand(16, 8).repeat_interleave(32, 1) * torch.rand(16, 1)

    def error(scheme, shift=0):
        layer = qat.Linear(256, 16, weights=scheme)
        layer.weight.data = weight + shift  # the scales are fitted on first use
        return relative_error(layer.quantized_weight(), layer.weight)

    errors = [error(Scheme("int4", granularity=unit)) for unit in ("tensor", "channel", 32)]
    assert errors == sorted(errors, reverse=True)
    assert error("int8") < 0.01
    assert error("int4") < error(STATISTICS)
    assert error(Scheme("int4", zero_point=True), 2) < error("int4", 2) * 0.6


def test_one_autograd_node_for_each_quantizer(device):
    layer = qat.Linear(8, 4, activations="int4", device=device)
    x = torch.randn(3, 8, device=device, requires_grad=True)
    for y in layer.quantized_weight(), layer.input_quantizer(x):
        assert [type(node).__name__ for node, _ in y.grad_fn.next_functions[:2]] == [
            "AccumulateGrad"
        ] * 2


@pytest.mark.parametrize("weights", ["binary", "int4", Scheme("int2", zero_point=True)], ids=str)
def test_a_layer_of_zeros_learns(weights):
    model, x = mlp(), torch.randn(8, 32)
    nn.init.zeros_(model[0].weight), nn.init.zeros_(model[0].bias)
    model[1] = nn.Tanh()
    qat.prepare(model, weights, "int8")
    losses = train(model, x, 60)
    assert losses[-1] < losses[0] / 4


def test_weights_that_are_set_before_the_first_call_get_new_scales():
    model, other = mlp(), mlp()
    qat.prepare(model, "int8")
    qat.prepare(other, "int8")
    nn.init.normal_(model[0].weight, std=1e-4)
    other.load_state_dict(other.state_dict() | {"0.weight": model[0].weight})
    for layer in model[0], other[0]:
        assert_close(layer.quantized_weight(), model[0].weight, 0.01)


def test_a_moving_average_keeps_the_learned_scales():
    model, x = nn.Sequential(qat.Linear(32, 8, weights="int2")), torch.randn(8, 32)
    average = torch.optim.swa_utils.AveragedModel(model)
    train(model, x, 30)
    average.update_parameters(model)
    assert_equal(average(x), model(x))


def test_warming_up_forgets_a_wild_batch_and_can_be_recomputed():
    model, x = mlp(), torch.randn(64, 32)
    qat.prepare(model, "int4", "int4")
    twin = copy.deepcopy(model)
    (model(x) + model(x * 30)).sum().backward()
    sum(checkpoint(twin, v, use_reentrant=False) for v in (x, x * 30)).sum().backward()
    assert_close(twin[0].weight.grad, model[0].weight.grad)
    for _ in range(30):
        model(x)
    assert relative_error(model[0].input_quantizer.eval()(x), x) < 0.13


def test_activations_stay_channels_last(device):
    layer = qat.Conv2d(4, 4, 1, activations="int4", device=device)
    x = torch.randn(2, 4, 3, 5, device=device)
    y = layer.input_quantizer(x.contiguous(memory_format=torch.channels_last))
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_close(y, layer.input_quantizer(x))


def test_overrides():
    model = Mixed()
    overrides = {"conv*": "int8", "conv3": None, "head": {"activations": None}, "head.2": "binary"}
    report = qat.prepare(model, "int2", "int4", overrides=overrides)
    assert report.quantized == {
        "embed": "weights int2; activations float",
        "conv1": "weights int8; activations int4",
        "conv2": "weights int8; activations int4",
        "head.0": "weights int2; activations float",
        "head.2": "weights binary; activations float",
    }
    assert type(model.conv3) is nn.Conv3d
    assert "Skipped conv3: it was asked to stay float" in str(report)
    assert list(qat.prepare(model, "int3").quantized) == ["conv3"]


def test_layers_left_in_float_are_reported():
    model = nn.ModuleDict({"rnn": nn.GRU(4, 4), "up": nn.ConvTranspose2d(2, 2, 2)})
    model.update(
        {"bounded": nn.Embedding(4, 4, max_norm=1), "tied": nn.Embedding(4, 4, sparse=True)}
    )
    model.update({"head": nn.Linear(4, 4), "attention": nn.MultiheadAttention(4, 1)})
    model.head.weight = model.tied.weight
    with pytest.raises(ValueError, match="up has an override, but stays float"):
        qat.prepare(model, overrides={"up": "int8"})
    report = qat.prepare(model)
    assert not report.quantized
    assert {layer.name for layer in report.skipped} == {*model, "attention.out_proj"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int9"}, "unknown format 'int9'"),
        ({"weights": "int1"}, "unknown format"),
        ({"weights": None}, "nothing would be quantized"),
        ({"weights": Scheme("int4", signed=False)}, "weights are signed"),
        ({"activation": "int4"}, "unexpected keyword"),
        ({"activations": "nf4"}, "nf4 is for weights"),
        ({"activations": Scheme("int4", granularity="channel")}, "one scale"),
        ({"overrides": {"3": "int8"}}, "'3' matches no layer"),
        ({"overrides": {"1": None}}, "'1' matches no layer"),
        ({"overrides": {"2": {"weight": "int8"}}}, "not 'weight'"),
        ({"overrides": {"2": {"weights": None, "activations": "int8"}}}, "float weights"),
    ],
)
def test_bad_options_change_nothing(options, message):
    model = mlp()
    with pytest.raises((ValueError, TypeError), match=message):
        qat.prepare(model, **options)
    assert repr(model) == repr(mlp())


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("int4", {"granularity": "chanel"}),
        ("int4", {"granularity": 0}),
        ("int4", {"scale": "learnt"}),
        ("int4", {"zero_point": "yes"}),
        ("int4", {"learn_bits": True, "scale": "statistics"}),
        ("binary", {"zero_point": True}),
    ],
)
def test_bad_schemes(format, options):
    with pytest.raises((ValueError, TypeError), match=r"granularity|scale|zero.point"):
        Scheme(format, **options)


def test_calibration(device):
    model = nn.Sequential(nn.BatchNorm1d(32), mlp()).to(device)
    x = torch.randn(200, 32, device=device)
    want = model.eval()(x)
    qat.prepare(model, "int8", "int8")
    for call in lambda: model(x), lambda: qat.freeze(model):
        with pytest.raises(RuntimeError, match="not calibrated"):
            call()
    twin = copy.deepcopy(model)
    qat.calibrate(model.train(), [(batch, "labels") for batch in x.split(64)])
    assert model[0].training
    assert not model[0].running_mean.any()
    assert_close(model.eval()(x), want, 0.03)
    qat.calibrate(twin, x)
    assert_close(twin(x), model(x), 1e-2)
    assert model[1][0].input_quantizer(x).min() < 0
    assert model[1][2].input_quantizer(x).min() == 0  # unsigned, after a ReLU


@pytest.mark.parametrize(
    ("batches", "message"), [([], "no batch"), ([torch.full((2, 32), torch.inf)], "infinity")]
)
def test_calibration_refusals(batches, message):
    model = mlp()
    with pytest.raises(ValueError, match="quantizes no activations"):
        qat.calibrate(model, batches)
    qat.prepare(model, "int4", "int4")
    with pytest.raises(ValueError, match=message):
        qat.calibrate(model, batches)


def test_activation_statistics_follow_the_data(device):
    layer = qat.Linear(64, 4, activations=STATISTICS, device=device)
    x, quantizer = torch.randn(64, 64, device=device), layer.input_quantizer
    assert not list(quantizer.parameters())
    for factor in 1, 0, *[50] * 60:
        assert relative_error(quantizer(x * factor), x * factor) < 0.13
    assert relative_error(quantizer.eval()(x * 50), x * 50) < 0.13


def test_activations_with_a_zero_point():
    x = nn.functional.gelu(torch.randn(64, 64) * 2)
    plain, shifted = (
        relative_error(qat.Linear(64, 4, activations=scheme).input_quantizer(x), x)
        for scheme in ("int4", Scheme("int4", zero_point=True))
    )
    assert shifted < plain * 0.8


def test_a_penalty_narrows_learned_widths(device):
    model, x = mlp(device), torch.randn(16, 32, device=device)
    qat.prepare(
        model, LEARNED_WIDTH, LEARNED_WIDTH, overrides={"2": Scheme("int3", learn_bits=True)}
    )
    assert qat.size_penalty(model).item() == pytest.approx((2048 * 6 + 256 * 3) / 2304)
    train(model, x, 80, lambda: qat.size_penalty(model) + qat.size_penalty(model, "activations"))
    assert (model[0].weight_quantizer.bits, model[2].input_quantizer.bits) == (2, 2)
    assert len(model[0].quantized_weight()[0].unique()) <= 4
    qat.freeze(model)
    assert model[0].format.name == "int2"
    with pytest.raises(ValueError, match="no weights have a learned width"):
        qat.size_penalty(model)


@pytest.mark.parametrize("scheme", ["binary", STATISTICS, LEARNED_WIDTH], ids=str)
def test_training_resumes_exactly(device, scheme):
    model, fresh, x = mlp(device), mlp(device), torch.randn(8, 32, device=device)
    for each in model, fresh:
        qat.prepare(each, scheme, scheme)
    train(model, x)
    fresh.load_state_dict(through_disk(model.state_dict()))
    twins = fresh, copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    want = model(x), model.eval()(x)
    for twin in twins:
        assert_equal((twin(x), twin.eval()(x)), want)


@pytest.mark.parametrize(
    ("weights", "activations", "message"),
    [
        ("int2", "int8", r"0.weight_quantizer: the checkpoint is int4 .*, not int2"),
        ("int4", "int4", "0.input_quantizer: the checkpoint is int8, not int4"),
        (Scheme("int4", granularity=16), "int8", r"not int4 \(blocks of 16\)"),
        ("int4", Scheme("int8", signed=True), r"not int8 \(signed\)"),
        ("int4", None, "Unexpected key"),
    ],
)
def test_a_checkpoint_of_another_width_is_refused(weights, activations, message):
    stored, model = mlp(), mlp()
    qat.prepare(stored, "int4", "int8")
    qat.prepare(model, weights, activations)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(stored.state_dict())
    if activations:
        assert_equal(model.state_dict(), before)


@pytest.mark.parametrize("start", ["cpu", "meta"])
def test_a_float_checkpoint_gets_new_scales(start):
    trained, model, x = mlp(), mlp(start), torch.randn(8, 32)
    trained[0].weight.data *= 100
    qat.prepare(model, "int8", "int8")
    model.load_state_dict(trained.state_dict(), assign=start == "meta")
    assert_close(model(x), trained(x), 0.03)


@pytest.mark.parametrize("scheme", ["int4", STATISTICS, LEARNED_WIDTH], ids=str)
def test_compile_and_checkpointing_give_the_same_gradients(device, scheme):
    model, x = mlp(device), torch.randn(8, 32, device=device)
    qat.prepare(model, scheme, scheme)
    qat.calibrate(model, x)
    results, compiled = [], torch.compile(model, fullgraph=True, backend="aot_eager")
    for run in model, compiled, lambda x: checkpoint(model, x, use_reentrant=False):
        y = run(x) + run(x * 2)
        results.append([y, *torch.autograd.grad(y.square().sum(), list(model.parameters()))])
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=1e-4, atol=1e-4)


def test_low_precision_leaves_scales_in_float32(device):
    model, x = mlp(device), torch.randn(8, 32, device=device)
    qat.prepare(model, "int8", "int8")
    want = model(x)
    with torch.autocast(device.type, torch.bfloat16):
        assert_close(model(x), want, 0.03)
    y = model.bfloat16()(x.bfloat16())
    y.sum().backward()
    assert (y.dtype, model[0].weight_quantizer.gain.grad.dtype) == (torch.bfloat16, torch.float32)
    assert_close(y, want, 0.03)


def test_pytorch_encoder_stays_quantized_in_evaluation():
    layer = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1), torch.randn(2, 5, 32)
    qat.prepare(model, "binary", "int4")
    qat.calibrate(model, x)
    want = model(x)
    with torch.no_grad():
        assert_close(model.eval()(x), want, 1e-5)
        qat.freeze(model)
        assert_close(model(x), want, 1e-5)
