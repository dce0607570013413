"""The command's output is its input, with some weights quantized and nothing else changed."""

import json
import os
import shutil
import signal

import huggingface_hub
import pytest
import torch
import transformers
from architecture_support import tiny_architecture
from safetensors.torch import load_file, save_file
from support import assert_close, assert_equal, logits

import kbit
from kbit.checkpoint import files, publishing


@pytest.fixture
def folder(source, tmp_path):
    return shutil.copytree(source, tmp_path / "model")


def test_other_tensors_and_files_are_kept(run, folder, tmp_path):
    entries = {k: v.bfloat16() for k, v in load_file(folder / files.WEIGHTS).items()}
    kept = {"mtp.fc.weight": torch.randn(64, 128), "model.norm.weight": torch.randn(64)}
    save_file(entries | kept, folder / files.WEIGHTS)
    (folder / "1_Pooling").mkdir()
    extras = "LICENSE", "1_Pooling/config.json", "normalizer.json"
    for name in (*extras, "pytorch_model.bin"):
        (folder / name).write_text(json.dumps(name))
    run("quantize", folder, "-o", output := tmp_path / "q", "--no-eval")
    written = files.read_tensors(output)
    assert written.keys() >= entries.keys()
    assert_equal({key: written[key] for key in kept}, kept)
    for name in (*extras, "generation_config.json", "tokenizer.json"):
        assert (output / name).read_bytes() == (folder / name).read_bytes()
    assert not (output / "pytorch_model.bin").exists()
    with pytest.warns(UserWarning, match="mtp.fc.weight"):
        assert kbit.load(output).dtype == torch.bfloat16


def test_tensors_keep_their_published_names(run, tmp_path):
    tiny_architecture("llava")[0].save_pretrained(tmp_path / "model")
    run("quantize", tmp_path / "model", "-o", tmp_path / "q", "--no-eval")
    before, after = (files.read_tensors(tmp_path / name).keys() for name in ("model", "q"))
    assert "language_model.model.layers.0.mlp.up_proj.weight" in before <= after


def test_a_large_model_is_sharded(run, source, tmp_path, monkeypatch):
    run("quantize", source, "-o", tmp_path / "whole", "--no-eval")
    monkeypatch.setattr(files, "SHARD_BYTES", 20_000)
    run("quantize", source, "-o", tmp_path / "q", "--no-eval")
    assert len([*(tmp_path / "q").glob("*.safetensors")]) > 2
    assert_equal(logits(kbit.load(tmp_path / "q")), logits(kbit.load(tmp_path / "whole")))


def test_the_card_has_the_recipe_and_the_quality(run, folder, tmp_path):
    (folder / "README.md").write_text("---\nlicense: mit\n---\n# Tiny\n")
    (text := tmp_path / "a ``` b.txt").write_text("Some text to compare on.")
    options = "--override", "*.down_proj=int8", "--head", "int8", "--text", text, "--json"
    options += "--device", "cpu", "--resume", "--plot", tmp_path / "errors.svg"
    kl = json.loads(run("quantize", folder, "-o", tmp_path / "q", *options))["evaluation"]["kl"]
    card = huggingface_hub.ModelCard.load(tmp_path / "q" / "README.md")
    assert (card.data.license, card.text.split()[:2]) == ("mit", ["#", "Tiny"])
    assert (
        "````sh\nkbit quantize model --method search --head int8 --override '*.down_proj=int8'"
        in card.text
    )
    assert f"{kl:.4f}" in card.text
    assert "--text 'a ``` b.txt' --output q\n" in card.text
    assert str(tmp_path) not in card.text


def test_a_subfolder_gets_its_repositorys_licence(run, folder, tmp_path):
    (tmp_path / "LICENSE").write_text("terms")
    run("quantize", tmp_path, "--subfolder", "model", "-o", tmp_path / "q", "--no-eval")
    assert (tmp_path / "q" / "LICENSE").read_text() == "terms"
    assert "on this disk" in run("inspect", folder, "--revision", "main", status=1)


def test_a_gated_model_is_called_so(run, tmp_path, monkeypatch):
    def refuse(name, **options):
        assert options["revision"] == "v2"
        raise huggingface_hub.errors.GatedRepoError.__new__(huggingface_hub.errors.GatedRepoError)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    assert "is gated" in run("quantize", "org/name", "--revision", "v2", "-o", tmp_path, status=1)


@pytest.mark.parametrize("event", ["another run", "SIGTERM"])
def test_an_interrupted_run_leaves_no_litter(run, source, tmp_path, monkeypatch, event):
    def interrupt(*_):
        if event == "SIGTERM":
            os.kill(os.getpid(), signal.SIGTERM)
        shutil.copytree(source, tmp_path / "q")

    monkeypatch.setattr(publishing, "carry_files", interrupt)
    status = 128 + signal.SIGTERM if event == "SIGTERM" else 1
    run("quantize", source, "-o", tmp_path / "q", "--no-eval", status=status)
    assert os.listdir(tmp_path) == ["q"] * (status == 1)
    assert not (tmp_path / "q" / "README.md").exists()


@pytest.mark.parametrize(
    ("name", "sample"),
    [("vit", "synthetic images"), ("whisper", "synthetic sounds"), ("t5", "text")],
)
def test_other_models_are_compared_by_their_outputs(run, folder, tmp_path, name, sample):
    (folder / "generation_config.json").unlink()
    tiny_architecture(name)[0].save_pretrained(folder)
    transformers.WhisperFeatureExtractor().save_pretrained(folder) if name == "whisper" else None
    errors = []
    for format in "int8", "int2":
        printed = run("quantize", folder, "-o", tmp_path / format, "--format", format, "--json")
        figures = json.loads(printed)["evaluation"]
        assert sample in figures["sample"]
        errors.append(figures["relative_error"])
    assert 0 < 5 * errors[0] < errors[1]


def test_comparing_on_ones_own_images(run, tmp_path):
    pytest.importorskip("transformers", "5.27")  # older ones need torchvision for images
    tiny_architecture("vit")[0].save_pretrained(tmp_path / "vit")
    settings = {"image_processor_type": "ViTImageProcessor", "size": 64}
    (tmp_path / "vit" / "preprocessor_config.json").write_text(json.dumps(settings))
    arguments = "quantize", tmp_path / "vit", "-o", tmp_path / "q", "--inputs", tmp_path
    assert "has none" in run(*arguments, status=1)
    pytest.importorskip("PIL.Image").new("L", (30, 20), 99).save(tmp_path / "grey.PNG")
    assert "1 images from" in run(*arguments)


@pytest.mark.parametrize("requantize", [False, True])
def test_merge(run, source, tmp_path, requantize):
    peft = pytest.importorskip("peft")
    run("quantize", source, "-o", tmp_path / "q", "--format", "int8", "--no-eval")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    (model := peft.get_peft_model(kbit.load(tmp_path / "q"), config)).save_pretrained(
        tmp_path / "a"
    )
    flags = ["--requantize"] * requantize
    report = json.loads(run("merge", tmp_path / "a", "-o", tmp_path / "m", "--json", *flags))
    assert report["survived"] == pytest.approx(1, abs=0.01)
    assert_close(logits(kbit.load(tmp_path / "m")), logits(model), 0.05 if requantize else 1e-5)
    assert (tmp_path / "m" / "tokenizer.json").exists()
    assert "adapter_config.json" in run("merge", source, "-o", tmp_path / "n", status=1)


def test_an_adapter_is_not_taken_for_a_model(run, source, tmp_path):
    peft, adapter = pytest.importorskip("peft"), tmp_path / "a"
    config = peft.LoraConfig(target_modules="all-linear")
    peft.get_peft_model(kbit.load(source), config).save_pretrained(adapter)
    with pytest.raises(kbit.CheckpointError, match="is an adapter"):
        kbit.load(adapter)
    for command, *rest in ["generate", "Hi"], ["inspect"], ["quantize", "-o", tmp_path / "q"]:
        assert "kbit merge" in run(command, adapter, *rest, status=1)


def test_inspect_names_another_librarys_method(run, folder):
    config = files.read_json(folder / files.CONFIG)
    files.write_json(
        config | {"quantization_config": {"quant_method": "awq"}}, folder / files.CONFIG
    )
    assert "awq" in run("inspect", folder, status=1)


def test_version(run):
    assert run("--version").split() == ["kbit", kbit.__version__]


@pytest.mark.hub
@pytest.mark.slow
def test_a_sentence_encoder_runs_in_its_own_library(run, tmp_path):
    encoder = pytest.importorskip("sentence_transformers").SentenceTransformer
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A cat sits.", "Stocks fell today."]
    run("quantize", name, "-o", tmp_path, "--format", "int8", "--embeddings", "int8", "--no-eval")
    want, got = (
        encoder(each).encode(texts, convert_to_tensor=True) for each in (name, str(tmp_path))
    )
    assert_close(got, want, 0.05)
    assert huggingface_hub.ModelCard.load(tmp_path / "README.md").data.base_model == name
