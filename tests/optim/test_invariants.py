"""What holds for every exported optimizer."""

import copy

import pytest
import torch
from optim_support import (
    NAMES,
    assert_same_run,
    build,
    copies,
    drive,
    moved,
    params_of,
    set_gradients,
    start,
)
from support import assert_close, assert_equal, through_disk

import kbit

pytestmark = pytest.mark.parametrize("name", NAMES)


def test_it_descends(name, device):
    params = start(device)
    optimizer = build(name, params, lr=0.5 if "LARS" in name else 0.03)

    def closure():
        optimizer.zero_grad()
        loss = sum(param.square().sum() for param in params)
        loss.backward()
        return loss

    with torch.no_grad():
        losses = [optimizer.step(closure).item() for _ in range(20)]
    assert losses[-1] < 0.9 * losses[0]


def test_state_has_the_named_width(name, device):
    optimizer = build(name, start(device))
    large, small = (optimizer.state[param] for param in drive(optimizer, 1))
    assert optimizer.optim_bits == (8 if "8bit" in name else 32)
    assert optimizer.defaults["is_paged"] == name.startswith("Paged")
    assert large["state1"].dtype == (torch.uint8 if "8bit" in name else torch.float32)
    assert large["state1"].device.type == device.type
    assert small["state1"].dtype == torch.float32


def test_8_bits_follow_32(name, device):
    narrow, wide = (drive(build(name, start(device), optim_bits=bits), 20) for bits in (8, 32))
    # A sign is all or nothing, so Lion turns a small error near zero into a whole step.
    assert_close(moved(narrow), moved(wide), 0.1 if "Lion" in name else 0.05)
    assert not torch.equal(narrow[0], wide[0])


@pytest.mark.parametrize("hard", [False, True])
def test_resume_is_bit_exact(name, device, hard):
    options = {"stochastic_rounding": True, "percentile_clipping": 5} if hard else {}
    first = build(name, start(device, torch.bfloat16 if hard else torch.float32), **options)
    second = build(name, copies(drive(first, 3)))
    saved = through_disk(first.state_dict())
    second.load_state_dict(saved)
    others = second, copy.deepcopy(first), through_disk(first, weights_only=False)
    before = copy.deepcopy(saved["state"])
    for optimizer in (first, *others):
        drive(optimizer, range(3, 6))
    for other in others:
        assert_same_run(other, first)
    assert_equal(saved["state"], before)


def test_state_of_another_shape_is_refused(name, device):
    source = build(name, start(device, shapes=[(64, 130), (7, 5)]), lr=0.5)
    target = build(name, start(device))
    drive(source, 1), drive(target, 2)
    before = copy.deepcopy(target)
    with pytest.raises(kbit.CheckpointError, match="parameter 1: state1 has shape"):
        target.load_state_dict(source.state_dict())
    drive(target, [2]), drive(before, [2])
    assert_same_run(target, before)


def test_what_has_no_gradient_stays(name, device):
    param, idle, empty = start(device, shapes=[(64, 128), (3, 3), (0, 4)])
    optimizer, before = build(name, [param, idle, empty], weight_decay=0), copies([param, idle])
    for step in range(5):
        set_gradients([param, empty], step)
        param.grad[:, ::2] = 0
        gradient = param.grad.clone()
        optimizer.step()
        assert_equal(param.grad, gradient)
    assert_equal([param[:, ::2], idle], [before[0][:, ::2], before[1]])
    assert not torch.equal(param, before[0])


def test_maximize_negates_the_gradient(name, device):
    up = drive(build(name, start(device), maximize=True, weight_decay=0.1), 3)
    assert_equal(up, drive(build(name, start(device), weight_decay=0.1), 3, scale=-1))


def test_groups_have_their_own_settings(name, device):
    own = {"lr": 0.3, "weight_decay": 0.2, "min_8bit_size": 0, "block_wise": False}
    first, second = start(device)
    together = drive(build(name, [{"params": [first]}, {"params": [second], **own}]), 3)
    assert_equal(together[0], drive(build(name, start(device)), 3)[0])
    assert_equal(together[1], drive(build(name, start(device), **own), 3)[1])


def test_tensor_learning_rate_under_a_scheduler(name, device):
    runs = []
    for lr in (0.1, torch.tensor(0.1, device=device)):
        optimizer = build(name, start(device), lr=lr, weight_decay=0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(3):
            drive(optimizer, [step])
            schedule.step()
        runs.append(params_of(optimizer))
    assert_close(torch.cat([p.view(-1) for p in runs[1]]), torch.cat([p.view(-1) for p in runs[0]]))


def test_a_strided_view_is_stepped_in_place(name, device):
    plain = drive(build(name, start(device)), 3)
    buffer = start(device)[0].detach().T.contiguous()
    strided = drive(build(name, [torch.nn.Parameter(buffer.T), start(device)[1]]), 3)
    assert_equal(strided, plain)
    assert_equal(buffer.T, plain[0])


def test_a_sparse_gradient_stops_the_whole_step(name, device):
    optimizer = build(name, start(device))
    params = drive(optimizer, 1)
    before, params[1].grad = copy.deepcopy(optimizer), params[1].grad.to_sparse()
    with pytest.raises(TypeError, match="sparse"):
        optimizer.step()
    assert_same_run(optimizer, before)


def test_a_misspelt_argument_is_refused(name):
    with pytest.raises(TypeError, match="weight_decoy"):
        build(name, start(), weight_decoy=0.1)
