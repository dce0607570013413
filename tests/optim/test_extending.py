"""The base classes, attributes and hooks that programs for bitsandbytes use."""

import copy
import importlib

import pytest
import torch
from optim_support import NAMES, assert_same_run, build, copies, drive, moved, params_of, start
from support import assert_close, assert_equal, through_disk

import kbit
from kbit.optim.optimizer import MockArgs, Optimizer1State, Optimizer2State, Optimizer8bit

RULES = {
    Optimizer2State: ["adam", "lamb"],
    Optimizer1State: ["momentum", "lars", "rmsprop", "adagrad", "lion"],
}


def resumed(optimizer, fresh):
    other = fresh(copies(params_of(optimizer)))
    other.load_state_dict(through_disk(optimizer.state_dict()))
    return other


def test_bases_and_attributes_are_the_peers(bnb):
    for name in {*NAMES} - {"Muon8bit", "PytorchLARS"}:
        ours, theirs = (build(name, start(), library) for library in (kbit, bnb))
        for base in Optimizer8bit, *RULES:
            peers = getattr(bnb.optim.optimizer, base.__name__)
            assert isinstance(ours, base) == isinstance(theirs, peers), name
        assert vars(ours.args) == vars(theirs.args), name
        assert (ours.optimizer_name, ours.is_paged) == (theirs.optimizer_name, theirs.is_paged)


@pytest.mark.parametrize(("base", "rule"), [(b, r) for b, rules in RULES.items() for r in rules])
def test_a_rule_by_name_follows_the_peer_and_resumes_from_it(bnb, base, rule):
    peers = getattr(importlib.import_module("bitsandbytes.optim.optimizer"), base.__name__)
    ours, theirs = (kind(rule, start(), 1e-2, weight_decay=0.1) for kind in (base, peers))
    drive(ours, 2), drive(theirs, 2)
    loaded = resumed(theirs, lambda params: base(rule, params))
    want = moved(drive(theirs, [2]))
    for each in copy.deepcopy(ours), resumed(ours, lambda params: base(rule, params)), loaded:
        assert_close(moved(drive(each, [2])), want, 1e-4)


def test_ademamix_by_name_and_mistakes():
    options = {"betas": (0.9, 0.99, 0.999), "alpha": 2.0, "weight_decay": 0.1, "optim_bits": 8}
    named = Optimizer2State("ademamix", start(), **options)
    assert_equal(drive(named, 2), drive(kbit.optim.AdEMAMix(start(), **options), 2))
    with pytest.raises(ValueError, match="choose from adam"):
        Optimizer2State("lion", start())
    with pytest.raises(ValueError, match="skip_zeros"):
        Optimizer1State("lion", start(), skip_zeros=True)


def test_steps_follow_args():
    args = MockArgs({"optim_bits": 32, "max_unorm": 0.1})
    given, own = kbit.optim.Adam(start(), args=args), kbit.optim.LAMB(start())
    assert given.args is args
    args.optim_bits = own.args.optim_bits = 8
    own.args.max_unorm = 0.1
    assert own.get_config(0, 0, own.param_groups[0])["max_unorm"] == 0.1
    want = drive(kbit.optim.LAMB8bit(start(), max_unorm=0.1), 2)
    assert_equal([drive(given, 2), drive(own, 2)], [want, want])


def test_a_step_goes_through_a_subclass_s_hooks(device):
    calls = []

    class Watched(kbit.optim.AdamW8bit):
        def init_state(self, group, p, gindex, pindex):
            super().init_state(group, p, gindex, pindex)
            calls.append(("init", pindex, self.state[p]["step"]))

        def update_step(self, group, p, gindex, pindex):
            super().update_step(group, p, gindex, pindex)
            calls.append(("update", pindex, self.state[p]["step"]))

    watched, plain = Watched(start(device)), kbit.optim.AdamW8bit(start(device))
    drive(watched, 3), drive(plain, 3)
    assert_same_run(watched, plain)
    assert calls[:4] == [("init", 0, 0), ("update", 0, 1), ("init", 1, 0), ("update", 1, 1)]
    assert len(calls) == 8


def test_a_rule_of_one_s_own():
    class Counting(Optimizer8bit):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.5})

        def init_state(self, group, p, gindex, pindex):
            self.state[p]["state1"] = self.get_state_buffer(p, torch.uint8)

        def update_step(self, group, p, gindex, pindex):
            p -= self.get_config(gindex, pindex, group)["lr"] * self.state[p]["state1"].add_(1)

    first = Counting([torch.nn.Parameter(torch.zeros(2))])
    drive(first, 2)
    second = resumed(first, Counting)
    assert drive(second, 1)[0].tolist() == [-3, -3]
    assert second.state_dict()["state"][0]["state1"].dtype == torch.uint8
    with pytest.raises(NotImplementedError, match="update_step"):
        drive(Optimizer8bit(start(), {"lr": 1}), 1)


def test_pytorch_lars_has_a_momentum_buffer(bnb):
    ours, theirs = (build("PytorchLARS", start(), library) for library in (kbit, bnb))

    def buffers(optimizer):
        return [optimizer.state[p]["momentum_buffer"] for p in params_of(optimizer)]

    for optimizer in ours, theirs:
        param = drive(optimizer, 2)[0]
        optimizer.state[param]["momentum_buffer"] = torch.ones_like(param)
        drive(optimizer, [2])
    for each in ours, resumed(ours, lambda params: build("PytorchLARS", params)):
        torch.testing.assert_close(buffers(each), buffers(theirs))
    assert ours.state_dict()["state"][0].keys() == {"step", "state1"}
