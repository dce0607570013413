import json
import shutil

import pytest
import torch
from support import run_python, tiny_model

import kbit
from kbit.bench import suite


def test_quantize_then_generate(run, source, tmp_path, device):
    out = run("quantize", source, "--method", "rtn", "--output", tmp_path / "q", "--device", device)
    for expected in ("Quantized 14 layers", "lm_head", "Perplexity", "KL", "Tokens per second"):
        assert expected in out
    arguments = "generate", tmp_path / "q", "Hello", "--max-tokens", 5, "--device", device
    result = json.loads(run(*arguments, "--json"))
    assert 0 < result["tokens"] <= 5
    assert run(*arguments).strip()
    assert len({run(*arguments, "--temperature", 1, "--seed", 1) for _ in range(2)}) == 1


def test_json_with_own_text(run, source, tmp_path):
    (tmp_path / "text").write_text("twenty-one characters", "utf-16")
    options = "--format", "fp4", "--nested", "--skip", "mlp", "--text", tmp_path / "text", "--json"
    result = json.loads(run("quantize", source, "-o", tmp_path / "q", *options))
    assert result["format"] == {"name": "fp4", "block_size": 64, "nested": True}
    assert (len(result["quantized"]), result["evaluation"]["tokens"]) == (8, 21)
    assert 0 < result["evaluation"]["kl"] < 0.1


def test_int8(run, source, tmp_path):
    options = "--format", "int8", "--threshold", 5, "--json"
    assert json.loads(run("quantize", source, "-o", tmp_path, *options))["evaluation"]["kl"] < 1e-3
    assert kbit.load(tmp_path).model.layers[0].mlp.up_proj.threshold == 5


def test_calibration_files_in_any_encoding_give_the_same_model(run, source, tmp_path):
    pytest.importorskip("datasets")
    lines = [f"Line {number} is na\xefve \u2013 and short." for number in range(12)]
    files = {
        "clean.txt": "\n".join(lines).encode(),
        "windows.txt": "\r\n\r\n".join(lines).encode("cp1252"),
        "wide.txt": "\r".join(lines).encode("utf-16"),
        "rows.jsonl": "\n\n".join(json.dumps({"text": s}) for s in lines).encode("utf-8-sig"),
    }
    saved = set()
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        options = "--method", "gptq", "--calibration", tmp_path / name, "--no-eval"
        assert "(gptq," in run("quantize", source, "-o", tmp_path / name[:4], *options)
        saved.add((tmp_path / name[:4] / "model.safetensors").read_bytes())
    assert len(saved) == 1


def test_bits_plot_and_inspect(run, source, tmp_path):
    options = "--bits", 4.5, "--plot", tmp_path / "errors.png", "--json"
    result = json.loads(run("quantize", source, "-o", tmp_path / "q", *options))
    assert 4 < result["bits_per_weight"] <= 4.5
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")
    found = json.loads(run("inspect", tmp_path / "q", "--json"))
    assert found["totals"]["quantized"]["bits_per_weight"] == result["bits_per_weight"]
    assert found["totals"]["all"]["nbytes"] == result["bytes_after"] - 64  # the rotary buffers
    assert {layer["name"]: layer["nbytes"] for layer in found["layers"] if layer["quantized"]} == {
        layer["name"]: layer["bytes_after"] for layer in result["quantized"]
    }
    assert "model.layers.1.mlp.up_proj" in run("inspect", tmp_path / "q")


def test_without_evaluation(run, source, tmp_path):
    result = json.loads(run("quantize", source, "-o", tmp_path / "q", "--no-eval", "--json"))
    assert result["evaluation"] is None
    expected = kbit.load(source)
    kbit.quantize(expected)
    torch.testing.assert_close(kbit.load(tmp_path / "q").state_dict(), expected.state_dict())
    assert "already" in run("quantize", tmp_path / "q", "-o", tmp_path / "r", status=1)


def test_model_that_cannot_be_evaluated_is_still_saved(run, tmp_path):
    tiny_model("bert").save_pretrained(tmp_path / "bert")
    (tmp_path / "bert" / "preprocessor_config.json").write_text("{}")
    assert "not a causal" in run("quantize", tmp_path / "bert", "-o", tmp_path / "q")
    assert (tmp_path / "q" / "preprocessor_config.json").read_text() == "{}"
    assert "not a causal" in run("generate", tmp_path / "q", "Hello", status=1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("./absent -o out", "absent does not exist"),
        ("full -o out", "no model.safetensors"),
        ("damaged -o out", "model.safetensors is damaged"),
        ("model -o full", "not empty"),
        ("model -o full/file", "is a file"),
        ("model -o full/file/out", "cannot write"),
        ("model -o out --format nf5", "unknown format 'nf5'"),
        ("model -o out.safetensors", "names a folder"),
        ("model -o out --threshold 6", "is for int8"),
        ("model -o out --format int8 --nested", "no nesting"),
        ("model -o out --method best", "unknown method"),
        ("model -o out --block-size 48", "power of two"),
        ("model -o out --device cuda:99", "no device"),
        ("model -o out --skip typo", "'typo' matches no module"),
        ("model -o out --skip model", "no layer to quantize"),
        ("model -o out --bits 1", "at least"),
        ("model -o out --bits 4 --format nf4", "chooses the formats"),
        ("model -o out --calibration full/file", "search uses none"),
        ("model -o out --method gptq --calibration full/file --no-eval", "too short"),
        ("model -o out --method gptq --calibration full/file --text full/file", "overlaps"),
        ("model -o out --plot errors.txt", ".png"),
        ("model -o out --plot absent/errors.png", "cannot write"),
        ("model -o out --text absent.txt", "absent.txt"),
        ("model -o out --text full/file", "too short"),
    ],
)
def test_failure_is_one_line_and_loses_nothing(
    run, source, tmp_path, monkeypatch, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    for name in ("model", "damaged"):
        shutil.copytree(source, name)
    (tmp_path / "damaged" / "model.safetensors").write_bytes(b"\0" * 100)
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "file").write_text("x")
    before = sorted(tmp_path.rglob("*"))
    (line,) = run("quantize", *arguments.split(), status=1).splitlines()
    assert cause in line
    assert sorted(tmp_path.rglob("*")) == before


def test_usage_error_is_one_line(run):
    (line,) = run("quantize", "model", status=2).splitlines()
    assert "--output" in line
    assert "quantize" in run()


def test_doctor(run):
    result = json.loads(run_python("-m", "kbit", "doctor", "--json"))
    assert result["versions"]["kbit"] == kbit.__version__
    assert result["backends"]["cuda"]["available"] == torch.cuda.is_available()
    assert all(found["check"] == "ok" for found in result["devices"].values())
    assert result["backends"]["cuda"]["detail"] in run("doctor")


def test_bench(run, device, monkeypatch):
    monkeypatch.setattr(suite, "_MAX_COPIES", 2)
    monkeypatch.setitem(suite._CODEC_SIDE, device.type, 128)
    arguments = "bench", "--shape", "64x128", "--shape", "5x64", "--rows", 2, "--device", device
    result = json.loads(run(*arguments, "--json"))
    assert [timing["shape"] for timing in result["layers"]] == [[64, 128], [5, 64]]
    assert {"dense", "kbit"} <= set(result["layers"][0]["eager_us"])
    assert [timing["operation"] for timing in result["codec"]] == ["quantize", "dequantize"]
    assert "64x128" in run(*arguments, "--format", "int8")
    assert "SwitchBack" in run(
        "bench", "--train", "--shape", "64x64", "--rows", 32, "--device", device
    )
    assert "tensors" in run(*arguments, "--optim")
    assert "8x8x4" in run("bench", "--qat", "--shape", "8x8x4", "--rows", 4, "--device", device)
    assert "OUTxIN" in run("bench", "--shape", "big", status=1)
