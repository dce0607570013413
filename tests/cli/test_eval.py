"""`kbit eval`."""

import json

import pytest
import torch
from expert_support import mixture
from support import tiny_model

import kbit
from kbit.ptq import evaluation
from kbit.ptq.text import read_text


@pytest.fixture(scope="module")
def packed(source, tmp_path_factory):
    kbit.quantize(model := kbit.load(source), "nf3")
    kbit.save(model, folder := tmp_path_factory.mktemp("packed"))
    return folder


def test_its_figures_are_those_of_the_two_models(run, source, packed):
    options = "--json", "--tokens", 60, "--device", "cpu"
    found = json.loads(run("eval", source, packed, *options))
    assert found == json.loads(run("eval", packed, source, *options))
    (ids,) = evaluation.make_windows(kbit.load_tokenizer(source), read_text(), None, 60)
    with torch.no_grad():
        before, after = (kbit.load(each)(ids[None], labels=ids[None]) for each in (source, packed))
    p, q = (each.logits[0, :-1].log_softmax(1) for each in (before, after))
    by_token = (p.exp() * (p - q)).sum(1)
    assert found["kl"] == pytest.approx(by_token.mean().item(), rel=1e-3)
    assert 0.3 < found["kl_standard_error"] / (by_token.std() / 59**0.5) < 3
    assert found["top1_agreement"] == pytest.approx(
        (p.argmax(1) == q.argmax(1)).float().mean().item()
    )
    assert found["perplexity_after"] == pytest.approx(after.loss.exp().item(), rel=1e-4)
    assert (found["original"], found["tokens"]) == (str(source), 60)
    assert found["bytes_after"] < found["bytes_before"]


def test_a_model_equals_itself(run, source):
    shown = " ".join(run("eval", source, source, "--tokens", 60).split())
    assert "KL from original 0 0.0000" in shown
    assert "Same top prediction 100% 100.0%" in shown


def test_float_experts_are_read_from_disk(run, source, tmp_path):
    tokenizer = kbit.load_tokenizer(source)
    model = mixture(vocab_size=len(tokenizer), num_hidden_layers=1)
    kbit.save(model, tmp_path, tokenizer=tokenizer)
    found = json.loads(run("eval", tmp_path, tmp_path, "--json", "--tokens", 20))
    (ids,) = evaluation.make_windows(tokenizer, read_text(), None, 20)
    loss = model(ids[None], labels=ids[None]).loss
    assert found["perplexity_before"] == pytest.approx(loss.exp().item(), rel=1e-4)


def test_other_kinds_of_model_are_compared_by_their_outputs(run, source, tmp_path):
    model, tokenizer = tiny_model("bert"), kbit.load_tokenizer(source)
    kbit.save(model, tmp_path / "float", tokenizer=tokenizer)
    kbit.quantize(model)
    kbit.save(model, tmp_path / "packed")
    found = json.loads(run("eval", tmp_path / "float", tmp_path / "packed", "--json"))
    assert 0 < found["relative_error"] < 0.3


def test_unrelated_models_are_refused(run, source, tmp_path):
    tiny_model(vocab_size=400).save_pretrained(tmp_path)
    assert "and the other 400" in run("eval", source, tmp_path, status=1)
