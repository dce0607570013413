import os
import re
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist


@pytest.fixture(scope="session")
def mesh():
    """Join the other processes that `test_processes.launch` has started."""
    from torch.distributed.device_mesh import init_device_mesh

    kind, rank, size = (os.environ[name] for name in ("RANKS_DEVICE", "RANK", "WORLD_SIZE"))
    if kind == "cuda":
        torch.cuda.set_device(int(rank))
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if kind == "cuda" else "gloo",
        f"file://{os.environ['RANKS_STORE']}/store",
        timedelta(minutes=2),
        int(size),
        int(rank),
    )
    yield init_device_mesh(kind, (int(size),))
    dist.destroy_process_group()


@pytest.fixture
def device(mesh):
    return torch.empty(0, device=mesh.device_type).device


@pytest.fixture(params=["native", "disguised"])
def _both_ways(request, monkeypatch):
    """What older PyTorch needs is tested on newer ones too."""
    from kbit.distributed import disguise

    if disguise.NEEDED and request.param == "native":
        pytest.skip("this FSDP2 cannot shard integers")
    monkeypatch.setattr(disguise, "NEEDED", request.param == "disguised")


@pytest.fixture
def folder(request):
    """The same on all ranks, unlike `tmp_path`."""
    return Path(os.environ["RANKS_STORE"]) / re.sub(r"\W", "_", request.node.name)
