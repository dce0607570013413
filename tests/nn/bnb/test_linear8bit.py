import copy

import pytest
import torch
from support import assert_close, assert_equal, through_disk
from torch import nn

import kbit
from kbit.nn.bnb.int8params import Int8Params
from kbit.nn.bnb.linear4bit import LinearFP4, LinearNF4
from kbit.nn.bnb.linear8bit import Linear8bitLt


def frozen(dense, threshold=6.0, **options):
    sizes = dense.in_features, dense.out_features, dense.bias is not None
    layer = Linear8bitLt(*sizes, has_fp16_weights=False, threshold=threshold, **options)
    layer.load_state_dict(dense.state_dict())
    return layer


@pytest.mark.parametrize("training", [True, False])
def test_trainable_weight_and_its_cache(device, training):
    layer = Linear8bitLt(32, 32).to(device).half().train(training)
    assert (layer.weight.dtype, layer.weight.requires_grad) == (torch.float16, True)
    x = torch.randn(2, 32, device=device).half()
    for _ in range(2):
        y = layer(x)
        assert layer.state.CxB is layer.state.CB
        assert_equal(layer.state.CB, kbit.functional.int8_vectorwise_quant(layer.weight)[0])
        layer.weight.data.neg_()  # which no version counter sees
    seen = kbit.functional.fake_quantize_int8(x.float(), 1)  # even two rows are quantized
    dense = kbit.functional.int8_vectorwise_dequant(layer.state.CB, layer.state.SCB)
    assert_close(y, seen @ dense.T + layer.bias)


def test_accumulated_weight_gradients(device):
    dense = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)).to(device).half()
    ours = nn.Sequential(Linear8bitLt(32, 32), Linear8bitLt(32, 32)).to(device).half()
    ours.load_state_dict(dense.state_dict())
    for x in torch.randn(10, 16, 8, 32, device=device).half():
        for network in (ours, dense):
            network(x).mean().backward()
    for a, b in zip(ours, dense, strict=True):
        torch.testing.assert_close(a.weight.grad, b.weight.grad, rtol=1e-3, atol=1e-3)
    assert ours.float()[0].weight.grad.dtype == torch.float32


@pytest.mark.parametrize("half_first", [True, False])
@pytest.mark.parametrize("rows", [2, 600])
def test_frozen_weight_and_outlier_columns(device, half_first, rows):
    layer = Linear8bitLt(32, 16, has_fp16_weights=False, threshold=6.0)
    assert layer.weight.is_floating_point()
    with pytest.raises(RuntimeError, match=r"\.to\(device\)"):
        layer(torch.ones(32))
    layer = layer.half().to(device) if half_first else layer.to(device).half()
    x = torch.randn(rows, 32, device=device).clamp(-4, 4).half()
    assert (layer(x).dtype, layer.weight.dtype) == (torch.float16, torch.int8)
    assert layer.state.idx.tolist() == []
    x[1, [3, 30]] = -6
    layer(x)
    assert layer.state.idx.tolist() == [3, 30]


@pytest.mark.parametrize("threshold", [0.0, 6.0])
def test_a_repeated_call_is_the_same_and_is_still_checked(device, threshold):
    layer = Linear8bitLt(32, 16, has_fp16_weights=False, threshold=threshold).half().to(device)
    x = 3 * torch.randn(2, 300, 32, device=device).half()
    with torch.no_grad():
        for view in x, x.transpose(0, 1), x.view(600, 32), x.float():
            assert torch.equal(layer(view), layer(view))
        layer.weight.SCB = layer.weight.SCB[:-1]
        with pytest.raises(ValueError, match="scales must have shape"):
            layer(view)


def test_input_gradient_through_a_frozen_network(device):
    dense = nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 32))
    ours = nn.Sequential(*(frozen(layer, memory_efficient_backward=True) for layer in dense))
    x, grad = torch.randn(2, 16, 8, 32, device=device).half()
    got, want = (
        torch.autograd.grad(net.to(device).half()(x.requires_grad_()), x, grad)[0]
        for net in (ours, dense)
    )
    assert (got - want).abs().max() < 0.05 * want.abs().mean()


@pytest.mark.parametrize("size", [1e-9, 1e6])
@pytest.mark.parametrize("threshold", [0.0, 6.0])
@pytest.mark.parametrize("rows", [2, 600])
def test_no_detour_through_float16(device, size, threshold, rows):
    dense = nn.Linear(64, 32, bias=False)
    dense.weight.data *= size
    x = (torch.randn(rows, 64) * size).bfloat16()
    assert_close(frozen(dense, threshold).to(device)(x.to(device)), dense(x.float()), 0.015)


def test_threshold_keeps_an_outlier_from_spoiling_its_row(device):
    dense, x = nn.Linear(64, 32), torch.randn(100, 64)
    dense.weight.data[:, 5], x[:, 5], x[7, 0] = 0, 1e4, torch.nan
    y = frozen(dense).to(device)(x.to(device))
    assert y.isnan().all(1).nonzero().tolist() == [[7]]
    assert_close(y[8:], dense(x)[8:], 0.015)


@pytest.mark.parametrize("trainable", [False, True])
def test_many_rows_compile(device, trainable):
    layer = Linear8bitLt(64, 32, True, trainable, 3.0).to(device)
    x = torch.randn(2, 300, 64, device=device, requires_grad=True)
    inputs = [x, *(p for p in layer.parameters() if p.requires_grad)]
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True)
    outputs = [compiled(x), layer(x)]
    assert_equal(*outputs)
    with kbit.use_backend("reference"):
        assert_equal(compiled(x), layer(x))
    grad = torch.randint_like(outputs[0], -3, 4)  # their sum is the same in any order
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, grad) for y in outputs))


def test_attributes_that_libraries_use(device):
    layer, x = frozen(nn.Linear(32, 16), index=3).to(device), torch.randn(2, 32, device=device)
    y, old = layer(x), layer.weight
    assert (set(vars(old)), layer.index) == ({"CB", "SCB", "has_fp16_weights"}, 3)
    assert old.CB.data_ptr() == old.data_ptr()
    layer.weight = Int8Params(old.data, requires_grad=False, **vars(old)).to(device)
    layer.state.CB = layer.state.SCB = layer.state.CxB = None
    assert_equal(layer(x), y)
    layer.weight.SCB.div_(2)
    assert_close(layer(x) - layer.bias, (y - layer.bias) / 2)


@pytest.mark.parametrize("order", [None, "row", torch.tensor(2, dtype=torch.uint8)])
def test_weight_format(order):
    state = frozen(nn.Linear(32, 16)).cpu().state_dict()
    assert state.pop("weight_format") == 0
    state |= {} if order is None else {"weight_format": order}
    layer = Linear8bitLt(32, 16)
    if isinstance(order, torch.Tensor):
        with pytest.raises(RuntimeError, match="row-major"):
            layer.load_state_dict(state)
    else:
        layer.load_state_dict(state)
        assert_equal(layer.weight.detach(), state["weight"])


def int8(inputs, outputs, bias=True, *_):
    return Linear8bitLt(inputs, outputs, bias, has_fp16_weights=False)


@pytest.mark.parametrize("bias", [True, False])
def test_bias_follows_the_input(device, bias):
    layer, values = int8(64, 32, bias), torch.randn(32, 64)
    layer.weight.detach().copy_(values)
    layer.to(device, torch.float32).to(device, torch.float32)
    assert not bias or layer.bias.dtype == torch.float32
    y = layer(torch.eye(64, device=device).half())
    assert not bias or layer.bias.dtype == torch.float16
    assert_close((y - layer.bias if bias else y).T, values, 0.01)


def gradients_behind(kind, sizes, rows, dtype, device, *options):
    dense = nn.Sequential(nn.Linear(*sizes[:2]), nn.Linear(*sizes[1:]))
    if options:
        for layer in dense:
            nn.init.kaiming_normal_(layer.weight)
    mixed = nn.Sequential(copy.deepcopy(dense[0]), kind(*sizes[1:], True, *options))
    mixed.load_state_dict(dense.state_dict())
    x = torch.randn(rows, sizes[0]).to(device, dtype)
    for network in (dense, mixed):
        network.to(device, dtype)(x).mean().backward()
    return [[p.grad for p in network[0].parameters()] for network in (mixed, dense)]


@pytest.mark.parametrize("kind", [int8, LinearFP4])
def test_gradients_behind_a_float_layer(device, kind):
    grads = gradients_behind(kind, (37, 83, 10), 17, torch.float16, device)
    torch.testing.assert_close(*grads, atol=0.008, rtol=0.05)


@pytest.mark.parametrize(
    ("kind", "bounds"),
    [(int8, (0.008, 0.008)), (LinearFP4, (0.015, 0.02)), (LinearNF4, (0.015, 0.02))],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("compute", [None, torch.float32, torch.float16, torch.bfloat16])
def test_gradients_behind_a_kaiming_layer(device, kind, bounds, dtype, nested, compute):
    grads = gradients_behind(kind, (36, 84, 128), 16, dtype, device, compute, nested)
    for got, want, bound in zip(*grads, bounds, strict=True):
        torch.testing.assert_close(got, want, atol=bound, rtol=0)


def test_states_are_equal_by_their_values(device):
    layer = kbit.nn.Linear8bitLt(64, 8, has_fp16_weights=False, threshold=6.0).to(device)
    unused = copy.deepcopy(layer)
    assert unused.state == layer.state
    layer(torch.randn(2, 64, device=device))
    assert unused.state != layer.state
    unused.init_8bit_state()
    assert unused.state == layer.state == through_disk(layer, weights_only=False).state
    unused.state.SCB = unused.state.SCB * 2
    assert unused.state != layer.state
    assert kbit.MatmulLtState(force_no_igemmlt=True) != kbit.MatmulLtState()
    assert {layer.state: 1}[layer.state] == 1
