"""The shared options, and PyTorch's training machinery."""

import copy
import types

import pytest
import torch
from optim_support import assert_same_run, build, drive, moved, set_gradients, start
from support import assert_close, assert_equal

import kbit
from kbit import functional as F
from kbit.optim import SGD, Adam8bit, AdamW8bit


def decoded(entry, number):
    codes, scales, table = (entry[f"{key}{number}"] for key in ("state", "absmax", "qmap"))
    return F.dequantize_blockwise(codes, absmax=scales, code=table, blocksize=256)


def test_adam_holds_about_two_bytes_per_weight(device):
    optimizer = Adam8bit(start(device, shapes=[(512, 512)]))
    (entry,) = (optimizer.state[param] for param in drive(optimizer, 1))
    assert sum(v.nbytes for v in entry.values() if torch.is_tensor(v)) / 512**2 < 2.05


def test_state_decodes_as_8_bit_blocks(device):
    optimizer = Adam8bit(start(device))
    param = drive(optimizer, 1)[0]
    assert_close(decoded(optimizer.state[param], 1), 0.1 * param.grad, 0.015)
    assert_close(decoded(optimizer.state[param], 2), 0.001 * param.grad.square(), 0.01)


def test_a_negative_moment_does_not_leak_away(device):
    (param,) = start(device, shapes=[(4096,)])
    optimizer, param.grad = kbit.optim.SGD8bit([param], 0.1, 0.9999), -torch.ones_like(param)
    for _ in range(100):
        optimizer.step()
        param.grad.zero_()
    assert_close(decoded(optimizer.state[param], 1), torch.full([4096], -(0.9999**99)), 1e-5)


def test_a_small_gradient_beside_a_large_one_does_not_blow_up(device):
    param = torch.nn.Parameter(torch.zeros(4096, device=device))
    optimizer, param.grad = Adam8bit([param], 1.0), torch.full_like(param, 1e-4)
    param.grad[::256] = 1  # the others' squares are below the smallest code
    for _ in range(3):
        optimizer.step()
        param.grad.zero_()
    assert param.abs().max() < 3


@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_gradients_of_any_size(device, scale):
    runs = [drive(Adam8bit(start(device), 0.1, eps=0), 5, each) for each in (scale, 1)]
    assert_close(moved(runs[0]), moved(runs[1]), 0.02)


def test_without_blocks_a_tensor_has_one_scale(device):
    optimizer = Adam8bit(start(device), block_wise=False)
    param = drive(optimizer, 1)[0]
    assert_close(optimizer.state[param]["absmax1"].unique(), 0.1 * param.grad.abs().max().view(1))
    drive(optimizer, range(1, 10))
    assert_close(moved([param]), moved(drive(torch.optim.Adam(start()), 10)[:1]), 0.1)


def test_percentile_clipping(device):
    params, twins = start(device), start(device)
    ours, twin = SGD(params, 0.1, 0.9, percentile_clipping=50), torch.optim.SGD(twins, 0.1, 0.9)
    histories = torch.zeros(2, 100, device=device)
    for step in range(1, 120):
        for each in (params, twins):
            set_gradients(each, step, 50 if step % 10 == 0 else 1 / step)
        for param, history in zip(twins, histories, strict=True):
            param.grad *= F.percentile_clipping(param.grad, history, step, 50)[2]
        ours.step(), twin.step()
    assert_close(moved(params), moved(twins), 1e-5)


def test_clipping_survives_a_first_gradient_of_zero(device):
    optimizer = SGD(start(device), 0.1, percentile_clipping=5)
    drive(optimizer, [0], scale=0)
    assert moved(drive(optimizer, [1])).all()


def test_zero_gradients_do_not_turn_clipping_off(device):
    optimizer = SGD(start(device), 1.0, percentile_clipping=5)
    for step in range(30):
        before = moved(drive(optimizer, [step], scale=step % 2))
    assert (moved(drive(optimizer, [30], scale=1e6)) - before).std() < 2


def test_gradients_whose_memory_is_not_their_value(device):
    large, single = start(device, shapes=[(5000,), (1,)])
    optimizer, before = SGD([large, single], 1.0), [large.detach().clone(), single.detach() + 1]
    drive(optimizer, 1, scale=0)
    optimizer.zero_grad()
    large.sgn().sum().backward()
    single.grad = torch.tensor([1 + 1j], device=device).conj().imag
    optimizer.step()
    assert_equal([large, single], before)


def test_stochastic_rounding_keeps_small_updates(device):
    means = []
    for stochastic in (False, True):
        param = torch.nn.Parameter(torch.ones(8192, device=device, dtype=torch.bfloat16))
        optimizer = Adam8bit([param], 1e-4, stochastic_rounding=stochastic)
        param.grad = torch.ones_like(param)
        for _ in range(200):
            optimizer.step()
        means.append(param.double().mean().item())
    assert means == [1, pytest.approx(0.98, abs=4e-4)]  # four standard errors
    # Independent draws give a binomial spread: steps of 2^-8, each taken with chance 1e-4 * 2^8.
    assert param.double().std().item() == pytest.approx(2**-8 * (200 * 0.0256) ** 0.5, rel=0.1)


def test_one_cycle_schedule_cycles_momentum(device):
    runs = []
    for kind in (SGD, torch.optim.SGD):
        optimizer = kind(start(device), 0.01, 0.9)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12)
        for step in range(10):
            params = drive(optimizer, [step])
            schedule.step()
        runs.append(moved(params))
    assert_close(*runs, 1e-5)


def test_grad_scaler_unscales_and_skips(device):
    (param,), (twin,) = (start(device, shapes=[(64, 128)]) for _ in range(2))
    scaled, plain, scaler = Adam8bit([param]), Adam8bit([twin]), torch.amp.GradScaler(device.type)
    for factor in (1, torch.inf, 2):
        scaled.zero_grad(), plain.zero_grad()
        scaler.scale(param.square().sum() * factor).backward()
        scaler.step(scaled), scaler.update()
        if factor != torch.inf:
            (twin.square().sum() * factor).backward()
            plain.step()
    assert_same_run(scaled, plain)


def test_parameters_count_their_own_steps(device):
    runs = []
    for kind in (kbit.optim.Adam, torch.optim.Adam):
        params = start(device)
        optimizer = kind(params, 0.1)
        for step in range(6):
            optimizer.zero_grad()
            set_gradients(params[: 1 + step % 2], step)
            optimizer.step()
        runs.append(moved(params))
    assert_close(*runs, 1e-5)


def test_a_step_is_seen_by_autograd(device):
    params = start(device)
    set_gradients(params, 0)
    loss = params[0].square().sum()
    Adam8bit(params).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_compiled_training_step(device):
    optimizer, params = Adam8bit(start(device)), start(device)
    step = torch.compile(Adam8bit(params).step, backend="eager")
    for index in range(2):
        set_gradients(params, index)
        step()
    assert_equal(params, drive(optimizer, 2))


def test_state_may_be_offloaded_replaced_or_cleared(device):
    optimizer, steady = Adam8bit(start(device)), Adam8bit(start(device))
    params = drive(optimizer, 2)
    for entry in optimizer.state.values():
        entry.update({k: v.to("cpu", copy=True) for k, v in entry.items() if torch.is_tensor(v)})
    params[0].data = params[0].data.clone()
    drive(optimizer, [2]), drive(steady, 3)
    assert_same_run(optimizer, steady)

    optimizer.state[params[0]]["absmax2"] = optimizer.state[params[0]]["absmax2"][:5]
    with pytest.raises(kbit.CheckpointError, match="absmax2 has shape"):
        optimizer.step()
    optimizer.state.clear()
    drive(optimizer, 1)
    assert optimizer.state[params[0]]["step"] == 1


def test_a_parameter_that_changed_size_is_refused(device):
    optimizer = Adam8bit(start(device))
    param = drive(optimizer, 1)[0]
    param.data = param.data[:60]
    with pytest.raises(ValueError, match="a gradient has shape"):
        optimizer.step()
    with pytest.raises(kbit.CheckpointError, match="state1 has shape"):
        drive(optimizer, 1)


@pytest.mark.parametrize("change", ["negated", "strided", "moved", "short", "shrunk"])
def test_a_change_is_noticed_in_a_settled_run(device, change):
    params = [torch.ones(64, 64, device=device, requires_grad=True) for _ in range(2)]
    optimizers, grad = [AdamW8bit([param]) for param in params], torch.randn(64, 64, device=device)
    for param, optimizer in zip(params, optimizers, strict=True):
        param.grad = grad
        for _ in range(4):
            optimizer.step()
    entry = optimizer.state[param]
    if change in ("short", "shrunk"):
        entry["absmax1"] = entry["absmax1"][:3] if change == "short" else entry["absmax1"]
        entry["absmax1"].data = entry["absmax1"][:3]
        with pytest.raises(kbit.CheckpointError, match="absmax1"):
            optimizer.step()
        return
    if change == "moved":
        entry["state1"].data = entry["state1"].clone()
    else:
        param.grad = torch._neg_view(-grad) if change == "negated" else grad.t().contiguous().t()
    for optimizer in optimizers:
        optimizer.step()
    assert_equal(*params)
    assert_equal(entry["state1"], optimizers[0].state[params[0]]["state1"])


def test_settings_may_change_in_mid_run(device):
    optimizer = kbit.optim.RMSprop(start(device))
    param = drive(optimizer, 2)[0]
    optimizer.param_groups[0].update(optim_bits=8, momentum=0.5, percentile_clipping=5)
    before = moved([param])
    drive(optimizer, [2])
    assert optimizer.state[param]["state2"].dtype == torch.uint8
    assert 0.01 < (moved([param]) - before).std() < 0.2


def test_args_object():
    args = types.SimpleNamespace(optim_bits=8, min_8bit_size=1, unrelated=3)
    optimizer = kbit.optim.Adam(start(), args=args)
    assert optimizer.state[drive(optimizer, 1)[1]]["state1"].dtype == torch.uint8


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Adam", {"lr": -1}, "lr"),
        ("Adam", {"lr": torch.ones(2)}, "lr"),
        ("Adam", {"lr": "1e-3"}, "lr"),
        ("Adam", {"eps": torch.nan}, "eps"),
        ("Adam", {"betas": (0.9, 1)}, "betas"),
        ("AdEMAMix", {"betas": (0.9, 0.99)}, "betas"),
        ("Lion", {"optim_bits": 16}, "optim_bits"),
        ("Lion", {"percentile_clipping": 0.95}, "percentile_clipping"),
        ("Lion", {"args": types.SimpleNamespace(skip_zeros=True)}, "skip_zeros"),
        ("SGD", {"nesterov": True, "dampening": 0.1}, "Nesterov"),
        ("RMSprop", {"alpha": 2}, "alpha"),
        ("Muon8bit", {"adjust_lr_fn": "adam"}, "adjust_lr_fn"),
    ],
)
def test_bad_settings(name, options, message):
    with pytest.raises(ValueError, match=message):
        build(name, start(), **options)


def test_bad_parameters_and_groups():
    with pytest.raises(ValueError, match="float16"):
        Adam8bit(start(dtype=torch.float16), stochastic_rounding=True)
    with pytest.raises(ValueError, match="matrices"):
        kbit.optim.Muon8bit(start(shapes=[(5,)]))
    with pytest.raises(TypeError, match="complex"):
        drive(Adam8bit(start(dtype=torch.complex64)), 1)
    optimizer = SGD(start(), 0.1)
    with pytest.raises(ValueError, match="no betas"):
        optimizer.add_param_group({"params": start(), "betas": (0.5, 0)})
    with pytest.raises(ValueError, match="skip_zeros"):
        optimizer.add_param_group({"params": start(), "skip_zeros": True})
    assert len(optimizer.param_groups) == 1
    with pytest.raises(ValueError, match="expanded"):
        drive(Adam8bit([torch.ones(1).expand(4).requires_grad_()]), 1)


@pytest.mark.parametrize("kind", [kbit.nn.Linear8bitLt, kbit.nn.SwitchBackLinear])
def test_it_trains_int8_layers(device, kind):
    layer, x = kind(64, 64).to(device), torch.randn(32, 64, device=device)
    optimizer, losses = Adam8bit(layer.parameters(), 1e-2), []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append((layer(x) - x).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 4


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["AdamW8bit", "LAMB8bit", "PagedLion8bit"])
def test_a_gpu_step_neither_waits_nor_copies(name):
    options = {"percentile_clipping": 5, "block_wise": False} if name == "LAMB8bit" else {}
    params = start("cuda", torch.bfloat16, [(4096, 4096), (7,)])
    optimizer = build(name, params, lr=torch.tensor(0.1, device="cuda"), **options)
    drive(optimizer, 1)
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert extra < params[0].nbytes / 10


@pytest.mark.gpu
def test_a_gpu_graph_is_refused():
    optimizer = AdamW8bit(start("cuda"))
    params = drive(optimizer, 1)
    before = copy.deepcopy(optimizer)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        params[0].grad.mul(1)
        with pytest.raises(RuntimeError, match="CUDA graph"):
            optimizer.step()
    assert_same_run(optimizer, before)
