"""On every route, a model gives what its own modules give with the dequantized weights."""

import shutil
from pathlib import Path

import pytest
from architecture_support import TooOdd, architectures
from route_support import EVERYTHING, SAMPLE, mismatches, opened, routes, swept
from support import run_python

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", swept(architectures()))
def test_all_routes_agree(name, tmp_path):
    try:
        model, inputs = opened(name, tmp_path / "float")
    except TooOdd as error:
        assert name not in SAMPLE or name == "diffusion_gemma"  # it has no defaults in 5.17
        pytest.skip(str(error))
    for options in {}, EVERYTHING:
        assert not mismatches(model, inputs, routes(model, tmp_path / "float", **options))
        shutil.rmtree(tmp_path / "quantized")


@pytest.mark.slow
@pytest.mark.parametrize(
    "marks", ["not thorough", pytest.param("thorough", marks=pytest.mark.thorough)]
)
def test_the_alias_agrees(marks):
    arguments = [str(Path(__file__).with_name("aliased.py")), "-q", "--tb=short", "-m", marks]
    code = f"import pytest, sys; sys.exit(pytest.main({arguments!r}))"
    assert " passed" in run_python("-c", "import kbit; " + code, KBIT_AS_BITSANDBYTES="1")
