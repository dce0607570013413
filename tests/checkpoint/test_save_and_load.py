import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import assert_close, assert_equal, logits, run_python, tiny_model
from torch import nn

import kbit
from kbit.checkpoint import atomic
from kbit.nn import QuantEmbedding

UP = "model.layers.0.mlp.up_proj.weight"


def state(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def contents(folder):
    return {path.name: path.is_dir() or path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def saved(tmp_path):
    model = tiny_model()
    kbit.quantize(model)
    kbit.save(model, tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert", "mixtral", "t5"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("format", [kbit.Format("nf4", nested=True), "int8"], ids=str)
def test_transformers_model_comes_back(tmp_path, device, kind, dtype, format):
    model = tiny_model(kind).to(device, dtype)
    kbit.quantize(model, format, skip="0.attention" if kind == "bert" else ())
    kbit.save(model, tmp_path)
    loaded = kbit.load(tmp_path, device=device)
    assert type(loaded) is type(model)
    assert_equal(state(loaded), state(model))
    assert_close(logits(loaded), logits(model))


def test_ties_generation_settings_and_dtype(saved):
    model = kbit.load(saved, dtype=torch.float16)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert logits(model).dtype == torch.float16
    model.generation_config.max_new_tokens = 7
    expected = logits(model)
    kbit.save(model, saved)  # over the files that it is mapped from
    assert kbit.load(saved).generation_config.max_new_tokens == 7
    assert_equal([logits(model), logits(kbit.load(saved))], [expected, expected])


def test_loaded_model_is_free_of_its_file_and_keeps_mixed_dtypes(tmp_path):
    model = tiny_model().bfloat16()
    model.model.norm.float()
    kbit.quantize(model)
    kbit.save(torch.compile(model), tmp_path)
    loaded = kbit.load(tmp_path)
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes(os.path.getsize(file.name)))
    assert_equal(state(loaded), state(model))


def test_meta_buffers_that_no_checkpoint_holds_are_refused(saved):
    with torch.device("meta"):
        skeleton = tiny_model()
    with pytest.raises(kbit.CheckpointError, match="inv_freq is on the meta device"):
        kbit.load(saved, skeleton)


def test_tensors_that_a_float_model_leaves_out_are_named(tmp_path):
    model = tiny_model()
    model.value_head = nn.Linear(4, 4)
    kbit.save(model, tmp_path)
    with pytest.warns(UserWarning, match=r"value_head\.bias and 1 more"):
        kbit.load(tmp_path)


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_threshold_and_embeddings_come_back(tmp_path, name):
    model = tiny_model(tie_word_embeddings=False)
    kbit.quantize(model, "int8", threshold=2.5)
    model.model.embed_tokens = QuantEmbedding.from_embedding(model.model.embed_tokens, "int8")
    kbit.save(model, tmp_path / name)
    for given in [tiny_model(tie_word_embeddings=False), *[None] * (name == "folder")]:
        loaded = kbit.load(tmp_path / name, given)
        assert loaded.model.layers[1].mlp.up_proj.threshold == 2.5
        assert_equal(logits(loaded), logits(model))


def test_mixed_widths_are_no_bitsandbytes_checkpoint(tmp_path):
    model = tiny_model()
    kbit.quantize(model, "int8", skip="mlp")
    kbit.quantize(model, "nf4")
    kbit.save(model, tmp_path)
    assert '"quant_method": "kbit"' in (tmp_path / "config.json").read_text()
    assert_equal(logits(kbit.load(tmp_path)), logits(model))


def test_loading_makes_no_ties(tmp_path):
    model, other = network(), network()
    other[2] = nn.Linear(64, 64)
    kbit.quantize(model)
    kbit.save(model, tmp_path)
    assert kbit.load(tmp_path, other)[2].codes.data_ptr() != other[1].codes.data_ptr()


def test_shards_and_a_given_model(saved, tmp_path):
    model = kbit.load(saved)
    model.save_pretrained(tmp_path / "shards", max_shard_size="30KB")
    assert_equal(logits(kbit.load(tmp_path / "shards")), logits(model))
    assert_equal(logits(kbit.load(tmp_path / "shards", tiny_model())), logits(model))
    kbit.save(model, tmp_path / "shards")
    assert set(contents(tmp_path / "shards")) == set(contents(saved))


def network():
    model = nn.Sequential(
        nn.Embedding(64, 64), *(nn.Linear(64, 64) for _ in range(3)), nn.BatchNorm1d(64)
    )
    model[2].weight, model[3].weight = model[1].weight, model[0].weight
    return model.eval()


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
@pytest.mark.parametrize("target", ["float", "meta", "quantized"])
def test_any_module_comes_back_with_its_ties(tmp_path, name, target):
    model, ids = network(), torch.arange(5)
    kbit.quantize(model, "fp4", nested=True)
    kbit.save(model, tmp_path / name)
    with torch.device("meta" if target == "meta" else "cpu"):
        other = network()
    if target == "quantized":
        kbit.quantize(other)
    assert kbit.load(tmp_path / name, other) is other
    assert_equal(other(ids), model(ids))
    assert other[2].codes is other[1].codes
    assert other[3].weight is other[0].weight


def test_module_that_does_not_fit_is_unchanged(tmp_path):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8))
    kbit.quantize(model)
    kbit.save(model, tmp_path)
    with pytest.raises(kbit.CheckpointError, match=r"load\(path, model\)"):
        kbit.load(tmp_path)
    for rest in ([], [nn.Linear(64, 9)], [nn.Linear(64, 8), nn.Linear(8, 8)]):
        other = nn.Sequential(nn.Linear(64, 64), *rest)
        before = state(other)
        with pytest.raises(kbit.CheckpointError, match=r"[12]\.(weight|bias)"):
            kbit.load(tmp_path, other)
        assert_equal(state(other), before)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda e: e.pop(UP + ".absmax"), UP + ".absmax is missing"),
        (lambda e: e.update({UP + ".absmax": torch.ones(3)}), UP + ".absmax has 3 elements"),
        (lambda e: [e.pop(k) for k in list(e) if k.startswith(UP + ".")], UP + " is torch.uint8"),
        (lambda e: [e.pop(k) for k in list(e) if k.startswith(UP)], UP + " is missing"),
        (lambda e: e.pop("model.norm.weight"), "model.norm.weight is missing"),
    ],
)
def test_damaged_tensors(saved, damage, message):
    entries = {key: value.clone() for key, value in load_file(saved / "model.safetensors").items()}
    damage(entries)
    save_file(entries, saved / "model.safetensors")
    with pytest.raises(kbit.CheckpointError, match=message):
        kbit.load(saved)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "generation_config.json"])
def test_truncated_file(saved, name):
    (saved / name).write_bytes((saved / name).read_bytes()[:-20])
    with pytest.raises(kbit.CheckpointError, match=f"{name} is damaged"):
        kbit.load(saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized as gptq"),
        ({"intermediate_size": 96}, "has shape"),
        ({"num_hidden_layers": 1}, "layers.1"),
        ({"model_type": "unheard_of"}, "cannot be used"),
    ],
)
def test_config_that_does_not_fit(saved, change, message):
    config = saved / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(kbit.CheckpointError, match=message):
        kbit.load(saved)


def test_index_cannot_point_outside_its_folder(saved):
    (saved / "model.safetensors").rename(saved.parent / "other.safetensors")
    index = {"weight_map": {UP: "../other.safetensors"}}
    (saved / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(kbit.CheckpointError, match="not in that folder"):
        kbit.load(saved)


@pytest.mark.parametrize("can_swap", [True, False])
def test_saving_again_keeps_other_files(saved, monkeypatch, can_swap):
    monkeypatch.setattr(atomic, "_can_swap", lambda _: can_swap)
    (saved / "notes.txt").write_text("mine")
    names, model = set(contents(saved)), tiny_model("gpt2")
    kbit.save(model, saved)
    assert set(contents(saved)) == names
    assert (saved / "notes.txt").read_text() == "mine"
    assert (saved / "model.safetensors").stat().st_mode == (saved / "notes.txt").stat().st_mode
    assert_equal(logits(kbit.load(saved)), logits(model))


@pytest.mark.parametrize("step", range(6))
def test_interruption_between_renames_is_undone(saved, monkeypatch, step):
    monkeypatch.setattr(atomic, "_can_swap", lambda _: False)
    before, calls, replace = contents(saved), iter(range(99)), os.replace

    def interrupted(source, destination):
        replace(source, destination)
        if next(calls) == step:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        kbit.save(tiny_model("gpt2"), saved)
    assert contents(saved) == before


def test_failed_save_leaves_nothing_behind(saved):
    class FullDisk:
        def save_pretrained(self, folder):
            raise OSError("No space left on device")

    before = contents(saved)
    for target in (saved, saved.parent / "new"):
        with pytest.raises(OSError, match="No space"):
            kbit.save(tiny_model("gpt2"), target, tokenizer=FullDisk())
    assert (contents(saved), os.listdir(saved.parent)) == (before, ["model"])


def test_process_that_dies_while_saving(saved):
    before = contents(saved)
    code = "import kbit, os, sys, torch; os.fsync = lambda _: os._exit(0)"
    run_python("-c", code + "; kbit.save(torch.nn.Linear(8, 8), sys.argv[1]); sys.exit(1)", saved)
    assert contents(saved) == before


def adapted(model, route):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    if route == "add_adapter":
        model.add_adapter(config)
        return model
    if route == "inject":
        return peft.inject_adapter_in_model(config, model)
    return peft.get_peft_model(model, config) if route == "peft" else nn.DataParallel(model)


@pytest.mark.parametrize("name", ["", "model.safetensors"])
@pytest.mark.parametrize("route", ["add_adapter", "inject", "peft", "wrapper"])
def test_adapters_and_wrappers_do_not_replace_their_base(saved, route, name):
    before, model = contents(saved), adapted(kbit.load(saved), route)
    with pytest.raises((ValueError, FileExistsError), match=r"merge_lora|unwrap"):
        kbit.save(model, saved / name)
    assert contents(saved) == before


@pytest.mark.parametrize("route", ["add_adapter", "inject", "peft"])
def test_adapters_are_saved_with_their_base_elsewhere(saved, route):
    model = adapted(kbit.load(saved), route)
    for target in [saved / "both.safetensors", *[saved.parent / "new"] * (route != "add_adapter")]:
        for _ in range(2):
            kbit.save(model, target)
        assert_equal(logits(kbit.load(target, adapted(tiny_model(), route))), logits(model))
