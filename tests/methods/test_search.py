import pytest
import torch
from support import LAYER_FORMATS, assert_equal, relative_error

import kbit
from kbit import Format
from kbit.formats.levels import levels_of
from kbit.layouts import read_tensor, write_tensor
from kbit.methods.gptq import Gptq

EVERY = [
    *(each for each in LAYER_FORMATS if "custom" not in each.name and each == Format(each.name)),
    *(Format(name, 32, nested=True) for name in ("nf4", "fp4", "nf3", "int2", "fp8")),
    Format("int4", 27),
    Format("custom", codebook=[-3, -0.5, 0, 1, 2]),
]


def error(weight, format, method):
    return relative_error(kbit.quantize_tensor(weight, format, method=method).dequantize(), weight)


@pytest.mark.parametrize("format", EVERY, ids=str)
def test_search_is_better_and_never_worse(device, format):
    weight = torch.randn(70, 200, device=device) * torch.rand(70, 1, device=device)
    gain = 1.0001 if format.bits in (1, 8) else 0.995
    assert error(weight, format, "search") <= gain * error(weight, format, "rtn")
    awkward = (
        weight * torch.logspace(-8, 3, 200, device=device),
        weight.half() * 9e3,
        weight[:1, :3],
    )
    for values in *awkward, weight * 1e-30, weight.round().bfloat16(), weight.T:
        assert error(values, format, "search") <= 1.0001 * error(values, format, "rtn")
    assert not kbit.quantize_tensor(weight * 0, format, method="search").dequantize().any()
    assert kbit.quantize_tensor(weight[:0], format, method="search").dequantize().shape == (0, 200)


@pytest.mark.parametrize("name", ["nf4", "nf3", "mxfp4", "nvfp4", "fp8"])
@pytest.mark.parametrize("method", ["rtn", "search"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_stays_in_its_block(name, method, bad):
    weight = torch.randn(4, 256)
    weight[1, 5] = bad
    finite = kbit.quantize_tensor(weight, name, method=method).dequantize().isfinite()
    assert not finite[1, 5]
    assert finite.sum() >= 1024 - Format(name).block_size


@pytest.mark.parametrize("format", EVERY, ids=str)
def test_gptq_lowers_the_error_of_the_outputs(device, format):
    x = (torch.randn(600, 24) @ torch.randn(24, 96) + torch.randn(600, 96)).to(device)
    weight, inputs = torch.randn(40, 96, device=device), Gptq(96, device)
    inputs.add(x)
    (found,) = inputs.quantize([weight], [format])
    stored = read_tensor(write_tensor(found, "weight"), "weight").dequantize()
    nearest = kbit.quantize_tensor(weight, format).dequantize()
    want = x @ weight.T
    assert relative_error(x @ stored.T, want) < 0.9 * relative_error(x @ nearest.T, want)


@pytest.mark.parametrize("kind", ["one row", "dead", "copies", "tiny"])
def test_gptq_is_sound_with_poor_inputs(kind):
    x, weight, inputs = torch.randn(200, 64), torch.randn(32, 64), Gptq(64, torch.device("cpu"))
    x = {
        "one row": x[:1],
        "dead": x * (torch.arange(64) > 40),
        "copies": x[:, :1].repeat(1, 64),
    }.get(kind, x * 1e-15)
    inputs.add(x)
    found = inputs.quantize([weight], [Format("nf4")])[0].dequantize()
    nearest = kbit.quantize_tensor(weight).dequantize()
    assert relative_error(x @ found.T, x @ weight.T) <= relative_error(x @ nearest.T, x @ weight.T)
    assert relative_error(found, weight) < 0.15


def test_microscaling_formats_follow_their_definitions(device):
    values = torch.zeros(64, device=device)
    values[:8] = values.new_tensor([7.9, 0.25, 0.75, 1.25, 1.75, -2.5, 3.5, -5])
    values[32:35] = values.new_tensor([0.011, -0.002, 0.0005])
    mx = kbit.quantize_tensor(values, "mxfp4")
    assert mx.scales.tolist() == [127, 118]
    assert mx.dequantize()[:8].tolist() == [6, 0, 1, 1, 2, -2, 4, -4]  # ties go to even
    assert (mx.dequantize()[32:35] * 512).tolist() == [6, -1, 0.5]
    nv = kbit.quantize_tensor(values, "nvfp4")
    assert nv.scales.view(torch.float8_e4m3fn).tolist() == [448, 2**-6, 0.625, 2**-6]
    assert nv.outer_scales.item() == pytest.approx(7.9 / 6 / 448)


def test_fp8_rounds_as_pytorch_does(device):
    values = (torch.randn(128, device=device) * 50).clamp(-448, 448).bfloat16().float()
    values[0] = 448
    assert_equal(
        kbit.quantize_tensor(values, "fp8").dequantize(), values.to(torch.float8_e4m3fn).float()
    )


def test_a_codebook_of_ones_own(tmp_path):
    format = Format("custom", 32, codebook=[0.5, -2, 0, 1, 2])
    assert (format.bits, levels_of(format, torch.device("cpu")).values.tolist()) == (
        3,
        [-2, 0, 0.5, 1, 2],
    )
    model = torch.nn.Sequential(torch.nn.Linear(64, 4))
    state = {key: value.clone() for key, value in model.state_dict().items()}
    kbit.quantize(model, format, method="rtn")
    kbit.save(model, tmp_path)
    loaded = kbit.load(tmp_path, torch.nn.Sequential(torch.nn.Linear(64, 4)))
    assert loaded[0].format == format
    loaded.load_state_dict(state)
    assert_equal(loaded[0].weight + 0, model[0].weight + 0)
    for name, table in (
        ("custom", [1, 1]),
        ("custom", [0, torch.nan]),
        ("nf4", [0, 1]),
        ("custom", None),
    ):
        with pytest.raises(ValueError, match="codebook"):
            Format(name, codebook=table)
