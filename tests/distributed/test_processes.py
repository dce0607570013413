"""Real processes. Each runs pytest on `ranks_*.py` files, so that one start serves many cases."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback device")

HERE = Path(__file__).parent
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
CASES = ["ranks_optim.py", "ranks_layers.py", "ranks_training.py", "ranks_fused.py"]


def launch(size, folder, *cases, device="cpu", status=0):
    store = Path(tempfile.mkdtemp(dir=folder))
    shared = {"WORLD_SIZE": size, "RANKS_STORE": store, "RANKS_FOLDER": folder}
    shared |= {"RANKS_DEVICE": device, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1} | LOOPBACK
    command = [sys.executable, "-m", "pytest", "-xq", "-p", "no:cacheprovider", "--tb=short"]
    logs, ranks = [store / f"{rank}.log" for rank in range(size)], []
    try:
        for rank, log in enumerate(logs):
            own = {name: str(value) for name, value in (shared | {"RANK": rank}).items()}
            with log.open("w") as out:
                arguments = [*command, *(HERE / case for case in cases)]
                ranks.append(
                    subprocess.Popen(arguments, env=os.environ | own, stdout=out, stderr=out)
                )
        statuses = [rank.wait(600) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    if statuses != [status] * size:
        pytest.fail("\n".join([str(statuses), *(log.read_text() for log in logs)]), pytrace=False)


def run_die_and_resume(size, folder, device):
    """The ranks stop at a failure, so they kill themselves only if all cases have passed."""
    cases = *CASES, "ranks_resume.py::test_save_and_die"
    launch(size, folder, *cases, device=device, status=-signal.SIGKILL)
    launch(size, folder, "ranks_resume.py::test_resume_exactly", device=device)


@pytest.mark.slow
def test_two_ranks_on_gloo_and_then_three(tmp_path):
    run_die_and_resume(2, tmp_path, "cpu")
    launch(3, tmp_path, "ranks_resume.py::test_resume_at_another_size")


@pytest.mark.gpu
def test_one_rank_on_nccl(tmp_path):
    run_die_and_resume(1, tmp_path, "cuda")


@pytest.mark.thorough
def test_the_example_learns_on_half_the_bytes(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    example = [HERE.parents[1] / "examples" / "fsdp_qlora.py", "--cpu", "--steps", 6]
    printed = run_python(
        *torchrun, "--nproc-per-node", 2, *example, "--checkpoint", tmp_path, **LOOPBACK
    )
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", printed)]
    assert losses[-1] < losses[0] - 0.1
    held, whole = (int(n) for n in re.search(r"holds (\d+) of (\d+) bytes", printed).groups())
    assert held / whole == pytest.approx(0.5, abs=0.001)
    assert (tmp_path / "6" / ".metadata").exists()
