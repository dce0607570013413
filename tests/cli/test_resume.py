"""`kbit quantize --resume`."""

import pytest
from support import save_tiny_model, tiny_model

from kbit.cli.journal import Journal
from kbit.methods.gptq import Gptq

OPTIONS = "--no-eval", "--calibration-tokens", 256, "--device", "cpu"


class Killed(BaseException):
    pass


@pytest.fixture
def stages(monkeypatch):
    """Counts the stages that are worked out, and ends the run at the one numbered `last`."""
    state, quantize = {"done": 0, "last": None}, Gptq.quantize

    def counting(*args):
        if state["done"] == state["last"]:
            raise Killed
        state["done"] += 1
        return quantize(*args)

    monkeypatch.setattr(Gptq, "quantize", counting)
    return state


def interrupt(run, stages, *arguments):
    stages.update(done=0, last=6)
    with pytest.raises(Killed):
        run("quantize", *arguments, *OPTIONS)
    stages.update(done=0, last=None)


@pytest.mark.parametrize(
    "options",
    [("--method", "gptq", "--head", "nvfp4"), ("--method", "distill", "--bits", 4)],
    ids=str,
)
def test_it_goes_on_to_the_same_bytes(run, source, stages, tmp_path, options):
    run("quantize", source, "-o", tmp_path / "whole", *options, *OPTIONS)
    total = stages["done"]
    interrupt(run, stages, source, "-o", tmp_path / "resumed", *options)
    run("quantize", source, "-o", tmp_path / "resumed", *options, *OPTIONS, "--resume")
    assert stages["done"] == total - 6
    assert sorted(path.name for path in tmp_path.iterdir()) == ["resumed", "whole"]
    assert len({file.read_bytes() for file in tmp_path.glob("*/model.safetensors")}) == 1


def test_changed_options_and_inputs_are_refused(run, stages, tmp_path):
    source = save_tiny_model(tmp_path / "source")
    command = source, "-o", tmp_path / "out", "--method", "gptq"
    interrupt(run, stages, *command)
    (text := tmp_path / "text").write_text("another text " * 99)
    again = "quantize", *command, *OPTIONS, "--resume"
    assert "differs in --format;" in run(*again, "--format", "fp4", status=1)
    assert "differs in the calibration text;" in run(*again, "--calibration", text, status=1)
    model = tiny_model()
    model.lm_head.weight.data += 1
    model.save_pretrained(source)
    assert "differs in the model;" in run(*again, status=1)


def test_a_journal_survives_other_runs_and_its_own_damage(tmp_path):
    def journal(settings, resume):
        return Journal(tmp_path / "out", {"a": settings}, resume)

    with pytest.warns(UserWarning, match="no run to resume"):
        assert journal("x", True).remember("step", lambda: 1) == 1
    (file,) = tmp_path.rglob("*.pt")
    assert journal("y", False).remember("step", lambda: 2) == 2
    assert journal("x", True).remember("step", lambda: 3) == 1
    file.write_bytes(file.read_bytes()[:100])
    with pytest.warns(UserWarning, match="damaged"):
        assert journal("x", True).remember("step", lambda: 4) == 4


def test_a_run_goes_on_where_no_journal_can_be_written(tmp_path):
    (tmp_path / ".out.kbit-resume").touch()
    with pytest.warns(UserWarning, match="cannot be resumed"):
        assert Journal(tmp_path / "out", {}, False).remember("step", lambda: 1) == 1
