"""Properties over random formats, shapes, strides and dtypes. The examples are always the same."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load, save
from support import (
    DTYPES,
    LAYER_FORMATS,
    assert_close,
    assert_equal,
    assert_same_tensor,
    exact_linear,
    matmul_tolerance,
)

import kbit
from kbit.formats import packing
from kbit.formats.levels import levels_of
from kbit.formats.tensor import block_length
from kbit.layouts import read_tensor, write_tensor
from kbit.methods.codes import steps_of

formats = st.sampled_from(LAYER_FORMATS)
shapes = st.tuples(st.integers(1, 9), st.sampled_from([1, 7, 32, 50, 64, 129, 256]))
VIEWS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "spaced": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "unaligned": lambda x: torch.cat([x.view(-1)[:1], x.view(-1)])[1:].view_as(x),
}


def examples(count):
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        suppress_health_check=[*HealthCheck],  # the fixtures hold no state
    )


def draw_values(data, shape, dtype, device, exponents=(-3, 3)):
    """Normal values, with rows of different sizes, in some layout."""
    generator = torch.Generator().manual_seed(data.draw(st.integers(0, 999)))
    sizes = 2.0 ** torch.randint(*exponents, (*shape[:-1], 1), generator=generator)
    values = (torch.randn(shape, generator=generator) * sizes).to(device, dtype)
    return VIEWS[data.draw(st.sampled_from([*VIEWS]))](values)


@examples(40)
@given(st.integers(1, 8), st.binary(max_size=50))
def test_unpacking_and_packing_gives_the_same_bytes(device, bits, content):
    packed = torch.tensor([*content[: len(content) // bits * bits]], dtype=torch.uint8).to(device)
    codes = packing.unpack(packed, bits, len(packed) * 8 // bits)
    assert (codes.int() < 2**bits).all()
    assert_equal(packing.pack(codes, bits), packed)


@examples(120)
@given(st.data(), formats.filter(lambda format: ", nested" not in str(format)), shapes)
def test_each_value_takes_its_nearest_level(device, data, format, shape):
    values = draw_values(data, shape, torch.float32, device, (-12, 12))
    tensor = kbit.quantize_tensor(values, format)
    blocks = torch.arange(values.numel(), device=device) // block_length(tensor)
    zeros = 0 if tensor.zeros is None else tensor.zeros[blocks, None]
    levels = (levels_of(format, device).values - zeros) * steps_of(tensor)[blocks, None]
    least = (levels - values.reshape(-1, 1)).abs().amin(1)
    error = (tensor.dequantize() - values).abs().reshape(-1)
    assert (error <= least + levels.abs().amax(1) * 2**-21).all()
    if format.bits > 2 and not format.nested:  # these scales cover a block's range
        assert (error <= levels.diff().amax(1) * (0.5 + 2**-14)).all()


@examples(60)
@given(st.data(), formats, shapes)
def test_a_search_is_never_worse(device, data, format, shape):
    values = draw_values(data, shape, torch.float32, device)
    nearest, searched = (
        (kbit.quantize_tensor(values, format, method=method).dequantize() - values).square().sum()
        for method in ("rtn", "search")
    )
    assert searched <= nearest * (1 + 2**-20)


@examples(80)
@given(st.data(), formats, shapes, st.sampled_from(DTYPES))
def test_a_saved_tensor_comes_back(data, format, shape, dtype):
    tensor = kbit.quantize_tensor(draw_values(data, shape, dtype, "cpu"), format)
    loaded = read_tensor(load(save(write_tensor(tensor, "a.weight"))), "a.weight")
    assert_same_tensor(loaded, tensor)
    assert loaded.dtype == (torch.float32 if format.name == "int8" else dtype)


def agree(data, device, formats, dtypes):
    format, dtype = data.draw(formats), data.draw(st.sampled_from(dtypes))
    shape = data.draw(shapes)
    values = draw_values(data, shape, dtype, device)
    rows = data.draw(st.sampled_from([(1,), (2, 3), (17,), (70,)]))
    x = draw_values(data, (*rows, shape[1]), dtype, device)
    weight = kbit.quantize_tensor(values, format)
    with kbit.use_backend("reference"):
        assert_same_tensor(weight, kbit.quantize_tensor(values, format))
        dense = weight.dequantize()
    assert_equal(weight.dequantize(), dense)
    # Against the size of the terms, since a small output may have cancelled.
    error = (kbit.linear(x, weight) - exact_linear(x, weight)).norm()
    assert error <= matmul_tolerance(x) * (x.double().abs() @ dense.double().abs().T).norm()


@examples(150)
@given(st.data())
def test_the_cpu_backend_agrees_with_the_reference(data):
    with kbit.use_backend("cpu"):
        agree(data, "cpu", formats, DTYPES)


@pytest.mark.parametrize("backend", ["triton", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter
@examples(10)  # each may compile a few kernels
@given(st.data())
def test_gpu_backends_agree_with_the_reference(backend, data):
    pytest.importorskip("triton")
    some = st.sampled_from([kbit.Format("nf4", nested=True), *map(kbit.Format, ("int8", "int3"))])
    with kbit.use_backend(backend):
        agree(data, "cuda" if torch.cuda.is_available() else "cpu", some, [torch.float16])


@examples(25)
@given(st.data(), st.sampled_from(["nf4", "int4", "mxfp4", "nvfp4"]), st.integers(1, 40))
def test_int8_activations_agree_with_the_reference(data, name, rows):
    shape = data.draw(st.integers(8, 40)), data.draw(st.sampled_from([64, 192, 320]))
    weight = kbit.quantize_tensor(draw_values(data, shape, torch.float32, "cpu"), name)
    x = draw_values(data, (rows, shape[1]), torch.float32, "cpu", (-40, 40))
    with kbit.int8_activations():
        y = kbit.linear(x, weight)
        with kbit.use_backend("reference"):
            assert_close(y, kbit.linear(x, weight))
