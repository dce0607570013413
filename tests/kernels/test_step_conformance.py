"""The steps of fused blocks, on each backend, against the same arithmetic in float64."""

import pytest
import torch
from support import DTYPES, TOLERANCE, assert_close, assert_equal, exact_linear, matmul_tolerance
from torch.nn import functional

import kbit
from kbit.formats.tensor import parts_of, spec_of
from kbit.kernels import dispatch
from kbit.kernels.steps import NO_WINDOW, Adapt, AddNorm, Attend, Gate, Matrix, Norm, Project, Slots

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
@pytest.mark.parametrize(
    ("heads", "size", "turning", "length", "window", "softcap", "has_norms"),
    [
        ((4, 2), 64, 64, 1, NO_WINDOW, 0, False),
        ((9, 3), 64, 64, 300, NO_WINDOW, 0, False),
        ((2, 2), 96, 72, 128, NO_WINDOW, 0, False),
        ((4, 1), 256, 256, 200, 150, 2.0, True),
        ((20, 1), 22, 0, 70, 8, 0, True),
    ],
)
def test_attend(random, dtype, heads, size, turning, length, window, softcap, has_norms):
    rows, first = 2, max(length - window - 3, 0)
    q, k, v = random(rows, (heads[0] + 2 * heads[1]) * size).tensor_split(
        [heads[0] * size, sum(heads) * size], 1
    )
    keys, values = (random(rows, heads[1], length - first + 1, size) for _ in range(2))
    keys[:, :, -1] = values[:, :, -1] = torch.nan
    slots = Slots(2, q.device)
    slots.length, slots.layers = length, [(keys, values, first, window)] * 2
    slots.mask = torch.rand(rows, length + 5, device=q.device) > 0.2
    slots.mask[1, : length * 2 // 3 + 1] = False
    slots.publish()
    norms = [Norm(random(size) / 2, 0.1, 0.5) if has_norms else None for _ in range(2)]
    rotary = random(rows, 2, turning).tanh() if turning else None
    run(Attend(q, k, v, *norms, rotary, size, 0.11, softcap, slots, 1, out := random(*q.shape)))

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
    want = scores.masked_fill(~seen[:, None, None], -torch.inf).softmax(-1) @ values
    assert_close(out, want.flatten(1))


@left_by("triton")
@pytest.mark.parametrize("rows", [1, 3, 16])
@pytest.mark.parametrize("format", ["nf4", "int8", kbit.Format("nf4", nested=True), "nf3"], ids=str)
def test_project_with_packed_weights(random, dtype, rows, format, request):
    if "reference" in request.node.callspec.params["backend_device"]:
        run(Project(random(1, 1), [], []))  # for packed weights, dispatch composes its matmul
    x, heights = random(rows, 576), (200, 72, 33)
    weights = [kbit.quantize_tensor(random(height, 576), format) for height in heights]
    biases, outs = [None, random(72), random(33)], [random(rows, height) for height in heights]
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
