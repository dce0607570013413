"""What only a real GPU can show: full-size tiles, streams, graphs and huge tensors."""

import pytest
import torch
from support import assert_close, assert_equal, exact_linear

import kbit

pytestmark = pytest.mark.gpu


def rand(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


@pytest.mark.parametrize(
    "shape", [(14336, 4096), (4096, 11008), (50257, 896), (4099, 28672)], ids=str
)
@pytest.mark.parametrize("format", ["nf4", kbit.Format("nf4", nested=True), "int8"], ids=str)
def test_full_size_layers(shape, format):
    weight, bias = kbit.quantize_tensor(rand(*shape), format), rand(shape[0])
    for rows in (1, 13, 24, 100, 128):
        x = rand(rows, shape[1])
        assert kbit.which_backend(x, weight) == ("cuda", True)
        y = kbit.linear(x, weight, bias)
        assert_close(y, exact_linear(x, weight, bias))
        assert_equal(kbit.linear(x, weight, bias), y)


@pytest.mark.parametrize("rows", [4, 40])
def test_overlapping_launches_wait_for_their_inputs(rows):
    """Each kernel reads what the one before it wrote: first the weight, then the activations."""
    values, start = rand(4096, 4096) / 64, rand(rows, 4096)

    def chain(after_each):
        x = start
        for step in range(20):
            if step % 4 == 0:
                weight = kbit.quantize_tensor(values.roll(step, 0))
                after_each()
            x = kbit.linear(x, weight)
            after_each()
        return x

    expected = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(lambda: None)
    for _ in range(5):
        graph.replay()
        assert_equal(got, expected)


def test_runs_on_the_current_stream():
    weight, source = kbit.quantize_tensor(rand(64, 128)), rand(1, 128)
    expected, x = kbit.linear(source, weight), torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        y = kbit.linear(x.copy_(source), weight)
    torch.cuda.synchronize()
    assert_equal(y, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_few_rows_need_no_dense_weight_and_no_synchronisation(dtype):
    weight, x = kbit.quantize_tensor(rand(4096, 4096), nested=True), rand(8, 4096).to(dtype)
    kbit.linear(x, weight)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = kbit.linear(x, weight)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before == y.nbytes


@pytest.mark.parametrize("rows", [1, 100, 600])
@pytest.mark.parametrize("trainable", [False, True])
def test_llm_int8_never_synchronises(rows, trainable):
    layer = kbit.nn.Linear8bitLt(512, 256, True, trainable, threshold=6.0).to(
        "cuda", torch.bfloat16
    )
    x = (rand(rows, 512) * 3).requires_grad_()
    layer(x).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_equal(layer.state.idx, (x.abs() >= 6).any(0).nonzero()[:, 0])


def test_full_size_llm_int8():
    layer, x = kbit.nn.QuantLinear(14336, 4100, format="int8", device="cuda"), rand(1000, 14336)
    x[::3, ::100] = 30
    y = layer(x)
    with kbit.use_backend("reference"):
        assert_close(y, layer(x))


@pytest.fixture
def _much_memory():
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()


@pytest.mark.usefixtures("_much_memory")
def test_more_than_two_to_the_32_elements():
    values, x = rand(2**20 + 48, 4096), rand(2, 4096)
    tail = kbit.quantize_tensor(values[-64:])
    weight = kbit.quantize_tensor(values)
    del values
    assert_equal(weight.dequantize()[-64:], tail.dequantize())
    for inputs in (x, x.float(), rand(40, 4096)):
        assert_close(kbit.linear(inputs, weight)[:, -64:], exact_linear(inputs, tail))


@pytest.mark.usefixtures("_much_memory")
def test_llm_int8_with_more_than_two_to_the_31_elements():
    values, x = rand(2**19 + 48, 4096), rand(4200, 4096)
    x[::3, ::100] = 30
    whole, tail = (
        kbit.nn.QuantLinear.from_quantized(kbit.quantize_tensor(rows, "int8"))
        for rows in (values, values[-64:])
    )
    assert_close(whole(x)[:, -64:], tail(x))


@pytest.mark.usefixtures("_much_memory")
def test_optimizer_step_on_more_than_two_to_the_31_elements():
    whole = torch.nn.Parameter(rand(2**31 + 8192))
    tail = torch.nn.Parameter(whole.detach()[-8192:].clone())
    whole.grad = torch.randn_like(whole)
    tail.grad = whole.grad[-8192:].clone()
    # So fast an average is rounded to the nearest code, and not by noise that depends on its place.
    optimizer = kbit.optim.AdamW8bit([whole, tail], lr=0.1, betas=(0.8, 0.9))
    for _ in range(2):
        optimizer.step()
    assert_equal(whole[-8192:], tail)
