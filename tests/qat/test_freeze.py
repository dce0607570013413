import copy
from pathlib import Path

import pytest
import torch
from qat_support import PRESETS, Mixed, mlp, tokens, train
from support import assert_close, assert_equal, logits, run_python, tiny_model
from torch import nn

import kbit
from kbit import qat
from kbit.qat import Scheme

SCHEMES = [
    *map(Scheme, PRESETS),
    *(Scheme(name, granularity="tensor") for name in ("binary", "int3", "nf4")),
    *(Scheme(name, granularity=size) for name in ("ternary", "nf4") for size in (7, 32)),
    *(Scheme(name, zero_point=True) for name in ("int2", "int3", "int4", "int7")),
    *(Scheme(name, scale="statistics") for name in ("binary", "ternary", "int4", "nf4")),
    Scheme("int8", granularity=16, zero_point=True, scale="statistics"),
    Scheme("int5", learn_bits=True),
]


def trained_weights(model):
    layers = [(n, m) for n, m in model.named_modules() if hasattr(m, "quantized_weight")]
    return {name: layer.quantized_weight() for name, layer in layers}


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_frozen_weights_are_the_trained_ones_and_come_back(device, tmp_path, scheme):
    model, x = Mixed().to(device), tokens(device=device)
    qat.prepare(model, scheme)
    train(model, x)
    weights, want = trained_weights(model), model.eval()(x)
    report = qat.freeze(model)
    assert report.bytes_after < report.bytes_before
    assert report.quantized.keys() == weights.keys()
    for name, weight in weights.items():
        assert_equal(model.get_submodule(name).quantized_weight.dequantize(), weight)
    assert_close(model(x), want, 1e-5)
    kbit.save(model, tmp_path)
    assert_equal(kbit.load(tmp_path, Mixed(), device=device)(x), model(x))


@pytest.mark.parametrize(
    "scheme",
    [
        *("binary", "ternary", "int3", "int8", Scheme("binary", signed=True)),
        *(Scheme("int4", **{option: True}) for option in ("zero_point", "learn_bits")),
        Scheme("int4", scale="statistics"),
    ],
    ids=str,
)
def test_frozen_layers_round_their_inputs_as_in_training(device, tmp_path, scheme):
    model, x = Mixed().to(device), tokens(device=device)
    qat.prepare(model, "int4", scheme)
    train(model, x, 10)
    calls, names = {}, {layer: name for name, layer in model.named_modules()}
    for name in trained_weights(model):
        hook = lambda layer, args, y: calls.setdefault(names.get(layer), (*args, y)) and None  # noqa: E731
        model.get_submodule(name).register_forward_hook(hook)
    model.eval()(x)
    qat.freeze(model)
    kbit.save(model, tmp_path / "model.safetensors")
    loaded = kbit.load(tmp_path / "model.safetensors", Mixed(), device=device)
    for name, (given, want) in dict(calls).items():
        for gradients in False, True:
            with torch.set_grad_enabled(gradients):
                assert_close(loaded.get_submodule(name)(given), want, 1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes_freeze_exactly(device, dtype):
    layer = qat.Linear(96, 5, weights="int3", device=device, dtype=dtype)
    weight = layer.quantized_weight()
    qat.freeze(layer)
    assert type(layer) is kbit.nn.QuantLinear
    assert_equal(layer.quantized_weight.dequantize(), weight)


@pytest.mark.parametrize(("format", "bits"), [("binary", 1), ("ternary", 2), ("int3", 3)])
def test_size_and_kernel(device, format, bits):
    layer = qat.Linear(1024, 64, False, weights=format, device=device)
    assert qat.freeze(layer).bytes_after < 1024 * 64 * bits / 8 * 1.05
    assert kbit.which_backend(torch.ones(1, 1024, device=device), layer.quantized_weight).fused


def test_shared_weights_stay_shared():
    first, second = nn.Linear(32, 32), nn.Linear(32, 32)
    second.weight = first.weight
    model, x = nn.Sequential(first, second, first), torch.randn(4, 32)
    qat.prepare(model, "int4", "int8")
    train(model, x)
    want = model.eval()(x)
    qat.freeze(model)
    assert model[0] is model[2]
    assert model[0].codes is model[1].codes
    assert_close(model(x), want, 1e-5)


def test_an_embedding_tied_to_a_head(tmp_path):
    def network():
        model = nn.Sequential(nn.Embedding(20, 32), nn.Linear(32, 20))
        model[1].weight = model[0].weight
        return model

    model, x = network(), tokens()
    qat.prepare(model, "int3")
    train(model, x)
    want = model(x)
    qat.freeze(model)
    kbit.save(model, tmp_path)
    loaded = kbit.load(tmp_path, network())
    assert loaded[0].codes is loaded[1].codes
    assert_close(loaded(x), want, 1e-5)


def test_an_output_head_is_quantized_on_request(tmp_path):
    model = tiny_model("bert")
    assert "classifier" in qat.prepare(model, overrides={"classifier": "int8"}).quantized
    qat.freeze(model)
    kbit.save(model, tmp_path)
    assert_equal(logits(kbit.load(tmp_path)), logits(model))


def test_a_forward_of_its_own_is_not_dropped():
    class Gated(qat.Linear):
        def forward(self, x):
            return super().forward(x).relu()

    with pytest.raises(TypeError, match="its own forward"):
        qat.freeze(nn.Sequential(Gated(8, 8)))


def test_refusals_change_nothing():
    model = mlp()
    with pytest.raises(ValueError, match="prepare first"):
        qat.freeze(model)
    qat.prepare(model)
    model[2].weight.data[1, 1] = torch.nan
    with pytest.raises(ValueError, match="2 has a NaN"):
        qat.freeze(model)
    assert type(model[0]) is qat.Linear


def test_float_layers_are_reported():
    model = mlp()
    qat.prepare(model, overrides={"2": None})
    assert "Skipped 2: it was not prepared" in str(qat.freeze(model))


def test_a_frozen_model_compiles(device):
    model, x = Mixed().to(device), tokens(device=device)
    qat.prepare(model, "ternary", "int4")
    qat.calibrate(model, x)
    qat.freeze(model)
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x), 1e-5)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert"])
@pytest.mark.parametrize("weights", ["int3", Scheme("nf4", granularity=64)], ids=str)
def test_transformers_models(tmp_path, kind, weights):
    model = tiny_model(kind)
    unprepared = copy.deepcopy(model)
    qat.prepare(model, weights, "int8" if weights == "int3" else None)
    if weights == "int3":
        qat.calibrate(model, [{"input_ids": torch.randint(300, (4, 16))}])
    want = logits(model)
    qat.freeze(model)
    assert_close(logits(model), want, 1e-3)
    kbit.save(model, tmp_path)
    assert_equal(logits(kbit.load(tmp_path)), logits(model))
    assert_equal(logits(kbit.load(tmp_path, unprepared)), logits(model))


@pytest.mark.hub
def test_a_pretrained_resnet(tmp_path):
    import transformers

    try:
        model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    except OSError as error:  # no network
        pytest.skip(str(error))
    images = nn.functional.interpolate(torch.randn(4, 3, 8, 8), 64, mode="bicubic")
    teacher = model(images).logits.detach()
    assert len(qat.prepare(model, "int4").quantized) == 53
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-5), []
    for _ in range(4):
        losses.append(nn.functional.mse_loss(model(images).logits, teacher))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    want = model(images).logits
    qat.freeze(model)
    kbit.save(model, tmp_path)
    assert_equal(kbit.load(tmp_path)(images).logits, want)


@pytest.mark.thorough
def test_the_mnist_example():
    pytest.importorskip("mlxtend")
    script = Path(__file__).parents[2] / "examples" / "qat_mnist.py"
    printed = run_python(script, "--seeds", 1, "--only", "binary", "learned")
    binary, learned = (line.split() for line in printed.splitlines()[1:])
    assert min(float(binary[1]), float(learned[1])) > 93
    assert float(binary[3]) < 33.6 * 1.15
    assert int(learned[2][0]) < 8
