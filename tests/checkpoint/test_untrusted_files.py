"""A checkpoint on disk may hold anything. `KBIT_FUZZ_ROUNDS` lengthens the random part."""

import json
import os
import random
import socket

import pytest
import torch
from damage_support import HUGE, as_bytes, damaged, flipped, snapshot
from safetensors.torch import load_file, save_file
from support import assert_equal, logits, tiny_model
from torch import nn

import kbit
from kbit.checkpoint import hub
from kbit.checkpoint.inventory import inventory
from kbit.cli import main

ROUNDS = int(os.environ.get("KBIT_FUZZ_ROUNDS", 150))
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
HOSTILE = "\x1b]0;title\x07[red]a[/]\nforged\u202e\x9b"


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    def refuse(*_):
        pytest.fail("loading a folder used the network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


def network():
    return nn.Sequential(nn.Linear(32, 8), nn.Linear(8, 8, False), nn.Linear(8, 4, False))


def quantized_network():
    model = network()
    for index, format in enumerate((kbit.Format("nf4", nested=True), "int8", "int3")):
        model[index] = kbit.nn.QuantLinear.from_linear(model[index], format)
    return model


def rewrite(file, change):
    entries = {key: value.clone() for key, value in load_file(file).items()}
    change(entries)
    save_file(entries, file)


def configure(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def folder(tmp_path):
    model = tiny_model(num_hidden_layers=1)
    kbit.quantize(model, "int8", method="rtn")
    kbit.save(model, tmp_path / "model")
    return tmp_path / "model"


def loads_or_is_refused(file, label):
    model = network()
    before = snapshot(model)
    try:
        listed = bool(inventory(file))
        kbit.load(file, model)
    except kbit.CheckpointError:
        assert snapshot(model) == before, label
        return False
    assert model(torch.ones(2, 32)).shape == (2, 4), label
    return listed


def test_each_entry_damaged(tmp_path):
    kbit.save(quantized_network(), file := tmp_path / WEIGHTS)
    good, outcomes = {key: value.clone() for key, value in load_file(file).items()}, []
    for label, bad in damaged(good, storable=True):
        save_file({key: value.clone() for key, value in bad.items()}, file)
        outcomes.append(loads_or_is_refused(file, label))
    assert 0 < sum(outcomes) < len(outcomes) / 3


def test_random_bytes_damaged(tmp_path):
    kbit.save(quantized_network(), file := tmp_path / WEIGHTS)
    good, rng, outcomes = file.read_bytes(), random.Random(0), set()
    for round in range(ROUNDS):
        file.write_bytes(flipped(good, rng, len(good))[: rng.choice([None] * 9 + [round])])
        outcomes.add(loads_or_is_refused(file, round))
    assert outcomes == {False, True}


def test_codes_that_lost_their_scales_are_not_taken_for_floats(folder):
    def drop_scales(entries):
        for key in [key for key in entries if key.endswith(("q_proj.SCB", "q_proj.weight_format"))]:
            del entries[key]

    rewrite(folder / WEIGHTS, drop_scales)
    for options in ({}, {"dtype": torch.float16}, {"model": tiny_model(num_hidden_layers=1)}):
        with pytest.raises(kbit.CheckpointError, match=r"q_proj\.weight is torch\.int8"):
            kbit.load(folder, **options)


def test_another_training_scheme_changes_no_layer(tmp_path):
    kbit.qat.prepare(source := network(), "int4")
    kbit.qat.prepare(model := network(), "int4", overrides={"2": "int2"})
    kbit.save(source, tmp_path)
    before = snapshot(model)
    with pytest.raises(kbit.CheckpointError, match=r"2\.weight_quantizer: .* int4"):
        kbit.load(tmp_path, model)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    "changes",
    [
        {"vocab_size": 2**40},
        {"intermediate_size": 2**40},
        {"num_hidden_layers": HUGE},
        {"num_hidden_layers": 60_000},
        {"num_labels": HUGE},
        {"head_dim": HUGE},
        {"hidden_size": -1},
        {"architectures": [3]},
        {"rope_parameters": {"rope_type": "yarn", "factor": "x"}},
        {"padding": " " * 10**7},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_configuration_that_the_bytes_do_not_back(folder, changes):
    configure(folder / "config.json", **changes)
    with pytest.raises(kbit.CheckpointError, match=r"config\.json"):
        kbit.load(folder)


@pytest.mark.parametrize(
    "attention", ["someone/kernel", {"": "someone/kernel"}, "flash_attention_2"]
)
def test_no_code_is_run_or_fetched(folder, attention):
    expected = logits(kbit.load(folder))
    (folder / "own.py").write_text("raise SystemExit('the code in a checkpoint ran')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    configure(folder / "config.json", auto_map=classes, attn_implementation=attention)
    model = kbit.load(folder)
    assert_equal(logits(model), expected)
    assert not model.use_kernels
    configure(folder / "config.json", model_type="own")
    with pytest.raises(kbit.CheckpointError, match="cannot be used"):
        kbit.load(folder)


@pytest.mark.parametrize("name", ["someone/backbone", "local-dir:elsewhere"])
def test_a_backbone_is_not_looked_up(folder, name):
    configure(folder / "config.json", model_type="detr", backbone=name, use_timm_backbone=False)
    with pytest.raises(kbit.CheckpointError, match="settings are not in the checkpoint"):
        kbit.load(folder)


def test_a_pickle_is_not_opened(tmp_path):
    torch.save(network().state_dict(), file := tmp_path / "pytorch_model.bin")
    for path, message in ((tmp_path, "safetensors only"), (file, "damaged")):
        with pytest.raises(kbit.CheckpointError, match=message):
            kbit.load(path, network())


def test_settings_cannot_point_outside_the_folder(folder):
    outside = folder.parent / "config.1.0.0.json"
    outside.write_text("not even JSON")
    configure(folder / "config.json", configuration_files=["config.1.0.0.json", str(outside)])
    assert kbit.load(folder).config.num_hidden_layers == 1
    for settings in ({"fast_tokenizer_files": ["../tokenizer.1.json"]}, {"vocab": str(outside)}):
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        with pytest.raises(kbit.CheckpointError, match="not in that folder"):
            hub.read_tokenizer(folder)


@pytest.mark.parametrize("name", ["..", "", "sub/../a", "a\0", "a" * 5000, "\ud800", 3], ids=ascii)
def test_odd_shard_names(tmp_path, name):
    (tmp_path / "sub").mkdir()
    save_file(network().state_dict(), tmp_path / "a")
    for listed in (name, str(tmp_path / "a")):
        (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"0.weight": listed}}))
        with pytest.raises(kbit.CheckpointError, match="index"):
            kbit.load(tmp_path, network())


def test_the_index_says_which_shard_holds_a_tensor(tmp_path):
    state = network().state_dict()
    save_file(state, tmp_path / "a")
    save_file({"0.bias": torch.zeros(8), "2.weight": state["2.weight"]}, tmp_path / "b")
    homes = dict.fromkeys(state, "a") | {"2.weight": "b"}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": homes}))
    assert_equal(kbit.load(tmp_path, network()).state_dict(), state)


@pytest.mark.parametrize(
    "aliases", ["[" * 10**5, "[]", '{"a": "b"}', '{"a": []}', '{"w": "w"}'], ids=len
)
def test_odd_aliases(tmp_path, aliases):
    save_file({"w": torch.ones(1)}, tmp_path / WEIGHTS, {"kbit.aliases": aliases})
    with pytest.raises(kbit.CheckpointError, match="damaged"):
        inventory(tmp_path)


def test_names_are_printed_as_text(folder, capfd):
    def output_of(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main([*map(str, arguments)])
        printed = "".join(capfd.readouterr())
        assert not set(printed) & set("\x1b\x07\u202e\x9b")
        assert "\nforged" not in printed
        return stopped.value.code, printed

    capfd.readouterr()
    rewrite(folder / WEIGHTS, lambda entries: entries.update({HOSTILE: torch.ones(2, 2)}))
    status, printed = output_of("inspect", folder)
    assert (status, "[red]a[/]\ufffdforged" in printed) == (0, True)
    assert output_of("inspect", folder, "--json")[0] == 0
    with pytest.raises(kbit.CheckpointError, match=r"\[red\]") as caught:
        kbit.load(folder)
    assert str(caught.value).isprintable()
    header = {f"{HOSTILE}.weight.quant_state.kbit": as_bytes("{}")}
    rewrite(folder / WEIGHTS, lambda entries: entries.update(header))
    assert output_of("inspect", folder)[0] == 1
