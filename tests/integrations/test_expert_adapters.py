"""LoRA on packed stacks of experts, against peft's own on the dequantized ones."""

import copy

import pytest
import torch
from expert_support import (
    MIXTURES,
    mixture,
    skip_if_unlike_the_others,
    stack_names,
    token_ids,
    twins,
)
from support import assert_close, assert_equal, logits
from torch import nn

import kbit
from kbit.kernels import dispatch

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:Unsupported layer type")
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
KINDS = ["mixtral", "gpt_oss", "llama4_text"]


def adapted(model, **settings):
    torch.manual_seed(0)
    own = {"r": 4, "target_modules": [], "target_parameters": STACKS} | settings
    return randomized(peft.get_peft_model(model, peft.LoraConfig(**own)))


def randomized(model):
    for key, parameter in model.named_parameters():
        if "lora_" in key:
            seeded = torch.Generator().manual_seed(sum(key.encode()))
            parameter.data.copy_(0.05 * torch.randn(parameter.shape, generator=seeded))
    return model


def assert_trains_alike(models, length=12):
    for model in models:
        ids = token_ids(model, 1, length)
        model(ids, labels=ids).loss.backward()
    assert_close(*map(logits, models), 1e-4)
    got, want = ({k: p.grad for k, p in m.named_parameters() if p.requires_grad} for m in models)
    assert got.keys() == want.keys()
    assert any("experts" in key for key in want)
    for key in want:
        assert_close(got[key], want[key], 1e-4)


@pytest.mark.parametrize("name", MIXTURES)
def test_outputs_and_gradients(device, name):
    skip_if_unlike_the_others(name)
    assert_trains_alike([*map(adapted, twins(name, device=device))], 40)


@pytest.mark.parametrize("name", KINDS)
def test_fewer_tokens_than_experts(device, name):
    with kbit.use_backend("reference"):  # a CPU's kernel rounds a lone row to 16 bits
        assert_trains_alike([*map(adapted, twins(name, device=device))], 2)


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "gate_proj", "up_proj", "down_proj"]])
def test_stacks_that_peft_finds_by_module_names(targets):
    pytest.importorskip("peft", "0.22")
    models = [
        adapted(m, target_modules=targets, target_parameters=None) for m in twins("qwen2_moe")
    ]
    assert_trains_alike(models)


def test_no_more_than_one_expert_is_decoded(monkeypatch):
    model, sizes, plan = adapted(twins()[0]), set(), dispatch.plan_dequantize
    monkeypatch.setattr(
        dispatch, "plan_dequantize", lambda w, d: sizes.add(w.numel()) or plan(w, d)
    )
    model.gradient_checkpointing_enable()
    model.train()(ids := token_ids(model), labels=ids).loss.backward()
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)
    assert max(sizes) == 2 * 96 * 64


def test_several_and_disabled_adapters():
    models, plain = [*map(adapted, twins())], logits(twins()[0])
    for model in models:
        model.add_adapter(
            "other", peft.LoraConfig(r=2, target_modules=[], target_parameters=STACKS)
        )
        randomized(model).base_model.set_adapter(["default", "other"])
    assert_close(*map(logits, models), 1e-4)
    with models[0].disable_adapter():
        assert_equal(logits(models[0]), plain)


@pytest.mark.parametrize("name", KINDS)
def test_an_adapter_moves_between_packed_and_float_models(tmp_path, name):
    (model := adapted(twins(name)[0])).save_pretrained(tmp_path)
    packed, dense = (peft.PeftModel.from_pretrained(each, tmp_path) for each in twins(name))
    assert_equal(logits(packed), logits(model))
    assert_close(logits(dense), logits(model), 1e-4)


@pytest.mark.parametrize("name", KINDS)
def test_merging(name):
    model = adapted(twins(name)[0], target_modules=["q_proj"])
    merged, report = kbit.merge_lora(copy.deepcopy(model))
    assert_close(logits(merged), logits(model), 1e-4)
    assert merged.state_dict().keys() == mixture(name).state_dict().keys()
    assert (len(report.layers), report.survived) == (6, pytest.approx(1, abs=1e-3))

    exact, _ = kbit.merge_lora(copy.deepcopy(model), original=mixture(name))
    want = adapted(mixture(name), target_modules=["q_proj"]).merge_and_unload()
    for key in stack_names(twins(name)[0]):
        assert_close(exact.get_parameter(key), want.get_parameter(key))

    packed, report = kbit.merge_lora(model, requantize=True)
    assert stack_names(packed) == stack_names(twins(name)[0])
    assert report.survived == pytest.approx(1, abs=0.1)
    for key in stack_names(packed):
        assert_close(packed.get_submodule(key).stacked + 0, merged.get_parameter(key), 0.15)


def test_pefts_own_merge_names_the_way_that_works():
    with pytest.raises(RuntimeError, match="merge_lora"):
        adapted(twins()[0]).merge_and_unload()


def test_a_copy_to_train_has_the_decoded_experts():
    model, twin = twins()
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["mlp"])
    assert_close(logits(peft.get_peft_model(model, config)), logits(twin), 1e-4)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(3, 32, 64))

    def forward(self, x):
        return nn.functional.linear(x, self.up[1]) + (x @ self.up.transpose(1, 2)).sum(0)


def test_a_module_with_code_of_its_own():
    kbit.quantize(model := nn.Sequential(Experts()))
    kbit.dequantize(twin := copy.deepcopy(model))
    models, x = [adapted(m, target_parameters=["0.up"]) for m in (model, twin)], torch.randn(5, 64)
    for each in models:
        each(x).square().sum().backward()
    assert_close(*(each(x) for each in models), 1e-5)
    assert_close(*(each.base_model.model[0].lora_A.default.weight.grad for each in models), 1e-5)
