"""Awkward parameters and gradients, for each update rule with 8-bit state."""

import gc
import weakref

import pytest
import torch
from optim_support import build, drive, moved, set_gradients, start
from support import assert_close, assert_equal

import kbit

ELEMENTWISE = ["AdamW8bit", "AdEMAMix8bit", "Adagrad8bit", "Lion8bit", "RMSprop8bit", "SGD8bit"]
every_rule = pytest.mark.parametrize("name", [*ELEMENTWISE, "LAMB8bit", "LARS8bit", "Muon8bit"])


def test_odd_shapes_follow_pytorch(device):
    shapes = [(), (1,), (0, 3), (4099,), (13, 5, 7, 11)]
    ours = drive(kbit.optim.Adam8bit(start(device, shapes=shapes), 1e-2), 8)
    theirs = drive(torch.optim.Adam(start(device, shapes=shapes), 1e-2), 8)
    for got, want, origin in zip(ours, theirs, start(device, shapes=shapes), strict=True):
        assert_close(got - origin, want - origin, 0.05)


@every_rule
def test_gradients_are_left_alone_and_may_be_any_view(device, name):
    runs = []
    for view in (torch.Tensor.detach, torch.Tensor.clone, lambda grad: grad.T.contiguous().T):
        optimizer = build(name, params := start(device), weight_decay=0.1)
        for param in params:
            param.grad = view(param.detach())  # the first is the parameter's own memory
        optimizer.step()
        runs.append(params)
    assert_equal(runs[0], runs[1])
    assert_equal(runs[2], runs[1])
    assert_equal([param.grad for param in runs[1]], start(device))


@every_rule
@pytest.mark.parametrize("scale", [0, 1e-30, 1e15])
def test_gradients_of_any_size_leave_weights_finite(device, name, scale):
    assert moved(drive(build(name, start(device)), 3, scale)).isfinite().all()


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_a_nan_shows_and_stays_in_its_block(device, name):
    runs = []
    for first in (0, torch.nan):
        optimizer = build(name, params := start(device))
        set_gradients(params, 0)
        params[0].grad[0, 0] = first
        optimizer.step()
        runs.append(moved(drive(optimizer, [1, 2])))
    assert runs[1][0].isnan()
    assert_equal(runs[1][256:], runs[0][256:])


def test_complex_parameters_are_refused(device):
    param = torch.nn.Parameter(torch.ones(8, dtype=torch.complex64, device=device))
    param.grad = torch.ones_like(param)
    with pytest.raises(TypeError, match="complex"):
        kbit.optim.Adam([param]).step()
    assert_equal(param, param.grad)


def test_named_options_and_presets_take_effect(device):
    def run(name, **options):
        return moved(drive(build(name, start(device), **options), 4, scale=10))

    assert not torch.allclose(run("LAMB", bias_correction=False), run("LAMB"))
    assert_equal(run("AdEMAMix32bit"), run("AdEMAMix"))
    assert_close(run("LARS8bit"), run("LARS32bit"), 0.05)


def test_a_hook_runs_after_loading(device):
    optimizer, seen = build("Adam8bit", start(device)), []
    drive(optimizer, 1)
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [2]


def test_an_embeddings_override_neither_leaks_nor_keeps_it_alive(device):
    embedding = kbit.nn.StableEmbedding(70, 70, device=device)
    own, other = build("Adam8bit", [embedding.weight]), build("Adam8bit", start(device))
    widths = [each.state[drive(each, 1)[0]]["state1"].dtype for each in (own, other)]
    assert widths == [torch.float32, torch.uint8]
    alive = weakref.ref(embedding)
    del embedding
    gc.collect(1)
    assert alive() is None
