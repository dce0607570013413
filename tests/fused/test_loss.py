"""The loss of an optimized model never holds all logits, yet a caller can have them."""

import copy
import math
import pickle

import pytest
import torch
from fused_support import decoder
from support import assert_close
from torch.nn import functional
from training_support import adapted, assert_trains_alike, examples, gradients, pair

import kbit

LONG = {"rows": 2, "length": 300}


def model_with(head):
    model = decoder("gemma2", None, tie_word_embeddings=head == "tied")
    quantized = head if head in ("nf4", "q8_0") else None
    kbit.quantize(model, "nf4", method="rtn", head=quantized)
    targets = ["up_proj", *["lm_head"] * (head == "adapted")]
    return adapted(model, target_modules=targets, modules_to_save=["lm_head"] * (head == "trained"))


@pytest.mark.parametrize("head", ["float", "tied", "nf4", "q8_0", "adapted", "trained"])
def test_any_head_is_taken_in_chunks(head, device):
    model = model_with(head).to(device)
    assert_trains_alike(model, given := examples(device, **LONG))
    fast, _ = pair(model)
    with torch.profiler.profile(record_shapes=True) as profile:
        fast(**given).loss.backward()
    shapes = [each.input_shapes[0] for each in profile.events() if each.name == "aten::tanh"]
    rows = 512 if device.type == "cuda" else 256
    assert max(math.prod(shape) for shape in shapes if shape[-1] == 160) == rows * 160


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation(mode):
    with mode():
        got, want = (each(**examples(**LONG)) for each in pair(model_with("trained")))
        assert type(got.logits) is not torch.Tensor
    assert_close(got.loss, want.loss)
    assert_close(got.logits, want.logits)
    assert not got.logits.requires_grad


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.argmax(-1),
        lambda x: x[..., :-1, :].contiguous().view(-1, 160),
        lambda x: torch.cat([x, x]).float().clone(),
        lambda x: torch.tensor(x.tolist()),
        lambda x: torch.from_numpy(x.detach().numpy()),
        lambda x: pickle.loads(pickle.dumps(x.detach())),
        lambda x: x.data.mT,
        lambda x: (x.clone(), x.mul_(2))[0],
        lambda x: (x.view(-1, 160).mul_(2), x)[1],
        lambda x: torch.tensor(len(f"{x}")) > 100,
    ],
)
@pytest.mark.parametrize("head", ["float", "adapted", "trained"])
def test_logits_read_after_a_step_are_those_before_it(head, read):
    found = []
    for model in pair(model_with(head)):
        output = model(**examples())
        output.loss.backward()
        torch.optim.SGD(model.parameters(), 10).step()
        with model.disable_adapter(), torch.no_grad():
            found.append(read(output.logits).float())
    assert_close(*found, 1e-5)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


@pytest.mark.parametrize(
    "extra",
    [
        lambda x: x.logsumexp(-1).square().mean(),
        lambda x: x.float().clone().square().mean(),
        lambda x: Doubled.apply(x).square().mean(),
    ],
)
@pytest.mark.parametrize("head", ["nf4", "trained"])
def test_logits_have_their_gradient(head, extra):
    def loss_of(output):
        with torch.no_grad():  # as for a metric
            output.logits.clone().argmax()
        return output.loss + extra(output.logits)

    assert_trains_alike(model_with(head), loss_of=loss_of)


@pytest.mark.parametrize("options", [{"label_smoothing": 0.2}, {"weight": torch.rand(160)}])
def test_a_loss_function_of_the_users(options):
    def loss_function(logits, labels, **_):
        return functional.cross_entropy(logits.view(-1, 160), labels.view(-1), **options)

    (model := adapted()).base_model.model.loss_function = loss_function
    assert_trains_alike(model)


@pytest.mark.parametrize(("changed", "used"), [(0, 1), (1, 0)])
def test_a_view_follows_a_change_within_the_loss_function(changed, used):
    def loss_function(logits, labels, **_):
        both = logits, logits.view(-1, 160)
        both[changed][..., :80] -= 3
        return functional.cross_entropy(both[used].view(-1, 160), labels.view(-1))

    (model := adapted()).base_model.model.loss_function = loss_function
    assert_trains_alike(model)


@pytest.mark.parametrize("change", ["merge_adapter", "bfloat16"])
def test_logits_outlast_a_merge_or_a_cast(change):
    fast, plain = pair(model_with("adapted" if change == "merge_adapter" else "float"))
    output = fast(**examples())
    for module in fast.modules():
        if change == "bfloat16" or (module is fast.get_output_embeddings()):
            module.merge() if change == "merge_adapter" else module.bfloat16()
    assert_close(output.logits, plain(**examples()).logits, 1e-5)


def test_watching_the_gradient_of_the_logits_warns():
    output = pair(adapted())[0](**examples())
    with pytest.warns(UserWarning, match="does not pass through"):
        output.logits.register_hook(print)
    with pytest.warns(UserWarning, match="does not pass through"):
        output.logits.retain_grad()


def test_a_trained_heads_gradient_stays_finite_in_float16():
    """One large feature, and one label throughout."""
    model = adapted(target_modules=["up_proj"], modules_to_save=["lm_head"])
    model.get_base_model().model.norm.weight[0] = 1000
    model.get_output_embeddings().weight.data[:, 0] = 0
    model.get_input_embeddings().weight[5, 0] = 1
    ids, (fast, _) = torch.full((1, 300), 5), pair(model)
    with torch.autocast("cpu", torch.float16):
        fast(input_ids=ids, labels=ids).loss.backward()
    grad = fast.get_output_embeddings().weight.grad
    assert grad.isfinite().all()
    assert grad.abs().max() * 256 > torch.finfo(torch.float16).max


def test_the_report_knows_what_keeps_the_loss_unfused():
    model = decoder()
    with torch.device("cpu"):
        assert "default device" in kbit.optimize(model).loss_obstacle
    model.forward = lambda **given: type(model).forward.__wrapped__(model, **given)
    assert "has been replaced" in kbit.optimize(model).loss_obstacle


def test_no_label_at_all(device):
    fast, plain = pair(adapted(decoder(device=device)))
    given = examples(device)
    given["labels"].fill_(-100)
    for model in fast, plain:
        (loss := model(**given).loss).backward()
        assert loss.isnan()
        assert not any(grad.any() for grad in gradients(model).values())


def test_a_label_beyond_the_vocabulary_is_refused():
    fast, _ = pair(adapted())
    with pytest.raises(IndexError, match="160"):
        fast(**(given := examples()) | {"labels": given["labels"].clamp_min(160)})
    assert fast(**given).loss.isfinite()


def test_a_frozen_head_that_has_changed_is_noticed():
    fast, _ = pair(adapted())
    output = fast(**examples())
    fast.get_output_embeddings().weight.mul_(2)
    with pytest.raises(RuntimeError, match="head has changed"):
        output.logits.argmax()


def test_a_hook_on_the_head_sees_all_logits():
    model, seen = adapted(), []
    model.get_output_embeddings().register_forward_hook(lambda _, x, y: seen.append(y.shape))
    assert "The loss holds all logits: its head has hooks" in str(kbit.optimize(model))
    assert type(model(**examples()).logits) is torch.Tensor
    assert seen == [(3, 19, 160)]


def test_without_labels_logits_are_plain():
    fast, _ = pair(adapted())
    assert kbit.optimize(copy.deepcopy(fast)).loss_obstacle is None
    assert type(fast(examples()["input_ids"]).logits) is torch.Tensor
