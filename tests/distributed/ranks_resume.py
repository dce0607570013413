"""A QLoRA run that is saved and killed, and then resumed by other processes."""

import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from distributed_support import Adapted, shard, train, trainable, whole
from optim_support import moved
from support import assert_close, assert_equal
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import kbit
from kbit.formats.moments import MOMENT_BLOCK

RUNS = {
    "AdEMAMix8bit": StateDictOptions(),
    "LAMB8bit": StateDictOptions(flatten_optimizer_state_dict=True),
}
FOLDER = Path(os.environ.get("RANKS_FOLDER", ""))


def start(name, mesh, device, seed):
    """Rows of 96, 67 and 256 values; and a last layer with fewer rows than there are ranks."""
    torch.manual_seed(seed)
    layers = nn.Linear(96, 96), Adapted(kbit.nn.LinearNF4(96, 67)), nn.Linear(67, 256)
    model = nn.Sequential(*layers, nn.Linear(256, 17), nn.Linear(17, 1)).to(device)
    kbit.make_shardable(model)
    shard(model, mesh)
    options = {"min_8bit_size": 17, "percentile_clipping": 50}
    return model, getattr(kbit.optim, name)(trainable(model), 1e-3, **options)


def state_of(name, run):
    return dict(zip(("model", "optimizer"), get_state_dict(*run, options=RUNS[name]), strict=True))


def resume(name, mesh, device):
    run = start(name, mesh, device, seed=1)
    dcp.load(state := state_of(name, run), checkpoint_id=FOLDER / name)
    saved = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    set_state_dict(*run, **saved, options=RUNS[name])
    return run, *torch.load(FOLDER / f"{name}.pt")


def snapshot(model, optimizer):
    """With each moment decoded from what its rank holds, and the longest step between its codes."""
    moments = {}
    for index, (param, entry) in enumerate(optimizer.state.items()):
        for n in (1, 2) if "absmax1" in entry else ():
            codes, table = entry[f"state{n}"], entry[f"qmap{n}"]
            scales = entry[f"absmax{n}"].repeat_interleave(MOMENT_BLOCK, -1)
            scales = scales[..., : param.to_local().numel()].reshape(codes.shape)
            own = torch.stack([table[codes.long()] * scales, scales.abs() * table.diff().max()])
            dist.all_gather_object(parts := [None] * dist.get_world_size(), own.cpu())
            moments[index, n] = torch.cat(parts, -param.dim())
    return whole({"model": model.state_dict(), "params": trainable(model), "moments": moments})


def test_save_and_die(mesh, device):
    for name in RUNS:
        train(*(run := start(name, mesh, device, seed=0)), 3, device)
        dcp.save(state_of(name, run), checkpoint_id=FOLDER / name)
        saved = snapshot(*run)
        train(*run, [3, 4, 5], device)
        later = snapshot(*run)
        if dist.get_rank() == 0:
            torch.save((saved, later), FOLDER / f"{name}.pt")
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("name", RUNS)
def test_resume_exactly(mesh, device, name):
    run, saved, later = resume(name, mesh, device)
    assert_equal(snapshot(*run), saved)
    train(*run, [3, 4, 5], device)
    assert_equal(snapshot(*run), later)


@pytest.mark.parametrize("name", RUNS)
def test_resume_at_another_size(mesh, device, name):
    run, saved, later = resume(name, mesh, device)
    loaded, exact = snapshot(*run), []
    assert_equal(loaded["model"], saved["model"])
    for key, (want, _) in saved["moments"].items():
        got, step = loaded["moments"][key]
        assert ((got - want).abs() <= step).all()
        exact += [torch.equal(got, want)] if want.shape[-2:] == (17, 256) else []
    assert exact == [True, True]  # rows of whole blocks keep their codes
    train(*run, [3, 4, 5], device)
    origin = saved["params"]  # other blocks round differently, by about 1% of these steps
    assert_close(moved(snapshot(*run)["params"], origin), moved(later["params"], origin), 0.03)
