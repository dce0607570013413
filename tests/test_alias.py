"""Opting in changes the whole process, so each test has a fresh one."""

import importlib.metadata
from pathlib import Path

import pytest
from support import run_python

ON = {"KBIT_AS_BITSANDBYTES": "1"}
# As if the real package were not installed.
HIDDEN = """
import importlib.machinery as machinery
find = machinery.PathFinder.find_spec
machinery.PathFinder.find_spec = lambda n, *a: None if n == "bitsandbytes" else find(n, *a)
"""


def test_nothing_changes_without_opting_in():
    code = """import importlib.util, kbit
print(getattr(importlib.util.find_spec("bitsandbytes"), "loader_state", None), kbit.optim.Adam)"""
    printed = run_python("-c", code, KBIT_AS_BITSANDBYTES="0")
    assert printed.strip() == "None <class 'kbit.optim.adam.Adam'>"


def test_the_modules_are_kbits_own():
    code = """import importlib.metadata, pickle, sys, kbit
kbit.as_bitsandbytes(), kbit.as_bitsandbytes()
assert "bitsandbytes" not in sys.modules
import bitsandbytes as bnb, bitsandbytes.nn.parametrize
from bitsandbytes.autograd._functions import MatmulLtState
from bitsandbytes.optim.adamw import AdamW8bit
assert (bnb.nn, AdamW8bit, MatmulLtState) == (kbit.nn, kbit.optim.AdamW8bit, kbit.MatmulLtState)
assert pickle.loads(b"cbitsandbytes.nn.modules\\nParams4bit\\n.") is kbit.nn.Params4bit
try:
    import bitsandbytes.backends
except ModuleNotFoundError:
    print(importlib.metadata.version("bitsandbytes"))"""
    assert run_python("-c", code).strip() == "0.50.2+kbit"


def test_the_variable_reaches_subprocesses_and_loads_nothing():
    if not any(importlib.metadata.distributions(name="kbit")):
        pytest.skip("the start-up hook comes with an install")
    child = "import sys; print({'torch', 'kbit'} & {*sys.modules}); "
    child += "import bitsandbytes; print(bitsandbytes.nn.__name__)"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    assert run_python("-c", parent, **ON).split() == ["set()", "kbit.nn"]


def test_it_is_too_late_after_the_real_one(bnb):
    code = "import bitsandbytes, kbit\ntry: kbit.as_bitsandbytes()\nexcept Exception as e: print(e)"
    assert "imported already" in run_python("-c", code)


def test_opting_in_after_the_libraries_have_looked():
    pytest.importorskip("peft")
    code = """import warnings, peft, kbit, transformers.integrations.bitsandbytes as integration
from transformers.utils import is_bitsandbytes_available
probes = is_bitsandbytes_available, peft.import_utils.is_bnb_4bit_available
assert not any(probe() for probe in probes)
with warnings.catch_warnings(record=True) as caught:
    kbit.as_bitsandbytes()
assert all(probe() for probe in probes) and integration.bnb.nn is kbit.nn
print(caught[0].message)"""
    assert "peft looked for bitsandbytes" in run_python("-c", HIDDEN + code)


@pytest.mark.slow
def test_scripts_for_bitsandbytes_run(device):
    pytest.importorskip("peft")
    files = [*map(str, sorted(Path(__file__).parent.glob("aliased_*.py")))]
    marks = "gpu" if device.type == "cuda" else "not gpu"
    arguments = [*files, "-q", "--tb=short", "-p", "no:cacheprovider", "-m", marks]
    code = f"import kbit, pytest, sys; sys.exit(pytest.main({arguments!r}))"
    assert " passed" in run_python("-c", code, **ON)
