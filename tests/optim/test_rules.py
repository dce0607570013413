"""Each 32-bit rule against its `torch.optim` twin, or against its paper."""

import math

import pytest
import torch
from optim_support import drive, moved, set_gradients, start
from support import assert_close, assert_equal

import kbit

TWINS = [
    ("Adam", {}),
    ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": False, "eps": 0.1}),
    ("Adam", {"betas": (0.8, 0.5), "amsgrad": True}),
    ("AdamW", {"weight_decay": 0.3, "maximize": True}),
    ("SGD", {"weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("RMSprop", {"weight_decay": 0.1}),
    ("RMSprop", {"alpha": 0.8, "momentum": 0.7}),
    ("RMSprop", {"alpha": 0.8, "centered": True}),
    ("RMSprop", {"alpha": 0.8, "centered": True, "momentum": 0.7}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 2.0, "weight_decay": 0.1}),
]


@pytest.mark.parametrize(("bits", "tolerance"), [(32, 1e-5), (8, 0.05)])
@pytest.mark.parametrize(("name", "options"), TWINS, ids=str)
def test_twin(device, name, options, bits, tolerance):
    got = drive(getattr(kbit.optim, name)(start(device), 0.1, **options, optim_bits=bits), 10)
    want = drive(getattr(torch.optim, name)(start(), 0.1, **options), 10)
    assert_close(moved(got), moved(want), tolerance)


@pytest.mark.parametrize(("name", "options"), TWINS, ids=str)
def test_twins_state_continues(device, name, options):
    twin = getattr(torch.optim, name)(start(device), 0.1, **options)
    origin = [param.detach().clone() for param in drive(twin, 4)]
    for bits, tolerance in (32, 1e-5), (8, 0.05):
        params = [torch.nn.Parameter(param.clone()) for param in origin]
        ours = getattr(kbit.optim, name)(params, 9.0, optim_bits=bits)
        ours.load_state_dict(twin.state_dict())
        want = drive(getattr(torch.optim, name)(start(device), 0.1, **options), 8)
        assert_close(moved(drive(ours, range(4, 8)), origin), moved(want, origin), tolerance)


@pytest.mark.parametrize(
    "options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}], ids=str
)
@pytest.mark.parametrize("bits", [32, 8])
def test_muon(device, options, bits):
    shapes = [(64, 130), (130, 64)]
    got = drive(
        kbit.optim.Muon8bit(start(device, shapes=shapes), 0.1, **options, optim_bits=bits), 8
    )
    want = drive(torch.optim.Muon(start(device, shapes=shapes), 0.1, **options), 8)
    # Both iterate in bfloat16, where one different rounding grows to about 1%.
    assert_close(moved(got), moved(want), 0.05 if bits == 8 else 0.02)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"betas": (0.9, 0.995)}),
        ("LAMB", {"betas": (0.9, 0.995)}),
        ("AdEMAMix", {"betas": (0.9, 0.995, 0.995)}),
        ("RMSprop", {"alpha": 0.995}),
        ("Adagrad", {}),
    ],
    ids=str,
)
def test_slow_averages_follow_gradients_that_shrink(device, name, options):
    """One large gradient in each block keeps its scale up, which leaves the others coarse codes."""
    sizes, small = torch.ones(4096), torch.arange(4096) % 256 != 0
    params = [torch.nn.Parameter(torch.ones(4096, device=device)) for _ in range(2)]
    kind, travelled = getattr(kbit.optim, name), torch.zeros(2)
    optimizers = [
        kind([param], 1e-4, **options, weight_decay=0, optim_bits=bits)
        for param, bits in zip(params, (8, 32), strict=True)
    ]
    for step in range(1500):
        sizes[small] = 0.3 if step < 200 else 0.1
        grad = (torch.randn(4096) * sizes).to(device)
        for index, (param, optimizer) in enumerate(zip(params, optimizers, strict=True)):
            before, param.grad = param.detach().clone(), grad
            optimizer.step()
            travelled[index] += (param.detach() - before).cpu()[small].abs().mean() * (step >= 1400)
    assert travelled[0] / travelled[1] == pytest.approx(1, abs=0.05)


def test_the_maximum_of_amsgrad_collects_no_noise():
    params = [torch.nn.Parameter(torch.zeros(4096)) for _ in range(2)]
    optimizer = kbit.optim.AdamW8bit(params, amsgrad=True)
    for _ in range(20):
        params[0].grad = params[1].grad = torch.randn(4096)
        optimizer.step()
    assert_equal(*params)  # the noise would depend on their positions


def by_formula(direction, lr, steps=10, scale=1.0):
    """`direction(t, g, p, memory)` in float64, on the gradients that `drive` uses."""
    params = start()
    values, memories = [param.detach().double() for param in params], [{} for _ in params]
    for step in range(steps):
        set_gradients(params, step, scale)
        for param, value, memory in zip(params, values, memories, strict=True):
            value -= lr * direction(step + 1, param.grad.double(), value, memory)
    return moved(values, start())


def average(memory, key, beta, value):
    memory[key] = beta * memory.get(key, 0) + (1 - beta) * value
    return memory[key]


def test_lion(device):
    def direction(t, g, p, memory):
        sign = (0.9 * memory.get("m", 0) + 0.1 * g).sign()
        average(memory, "m", 0.99, g)
        return sign + 0.2 * p

    got = drive(kbit.optim.Lion(start(device), 0.1, weight_decay=0.2), 10)
    assert_close(moved(got), by_formula(direction, 0.1), 1e-5)


@pytest.mark.parametrize("warm_up", [None, 6])
def test_ademamix(device, warm_up):
    def direction(t, g, p, memory):
        share = min(1, t / warm_up) if warm_up else 1
        first, last = math.log(0.9), math.log(0.99)
        beta3 = math.exp(first * last / ((1 - share) * last + share * first))
        fast = average(memory, "m1", 0.9, g) / (1 - 0.9**t)
        root = (average(memory, "v", 0.95, g * g) / (1 - 0.95**t)).sqrt()
        return (fast + 4 * share * average(memory, "m2", beta3, g)) / (root + 1e-8) + 0.01 * p

    optimizer = kbit.optim.AdEMAMix(start(device), 0.1, (0.9, 0.95, 0.99), 4, warm_up, warm_up)
    assert_close(moved(drive(optimizer, 10)), by_formula(direction, 0.1), 1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"trust_clip": False},
        {"max_unorm": 0.5},
        {"bias_correction": False, "adam_w_mode": False},
        {"max_unorm": 0},
    ],
    ids=str,
)
def test_lamb(device, options):
    def direction(t, g, p, memory):
        decoupled, corrected = (
            options.get(key, True) for key in ("adam_w_mode", "bias_correction")
        )
        g = g if decoupled else g + 0.1 * p
        m = average(memory, "m", 0.9, g) / (1 - corrected * 0.9**t)
        v = average(memory, "v", 0.999, g * g) / (1 - corrected * 0.999**t)
        u = m / (v.sqrt() + 1e-8) + decoupled * 0.1 * p
        trust = options.get("max_unorm", 1) * p.norm() / u.norm() or 1
        return u * (min(trust, 1) if options.get("trust_clip", True) else trust)

    got = drive(kbit.optim.LAMB(start(device), 0.1, weight_decay=0.1, **options), 10)
    assert_close(moved(got), by_formula(direction, 0.1), 1e-5)


@pytest.mark.parametrize(("scale", "clip"), [(1, True), (1e-3, True), (1e-3, False)])
def test_lars(device, scale, clip):
    def direction(t, g, p, memory):
        memory["m"] = m = 0.9 * memory.get("m", 0) + g + 1e-4 * p
        trust = 0.02 * p.norm() / m.norm()
        return m * (min(trust, 1) if clip else trust)

    optimizer = kbit.optim.LARS(start(device), 5.0, 0.9, weight_decay=1e-4, trust_clip=clip)
    assert_close(moved(drive(optimizer, 10, scale)), by_formula(direction, 5.0, 10, scale), 1e-5)


def test_lamb_moves_a_parameter_of_zeros(device):
    param = torch.nn.Parameter(torch.zeros(64, device=device))
    assert drive(kbit.optim.LAMB([param]), 1)[0].all()


def test_adam_decays_as_adamw(device):
    runs = [kind(start(device), weight_decay=0.1) for kind in (kbit.optim.Adam, kbit.optim.AdamW)]
    assert_equal(drive(runs[0], 3), drive(runs[1], 3))


def test_float64_keeps_its_small_steps(device):
    params = start(device, torch.float64)
    got = drive(kbit.optim.Adam(params, 1e-10), 3)
    assert_close(
        moved(got), moved(drive(torch.optim.Adam(start(device, torch.float64), 1e-10), 3)), 1e-5
    )
