import pytest
import torch
from optim_support import drive, set_gradients, start
from support import assert_close, assert_equal

import kbit
from kbit import functional as F

# The class that each name stands for, its arguments, and the function's beta1, beta2 and beta3.
CLASSES = {
    "adam": ("Adam", {}, (0.9, 0.999, 0)),
    "ademamix": ("AdEMAMix", {}, (0.9, 0.999, 0.9999)),
    "lion": ("Lion", {}, (0.9, 0.99, 0)),
    "momentum": ("SGD", {"momentum": 0.9}, (0.9, 0, 0)),
    "rmsprop": ("RMSprop", {}, (0.99, 0, 0)),
    "adagrad": ("Adagrad", {"eps": 1e-8}, (0, 0, 0)),
    "lamb": ("LAMB", {"max_unorm": 0.5}, (0.9, 0.999, 0)),
    "lars": ("LARS", {"momentum": 0.9, "max_unorm": 0.5}, (0.9, 0, 0)),
}


def one_step_in(name, device, bits):
    """A parameter and its state after a step, and the parameter after the class's next step."""
    kind, options, _ = CLASSES[name]
    params = start(device)[:1]
    optimizer = getattr(kbit.optim, kind)(params, 0.1, weight_decay=0.1, optim_bits=bits, **options)
    p = drive(optimizer, 1)[0].detach().clone()
    state = {k: v.clone() for k, v in optimizer.state[params[0]].items() if torch.is_tensor(v)}
    set_gradients([p], 1, scale=2)
    return p, state, drive(optimizer, [1])[0], optimizer.state[params[0]]


@pytest.mark.parametrize("name", CLASSES)
def test_32bit_is_the_classes_step(device, name):
    p, state, want, want_state = one_step_in(name, device, 32)
    (beta1, *betas), cap = CLASSES[name][2], CLASSES[name][1].get("max_unorm", 0)
    norm, second = torch.zeros(1, device=device), state.get("state2")
    F.optimizer_update_32bit(
        name,
        p.grad,
        p,
        state["state1"],
        beta1,
        1e-8,
        2,
        0.1,
        second,
        *betas,
        5,
        0.1,
        0.5,
        norm,
        cap,
    )
    assert_equal([p, state["state1"]], [want, want_state["state1"]])
    assert (norm > 0) == (cap > 0)


@pytest.mark.parametrize("name", list(CLASSES)[:6])
def test_8bit_is_the_classes_step(device, name):
    p, state, want, want_state = one_step_in(name, device, 8)
    first, second, *tables = (
        state.get(f"{k}{n}") for k in ("state", "qmap", "absmax") for n in "12"
    )
    F.optimizer_update_8bit_blockwise(
        name, p.grad, p, first, second, *CLASSES[name][2], 5, 1e-8, 2, 0.1, *tables, 0.1, 0.5
    )
    assert_equal([p, state], [want, {key: want_state[key] for key in state}])


def test_a_table_of_ones_own(device):
    p, g = torch.randn(2, 1000, device=device)
    table, codes, scales = (
        F.create_linear_map().to(device),
        torch.zeros_like(p).byte(),
        p.new_zeros(4),
    )
    F.optimizer_update_8bit_blockwise(
        "momentum", g, p, codes, None, 0.9, 0, 0, 0, 0, 1, 0.1, table, None, scales, None
    )
    assert_close(F.dequantize_blockwise(codes, absmax=scales, code=table, blocksize=256), g, 0.01)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer_name": "adamw"}, "unknown optimizer"),
        ({"state2": None}, "state2"),
        ({"state1": torch.zeros(7)}, "state1 has 7 values"),
        ({"state1": torch.zeros(8).half()}, "float16"),
        ({"state1": torch.zeros(16)[::2]}, "contiguous"),
        ({"g": torch.ones(4)}, "a gradient has shape"),
        ({"step": 0}, "step"),
        ({"skip_zeros": True}, "skip_zeros"),
    ],
)
def test_bad_arguments(change, message):
    p, g, first, second = torch.ones(4, 8)
    arguments = {"optimizer_name": "adam", "g": g, "p": p, "state1": first, "state2": second}
    with pytest.raises(ValueError, match=message):
        F.optimizer_update_32bit(
            **arguments | {"beta1": 0.9, "eps": 0, "step": 1, "lr": 1} | change
        )
    assert (p == 1).all()
