"""What holds for every quantized linear layer."""

import copy
import pickle

import pytest
import torch
from support import DTYPES, TOLERANCE, assert_close, assert_equal, exact_linear, through_disk
from torch import nn
from torch.utils.checkpoint import checkpoint

import kbit
from kbit.layouts import read_tensor

KINDS = {
    "plain": lambda *sizes: kbit.nn.QuantLinear(*sizes),
    "nested": lambda *sizes: kbit.nn.QuantLinear(*sizes, format=kbit.Format("fp4", 128, True)),
    "Linear4bit": kbit.nn.LinearNF4,
    "int8": lambda *sizes: kbit.nn.QuantLinear(*sizes, format="int8"),
    "Linear8bitLt": lambda *sizes: kbit.nn.Linear8bitLt(*sizes, True, False, 6.0),
    "float-storage": lambda *sizes: kbit.nn.LinearFP4(*sizes, True, None, False, torch.bfloat16),
}


@pytest.fixture(params=KINDS)
def build(request):
    return lambda *sizes: KINDS[request.param](*sizes or (128, 64))


@pytest.fixture
def layer(build, device):
    return build().to(device)


@pytest.fixture
def x(device):
    return torch.randn(2, 3, 128, device=device)


def expected(layer, x):
    return exact_linear(x, read_tensor(layer.state_dict(), "weight"), layer.bias)


def snapshot(layer):
    """The state, as bytes, since float storage holds NaN patterns."""
    return {
        key: value.flatten().clone().view(torch.uint8) for key, value in layer.state_dict().items()
    }


def test_forward_leaves_the_state_alone(layer, x):
    before = snapshot(layer)
    assert_close(layer(x), expected(layer, x))
    assert_equal(snapshot(layer), before)


@pytest.mark.parametrize("dtype", DTYPES)
def test_casts_never_touch_codes_or_scales(layer, x, dtype):
    before = snapshot(layer)
    layer.half().bfloat16().double().float().type(dtype).to(dtype).to(x.device, dtype)
    after = snapshot(layer)
    for key in before:
        if key != "bias" and "quant_state" not in key:
            assert_equal(after[key], before[key])
    y = layer(x.to(dtype))
    assert y.dtype == dtype
    assert_close(y, expected(layer, x.to(dtype)))


def test_used_layer_can_be_offloaded_and_brought_back(layer, x):
    y = layer(x)
    assert_close(layer.cpu()(x.cpu()), y)
    assert_equal(layer.to(x.device)(x), y)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), lambda m: through_disk(m, False)],
)
def test_copies_are_equal_and_independent(build, layer, x, duplicate):
    y, other = layer(x), duplicate(layer)
    assert_equal(other(x), y)
    other.load_state_dict(build().to("cpu").state_dict())
    assert not torch.equal(other(x), y)
    assert_equal(layer(x), y)


@pytest.mark.parametrize("source_kind", KINDS)
@pytest.mark.parametrize("target", ["fresh", "used", "meta", "moved to meta", "emptied", "assign"])
def test_checkpoint_comes_back(build, source_kind, target, device, x):
    source = KINDS[source_kind](128, 64).to(device)
    with torch.device("meta" if target == "meta" else "cpu"):
        layer = build()
    if not isinstance(layer, kbit.nn.QuantLinear) and isinstance(layer, kbit.nn.Linear8bitLt) != (
        "8" in source_kind
    ):
        with pytest.raises(RuntimeError, match="cannot hold"):
            layer.load_state_dict(source.state_dict())
        return
    if target == "used":
        layer.to(device)(x)
    elif target in ("moved to meta", "emptied"):
        layer.to(device).to("meta")
    if target == "emptied":
        layer.to_empty(device=device)
    state = through_disk(source.state_dict())
    keys = list(state)
    layer.load_state_dict(state, assign=target == "assign")
    assert list(state) == keys
    assert_equal(layer.to(device)(x), source(x))
    assert_equal(snapshot(layer)["weight"], snapshot(source)["weight"])


def test_meta_layer_takes_copies(build, layer):
    before = snapshot(layer)
    with torch.device("meta"):
        other = build()
    other.load_state_dict(layer.state_dict())
    other.load_state_dict(build().to("cpu").state_dict())
    assert_equal(snapshot(layer), before)


def test_float_checkpoint_is_quantized(build, device, x):
    dense = nn.Linear(128, 64, device=device)
    for layer in (build(), build().to(device)):
        layer.load_state_dict(dense.state_dict())
        assert_close(layer.to(device)(x), dense(x), 0.2)


def test_bad_checkpoint_is_named_and_changes_nothing(build, layer):
    before, good = snapshot(layer), build().to("cpu").state_dict()
    scales = "SCB" if "SCB" in good else "weight.absmax"
    cases = [
        (scales, {k: v for k, v in good.items() if k != scales}),
        (scales, good | {scales: good[scales][:1]}),
        (scales, good | {scales: good[scales].half()}),
        ("weight", {"weight": good["weight"], "bias": good["bias"]}),
        ("bias", good | {"bias": torch.zeros(3)}),
        (
            r"weight has shape \(128, 64\)",
            build(64, 128).to("cpu").state_dict() | {"bias": good["bias"]},
        ),
    ]
    for message, state in cases:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state, strict=False)
        assert_equal(snapshot(layer), before)


def test_missing_and_unexpected_keys_are_reported(layer):
    state = layer.state_dict() | {"weight.surprise": torch.ones(1), "other": torch.ones(1)}
    assert sorted(layer.load_state_dict(state, strict=False).unexpected_keys) == [
        "other",
        "weight.surprise",
    ]
    assert sorted(layer.load_state_dict({}, strict=False).missing_keys) == ["bias", "weight"]


def under_autocast(layer, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return layer(x)


def compiled(layer, x):
    torch.compiler.reset()
    return torch.compile(layer, fullgraph=True)(x)


def compiled_under_autocast(layer, x):
    torch.compiler.reset()
    return torch.compile(under_autocast, fullgraph=True, backend="aot_eager")(layer, x)


RUNNERS = {
    "eager": (lambda layer, x: layer(x), torch.float32),
    "checkpoint": (lambda layer, x: checkpoint(layer, x, use_reentrant=False), torch.float32),
    "reentrant": (lambda layer, x: checkpoint(layer, x, use_reentrant=True), torch.float32),
    "autocast": (under_autocast, torch.bfloat16),
    "compile": (compiled, torch.float32),
    "compile-autocast": (compiled_under_autocast, torch.bfloat16),
}


@pytest.mark.parametrize("runner", RUNNERS)
def test_output_and_gradients(layer, x, runner):
    run, precision = RUNNERS[runner]
    grad, x = torch.randn(2, 3, 64, device=x.device), x.requires_grad_()
    want = expected(layer, x)
    want_grads = torch.autograd.grad(want, (x, layer.bias), grad)
    y = run(layer, x)
    y.float().backward(grad)
    for got, exact in zip((y, x.grad, layer.bias.grad), (want, *want_grads), strict=True):
        assert_close(got, exact, TOLERANCE[precision])


def test_compiles_once_for_several_row_counts(layer, device):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True), torch.no_grad():
        for rows in (2, 9, 60):
            x = torch.randn(rows, 128, device=device)
            assert_equal(compiled(x), layer(x))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 40, 600])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cuda_graph_follows_its_input_and_a_loaded_checkpoint(build, rows, dtype):
    layer, x = build().to("cuda", dtype), torch.randn(rows, 128, device="cuda", dtype=dtype)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        layer(x)
        with torch.cuda.graph(graph):
            y = layer(x)
        x.normal_()
        layer.load_state_dict(build().to("cuda", dtype).state_dict())
        graph.replay()
        assert_equal(y, layer(x))


@pytest.mark.gpu
def test_compiled_with_cuda_graphs(build):
    torch.compiler.reset()
    layer = build().to("cuda", torch.bfloat16)
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for x in torch.randn(4, 1, 128, device="cuda", dtype=torch.bfloat16):
            assert_equal(compiled(x), layer(x))
