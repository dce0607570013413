"""The formats of other tools' files: 16-bit, packed and tiled scales, offsets, 5 and 6 bits."""

import copy
import dataclasses

import pytest
import torch
from support import (
    COMPACT_FORMATS,
    assert_close,
    assert_equal,
    assert_same_tensor,
    exact_linear,
    relative_error,
    through_disk,
)
from torch import nn

import kbit
from kbit import Format
from kbit.formats.rows import join_rows, rows_of, split_rows
from kbit.layouts import read_tensor, write_tensor
from kbit.methods.stochastic import round_with_generator

every_format = pytest.mark.parametrize("format", COMPACT_FORMATS, ids=str)
# The bytes of 256 values in a GGUF file.
GGUF_BYTES = {"q4_0": 144, "q4_1": 160, "q5_0": 176, "q5_1": 192, "q8_0": 272, "iq4_nl": 144}
GGUF_BYTES |= {"iq4_xs": 136, "q2_k": 84, "q3_k": 110, "q4_k": 144, "q5_k": 176, "q6_k": 210}


def quantized(values, format, **options):
    """With its columns shuffled, if the format can have that."""
    weight = kbit.quantize_tensor(values, format, **options)
    if weight.columns is None:
        return weight
    columns = torch.randperm(values.shape[-1], device=values.device)
    stored = kbit.quantize_tensor(values[..., columns], format, **options)
    return dataclasses.replace(stored, columns=columns.int())


@pytest.mark.parametrize(
    ("format", "bits"),
    [
        *((Format(name), size / 32) for name, size in GGUF_BYTES.items()),
        (Format("uint4-fp16", 128), 4 + 20 / 128),
        (Format("int3-bf16", 64), 3.25),
        (Format("fp8_tiles"), 8 + 32 / 128**2),
    ],
    ids=str,
)
def test_true_size(format, bits):
    weight = kbit.quantize_tensor(torch.randn(256, 512), format)
    table = 0 if weight.codebook is None else weight.codebook.nbytes
    assert format.bits_per_weight == bits == 8 * (weight.nbytes - table) / weight.numel()


@pytest.mark.parametrize("name", ["nf4-fp16", "q4_0-bf16", "int4-actorder-fp16", "int4-fp16-fp16"])
def test_suffixes_that_do_not_apply(name):
    with pytest.raises(ValueError, match="unknown format"):
        Format(name)


@every_format
def test_every_method_fills_it(device, format):
    x = (torch.randn(600, 8) @ torch.randn(8, 256) + torch.randn(600, 256)).to(device)
    dense, errors, in_weight = nn.Sequential(nn.Linear(256, 48, bias=False)).to(device), [], []
    nn.init.normal_(dense[0].weight, std=0.05)
    for method in "rtn", "search", "gptq":
        model, data = copy.deepcopy(dense), [x] if method == "gptq" else None
        kbit.quantize(model, format, method=method, calibration=data)
        assert model[0].format == format
        assert_close(model(x), exact_linear(x, model[0].quantized_weight))
        errors.append(relative_error(model(x), dense(x)))
        in_weight.append(relative_error(model[0].quantized_weight.dequantize(), dense[0].weight))
    bits = 6 if format.name == "fp8_tiles" else format.bits  # it has three after the leading one
    assert errors[2] < 0.8 * errors[1]
    assert max(errors) < 2 ** (1 - bits)
    assert in_weight[1] <= in_weight[0]  # a search knows nothing of the inputs


@every_format
@pytest.mark.parametrize("shape", [(0, 32), (1, 1), (3, 37), (130, 200), (2, 3, 64), (300,)])
@pytest.mark.parametrize("method", ["rtn", "search"])
def test_any_shape_and_zeros(format, shape, method):
    values = torch.randn(shape)
    assert_close(quantized(values, format, method=method).dequantize(), values, 0.5)
    assert not quantized(0 * values, format, method=method).dequantize().any()


@every_format
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_value_stays_visible(format, bad):
    values = torch.randn(300, 256)
    values[130, 5] = bad
    finite = quantized(values, format).dequantize().isfinite()
    assert not finite[130, 5]
    assert finite[:128].all()


@every_format
def test_casts_files_and_pickles_change_nothing(format):
    weight = quantized(torch.randn(24, 256), format)
    assert_same_tensor(read_tensor(write_tensor(weight, "weight"), "weight"), weight)
    layer = through_disk(kbit.nn.QuantLinear.from_quantized(weight).half(), weights_only=False)
    assert_same_tensor(layer.quantized_weight, weight)


def test_an_order_of_columns_is_checked():
    entries = write_tensor(kbit.quantize_tensor(torch.randn(4, 64), "int4-actorder"), "weight")
    entries["weight.columns"][3] = 4
    with pytest.raises(kbit.CheckpointError, match="each column once"):
        read_tensor(entries, "weight")


@every_format
@pytest.mark.parametrize("width", [37, 256])
def test_rows_lookups_and_gradients(device, format, width):
    weight = quantized(torch.randn(140, width, device=device), format)
    dense, ids = weight.dequantize(), torch.tensor([139, 0, 77], device=device)
    assert_equal(rows_of(weight, 5, 133).dequantize(), dense[5:133])
    assert_equal(kbit.nn.QuantEmbedding.from_quantized(weight)(ids), dense[ids])
    x = torch.randn(3, width, device=device, requires_grad=True)
    kbit.linear(x, weight).sum().backward()
    assert_close(x.grad, dense.double().sum(0).expand(3, -1))


@every_format
@pytest.mark.parametrize("shape", [(128, 256), (3, 128)])
def test_splitting_and_joining(format, shape):
    weight = quantized(torch.randn(2 * shape[0], shape[1]), format)
    pieces = split_rows(weight, 2)
    assert_equal(torch.cat([piece.dequantize() for piece in pieces]), weight.dequantize())
    assert_equal(join_rows(pieces).dequantize(), weight.dequantize())
    if shape[0] == 128:
        assert_same_tensor(join_rows(pieces), weight)


@every_format
def test_stochastic_rounding_keeps_what_it_holds(format):
    weight = quantized(torch.randn(8, 256), format)
    again = round_with_generator(weight.dequantize(), weight, torch.Generator().manual_seed(0))
    assert_equal(again.dequantize(), weight.dequantize())
