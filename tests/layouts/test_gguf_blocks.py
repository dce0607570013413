"""GGUF's blocks, with the `gguf` package as the reference."""

import dataclasses

import gguf
import numpy as np
import pytest
import torch

import kbit
from kbit.formats import Format, codebooks
from kbit.formats.presets import GGUF_PRESETS
from kbit.layouts import gguf as blocks
from kbit.layouts.gguf import TYPES, from_blocks, to_blocks
from kbit.layouts.gguf_fitting import fitted, type_for


def reference(data, name):
    with np.errstate(all="ignore"):
        return torch.tensor(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[name.upper()]))


def random_blocks(name, rows, per_row):
    """Any bytes that decode to finite values."""
    data = torch.randint(256, (8 * rows * per_row, TYPES[name].nbytes), dtype=torch.uint8)
    return data[reference(data, name).isfinite().all(1)][: rows * per_row].view(rows, -1)


def test_the_table_has_all_of_kbits_gguf_formats_at_their_size():
    assert TYPES.keys() == {*GGUF_PRESETS, "mxfp4"}
    for name, kind in TYPES.items():
        assert kind[:2] == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name.upper()]]


@pytest.mark.parametrize("name", TYPES)
def test_any_blocks_decode_as_in_gguf_and_are_written_back_unchanged(name, monkeypatch):
    monkeypatch.setattr(blocks, "CHUNK", 4096)
    data = random_blocks(name, 23, 3)
    tensor = from_blocks(data, name, (23, 3 * TYPES[name].values))
    assert tensor.dequantize().equal(reference(data, name))
    assert to_blocks(tensor).equal(data)


@pytest.mark.parametrize("name", TYPES)
def test_what_kbit_quantizes_decodes_alike_in_gguf(name):
    tensor = kbit.quantize_tensor(torch.randn(6, 512), name)
    assert reference(to_blocks(fitted(tensor)), name).equal(tensor.dequantize())


@pytest.mark.parametrize("name", ["q4_1", "q6_k", "mxfp4"])
def test_scales_must_be_finite(name):
    data = torch.full((1, TYPES[name].nbytes), 255, dtype=torch.uint8)
    with pytest.raises(ValueError, match="NaN"):
        from_blocks(data, name, (1, TYPES[name].values))


def with_half_numbers(tensor):
    floats = {name: getattr(tensor, name) for name in ("scales", "zeros")}
    floats = {name: part for name, part in floats.items() if part is not None}
    rounded = {n: p.half().float() for n, p in floats.items() if p.dtype == torch.float32}
    return dataclasses.replace(tensor, **rounded)


@pytest.mark.parametrize(
    ("format", "name"),
    [
        (Format("int4-fp16", 128), "q4_0"),
        (Format("int4", 96), "q4_0"),
        (Format("int3-bf16", 32), "q4_0"),
        (Format("binary"), "q4_0"),
        (Format("int5-fp16"), "q5_0"),
        (Format("uint4-fp16", 128), "q5_0"),
        (Format("int6-fp16"), "q8_0"),
        (Format("sint8-fp16", 160), "q8_0"),
        (Format("offset4"), "q4_1"),
        (Format("offset5"), "q5_1"),
        (Format("custom", codebook=codebooks.IQ4), "iq4_nl"),
    ],
    ids=str,
)
def test_other_formats_go_into_a_type_without_loss(format, name):
    tensor = with_half_numbers(kbit.quantize_tensor(torch.randn(7, 160) + 0.3, format))
    assert type_for(tensor) == name
    assert reference(to_blocks(fitted(tensor)), name).equal(tensor.dequantize())


def test_the_outer_scales_of_mxfp4_go_into_the_exponents():
    tensor = kbit.quantize_tensor(torch.randn(4, 64), "mxfp4")
    doubled = dataclasses.replace(tensor, outer_scales=2 * tensor.outer_scales)
    assert reference(to_blocks(fitted(doubled)), "mxfp4").equal(2 * tensor.dequantize())
    with pytest.raises(ValueError, match="powers of two"):
        fitted(dataclasses.replace(tensor, outer_scales=3 * tensor.outer_scales))


@pytest.mark.parametrize(
    ("format", "width", "why"),
    [
        (Format("nf4"), 64, "no type with its levels"),
        (Format("int8"), 64, "no type with its levels"),
        (Format("int4"), 64, "float16 cannot hold its scales"),
        (Format("int4-fp16", 16), 64, "groups have 16 values"),
        (Format("nvfp4"), 64, "groups have 16 values"),
        (Format("int4-fp16-actorder"), 64, "activation order"),
        (Format("uint8-fp16"), 64, "levels go from"),
        (Format("q4_k"), 576, "576 values, and q4_k needs a multiple of 256"),
        (Format("q8_0"), 48, "48 values"),
    ],
    ids=str,
)
def test_what_does_not_fit_says_why(format, width, why):
    with pytest.raises(ValueError, match=why):
        type_for(kbit.quantize_tensor(torch.randn(8, width), format))
