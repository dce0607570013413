"""An optimized model has the loss and the gradients of the ordinary one."""

import copy
from unittest import mock

import pytest
import torch
from expert_support import mixture
from fused_support import ARCHITECTURES, assert_generates_like, decoder, expecting, generated
from support import assert_close, through_disk, tiny_model
from training_support import (
    adapted,
    assert_same_step,
    assert_trains_alike,
    examples,
    gradients,
    nodes,
    pair,
    step,
    stirred,
)

import kbit

peft = pytest.importorskip("peft")
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_loss_and_gradients(name, device):
    fast, plain = pair(adapted(decoder(name, device=device)))
    assert_same_step(step(fast), step(plain))
    found = nodes(fast(**examples(device)).loss)
    assert found.count("_Project") == sum(hasattr(each, "lora_A") for each in fast.modules())
    assert found.count("_Rotate") == (1 if name == "smollm3" else 2)
    assert {"_Norm", "_Summed"} <= {*found}
    assert not {"MmBackward0", "RsqrtBackward0", "SiluBackward0", "GeluBackward0"} & {*found}


@pytest.mark.parametrize("name", ["mixtral", "qwen2_moe", "olmoe", "gpt_oss", "deepseek_v3"])
def test_mixtures_keep_their_balancing_loss(name, device):
    kbit.quantize(model := mixture(name, output_router_logits=True).to(device), method="rtn")
    assert_trains_alike(adapted(model, target_modules=["o_proj"]))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_another_architecture_gets_the_adapters_and_the_loss():
    kbit.quantize(model := tiny_model("gpt2"), method="rtn")
    fast, plain = pair(adapted(model))
    assert_same_step(step(fast), step(plain))
    assert {"_Project", "_Summed"} <= {*nodes(fast(**examples()).loss)}


@pytest.mark.parametrize("format", [None, "int8", "q4_k", "fp8", "affine3"])
def test_formats(format, device):
    assert_trains_alike(adapted(decoder(format=format, device=device, hidden_size=256)))


@pytest.mark.parametrize("kind", ["Linear4bit", "Linear8bitLt"])
def test_the_layers_named_as_in_bitsandbytes(kind):
    model = decoder(format=None)
    options = {"has_fp16_weights": False} if kind == "Linear8bitLt" else {}
    for mlp in (layer.mlp for layer in model.model.layers):
        for name in "up_proj", "down_proj":
            dense = getattr(mlp, name)
            layer = getattr(kbit.nn, kind)(dense.in_features, dense.out_features, **options)
            layer.load_state_dict(dense.state_dict())
            setattr(mlp, name, layer.to("cpu"))
    fast, plain = pair(adapted(model))
    # Without an input that is rounded, which a difference of an ulp would tip over.
    given = examples(rows=1) if kind == "Linear4bit" else examples(rows=1, length=8)
    assert_same_step(step(fast, given), step(plain, given))
    assert nodes(fast(**given).loss).count("_Project") == 14


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("how", ["alone", "autocast", "prepared"])
def test_16_bits(how, dtype, device):
    model = decoder("qwen3", device=device, dtype=dtype)
    if how == "prepared":  # which makes all that is not quantized float32
        model = peft.prepare_model_for_kbit_training(model)
    assert_trains_alike(adapted(model), autocast=None if how == "alone" else dtype)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "lora_alpha": 32},
        {"lora_dropout": 0.3},
        {"target_modules": ATTENTION},
        {"target_modules": ["down_proj"], "layers_to_transform": [1]},
        {"use_dora": True},
        {"lora_bias": True},
        {"bias": "all"},
        {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm", "down_proj"]}
        | {"target_modules": ATTENTION},
        {"target_modules": ["lm_head", "up_proj"]},
        {"target_modules": ["lm_head"], "lora_dropout": 0.3},
        {"trainable_token_indices": [5, 7]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_settings_of_lora(settings):
    assert_trains_alike(adapted(**settings))


def test_dropout_draws_anew_and_only_in_training(device):
    fast, plain = pair(adapted(decoder(device=device), lora_dropout=0.3))
    assert fast(**examples(device)).loss != fast(**examples(device)).loss
    assert_same_step(step(fast.eval()), step(plain.eval()))


def test_dropout_within_an_mlp_stays():
    fast, plain = pair(adapted(decoder("seed_oss", residual_dropout=0.3, attention_dropout=0.0)))
    assert kbit.optimize(fast).obstacle is None
    assert_same_step(step(fast), step(plain))
    with expecting(fast=False):
        generated(fast, 3)


def test_several_adapters_and_none():
    model = adapted(modules_to_save=["lm_head"])
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["v_proj", "down_proj"]))
    both = pair(stirred(model))
    for names in ["other"], ["default", "other"]:
        for each in both:
            for layer in (m for m in each.modules() if hasattr(m, "lora_A")):
                layer.set_adapter(names)
        assert_same_step(*map(step, both))
    with both[0].disable_adapter(), both[1].disable_adapter():
        without = [each(**examples()).loss for each in both]
    assert_close(*without)
    assert_close(without[0], decoder()(**examples()).loss)


def test_adapters_that_come_after_optimize():
    kbit.optimize(fast := decoder())
    assert_same_step(step(fast := adapted(fast)), step(adapted()))
    assert nodes(fast(**examples()).loss).count("_Project") == 14


def test_a_float_model_trains_all_its_weights():
    assert_trains_alike(decoder("gemma2", None).train())


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["llama", "gemma2", "phi3"])
def test_checkpointing_changes_nothing(name, reentrant, dropout, device):
    fast, _ = pair(adapted(decoder(name, device=device), lora_dropout=dropout))
    want = step(fast)
    fast.gradient_checkpointing_enable({"use_reentrant": reentrant})
    fast.enable_input_require_grads()
    assert_same_step(step(fast), want)


def test_recomputation_skips_the_last_matmul():
    fast, _ = pair(adapted())
    fast.gradient_checkpointing_enable({"use_reentrant": False})
    kind = kbit.nn.QuantLinear
    with mock.patch.object(kind, "forward", autospec=True, side_effect=kind.forward) as spy:
        step(fast)
    assert spy.call_count == 2 * (7 + 6)


def test_packed_documents_do_not_see_each_other(device):
    fast, plain = pair(adapted(decoder(device=device)))
    ids, lengths = examples(device)["input_ids"][:1], [7, 12]
    positions = torch.cat([torch.arange(n, device=device) for n in lengths])[None]
    count = {"num_items_in_batch": torch.tensor(17)}
    packed = {"input_ids": ids, "position_ids": positions} | count
    got = step(fast, packed | {"labels": ids.masked_fill(positions == 0, -100)})
    loss = sum(plain(input_ids=own, labels=own, **count).loss for own in ids.split(lengths, 1))
    loss.backward()
    assert_same_step(got, (loss, gradients(plain)))


def test_accumulation_equals_one_batch():
    (fast, plain), given = pair(adapted()), examples()
    count = (given["labels"][:, 1:] != -100).sum()
    parts = [{name: value[row, None] for name, value in given.items()} for row in range(3)]
    losses = [fast(**part, num_items_in_batch=count).loss for part in parts]
    for loss in losses:
        loss.backward()
    assert_same_step((sum(losses), gradients(fast)), step(plain))


def test_what_would_give_a_wrong_gradient_is_refused():
    fast, _ = pair(adapted())
    trained = [p for p in fast.parameters() if p.requires_grad]
    with pytest.raises(RuntimeError, match="enabled=False"):
        torch.autograd.grad(fast(**examples()).loss, trained, create_graph=True)
    loss = fast(**examples()).loss
    with torch.no_grad():
        trained[-1].mul_(2)
    with pytest.raises(RuntimeError, match="modified in place"):
        loss.backward()


def test_a_graph_can_be_used_twice():
    fast, _ = pair(adapted())
    loss = fast(**examples()).loss
    loss.backward(retain_graph=True)
    first = gradients(fast)
    loss.backward()
    assert_same_step((loss, gradients(fast)), (loss, first))


@pytest.mark.parametrize("name", ["base_layer", "lora_A.default", "lora_dropout.default", ""])
def test_hooks_still_run(name):
    both = pair(adapted())
    for each in both:
        hooked = each.get_submodule(
            f"base_model.model.model.layers.1.mlp.down_proj.{name}".strip(".")
        )
        hooked.register_forward_hook(lambda module, args, output: 2 * output)
        each.base_model.model.model.layers[0].mlp.down_proj.register_full_backward_hook(
            lambda module, grads, _: (3 * grads[0],)
        )
    assert_same_step(*map(step, both))


def test_it_keeps_under_half_as_much_for_the_backward_pass():
    def kept(model):
        storages, own = {}, {p.untyped_storage().data_ptr() for p in model.parameters()}

        def pack(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            loss = model(**examples(length=100)).loss
        assert loss.requires_grad
        return sum(size for address, size in storages.items() if address not in own)

    fast, plain = map(kept, pair(adapted(decoder(dtype=torch.bfloat16))))
    assert fast < plain / 2


def test_training_and_fast_generation_take_turns(device):
    both = pair(adapted(decoder(device=device)))
    optimizers = [torch.optim.SGD(each.parameters(), 0.5) for each in both]
    for _ in range(2):
        for each, optimizer in zip(both, optimizers, strict=True):
            each.gradient_checkpointing_enable()
            each.train()(**examples(device), use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert_generates_like(*(each.eval() for each in both), 4)


def test_a_pickle_trains_alike_and_undoing_is_whole():
    fast, plain = pair(adapted())
    assert_same_step(step(through_disk(fast, weights_only=False)), step(plain))
    kbit.optimize(undone := copy.deepcopy(fast), False)
    assert sorted(nodes(undone(**examples()).loss)) == sorted(nodes(plain(**examples()).loss))
    assert not {"_Project", "_Rotate", "_Summed"} & {*nodes(plain(**examples()).loss)}


def test_it_compiles():
    fast, plain = pair(adapted(decoder(num_hidden_layers=1)))
    fast.base_model.model.forward = torch.compile(fast.base_model.model.forward, backend="eager")
    assert_same_step(step(fast), step(plain))
