"""The grouped matmul on each backend, against a product for each row in float64."""

import pytest
import torch
from support import DTYPES, LAYER_FORMATS, TOLERANCE, assert_close, assert_equal, matmul_tolerance

import kbit
from kbit import Format
from kbit.formats.tensor import TensorSpec, part_specs, parts_of, spec_of
from kbit.kernels import dispatch
from kbit.kernels.steps import Experts, Matrix
from kbit.ops.grouped import grouped_linear

HALF = torch.float16


def left_by(*backends):
    return pytest.mark.runs("plan_grouped", declined=lambda backend, **_: backend in backends)


def case(device, dtype, format, count, height, width, rows):
    sizes = torch.rand(count * height, 1) + 0.5
    weight = kbit.quantize_tensor((torch.randn(count * height, width) * sizes).to(device), format)
    x, bias = torch.randn(rows, width), torch.randn(count, height)
    return weight, x.to(device, dtype), bias.to(device, dtype)


def exact(x, ids, weight, bias, count):
    stack = weight.to("cpu")
    with kbit.use_backend("reference"):
        stack = stack.dequantize(torch.float32).double().unflatten(0, (count, -1)).to(x.device)
    rows = x.double().repeat_interleave(len(ids) // len(x), 0)
    y = rows.new_zeros(len(ids), stack.shape[1])
    for expert in range(count):
        own = rows @ stack[expert].T + (0 if bias is None else bias[expert].double())
        y = torch.where((ids == expert)[:, None], own, y)
    return y


def check(x, ids, weight, bias, count):
    got = grouped_linear(x, ids := ids.to(x.device), spec_of(weight), parts_of(weight), bias, count)
    assert got.dtype == x.dtype
    assert_close(got, exact(x, ids, weight, bias, count), matmul_tolerance(x[:1]))
    return got


@pytest.mark.parametrize("format", LAYER_FORMATS, ids=str)
@pytest.mark.runs("plan_grouped")
def test_formats(backend_device, format):
    weight, x, bias = case(backend_device, HALF, format, 7, 40, 256, 3)
    check(x, torch.tensor([6, 0, 3, 6, 6, 2]), weight, bias, 7)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "format", [Format("nf4", nested=True), Format("int8"), Format("int3", 128)], ids=str
)
@pytest.mark.parametrize(("height", "width"), [(5, 32), (101, 96)])
@pytest.mark.runs("plan_grouped")
def test_one_token_and_experts_that_share_blocks(backend_device, dtype, format, height, width):
    weight, x, _ = case(backend_device, dtype, format, 9, height, width, 1)
    check(x, torch.tensor([8, 0, 5]), weight, None, 9)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "format", [Format("nf4", nested=True), Format("affine4", 32), Format("affine8", 96)], ids=str
)
@pytest.mark.parametrize(
    "ids",
    [torch.arange(90) % 5, torch.full((600,), 3), torch.tensor([4, 1] * 150 + [2, 1])],
    ids=["even", "one overloaded", "some empty"],
)
@left_by("cuda")
def test_many_tokens(backend_device, dtype, format, ids):
    weight, x, bias = case(backend_device, dtype, format, 5, 100, 96, len(ids) // 2)
    check(x, ids, weight, bias, 5)


@pytest.mark.parametrize("rows", [1, 2, 40])
@pytest.mark.runs(
    "plan_grouped", declined=lambda backend, rows, **_: backend == "cuda" and rows > 2
)
def test_unknown_experts_give_zeros(backend_device, rows):
    weight, x, bias = case(backend_device, HALF, "nf4", 8, 20, 64, rows)
    ids = torch.tensor([8, 2, -1, 2**40] * rows)
    assert not check(x, ids, weight, bias, 8)[ids != 2].any()


@pytest.mark.runs("plan_grouped")
def test_a_nan_stays_in_its_own_rows(backend_device):
    weight, x, _ = case(backend_device, HALF, "nf4", 8, 20, 96, 3)
    x[1, 70], ids = torch.nan, torch.tensor([1, 2] * 3, device=backend_device)
    got = grouped_linear(x, ids, spec_of(weight), parts_of(weight), None, 8)
    assert got.isnan().any(1).tolist() == [False, False, True, True, False, False]


@pytest.mark.parametrize(
    ("format", "width"), [(Format("int3", 50), 37), (Format("int8"), 21)], ids=str
)
@left_by("cuda", "triton", "cpu")
def test_shapes_without_a_kernel(backend_device, format, width):
    weight, x, bias = case(backend_device, HALF, format, 4, 7, width, 5)
    check(x, torch.arange(10) % 5, weight, bias, 4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "format",
    [Format("nf4", nested=True), Format("int8"), Format("affine3", 32), Format("nvfp4")],
    ids=str,
)
@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.runs("plan_grouped", declined=lambda backend, **_: backend == "cuda")
def test_gradients(backend_device, dtype, format, rows):
    weight, x, bias = case(backend_device, dtype, format, 4, 70, 160, rows)
    ids = torch.tensor([3, 0, 4, 1, 3] * rows, device=backend_device)
    grad, leaves = torch.randn(len(ids), 70).to(x), (x.requires_grad_(), bias.requires_grad_())
    got = grouped_linear(x, ids, spec_of(weight), parts_of(weight), bias, 4)
    wide = [each.detach().double().requires_grad_() for each in leaves]
    want = torch.autograd.grad(exact(wide[0], ids, weight, wide[1], 4), wide, grad.double())
    for own, wanted in zip(torch.autograd.grad(got, leaves, grad), want, strict=True):
        assert_close(own, wanted, TOLERANCE[dtype])


@pytest.mark.parametrize("rows", [1, 3])
def test_as_a_step(device, rows):
    weight, x, bias = case(device, HALF, "nf4", 8, 100, 128, rows)
    ids, matrix = (
        torch.arange(4 * rows, device=device) % 7,
        Matrix(spec_of(weight), parts_of(weight), bias),
    )
    for run in dispatch.plan_steps([Experts(x, ids, matrix, 8, out := x.new_empty(4 * rows, 100))]):
        run()
    assert_equal(out, check(x, ids, weight, bias, 8))


@pytest.mark.usefixtures("instruction_set", "_several_threads")
@pytest.mark.parametrize("rows", [1, 400])
def test_on_several_threads(rows):
    weight, x, bias = case("cpu", torch.float32, Format("nf4", nested=True), 6, 500, 512, rows)
    check(x, torch.randint(3, (4 * rows,)) * 2, weight, bias, 6)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("rows", [1, 20])
def test_with_int8_activations(rows):
    weight, x, bias = case("cpu", torch.float32, "nf4", 4, 100, 256, rows)
    ids = torch.arange(2 * rows) % 4
    with kbit.int8_activations():
        got = grouped_linear(x, ids, spec_of(weight), parts_of(weight), bias, 4)
        for row, expert in enumerate(ids[:4]):
            alone = kbit.linear(x[row // 2], weight, bias.view(-1)).view(4, -1)[expert]
            assert_close(got[row], alone, 2**-14)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.runs("plan_grouped")
def test_a_stack_past_2_to_the_32_values(backend_device, rows):
    """Only the last expert is ever written or read, so on a CPU the rest takes no memory."""
    count, height, width = 2**17 + 3, 64, 512
    last, x, _ = case(backend_device, HALF, "nf4", 1, height, width, rows)
    spec = TensorSpec("nf4", 64, False, (count * height, width))
    sizes = part_specs(spec.format, spec.shape).values()
    parts = [torch.empty(size, dtype=dtype, device=backend_device) for dtype, size in sizes]
    for part, own in zip(parts, parts_of(last), strict=True):
        part[-len(own) :] = own
    ids = torch.full((rows,), count - 1, device=backend_device)
    got = grouped_linear(x, ids, spec, parts, None, count)
    assert_close(got, exact(x, 0 * ids, last, None, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 300])
def test_a_graph_follows_new_routing(rows):
    weight, x, bias = case("cuda", torch.bfloat16, "nf4", 16, 128, 256, rows)
    ids, graph = torch.randint(16, (4 * rows,), device="cuda"), torch.cuda.CUDAGraph()
    check(x, ids, weight, bias, 16)
    with torch.cuda.graph(graph):
        got = grouped_linear(x, ids, spec_of(weight), parts_of(weight), bias, 16)
    ids.random_(3, 9)
    graph.replay()
    assert_close(got, exact(x, ids, weight, bias, 16))
