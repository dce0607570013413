import copy

import pytest
import torch
import transformers
from support import assert_close, logits, tiny_model
from torch import nn

import kbit
from kbit.nn import QuantLinear
from kbit.tree import layers


def dequantized_twin(original, quantized):
    for name, layer in quantized.named_modules():
        if isinstance(layer, QuantLinear):
            layers.dense_weight(original.get_submodule(name)).detach().copy_(layer.weight)
    return original


def reasons(report):
    return {layer.name: layer.reason for layer in report.skipped}


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert", "t5"])
@pytest.mark.parametrize("format", ["nf4", "int8"])
def test_equals_its_dequantized_twin(device, kind, format):
    model = tiny_model(kind).to(device)
    original = copy.deepcopy(model)
    report = kbit.quantize(model, format)
    assert len(report.quantized) >= 8
    assert "it is the output head" in reasons(report).values()
    assert_close(logits(model), logits(dequantized_twin(original, model)), 1e-5)


def test_report_counts_true_bytes():
    model = nn.Sequential(nn.Embedding(10, 128), nn.Linear(128, 64), nn.Conv1d(4, 4, 3, bias=False))
    report = kbit.quantize(model, "fp4", block_size=128)
    rest, packed = 4 * (1280 + 64 + 48), 4096 + 64 * 4 + 16 * 4
    assert (report.bytes_before, report.bytes_after) == (rest + 4 * 8192, rest + packed)
    (layer,) = report.quantized
    assert (layer.name, layer.shape, layer.method) == ("1", (64, 128), "search")
    assert (layer.bytes_before, layer.bytes_after) == (4 * 8192, packed)
    assert 0.05 < layer.error < 0.15
    assert [(layer.name, layer.nbytes) for layer in report.skipped] == [("0", 5120), ("2", 192)]
    assert "Skipped 2: Conv1d is not a linear layer" in str(report)


def test_routers_stay_float_and_are_reported():
    assert "model.layers.0.mlp.gate" in reasons(kbit.quantize(tiny_model("mixtral")))


def test_tied_weights_stay_tied(device):
    model = nn.ModuleDict({name: nn.Linear(64, 64) for name in ("a", "b", "head")})
    model["again"], model["embed"] = model["a"], nn.Embedding(64, 64)
    model["b"].weight, model["head"].weight = model["a"].weight, model["embed"].weight
    report = kbit.quantize(model)
    model.to(device)
    assert model["again"] is model["a"]
    assert model["b"].codes is model["a"].codes
    assert model["b"].bias is not model["a"].bias
    assert model["head"].weight is model["embed"].weight
    assert len(report.quantized) == 1
    assert reasons(report)["head"] == "its weight is tied to embed"


def test_skip_matches_whole_components():
    model = nn.ModuleDict({"layers": nn.ModuleList(nn.Linear(8, 8) for _ in range(12))})
    assert list(reasons(kbit.quantize(copy.deepcopy(model), skip="layers.1"))) == ["layers.1"]
    assert len(kbit.quantize(copy.deepcopy(model), skip=["1*", "0"]).skipped) == 4
    assert not kbit.quantize(model, skip="layers").quantized


@pytest.mark.parametrize(
    "options",
    [
        {"format": "nf5"},
        {"method": "best"},
        {"skip": ["typo"]},
        {"block_size": 7},
        {"threshold": 6},
        {"format": "dynamic8"},
    ],
)
def test_bad_options_change_nothing(options):
    model = nn.Sequential(nn.Linear(8, 8))
    with pytest.raises(ValueError, match=r"nf5|best|typo|7|for int8|no checkpoint layout"):
        kbit.quantize(model, **options)
    assert type(model[0]) is nn.Linear


def test_lone_layer_is_refused():
    with pytest.raises(TypeError, match="from_linear"):
        kbit.quantize(nn.Linear(8, 8))


def test_layers_that_cannot_be_replaced_are_listed():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)), QuantLinear(8, 8), nn.LazyLinear(8))
    nn.utils.parametrizations.weight_norm(model[0])
    nn.utils.spectral_norm(model[1])
    model[2].forward = lambda x: x
    model[3].weight.data[0, 0] = float("nan")
    report = kbit.quantize(model)
    assert not report.quantized
    assert set("012345") <= set(reasons(report))


def test_modules_that_read_weights_directly(device):
    model = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True, device=device).eval()
    original, x = copy.deepcopy(model), torch.randn(2, 5, 64, device=device)
    assert len(kbit.quantize(model).quantized) == 2
    with torch.no_grad():
        assert_close(model(x), dequantized_twin(original, model)(x), 1e-3)


def test_wrapped_model_keeps_its_head_and_adapters_in_float():
    model = nn.ModuleDict(
        {"inner": tiny_model(tie_word_embeddings=False), "lora_A": nn.Linear(8, 8)}
    )
    found = reasons(kbit.quantize(model))
    assert (found["inner.lm_head"], found["lora_A"]) == (
        "it is the output head",
        "it is an adapter",
    )


@pytest.mark.parametrize("kind", ["rwkv", "mamba"])
def test_weights_that_a_model_uses_directly_stay_float(kind):
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=50, hidden_size=32, num_hidden_layers=2
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    assert "the model uses its weight directly" in reasons(kbit.quantize(model)).values()
    assert logits(model).isfinite().all()


def test_hooks_are_kept():
    model, seen = nn.Sequential(nn.Linear(8, 8)), []
    handle = model[0].register_forward_hook(lambda module, *_: seen.append(type(module)))
    kbit.quantize(model)
    model(torch.ones(8))
    handle.remove()
    model(torch.ones(8))
    assert seen == [QuantLinear]


def test_work_on_one_device_for_weights_on_another(device):
    model, calls = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), []
    kbit.quantize(model, compute_device=device, progress=lambda *call: calls.append(call))
    assert calls == [("0", 1, 2), ("1", 2, 2)]
    assert model[0].codes.device.type == "cpu"


def test_whole_model_compiles_and_trains_with_checkpointing(device):
    model, ids = tiny_model().to(device), torch.arange(12, device=device)[None]
    kbit.quantize(model)
    torch.compiler.reset()
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        assert_close(compiled(ids, use_cache=False).logits, model(ids).logits)
    embedding = model.train().get_input_embeddings().weight
    (plain,) = torch.autograd.grad(model(ids, labels=ids).loss, embedding)
    model.gradient_checkpointing_enable()
    model(ids, labels=ids).loss.backward()
    assert_close(embedding.grad, plain)
