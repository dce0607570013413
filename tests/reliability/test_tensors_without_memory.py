"""Kernels take addresses. A tensor that has none gives the right result or an error."""

import pytest
import torch
from support import assert_close, assert_equal
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import kbit
from kbit import functional
from kbit.nn import QuantLinear

few_and_many_rows = pytest.mark.parametrize("rows", [2, 600])
both_widths = pytest.mark.parametrize("format", ["nf4", "int8"])


def layer_and_input(device, format, rows):
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    layer = QuantLinear.from_linear(torch.nn.Linear(128, 64).to(device, dtype), format)
    return layer.requires_grad_(False), torch.randn(rows, 128).to(device, dtype)


@few_and_many_rows
@both_widths
def test_a_bias_that_wraps_another_tensor_is_added(device, format, rows):
    layer, x = layer_and_input(device, format, rows)
    expected, bias = layer(x), layer.bias.detach()
    del layer.bias
    layer.bias = AsyncCollectiveTensor(bias)
    for _ in range(2):
        assert_close(layer(x), expected)


@few_and_many_rows
@both_widths
@pytest.mark.parametrize("name", ["bias", "codes"])
def test_freed_memory_is_refused(device, format, rows, name):
    layer, x = layer_and_input(device, format, rows)
    layer(x), layer(x)
    freed = layer.bias if name == "bias" else layer.quantized_weight.codes
    freed.untyped_storage().resize_(0)  # as FSDP does between passes
    with pytest.raises(RuntimeError, match=r"no memory|storage"):
        layer(x)


def test_a_freed_gradient_is_refused(device):
    param = torch.ones(64, 64, device=device, requires_grad=True)
    param.grad, optimizer = torch.ones_like(param), kbit.optim.AdamW8bit([param])
    optimizer.step()
    before = param.detach().clone()
    param.grad.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="no memory"):
        optimizer.step()
    assert_equal(param.detach(), before)


def test_a_state_on_meta_is_refused(device):
    values = torch.randn(64, 128, device=device)
    packed, state = functional.quantize_4bit(values)
    codes, state8 = functional.quantize_blockwise(values)
    state.to("meta"), state8.to("meta")
    with pytest.raises(ValueError, match="on meta"):
        functional.dequantize_4bit(packed, state)
    with pytest.raises(ValueError, match="on meta"):
        functional.dequantize_blockwise(codes, state8)
    with device, pytest.raises(ValueError, match="on meta"):  # a mode, so through the operator
        kbit.matmul_4bit(values, packed.t(), state)


def test_a_state_without_scales_is_refused():
    packed, state = functional.quantize_4bit(torch.randn(64, 128))
    state.absmax = None
    with pytest.raises(ValueError, match="scales is missing"):
        functional.dequantize_4bit(packed, state)
