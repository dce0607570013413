"""Tensors and layers pass both ways between kbit and the real bitsandbytes."""

import pytest
import torch
from support import DTYPES, assert_close, assert_equal

import kbit


@pytest.fixture(autouse=True)
def _no_compiling():
    with torch.compiler.set_stance("force_eager"):  # bitsandbytes would compile for odd shapes
        yield


@pytest.mark.parametrize("name", ["nf4", "fp4"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("block_size", [32, 64, 4096])
def test_same_bytes(bnb, name, dtype, block_size):
    values, options = torch.randn(256, 576).to(dtype), {"blocksize": block_size, "quant_type": name}
    ours, theirs = (lib.functional.quantize_4bit(values, **options) for lib in (kbit, bnb))
    assert_equal(ours[0], theirs[0])
    assert_equal(ours[1].as_dict(packed=True), theirs[1].as_dict(packed=True))


@pytest.mark.parametrize("name", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("shape", [(128, 576), (7, 33)], ids=str)
def test_each_decodes_the_others_state(bnb, device, name, nested, shape):
    values = torch.randn(shape, device=device)
    for writer, reader in [(kbit.functional, bnb.functional), (bnb.functional, kbit.functional)]:
        packed, state = writer.quantize_4bit(values, compress_statistics=nested, quant_type=name)
        read = reader.QuantState.from_dict(state.as_dict(packed=True), device)
        assert_equal(reader.dequantize_4bit(packed, read), writer.dequantize_4bit(packed, state))


def test_nested_tables_and_codes_are_the_same(bnb):
    values = torch.randn(256, 256)
    (ours, a), (theirs, b) = (
        lib.functional.quantize_nf4(values, compress_statistics=True) for lib in (kbit, bnb)
    )
    assert_equal([ours, a.state2.code], [theirs, b.state2.code])
    assert_close(a.offset, b.offset, 2**-22)


def test_layers_exchange_state_dicts(bnb, device):
    x = torch.randn(3, 128, device=device)
    theirs = bnb.nn.LinearNF4(128, 64).to(device)
    for ours in (kbit.nn.LinearNF4(128, 64), kbit.nn.QuantLinear(128, 64)):
        ours.to(device).load_state_dict(theirs.state_dict())
        assert_equal(dict(ours.state_dict()), dict(theirs.state_dict()))
        assert_close(ours(x), theirs(x))
