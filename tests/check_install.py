"""Install kbit as a user would, outside the checkout, and run it. `make check-install` runs this.

PyTorch is slow to install, so the cases share one new environment, and each leaves it without kbit.
"""

import json
import os
import statistics
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from support import save_tiny_model

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "kbit"
NOT_INHERITED = "PYTHON", "KBIT_", "TRITON_"


class Environment:
    def __init__(self, folder):
        venv.create(folder, with_pip=True)
        self.folder, self.bin = folder, folder / "bin"

    def run(self, program, *arguments, status=0, **variables):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(NOT_INHERITED)}
        done = subprocess.run(
            [self.bin / program, *arguments],
            cwd=self.folder,
            env=inherited | variables,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def install(self, requirement, *options, **variables):
        pins = "--constraint", ROOT / "constraints.txt"
        return self.run("pip", "install", *pins, requirement, *options, **variables)

    def python(self, code, **options):
        return self.run("python", "-c", code, **options)

    def doctor(self):
        return json.loads(self.run("kbit", "doctor", "--json").stdout)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """`build` makes the wheel from the sdist."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--quiet", "-o", folder, ROOT], check=True)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    git = ROOT.as_uri().replace("file://", "git+file://localhost")  # older pips want a host
    return {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git": git}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("environment"))


@pytest.fixture
def environment(shared):
    yield shared
    shared.run("pip", "uninstall", "--yes", "kbit")
    assert not [*shared.folder.glob("lib/*/site-packages/kbit*")]


def quantize(environment, model, output):
    """The backend that ran the saved model, and the warnings."""
    done = environment.run("kbit", "quantize", model, "-o", output, "--device", "cpu", "--json")
    evaluation = json.loads(done.stdout)["evaluation"]
    assert 0 < evaluation["kl"] < 0.01
    return evaluation["backend"], done.stderr


def test_without_extras(environment, built, model):
    """It comes first, since the others install one."""
    environment.install(built["wheel"])
    assert environment.doctor()["versions"]["transformers"] is None
    environment.python(
        "import kbit, torch; model = torch.nn.Sequential(torch.nn.Linear(64, 64));"
        "kbit.quantize(model); kbit.save(model, 'plain.safetensors'); model(torch.ones(1, 64))"
    )
    for extra, command in [
        ("hf", ["kbit", "quantize", model, "-o", "out"]),
        ("hf", ["kbit", "generate", model, "Hello"]),
        ("hf", ["kbit", "inspect", "some/model"]),
        ("hf", ["python", "-c", f"import kbit; kbit.load({str(model)!r})"]),
        ("hf", ["python", "-c", "from kbit import KbitConfig"]),
        ("plot", ["kbit", "quantize", model, "-o", "out", "--plot", "errors.png"]),
        ("onnx", ["python", "-c", "import kbit, torch; kbit.export_onnx(torch.nn.ELU(), (), '')"]),
    ]:
        assert f"`{extra}` extra" in environment.run(*command, status=1).stderr.splitlines()[-1]

    timer = "import time, torch; t = time.perf_counter(); import kbit; print(time.perf_counter()-t)"
    seconds = statistics.median(float(environment.python(timer).stdout) for _ in range(5))
    print(f"import kbit adds {seconds:.3f} s to import torch")


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_the_main_job(environment, built, model, tmp_path, source):
    environment.install(f"kbit[hf] @ {built[source]}")
    (installed,) = environment.folder.glob("lib/*/site-packages/kbit")
    for file in [*PACKAGE.rglob("*.cu"), *PACKAGE.rglob("*.cuh"), PACKAGE / "py.typed"]:
        assert (installed / file.relative_to(PACKAGE)).read_bytes() == file.read_bytes()
    assert environment.doctor()["devices"]["cpu"]["backend"] == "cpu"
    backend, warnings = quantize(environment, model, tmp_path)
    assert backend == "cpu"
    assert "unavailable" not in warnings
    alias = "import bitsandbytes, kbit; assert bitsandbytes.nn.Linear4bit is kbit.nn.Linear4bit"
    environment.python(alias, KBIT_AS_BITSANDBYTES="1")


def test_without_a_compiler(environment, built, model, tmp_path):
    """Nor is there a CMake on this path. pip shows a build's output only on request."""
    bare = {"PATH": str(environment.bin), "CXX": "", "CMAKE_IGNORE_PATH": "/bin:/usr/bin"}
    done = environment.install(f"kbit[hf] @ {built['sdist']}", "-v", "--no-cache-dir", **bare)
    assert "No GCC or Clang" in done.stdout + done.stderr
    assert "these are slower" in " ".join((done.stdout + done.stderr).split())
    assert "C++17 compiler" in environment.doctor()["backends"]["cpu"]["detail"]
    backend, warnings = quantize(environment, model, tmp_path)
    assert backend.startswith("reference")
    assert warnings.count("C++17 compiler") == 1
