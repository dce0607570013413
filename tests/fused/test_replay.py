"""A checkpointed block that is one autograd node trains like the ordinary one."""

import copy

import pytest
import torch
from fused_support import ARCHITECTURES, decoder
from support import through_disk
from training_support import adapted, assert_same_step, examples, gradients, nodes, pair, step

import kbit
from kbit.fused import checkpointing, replay

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")


@pytest.fixture(autouse=True)
def _on_a_cpu_too_and_in_slices(monkeypatch):
    monkeypatch.setattr(checkpointing, "_pays_on", lambda device: True)
    monkeypatch.setattr(replay, "_SLICE_VALUES", 4000)
    monkeypatch.setattr(replay, "_SLICE_STEP", 32)


def checkpointed(model, **options):
    fast, plain = pair(model)
    fast.gradient_checkpointing_enable({"use_reentrant": False} | options)
    return fast, plain


def replays(model, **given):
    loss = model(**examples(model.device), use_cache=False, **given).loss
    return nodes(loss).count("_Replay")


def check(both, count=2, autocast=None):
    assert_same_step(*(step(each, None, autocast) for each in both), autocast or both[1].dtype)
    with torch.autocast(both[0].device.type, autocast, enabled=bool(autocast)):
        assert replays(both[0]) == count


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_loss_and_gradients(name, device):
    check(checkpointed(adapted(decoder(name, device=device))))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("how", ["alone", "autocast", "prepared"])
def test_16_bits(how, dtype, device):
    model = decoder("gemma3_text", device=device, dtype=dtype)
    if how == "prepared":
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    check(checkpointed(adapted(model)), autocast=None if how == "alone" else dtype)


def test_a_float16_model_under_bfloat16_autocast(device):
    model = decoder("mistral", device=device, dtype=torch.float16)
    check(checkpointed(adapted(model)), 0, autocast=torch.bfloat16)


@pytest.mark.parametrize(
    ("format", "count"),
    [("q4_k", 2), (kbit.Format("custom", codebook=[-1, -0.3, 0.2, 1]), 2), ("int8", 0), (None, 0)],
    ids=str,
)
def test_formats(format, count, device):
    model = decoder(format=format, device=device, hidden_size=256, intermediate_size=256)
    both = checkpointed(adapted(model))
    check(both, count)


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]}, 2),
        ({"lora_dropout": 0.3}, 0),
        ({"use_dora": True}, 0),
        ({"bias": "all"}, 0),
        ({"modules_to_save": ["q_norm"]}, 0),
    ],
    ids=str,
)
def test_settings_of_lora(settings, count):
    model = decoder("qwen3" if "modules_to_save" in settings else "llama")
    check(checkpointed(adapted(model, **settings), use_reentrant=False), count)


@pytest.mark.parametrize(
    ("name", "settings", "count"),
    [
        ("llama", {"attention_dropout": 0.3}, 2),
        ("phi3", {"resid_pdrop": 0.3}, 0),
        ("seed_oss", {"residual_dropout": 0.3}, 0),
    ],
)
def test_dropout_in_the_model(name, settings, count, device):
    check(checkpointed(adapted(decoder(name, device=device, **settings))), count)


def test_attention_that_goes_on_after_its_projection(monkeypatch):
    both = checkpointed(adapted(decoder(attention_dropout=0.3)))
    kind = type(both[0].base_model.model.model.layers[0].self_attn)
    usual = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *a, **k: (usual(*a, **k)[0].relu(), None))
    check(both, 0)


@pytest.mark.parametrize("name", ["", "self_attn", "mlp", "mlp.act_fn", "mlp.up_proj"])
def test_hooks_still_run(name):
    both = checkpointed(adapted())
    for each in both:
        hooked = each.base_model.model.model.layers[1].get_submodule(name)
        hooked.register_forward_hook(lambda m, args, y: 2 * y if torch.is_tensor(y) else y)
    check(both, 1)


def test_copies_and_undoing():
    (plain := adapted()).gradient_checkpointing_enable({"use_reentrant": True})
    plain.disable_input_require_grads()  # its hook cannot be pickled
    fast, _ = pair(plain)
    for twin in fast, copy.deepcopy(fast), through_disk(fast, weights_only=False):
        check((twin, adapted()))
    kbit.optimize(fast, False)
    fast.enable_input_require_grads()
    assert replays(fast) == 0


def test_it_keeps_only_the_blocks_inputs_and_can_be_used_twice():
    (fast, _), shapes = checkpointed(adapted()), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: shapes.append(t.shape) or t, lambda t: t
    ):
        hidden = fast.base_model.model.model(examples()["input_ids"], use_cache=False)[0]
    assert shapes == [hidden.shape] * 3  # the last is the final norm's
    (loss := hidden.sin().sum()).backward(retain_graph=True)
    first = gradients(fast)
    loss.backward(retain_graph=True)
    assert_same_step((loss, gradients(fast)), (loss, first))
    with torch.no_grad():
        next(p for p in fast.parameters() if p.requires_grad).mul_(2)
    with pytest.raises(RuntimeError, match="modified in place"):
        loss.backward()
