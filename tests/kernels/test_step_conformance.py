"""The steps of fused blocks, on each backend, against the same arithmetic in float64."""

import pytest
import torch
from support import DTYPES, TOLERANCE, assert_close, assert_equal, exact_linear, matmul_tolerance
from torch.nn import functional

import kbit
from kbit.formats.tensor import parts_of, spec_of
from kbit.kernels import dispatch
from kbit.kernels.steps import (
    NO_WINDOW,
    Adapt,
    AdapterGradient,
    AddNorm,
    Attend,
    Combine,
    CrossEntropy,
    Gate,
    GateGradient,
    Matrix,
    Merge,
    Norm,
    NormGradient,
    Project,
    Reorder,
    Rotate,
    Route,
    Routing,
    Slots,
)

GELU = (8 / torch.pi) ** 0.5, 0.044715 * (8 / torch.pi) ** 0.5
pytestmark = pytest.mark.parametrize("dtype", DTYPES)


def left_by(*backends):
    return pytest.mark.runs("plan_step", declined=lambda backend, **_: backend in backends)


@pytest.fixture
def random(backend_device, dtype):
    return lambda *shape: torch.randn(shape).to(backend_device, dtype)


def run(*steps):
    for step in steps:
        for out in step.outs if isinstance(step, Project) else [step.out]:
            out.fill_(torch.nan) if not isinstance(step, Adapt) else None
    run_in_place(*steps)


def run_in_place(*steps):
    for planned in dispatch.plan_steps(steps):
        planned()


def normed(x, norm):
    if norm is None:
        return x.double()
    return functional.rms_norm(
        x.double(), x.shape[-1:], norm.weight.double() + norm.offset, norm.eps
    )


@left_by("cuda")
@pytest.mark.parametrize(("rows", "width", "parts"), [(1, 576, 0), (3, 37, 1), (70, 1030, 2)])
def test_add_norm(random, dtype, rows, width, parts):
    x, delta, norm = random(rows, width), random(rows, width), Norm(random(width), 0.1, 1.0)
    second = Norm(random(width), 0.3, 0.0) if parts > 1 else None
    total = x + 0.22 * normed(delta, second) if parts else x.double()
    run(AddNorm(x, norm, out := random(rows, width), delta if parts else None, second, 0.22))
    assert_close(x, total)
    assert_close(out, normed(x, norm))


@left_by("cuda")
@pytest.mark.parametrize("curve", [(1.0, 0.0), GELU])
@pytest.mark.parametrize(("rows", "width"), [(1, 1536), (67, 1027)])
def test_gate(random, dtype, curve, rows, width):
    x, up = (3 * random(rows, 2 * width)).chunk(2, 1)
    x[0, :3] = torch.tensor([-200, 30, 0])
    run(Gate(x, up, curve, out := random(rows, width)))
    wide = x.double()
    active = functional.gelu(wide, approximate="tanh") if curve[1] else functional.silu(wide)
    assert_close(out, active * up)


@left_by("cuda")
def test_gate_with_clamps_and_interleaved_columns(random, dtype):
    both = 4 * random(5, 2 * 1027)
    both[0, 0] = both[1, 1] = torch.nan
    x, up = both[:, ::2], both[:, 1::2]
    run(Gate(x, up, (1.702, 0.0), out := random(5, 1027), 7.0, 1.0))
    x = x.double().clamp_max(7)
    want = x * (1.702 * x).sigmoid() * (up.double().clamp(-7, 7) + 1)
    assert_equal(out.isnan(), want.isnan())
    assert_close(out.nan_to_num(), want.nan_to_num())


@left_by("cuda")
@pytest.mark.parametrize(("rows", "width"), [(3, 37), (70, 1030)])
def test_norm_gradient(random, dtype, rows, width):
    x, grad, norm = random(rows, width), random(rows, width), Norm(random(width), 0.1, 1.0)
    run(NormGradient(x, norm, grad, out := random(rows, width)))
    normed(wide := x.double().requires_grad_(), norm).backward(grad.double())
    assert_close(out, wide.grad)


@left_by("cuda")
@pytest.mark.parametrize("curve", [(1.0, 0.0), GELU])
def test_gate_gradient(random, dtype, curve):
    x, up = (3 * random(9, 2 * 1027)).chunk(2, 1)
    x[0, :3] = torch.tensor([-200, 30, 0])
    grad, up_grad, out = random(3, 9, 1027)
    wide = [each.double().requires_grad_() for each in (x, up)]
    active = functional.gelu(wide[0], approximate="tanh") if curve[1] else functional.silu(wide[0])
    (want := active * wide[1]).backward(grad.double())
    run(GateGradient(x, up, curve, grad, grad, up_grad, out))
    for got, expected in (out, want), (grad, wide[0].grad), (up_grad, wide[1].grad):
        assert_close(got, expected)


@left_by("cuda", "cpu")
def test_gate_gradient_in_the_place_of_its_inputs(random, dtype):
    (x, up), grad = random(9, 2 * 1027).chunk(2, 1), random(9, 1027)
    wide = [each.double().requires_grad_() for each in (x, up)]
    (want := functional.silu(wide[0]) * wide[1]).backward(grad.double())
    run_in_place(GateGradient(x, up, (1.0, 0.0), grad, x, up, grad))
    for got, expected in (grad, want), (x, wide[0].grad), (up, wide[1].grad):
        assert_close(got, expected)


ON_GPU = pytest.mark.runs("plan_step", only=["reference", "triton", "reference-gpu"])


@ON_GPU
@pytest.mark.parametrize(
    ("format", "rank"),
    [(kbit.Format("nf4", nested=True), 16), ("q4_k", 5), ("fp8_tiles", 40), ("affine3", 0)],
    ids=str,
)
def test_merge(random, dtype, format, rank):
    weight = kbit.quantize_tensor(random(150, 256), format)
    down, up = random(rank, 256).float(), random(150, rank).float()
    adapter = (down, up, 0.1) if rank else ()
    matrix, out = Matrix(spec_of(weight), parts_of(weight), None), random(139, 160)
    run_in_place(Merge(out, matrix, (11, 96), *adapter))
    want = weight.dequantize(torch.float32).double() + 0.1 * up.double() @ down.double()
    assert_close(out, want[11:, 96:])


@ON_GPU
@pytest.mark.parametrize("format", ["q4_0", "uint4-fp16"])
def test_merge_does_not_magnify_a_small_update(random, dtype, format):
    weight = kbit.quantize_tensor(random(64, 256), format)
    down, up = random(1, 256).float().sign(), random(64, 1).float().sign()
    matrix, size = Matrix(spec_of(weight), parts_of(weight), None), torch.finfo(dtype).eps / 256
    before, after = random(64, 256), random(64, 256)
    for out, factor in (before, 0.0), (after, size):
        run_in_place(Merge(out, matrix, (0, 0), down, up, factor))
    assert ((after.double() - before.double()) * (up @ down)).mean() <= 1.5 * size


@ON_GPU
@pytest.mark.parametrize(("rows", "rank"), [(1, 16), (150, 5), (33, 70)])
def test_adapter_gradient(random, dtype, rows, rank):
    x, grad = random(rows, 200)[:, :160], random(rows, 200)[:, 61:]
    down, up = random(rank, 256).float(), random(150, rank).float()
    sums = [torch.ones_like(each) for each in (down, up)]
    run_in_place(AdapterGradient(x, grad, (11, 96), down, up, 0.3, *sums))
    wide = [each.double().requires_grad_() for each in (down, up)]
    (0.3 * x.double() @ wide[0][:, 96:].T @ wide[1][11:].T).backward(grad.double())
    for got, each in zip(sums, wide, strict=True):
        assert_close(got, 1 + each.grad, TOLERANCE[dtype])


@ON_GPU
def test_reorder(random, dtype):
    x, out = random(2, 3, 1030)
    run(Reorder(x, columns := torch.randperm(1030).int().to(x.device), out))
    assert_equal(out, x[:, columns])


@ON_GPU
@pytest.mark.parametrize("classes", [37, 9000])
def test_cross_entropy(random, dtype, classes):
    x, labels = 5 * random(5, classes), torch.tensor([3, -100, classes - 1, 0, classes])
    x[0, 4:], labels = -torch.inf, labels.to(x.device)
    grad, out = random(5, classes), random(5).float()
    run(CrossEntropy(x, labels, -100, 0.5, grad, out))
    wide = x[:4].double().requires_grad_()
    (want := functional.cross_entropy(wide, labels[:4], reduction="none")).sum().backward()
    assert_close(out[:4], want)
    assert_close(grad[:4], 0.5 * wide.grad)
    assert out[4].isnan()
    assert grad[4].isnan().all()


@left_by("cuda")
@pytest.mark.parametrize(
    ("tables", "heads", "size", "turning"), [(1, 3, 64, 64), (2, 40, 128, 128), (2, 2, 48, 18)]
)
def test_rotate(random, dtype, tables, heads, size, turning):
    x, grad = random(2, heads, 5, size + 8)[..., :size].transpose(1, 2), random(2, 5, heads, size)
    turns, wide = random(tables, 5, 2, turning).float(), x.double().requires_grad_()
    low, high, rest = wide.split([turning // 2, turning // 2, size - turning], 3)
    (cos, later_cos), (sin, later_sin) = (each.chunk(2, 3) for each in turns.split(1, 2))
    want = torch.cat([low * cos - high * sin, high * later_cos + low * later_sin, rest], 3)
    want.backward(grad.double())
    for given, backward, expected in (x, False, want), (grad, True, wide.grad):
        run(Rotate(given, turns, backward, out := random(*x.shape)))
        assert_close(out, expected)


def chosen_one_by_one(logits, correction, how):
    scores = logits.sigmoid() if how.by_sigmoid else logits.softmax(0)
    choices, size = (scores + correction).tolist(), len(logits) // how.groups
    groups = [range(first, first + size) for first in range(0, len(logits), size)]
    groups.sort(key=lambda group: -sum(sorted(choices[i] for i in group)[-2:]))
    allowed = [i for group in groups[: how.kept_groups] for i in group]
    ids = sorted(allowed, key=lambda i: -choices[i])[: how.top_k]
    return ids, scores[ids] * how.factor / (scores[ids].sum() if how.normalized else 1)


@left_by("cuda")
@pytest.mark.parametrize(
    ("count", "how", "has_extras"),
    [
        (8, Routing(2), False),
        (60, Routing(4, normalized=False), False),
        (1, Routing(1), False),
        (40, Routing(3, True, False), True),
        (96, Routing(6, True, True, 2.5, 6, 3), True),
    ],
)
def test_route(random, dtype, count, how, has_extras):
    x, weight = random(3, 200), random(count, 200) / 14
    bias, correction = random(2, count).float() / 4 * has_extras
    extras = (weight.float(), bias, correction) if has_extras else (weight, None, None)
    ids, out = random(3, how.top_k).long(), random(3, how.top_k).float()
    run(Route(x, *extras, how, ids, out))
    for row, logits in enumerate(x.double() @ weight.double().T + bias):
        wanted, weights = chosen_one_by_one(logits, correction, how)
        assert ids[row].tolist() == wanted
        assert_close(out[row], weights)


@left_by("cuda")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_is_routed_somewhere_and_stays_visible(random, dtype):
    x, how = random(2, 64), Routing(2, True, True, 1.0, 3, 2)
    x[0, 5] = torch.nan
    run(Route(x, random(12, 64), None, None, how, random(2, 2).long(), out := random(2, 2).float()))
    assert out.isnan().any(1).tolist() == [True, False]


@left_by("cuda")
@pytest.mark.parametrize(
    ("rows", "top_k", "width", "parts"), [(1, 8, 576, 0), (3, 1, 37, 1), (9, 3, 1030, 2)]
)
def test_combine(random, dtype, rows, top_k, width, parts):
    x, weights = random(rows * top_k, width), random(rows, top_k).float()
    shared, gate = random(rows, width), random(rows, 1)
    given = [(None, None), (shared, None), (shared, gate)][parts]
    run(Combine(x, weights, *given, out := random(rows, width)))
    want = torch.einsum("tk,tkw->tw", weights.double(), x.double().view(rows, top_k, width))
    assert_close(out, want + shared * [0, 1, gate.double().sigmoid()][parts])


@left_by("cuda")
@pytest.mark.parametrize(
    ("heads", "size", "turning", "length", "window", "softcap", "has_norms"),
    [
        ((4, 2), 64, 64, 1, NO_WINDOW, 0, False),
        ((9, 3), 64, 64, 300, NO_WINDOW, 0, False),
        ((2, 2), 96, 72, 128, NO_WINDOW, 0, False),
        ((4, 1), 256, 256, 200, 150, 2.0, True),
        ((20, 1), 22, 0, 70, 8, 0, True),
        ((2, 1), 32, 32, 2100, NO_WINDOW, 0, False),
    ],
)
def test_attend(random, dtype, heads, size, turning, length, window, softcap, has_norms):
    rows, first = 2, max(length - window - 3, 0)
    q, k, v = random(rows, (heads[0] + 2 * heads[1]) * size).tensor_split(
        [heads[0] * size, sum(heads) * size], 1
    )
    keys, values = (random(rows, heads[1], length - first + 1, size) for _ in range(2))
    keys[:, :, -1] = values[:, :, -1] = torch.nan
    slots = Slots(2, q.device, is_long=length > 2048)
    slots.length, slots.layers = length, [(keys, values, first, window)] * 2
    slots.mask = torch.rand(rows, length + 5, device=q.device) > 0.2
    slots.mask[1, : length * 2 // 3 + 1] = False
    slots.publish()
    norms = [Norm(random(size) / 2, 0.1, 0.5) if has_norms else None for _ in range(2)]
    rotary = random(rows, 2, turning).tanh() if turning else None
    sinks, out = 2 + random(heads[0]) if has_norms else None, random(*q.shape)
    run(Attend(q, k, v, *norms, rotary, size, 0.11, softcap, slots, 1, out, sinks))

    def prepared(x, norm):
        x = normed(x.view(rows, -1, size), norm).clone()
        if turning:
            low, high = x[..., :turning].chunk(2, -1)
            x[..., :turning] = (
                x[..., :turning] * rotary[:, :1] + torch.cat([-high, low], -1) * rotary[:, 1:]
            )
        return x

    assert_close(keys[:, :, -1], prepared(k, norms[1]))
    assert_equal(values[:, :, -1].flatten(1), v)
    keys, values = (
        each.double().repeat_interleave(heads[0] // heads[1], 1) for each in (keys, values)
    )
    scores = 0.11 * prepared(q, norms[0])[:, :, None] @ keys.mT
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    tokens = torch.arange(first, length + 1, device=q.device)
    seen = (slots.mask[:, tokens] & (tokens > length - window)) | (tokens == length)
    weights = scores.masked_fill(~seen[:, None, None], -torch.inf).exp()
    sunk = 0 if sinks is None else sinks.double().exp()[:, None, None]
    want = weights / (weights.sum(-1, True) + sunk) @ values
    assert_close(out, want.flatten(1))


@left_by("triton")
@pytest.mark.parametrize("rows", [1, 3, 16])
@pytest.mark.parametrize("format", ["nf4", "int8", kbit.Format("nf4", nested=True), "nf3"], ids=str)
def test_project_with_packed_weights(random, dtype, rows, format, request):
    if "reference" in (backend := request.node.callspec.params["backend_device"]):
        run(Project(random(1, 1), [], []))  # for packed weights, dispatch composes its matmul
    # Triton's tiles have 4 rows, and its interpreter is slow.
    x, heights = random(rows, 576), (20, 8, 5) if backend == "triton" else (200, 72, 33)
    weights = [kbit.quantize_tensor(random(height, 576), format) for height in heights]
    biases, outs = [None, *map(random, heights[1:])], [random(rows, height) for height in heights]
    pairs = [*zip(weights, biases, strict=True)]
    run(Project(x, [Matrix(spec_of(w), parts_of(w), bias) for w, bias in pairs], outs))
    for out, (weight, bias) in zip(outs, pairs, strict=True):
        assert_close(out, exact_linear(x, weight, bias), matmul_tolerance(x))


@left_by("cuda")
@pytest.mark.parametrize(("rows", "height", "width", "rank"), [(1, 300, 576, 16), (3, 21, 4133, 5)])
@pytest.mark.parametrize("is_wide", [False, True])
def test_float_weights_and_adapters(random, dtype, rows, height, width, rank, is_wide):
    x, weight, bias, out = (
        random(rows, width),
        random(height, width),
        random(height),
        random(rows, height),
    )
    down, up = (
        each.float() if is_wide else each for each in (random(rank, width), random(height, rank))
    )
    run(Project(x, [Matrix(None, [weight], bias)], [out]), Adapt(x, down, up, 0.3, out))
    whole = weight.double() + 0.3 * up.double() @ down.double()
    assert_close(out, functional.linear(x.double(), whole, bias.double()), TOLERANCE[dtype])
