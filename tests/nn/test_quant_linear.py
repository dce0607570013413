import copy

import pytest
import torch
from support import assert_close, assert_equal
from torch import nn

import kbit
from kbit.nn import QuantLinear


def test_from_linear_shares_the_bias_and_leaves_it_alone(device):
    dense = nn.Linear(64, 32, device=device).eval()
    layer = QuantLinear.from_linear(dense, "fp4")
    assert (layer.bias is dense.bias, layer.training, layer.format.name) == (True, False, "fp4")
    assert layer(torch.ones(1, 64, device=device).half()).dtype == torch.float16
    assert layer.bias.dtype == torch.float32


def test_holds_only_codes_and_scales(device):
    layer = QuantLinear(256, 256, bias=False, device=device)
    assert sum(p.nbytes for p in layer.parameters()) == 256 * 256 * 4.5 / 8 + 64


def test_autocast_gives_its_dtype(device):
    with torch.autocast(device.type, torch.bfloat16):
        y = QuantLinear(64, 8, device=device)(torch.ones(1, 64, device=device))
    assert y.dtype == torch.bfloat16


def test_weight_reads_as_dense(device):
    layer, x = QuantLinear(64, 32, device=device).half(), torch.randn(2, 64, device=device).half()
    weight, dense = layer.weight, layer.quantized_weight.dequantize()
    assert (weight.shape, weight.dtype, weight.device) == ((32, 64), torch.float16, x.device)
    assert_close(nn.functional.linear(x, weight, layer.bias), layer(x))
    assert_equal([weight.T, weight.data.clone(), copy.deepcopy(weight)], [dense.T, dense, dense])
    assert weight.tolist() == dense.tolist()
    compiled = torch.compile(lambda x: x @ layer.weight.T, fullgraph=True, backend="aot_eager")
    assert_equal(compiled(x), x @ dense.T)


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.zero_(),
        lambda w: w.data.add_(1),
        lambda w: w.__setitem__(0, 1),
        lambda w: setattr(w, "data", torch.zeros(32, 64)),
        lambda w: w.data[:8].T.zero_(),
        nn.init.xavier_uniform_,
    ],
)
def test_writing_to_the_weight_is_refused(write):
    with pytest.raises(RuntimeError, match="read-only"):
        write(QuantLinear(64, 32).weight)


def test_a_view_of_the_weight_can_be_taken_in_inference_mode():
    weight = (layer := kbit.nn.QuantLinear.from_linear(torch.nn.Linear(64, 8))).weight
    with torch.inference_mode():
        assert torch.equal(weight[1], layer.quantized_weight.dequantize()[1])


def test_freezing_the_weight_is_no_write():
    layer = QuantLinear(64, 32)
    layer.weight.requires_grad = False
    assert layer.weight.float().clone().zero_().shape == (32, 64)


def test_exported_program_has_a_gradient():
    layer, x = QuantLinear(64, 32), torch.randn(2, 64, requires_grad=True)
    exported = torch.export.export(layer, (x.detach(),)).module()
    assert_equal(*(torch.autograd.grad(f(x).square().sum(), x) for f in (exported, layer)))


def test_from_quantized_checks_shapes():
    with pytest.raises(ValueError, match="2 dimensions"):
        QuantLinear.from_quantized(kbit.quantize_tensor(torch.ones(64)))
    with pytest.raises(ValueError, match="bias"):
        QuantLinear.from_quantized(kbit.quantize_tensor(torch.ones(2, 64)), torch.ones(3))
