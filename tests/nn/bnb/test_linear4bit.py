"""The habits of bitsandbytes that programs and libraries rely on."""

import copy
import functools

import pytest
import torch
from support import assert_close, assert_equal
from torch import nn

from kbit.functional import dequantize_4bit
from kbit.nn.bnb.linear4bit import Linear4bit, LinearFP4, LinearNF4
from kbit.nn.bnb.params4bit import Params4bit


@pytest.mark.parametrize("kind", [Linear4bit, LinearFP4, LinearNF4])
def test_moving_quantizes_and_the_bias_follows_the_input(device, kind):
    layer, values = kind(64, 32), torch.randn(32, 64)
    layer.weight.detach().copy_(values)
    layer.to(device).to(device, torch.float32)
    assert isinstance(layer, nn.Linear)
    assert (layer.weight.dtype, layer.bias.dtype) == (torch.uint8, torch.float32)
    assert_close(dequantize_4bit(layer.weight.data, layer.weight.quant_state), values, 0.15)
    with torch.inference_mode():
        layer(torch.ones(1, 64, device=device).half())
    assert layer.bias.dtype == torch.float16
    layer(torch.ones(1, 64, device=device).half()).sum().backward()
    assert (layer.bias.grad == 1).all()


def test_only_a_move_quantizes(device):
    layer = Linear4bit(64, 32, bias=False).half()
    assert layer.weight.dtype == torch.float16
    with pytest.raises(RuntimeError, match=r"\.to\(device\)"):
        layer(torch.ones(1, 64).half())
    getattr(layer, device.type)()
    assert layer(torch.ones(1, 64, device=device).half()).shape == (1, 32)


def test_compute_dtype(device):
    layer, x = LinearNF4(64, 32, compute_dtype=torch.bfloat16).to(device), torch.randn(4, 64)
    assert_equal(layer(x.to(device)), layer(x.to(device, torch.bfloat16)).float())


def test_rebuilt_from_its_attributes_with_a_stale_state(device):
    layer, merged = LinearNF4(64, 32, bias=False).to(device), torch.randn(32, 64)
    attributes = vars(layer.weight) | {"bnb_quantized": False, "_is_hf_initialized": True}
    assert set(vars(layer.weight)) == {
        *("blocksize", "compress_statistics", "quant_type", "quant_state", "quant_storage"),
        *("bnb_quantized", "module"),
    }
    layer.weight = Params4bit(merged, requires_grad=False, **attributes).to(device)
    assert_close(layer(torch.eye(64, device=device)).T, merged, 0.15)


def test_from_prequantized_checks_its_input(device):
    source, layer = LinearNF4(64, 32, bias=False).to(device), Linear4bit(64, 32, bias=False)
    state, x = source.state_dict(), torch.randn(2, 64, device=device)
    codes = state.pop("weight")
    layer.weight = Params4bit.from_prequantized(codes, state, device=device, module=layer)
    assert (layer.weight.quant_type, layer.quant_state) == ("nf4", source.weight.quant_state)
    assert_equal(layer(x), source(x))
    with pytest.raises(ValueError, match="codes has"):
        Params4bit.from_prequantized(codes[1:], state, device=device)


def test_survives_what_fsdp_does(device):
    layer, x = (
        LinearNF4(64, 32, quant_storage=torch.float32).to(device),
        torch.randn(2, 64).to(device),
    )
    y = layer(x)
    for key, value in layer.state_dict().items():
        assert_equal(functools.reduce(getattr, key.split("."), layer).detach(), value)
    layer.weight = nn.Parameter(layer.weight.data, requires_grad=False)
    assert_equal(layer(x), y)


def test_copy_of_an_unquantized_layer_is_its_own():
    layer = Linear4bit(64, 32)
    other = copy.deepcopy(layer).to("cpu")
    assert other.weight.module is other
    assert (layer.quant_state, layer.weight.bnb_quantized) == (None, False)


def test_parameter_moves_inside_any_module(device):
    holder, values = nn.Module(), torch.randn(8, 64)
    holder.weight = Params4bit(values.clone())
    for target in ("cpu", device):
        holder.to(target).half()
        assert_close(dequantize_4bit(holder.weight, holder.weight.quant_state), values, 0.15)


def test_moving_a_parameter_leaves_the_original(device):
    original = Params4bit(torch.randn(8, 64)).to(device)
    assert original.to("meta").quant_state.absmax.is_meta
    assert original.quant_state.absmax.device == original.device


@pytest.mark.parametrize("had_one", [False, True])
def test_compiled_layer_takes_the_state_of_an_assigned_weight(device, had_one):
    layer, x = Linear4bit(64, 64), torch.randn(2, 64, device=device)
    layer = layer.to(device) if had_one else Linear4bit(64, 64, False, device="meta")
    layer.weight = Params4bit(torch.randn(64, 64)).to(device)
    torch.compiler.reset()
    assert_equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))
