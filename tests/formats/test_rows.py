import pytest
import torch
from support import LAYER_FORMATS, assert_equal, assert_same_tensor

import kbit
from kbit import Format
from kbit.formats.rows import join_rows, rows_of, split_rows


@pytest.mark.parametrize("format", LAYER_FORMATS, ids=str)
@pytest.mark.parametrize("width", [37, 96, 256])
def test_any_rows(format, width):
    matrix = kbit.quantize_tensor(torch.randn(40, width), format)
    for begin, end in (0, 40), (0, 3), (5, 6), (16, 32), (33, 40):
        assert_equal(rows_of(matrix, begin, end).dequantize(), matrix.dequantize()[begin:end])


@pytest.mark.parametrize("format", LAYER_FORMATS, ids=str)
def test_splitting_and_joining_keeps_the_bytes(format):
    matrix = kbit.quantize_tensor(torch.randn(3 * 64, 512), format)
    pieces = split_rows(matrix, 3)
    assert_equal(torch.cat([piece.dequantize() for piece in pieces]), matrix.dequantize())
    assert_same_tensor(join_rows(pieces), matrix)


@pytest.mark.parametrize("format", [Format("nf4", nested=True), Format("nvfp4")], ids=str)
def test_scales_that_were_quantized_apart_keep_their_values(format):
    pieces = [kbit.quantize_tensor(size * torch.randn(3, 64), format) for size in (1, 30)]
    joined = join_rows(pieces)
    assert not joined.format.nested
    assert_equal(joined.dequantize(), torch.cat([piece.dequantize() for piece in pieces]))


def test_pieces_must_be_whole_blocks():
    matrix = kbit.quantize_tensor(torch.randn(2, 96), "nf4")
    assert split_rows(matrix, 2) is None
    with pytest.raises(ValueError, match="whole blocks"):
        join_rows([kbit.quantize_tensor(torch.randn(1, 96), "nf4")] * 2)
