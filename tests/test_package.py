import importlib
import re
import sys
from pathlib import Path

import pytest
from support import run_python

from kbit._extras import EXTRAS, require

ROOT = Path(__file__).parents[1]


def test_import_needs_only_pytorch():
    code = "import sys, torch; old = set(sys.modules); import kbit; print(*set(sys.modules) - old)"
    modules = run_python("-c", code).split()
    assert not [name for name in modules if name.startswith("torch.distributed")]
    added = {name.partition(".")[0] for name in modules}
    assert not added & {"triton", "cuda", "transformers", "safetensors", "typer", "rich"}


@pytest.mark.parametrize(("package", "extra"), EXTRAS.items())
def test_a_missing_package_names_an_extra_that_exists(package, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=f"`{extra}` extra"):
        require(package)
    assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text()


def test_the_speed_tables_are_those_of_the_saved_figures(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    report = importlib.import_module("report")
    for page in report.PAGES:
        assert report.rewritten(page.read_text("utf-8")) == page.read_text("utf-8")


@pytest.mark.thorough
def test_8_bit_training_follows_the_float_run():
    printed = run_python(ROOT / "examples" / "train_in_8_bits.py", "--steps", 60)
    in_float, switchback, adamw8bit = (float(line.split()[-1]) for line in printed.splitlines())
    assert in_float < 3.2  # guessing bytes would give 5.5
    assert switchback == pytest.approx(in_float, rel=0.02)
    assert adamw8bit == pytest.approx(in_float, rel=0.01)


def test_private_names_of_pytorch_are_in_one_file():
    private = re.compile(r"\b(torch(\.\w+)*|Tensor)\._(?!_)|from torch\S* import _|_orig_mod")
    users = [f.name for f in (ROOT / "src").rglob("*.py") if private.search(f.read_text("utf-8"))]
    assert users == ["_torch.py"]
