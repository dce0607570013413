import copy

import pytest
import torch
from expert_support import (
    MIXTURES,
    dequantized,
    mixture,
    skip_if_unlike_the_others,
    stack_names,
    token_ids,
    twins,
)
from support import assert_close, assert_equal, logits, through_disk, tiny_model
from torch import nn

import kbit
from kbit.kernels import dispatch
from kbit.nn import QuantExperts

FORMATS = [kbit.Format("nf4", nested=True), "int8", "affine3", "mxfp4", kbit.Format("int4", 1000)]


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_blocks_run_along_each_experts_inputs(device, name, format):
    model, twin = twins(name, format, device)
    original = mixture(name).to(device)
    assert len(stack_names(model)) == 4
    for key in stack_names(model):
        turn = (lambda stack: stack) if name == "mixtral" else (lambda stack: stack.mT)
        rounded = kbit.quantize_tensor(turn(original.get_parameter(key)), format).dequantize()
        assert_equal(twin.get_parameter(key), turn(rounded))
    assert_close(logits(model), logits(twin), 1e-4)


@pytest.mark.parametrize("name", MIXTURES)
def test_outputs_and_gradients_match_the_dequantized_model(device, name):
    models = twins(name, "nf4", device)
    assert not [key for key, p in models[0].named_parameters() if "experts" in key and p.dim() > 2]
    for model in models:
        model(token_ids(model), labels=token_ids(model)).loss.backward()
    assert_close(*map(logits, models), 1e-4)
    for key, parameter in models[0].named_parameters():
        if parameter.requires_grad:
            assert_close(parameter.grad, models[1].get_parameter(key).grad, 1e-4)


@pytest.mark.parametrize("name", MIXTURES)
def test_each_stack_is_one_kernel_and_is_never_decoded(name, monkeypatch):
    skip_if_unlike_the_others(name)
    model, calls, plan = twins(name)[0], [], dispatch.plan_grouped

    def counting(*arguments):
        fused, kernel = planned = plan(*arguments)
        return planned._replace(kernel=lambda *given: calls.append(fused) or kernel(*given))

    with kbit.use_backend("cpu"):
        monkeypatch.setattr(dispatch, "plan_grouped", counting)
        monkeypatch.setattr(dispatch, "plan_dequantize", None)
        model.generate(torch.tensor([[5]]), max_new_tokens=1, do_sample=False)
    assert calls == [True] * 4


@pytest.mark.parametrize("name", [*MIXTURES, "jamba", "phimoe"])
def test_routers_stay_float(name):
    model = mixture(name) if name in MIXTURES else pytest.importorskip("architecture_support")
    model = model if name in MIXTURES else model.tiny_architecture(name)[0]
    report = kbit.quantize(model, method="rtn")
    ends = ".gate", ".router", ".router.layer", ".shared_expert_gate"
    assert not [layer.name for layer in report.quantized if layer.name.endswith(ends)]
    assert {layer.reason for layer in report.skipped if layer.name.endswith(ends)} == {
        "it is a router"
    }


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "llama4_text"])
def test_one_stack_may_stay_float_and_train(name):
    models = twins(name, overrides={"experts.down_proj": None})
    for model in models:
        model(token_ids(model), labels=token_ids(model)).loss.backward()
    (key, *_), _ = zip(*(p for p in models[0].named_parameters() if p[1].dim() == 3), strict=True)
    assert_close(*(model.get_parameter(key).grad for model in models), 1e-4)


@pytest.mark.parametrize("name", ["qwen3_moe", "llama4_text"])
def test_copies_pickles_and_compiled_models_agree(name):
    model = twins(name)[0]
    assert_equal(logits(through_disk(model, weights_only=False)), logits(model))
    compiled = torch.compile(copy.deepcopy(model), backend="aot_eager", fullgraph=True)
    assert_close(logits(compiled), logits(model), 1e-5)


def test_under_autocast(device):
    with torch.autocast(device.type, torch.bfloat16):
        settings = {"num_experts_per_tok": 6}  # so that rounding cannot change the routing
        kbit.quantize(model := mixture("gpt_oss", **settings).to(device), method="rtn")
        assert_close(logits(model), logits(dequantized(model)), 5e-2)


def test_dequantizing_gives_the_experts_back_to_transformers():
    kbit.dequantize(model := twins()[0])
    assert model.model.layers[0].mlp.experts.config is model.config


def test_experts_of_an_unknown_kind_keep_their_own_loop():
    model = mixture()
    model.model.layers[0].mlp.experts.has_something_new = True
    kbit.quantize(model, method="rtn")
    chosen = [layer.mlp.experts.config._experts_implementation for layer in model.model.layers]
    assert chosen == ["eager", "kbit"]
    assert_close(logits(model), logits(dequantized(model)), 1e-4)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(3, 32, 64))

    def forward(self, x):
        chosen = self.up[torch.tensor([0, 2, 2])]
        whole = torch.bmm(x, self.up) + x @ self.up + torch.einsum("erk,ekn->ern", x, chosen)
        return whole + x[0] @ self.up[-1] + self.up.transpose(1, 2).sum() / self.up.shape[0]


def test_any_other_use_of_a_stack_is_right():
    model, x = Experts(), torch.randn(3, 5, 32)
    twin = copy.deepcopy(model)
    assert [layer.name for layer in kbit.quantize(model, method="rtn").quantized] == ["up"]
    twin.up.data = kbit.quantize_tensor(twin.up, "nf4").dequantize()
    assert isinstance(model.up, QuantExperts)
    assert_close(copy.deepcopy(model)(x), twin(x))
    with pytest.raises(IndexError):
        model.up[3]


def test_skip_leaves_experts_float():
    report = kbit.quantize(tiny_model("mixtral"), skip="experts")
    assert "model.layers.0.mlp.experts" in [layer.name for layer in report.skipped]
