"""Every backend's optimizer kernels against the reference."""

import pytest
import torch
from support import DTYPES, assert_close, assert_equal

import kbit
from kbit.formats.moments import dynamic_code, moment_buckets, moment_levels
from kbit.kernels import dispatch
from kbit.kernels.reference.update import decode_moment, encode_moment
from kbit.kernels.update_args import Batch, row_of
from kbit.ops import rules

# Each with which of its moments are divisors.
RULES = {
    "plain": (rules.sgd(3, 0), ()),
    "nesterov": (rules.sgd(3, 0.9, nesterov=True), (0,)),
    "lion": (rules.lion(0.9, 0.99), (0,)),
    "adam": (rules.adam(3, 0.9, 0.99, 1e-8), (0, 1)),
    "amsgrad": (rules.adam(3, 0.9, 0.5, 1e-8, amsgrad=True), (0, 1, 1)),
    "ademamix": (rules.ademamix(3, 0.9, 0.99, 0.999, 5, 1e-8), (0, 0, 1)),
    "adagrad": (rules.adagrad(3, 1e-8), (1,)),
    "rmsprop": (rules.rmsprop(0.9, 1e-8, momentum=0.5), (1, 0)),
    "centered": (rules.rmsprop(0.9, 1e-8, centered=True), (1, 0)),
    "centered-momentum": (rules.rmsprop(0.9, 1e-8, 0.5, centered=True), (1, 0, 0)),
}
SIZES = [1, 255, 2048, 4097, 9000]


def make_batch(divisors, coded, device, dtype=torch.float32, offset=0, grad_dtype=None):
    generator = torch.Generator().manual_seed(1)
    codes = tuple(dynamic_code(bool(divisor)) for divisor in divisors) if coded else ()

    def wide(size):
        decades = torch.rand(size, generator=generator) * 5
        return torch.randn(size, generator=generator) * 10**-decades

    def placed(values):
        return torch.cat([values[:1].expand(offset), values]).to(device)[offset:]

    params, grads, states = [], [], []
    for size in SIZES:
        params.append(placed(wide(size).to(dtype)))
        grads.append(placed(wide(size).to(grad_dtype or dtype)))
        state = [wide(size) ** (1 + divisor) for divisor in divisors]
        if codes:
            state = sum(zip(*map(encode_moment, state, codes), strict=True), ())
        states.append([placed(part) for part in state])
    seeds = [0, 1, 2**31, 2**32 - 9, 5]
    return Batch(params, grads, states, list(map(row_of, params, states)), codes, seeds)


def both(name, coded, device, change=lambda batch: batch, **options):
    rule, divisors = RULES[name]
    rule = rule._replace(lr=0.1, gradient_scale=-0.5, l2=0.01, decay=0.1)
    got, want = (change(make_batch(divisors, coded, on, **options)) for on in (device, "cpu"))
    dispatch.update(rule, got)
    with kbit.use_backend("reference"):
        dispatch.update(rule, want)
    return got, want


def assert_same_step(got, want):
    assert_equal(got.grads, want.grads)
    assert_close(torch.cat(got.params), torch.cat(want.params))
    assert_equal(got.states, want.states)


@pytest.mark.parametrize("coded", [False, True])
@pytest.mark.parametrize("name", RULES)
@pytest.mark.runs("update")
def test_rules(backend_device, name, coded):
    got, want = both(name, coded, backend_device)
    if name not in ("rmsprop", "centered-momentum"):
        return assert_same_step(got, want)
    # Their momentum follows a root and a division, which a GPU only approximates.
    assert_close(torch.cat(got.params), torch.cat(want.params))
    for ours, theirs in zip(got.states, want.states, strict=True):
        for a, b in zip(ours, theirs, strict=True):
            if a.dtype == torch.uint8:
                assert (a.cpu().int() - b).abs().sum() <= 1
            else:
                assert_close(a, b)
    return None


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.runs("update")
def test_dtypes_and_unaligned_views(backend_device, dtype, offset):
    assert_same_step(*both("adam", True, backend_device, dtype=dtype, offset=offset))


@pytest.mark.runs("update")
def test_gradient_of_another_dtype(backend_device):
    options = {"dtype": torch.float16, "grad_dtype": torch.float32}
    assert_same_step(*both("adam", True, backend_device, **options))


@pytest.mark.parametrize("rows", [2, 4])
@pytest.mark.runs("update")
def test_factors_and_given_scales(backend_device, rows):
    factors = torch.rand(rows, len(SIZES)) + torch.tensor([0, 0, 9, 99])[:rows, None]

    def change(batch):
        return batch._replace(factors=factors.to(batch.params[0].device))

    assert_same_step(*both("adam", True, backend_device, change))


@pytest.mark.parametrize("dtype", [torch.bfloat16])
@pytest.mark.runs("update")
def test_stochastic_rounding_uses_the_same_bits(backend_device, dtype):
    def change(batch):
        batch.params[-1][:3] = torch.tensor([torch.nan, torch.inf, 0])
        return batch._replace(stochastic=True)

    got, want = both("nesterov", False, backend_device, change, dtype=dtype)
    assert_equal(got.params, want.params)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", ["adam", "lion"])
@pytest.mark.runs("update")
def test_a_bad_gradient_shows_and_stays_in_its_block(backend_device, name, bad):
    def change(batch):
        batch.grads[-1][300] = bad
        return batch

    got, _ = both(name, True, backend_device, change)
    state = got.states[-1]
    for i, code in enumerate(got.codes):
        table = moment_levels(code, backend_device).codebook
        finite = decode_moment(state[i], state[len(got.codes) + i], table).isfinite()
        assert not finite[300]
        assert finite[:256].all()
        assert finite[512:].all()


@pytest.mark.parametrize("name", ["plain", "adam", "ademamix"])
@pytest.mark.runs("measure")
def test_measure(backend_device, name):
    rule, divisors = RULES[name]
    rule = rule._replace(eps=0.0, decay=0.1)  # padding would now divide 0 by 0
    batch, untouched = (make_batch(divisors, True, on) for on in (backend_device, "cpu"))
    got = dispatch.measure(rule, batch)
    with kbit.use_backend("reference"):
        want = dispatch.measure(rule, untouched)
    assert got.shape == (3 + len(divisors), len(SIZES))
    torch.testing.assert_close(got.cpu(), want, rtol=1e-5, atol=0)
    assert_close(got[0], torch.stack([grad.norm() for grad in untouched.grads]))
    assert_equal(batch[:3], untouched[:3])


@pytest.mark.parametrize("divisor", [False, True])
@pytest.mark.runs("update")
def test_codes_are_exact_around_every_boundary(backend_device, divisor):
    code = dynamic_code(divisor)
    edges = moment_levels(code, torch.device("cpu")).boundaries[:-1]
    near = [edges, edges.nextafter(edges + 1), edges.nextafter(edges - 1), torch.zeros(255)]
    values = torch.cat([torch.stack(near), torch.ones(4, 1)], 1).view(-1)
    values = values.clamp_min(0) if divisor else values
    param, grad = torch.zeros_like(values, device=backend_device), values.to(backend_device)
    state = [param.to(torch.uint8), param[:4].clone()]
    dispatch.update(
        rules.sgd(1, 0.9), Batch([param], [grad], [state], [row_of(param, state)], (code,))
    )
    distances = (values.double()[:, None] - torch.tensor(code.table).double()).abs()
    nearest = distances.argmin(1)
    if divisor:  # nothing positive becomes zero
        nearest = nearest.clamp_min((values > 0).long())
    assert_equal(state[0], nearest.to(torch.uint8))


@pytest.mark.parametrize("divisor", [False, True])
@pytest.mark.runs("update")
def test_a_slow_moment_is_rounded_without_bias_in_every_gap(backend_device, divisor):
    code, repeats = dynamic_code(divisor), 100
    table = torch.tensor(code.table)
    for share in 0.1, 0.8:
        values = torch.cat([table[:-1].lerp(table[1:], share), table[-1:]])
        grad = values.repeat(repeats).to(backend_device)
        param = torch.zeros_like(grad)
        state = [param.to(torch.uint8), param[:repeats].clone()]
        batch = Batch([param], [grad], [state], [row_of(param, state)], (code,), [7])
        dispatch.update(rules.sgd(1, 0.99), batch)
        rises = (state[0].cpu().view(repeats, 256) - torch.arange(256)).double()
        assert set(rises.unique().tolist()) == {0, 1}
        assert not rises[:, -1].any()
        assert rises[:, 0].all() == divisor  # nothing positive becomes zero
        deviation = (share * (1 - share) / repeats) ** 0.5
        assert (rises[:, 1:-1].mean(0) - share).abs().max() < 5 * deviation
        assert abs(rises[:, 1:-1].mean() - share) < 4 * deviation / 254**0.5


@pytest.mark.parametrize("divisor", [False, True])
def test_bucket_table_holds_at_both_ends_of_every_bucket(divisor):
    code = dynamic_code(divisor)
    shift, upper = 16 + code.signed, torch.arange(2**16, dtype=torch.int32) << 16
    bits = torch.cat([upper, upper | 0xFFFF])
    bits = bits[bits.view(torch.float32).isfinite()]
    entries = moment_buckets(code)[(bits.long() % 2**32) >> shift]
    boundaries = moment_levels(code, torch.device("cpu")).boundaries
    want = torch.bucketize(bits.view(torch.float32), boundaries).int()
    assert_equal((entries + (bits ^ bits >> 31)) >> shift & 255, want)
