"""Tiny models with adapters, and ways to compare a training step with and without `optimize`."""

import contextlib
import copy

import pytest
import torch
from fused_support import decoder
from support import relative_error

import kbit

TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def adapted(model=None, **settings):
    """With adapters that are not zero, or half of the gradients would be."""
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings)
    return stirred(peft.get_peft_model(model or decoder(), config)).train()


def stirred(model):
    torch.manual_seed(1)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.05)
    return model


def pair(plain):
    kbit.optimize(fast := copy.deepcopy(plain))
    return fast, plain


def examples(device="cpu", rows=3, length=19):
    """Padded on the right, and with a prompt that has no labels."""
    ids = torch.randint(2, 160, (rows, length), generator=torch.Generator().manual_seed(length))
    mask = torch.arange(length) < length - 4 * torch.arange(rows)[:, None]
    labels = ids.masked_fill(~mask | (torch.arange(length) < 3), -100)
    given = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
    return {name: value.to(device) for name, value in given.items()}


def gradients(model):
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


def step(model, given=None, autocast=None, loss_of=lambda output: output.loss):
    torch.manual_seed(2)
    kind = model.device.type
    with torch.autocast(kind, autocast) if autocast else contextlib.nullcontext():
        loss = loss_of(model(**given or examples(model.device), use_cache=False))
    scale = 256 if torch.float16 in (autocast, model.dtype) else 1
    (loss * scale).backward()
    return loss.detach(), gradients(model)


def assert_same_step(got, want, dtype=torch.float32):
    assert relative_error(got[0], want[0]) <= TOLERANCE[dtype] / 10
    assert got[1].keys() == want[1].keys()
    assert want[1]
    for name, grad in want[1].items():
        assert got[1][name].dtype == grad.dtype
        assert relative_error(got[1][name], grad) <= TOLERANCE[dtype], name


def assert_trains_alike(plain, given=None, autocast=None, **options):
    steps = [step(each, given, autocast, **options) for each in pair(plain)]
    assert_same_step(*steps, autocast or plain.dtype)


def nodes(tensor):
    """The names in its autograd graph, once for each node."""
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return [node.name().removesuffix("Backward") for node in seen]
