import copy

import pytest
import torch
from optim_support import NAMES, assert_same_run, build, copies, drive, moved, start
from support import assert_close, assert_equal, through_disk

import kbit
from kbit import functional as F
from kbit.optim import Adam8bit, Adam32bit

PEERS = [name for name in NAMES if name[-3:] == "bit" and not name.startswith(("Paged", "Muon"))]


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    "name", [name for name in PEERS if name != "AdEMAMix32bit"] + ["AdEMAMix", "PytorchLARS"]
)
def test_state_of_bitsandbytes_continues(bnb, name, flat):
    # The trust ratio is kept idle. The peer's is never used in 8 bits, and cannot be set there.
    options = {"max_unorm": 1e3} if name.startswith(("LAMB", "LARS")) else {}
    their_options = {"min_8bit_size": 0} if name == "LAMB8bit" else options
    theirs = build(name, start(), bnb, **their_options)
    origin = copies(drive(theirs, 5))
    saved = torch.optim.Optimizer.state_dict(theirs) if flat else theirs.state_dict()
    ours = build(name, copies(origin), lr=9.0, **options)
    if "momentum" in ours.defaults:
        ours.param_groups[0]["momentum"] = 0
    ours.load_state_dict(through_disk(saved))
    got, want = (moved(drive(each, [5]), origin) for each in (ours, theirs))
    assert_close(got, want, 0.02 if name in ("RMSprop8bit", "Adagrad8bit") else 1e-3)


def test_our_state_continues_in_bitsandbytes(bnb):
    ours = kbit.optim.AdamW8bit(start(), 0.1)
    origin = copies(drive(ours, 5))
    theirs = bnb.optim.AdamW8bit(copies(origin))
    theirs.load_state_dict(through_disk(ours.state_dict()))
    assert_close(*(moved(drive(each, [5]), origin) for each in (theirs, ours)), 1e-3)


@pytest.mark.parametrize("block", [2048, None])
def test_older_blocks_load_without_loss(device, block):
    wide = Adam32bit(start(device))
    params = drive(wide, 3)
    saved, want = copy.deepcopy(wide.state_dict()), []
    entry = saved["state"][0]
    del saved["param_groups"][0]["optim_bits"]
    for n in (1, 2):
        entry[f"qmap{n}"] = table = F.create_dynamic_map(signed=n == 1).to(device)
        if block:
            codes, state = F.quantize_blockwise(entry[f"state{n}"], table, blocksize=block)
            entry[f"absmax{n}"] = state.absmax
            want.append(F.dequantize_blockwise(codes, state))
        else:
            codes, state = F.quantize(entry[f"state{n}"], table)
            entry[f"max{n}"], entry[f"new_max{n}"] = state[0].view(1), torch.zeros(1)
            want.append(F.dequantize(codes, state))
        entry[f"state{n}"] = codes
    for kind in (Adam8bit, Adam32bit):
        optimizer = kind(params)
        optimizer.load_state_dict(saved)
        saved = optimizer.state_dict()
    assert_equal([saved["state"][0][key] for key in ("state1", "state2")], want)


def test_width_is_the_loading_optimizers(device):
    wide = Adam32bit(start(device), 0.1)
    origin = copies(drive(wide, 3))
    narrow = Adam8bit(copies(origin))
    narrow.load_state_dict(wide.state_dict())
    assert narrow.state_dict()["state"][0]["state1"].dtype == torch.uint8
    assert_close(*(moved(drive(each, [3]), origin) for each in (narrow, wide)), 0.05)


def test_state_loads_across_devices(device):
    first = Adam8bit(start())
    second = Adam8bit([torch.nn.Parameter(p.detach().to(device)) for p in drive(first, 3)])
    second.load_state_dict(first.state_dict())
    assert_same_run(second, first)
    assert second.state_dict()["state"][0]["state1"].device.type == device.type


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda entry: entry.pop("absmax1"), "absmax1 is missing"),
        (lambda entry: entry.pop("state2"), "state2 is missing"),
        (lambda entry: entry.pop("step"), "step is missing"),
        (lambda entry: entry.update(absmax2=torch.ones(3)), "absmax2 has shape"),
        (lambda entry: entry.update(qmap1=torch.ones(16)), "qmap1 has shape"),
        (lambda entry: entry.update(state1=entry["state1"].float()), "was cast"),
        (lambda entry: entry.update(state1=entry["state1"].char()), "cannot be torch.int8"),
        (lambda entry: entry.update(state1=[1, 2]), "no plain tensor"),
        (lambda entry: entry.update(step=-1), "step must be a count"),
        (lambda entry: entry.update(gnorm_vec=torch.ones(3)), "gnorm_vec has shape"),
    ],
)
def test_damage_is_named_and_changes_nothing(damage, message):
    optimizer = Adam8bit(start())
    drive(optimizer, 2)
    before, saved = copy.deepcopy(optimizer), copy.deepcopy(optimizer.state_dict())
    saved["param_groups"][0]["lr"] = 7
    damage(saved["state"][0])
    with pytest.raises(kbit.CheckpointError, match=message):
        optimizer.load_state_dict(saved)
    drive(optimizer, [2]), drive(before, [2])
    assert_same_run(optimizer, before)


@pytest.mark.parametrize("library", [kbit, torch])
@pytest.mark.parametrize("name", ["Lion", "SGD", "RMSprop", "Adagrad", "AdEMAMix"])
def test_state_of_another_rule_is_refused(library, name):
    adam = library.optim.Adam(start())
    drive(adam, 1)
    with pytest.raises(kbit.CheckpointError, match=r"another kind|betas"):
        build(name, start()).load_state_dict(adam.state_dict())


@pytest.mark.parametrize("source", ["SGD", "RMSprop", "Adagrad", "Lion"])
def test_the_peers_rules_with_like_state_are_told_apart(bnb, source):
    theirs = build(source, start(), bnb)
    drive(theirs, 1)
    for name in {"SGD", "RMSprop", "Adagrad", "Lion"} - {source}:
        with pytest.raises(kbit.CheckpointError, match="another kind"):
            build(name, start()).load_state_dict(theirs.state_dict())


@pytest.mark.parametrize(("saved_from", "own_from"), [(10**6, 0), (0, 10**6)])
def test_min_8bit_size_is_the_loading_optimizers(saved_from, own_from):
    first, second = (Adam8bit(start(), min_8bit_size=size) for size in (saved_from, own_from))
    drive(first, 1)
    second.load_state_dict(first.state_dict())
    assert ("absmax1" in second.state[drive(second, 1)[0]]) == (own_from == 0)


def test_a_wrappers_own_state_is_kept():
    optimizer = Adam8bit(start())
    param = drive(optimizer, 1)[0]
    optimizer.state[param]["slow"] = param.detach().clone()
    optimizer.load_state_dict(through_disk(optimizer.state_dict()))
    assert_equal(optimizer.state[param]["slow"], param)


def test_kbits_rules_with_like_state_are_told_apart():
    sgd = build("SGD", start())
    drive(sgd, 1)
    with pytest.raises(kbit.CheckpointError, match="another kind"):
        build("Adagrad", start()).load_state_dict(sgd.state_dict())


def test_other_groups_are_refused():
    with pytest.raises(kbit.CheckpointError, match=r"\[1\] parameters"):
        Adam8bit(start()).load_state_dict(Adam8bit(start()[:1]).state_dict())
    with pytest.raises(kbit.CheckpointError, match="param_groups"):
        Adam8bit(start()).load_state_dict({"weight": torch.ones(1)})


def test_hooks_see_whole_state():
    optimizer, seen = Adam8bit(start()), []
    param = drive(optimizer, 1)[0]

    def restart_count(_, saved):
        saved["state"][0].update(step=50, note="mine")

    optimizer.register_state_dict_post_hook(lambda _, saved: copy.deepcopy(saved))
    optimizer.register_load_state_dict_pre_hook(restart_count)
    optimizer.register_load_state_dict_post_hook(lambda it: seen.append(dict(it.state[param])))
    optimizer.load_state_dict(optimizer.state_dict())
    assert [(e["step"], e["note"], e["state1"].dtype) for e in seen] == [(50, "mine", torch.uint8)]
