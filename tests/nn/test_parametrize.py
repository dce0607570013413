import copy

import pytest
import torch
from support import assert_equal, through_disk
from torch import nn

import kbit
from kbit.nn.parametrize import (
    Bnb4bitParametrization,
    replace_parameter_4bit,
    replace_parameter_4bit_prequantized,
)


def holder(device="cpu", **options):
    module = nn.ParameterDict({"a": torch.randn(2, 8, 64), "b": torch.randn(64)}).to(device)
    values = module.a.detach().clone()
    for name in "ab" if options else ():
        replace_parameter_4bit(module, name, **options)
    return module, values


@pytest.mark.parametrize("nested", [False, True])
def test_reads_decode_and_states_come_back(device, nested):
    module, values = holder(device, compress_statistics=nested)
    want = kbit.quantize_tensor(values, "nf4", nested=nested).dequantize()
    assert_equal(module.a, want)
    assert {(p.dtype, p.requires_grad) for p in module.parameters()} == {(torch.uint8, False)}
    assert_equal(copy.deepcopy(module).cpu().half().a, want.half())
    fresh = holder(device, quant_type="fp4")[0]
    fresh.load_state_dict(through_disk(module.state_dict()))
    assert_equal(fresh.a, want)
    fresh.load_state_dict({"a": -values, "b": values[0, 0]})
    assert (fresh.a * values <= 0).all()


def test_the_state_is_that_of_bitsandbytes(bnb):
    ours, values = holder(blocksize=64)
    theirs = nn.Module()
    theirs.a = nn.Parameter(values)
    pytest.importorskip("bitsandbytes.nn.parametrize").replace_parameter_4bit(theirs, "a")
    state = dict(theirs.state_dict())
    assert_equal({key: ours.state_dict()[key] for key in state}, state)
    packed = nn.ParameterDict({"a": nn.Parameter(state.pop("a"), requires_grad=False)})
    replace_parameter_4bit_prequantized(packed, "a", state, "cpu")
    assert_equal(packed.a, ours.a)


def test_refusals():
    module = holder(blocksize=64)[0]
    with pytest.raises(AttributeError):
        replace_parameter_4bit(module, "c")
    with pytest.raises(TypeError, match="not a parameter"):
        replace_parameter_4bit(module, "a")
    with pytest.raises(kbit.CheckpointError, match="shape"):
        module.load_state_dict({"a": torch.ones(1024), "b": torch.ones(64)})


@pytest.mark.parametrize("nested", [False, True])
def test_the_parametrization_on_its_own(device, nested):
    values = torch.randn(8, 64, device=device).half()
    codes, state = kbit.functional.quantize_nf4(values, compress_statistics=nested)
    want, decoder = kbit.functional.dequantize_4bit(codes, state), Bnb4bitParametrization(state)
    assert decoder.quant_state is state
    assert_equal(decoder(codes), want)
    assert decoder.cpu().quant_state == state
    assert_equal(decoder(codes.cpu()), want.cpu())


def test_the_parametrization_shows_what_was_loaded():
    module, other = holder(quant_type="fp4")[0], holder(compress_statistics=True)[0]
    module.load_state_dict(other.state_dict())
    ours, theirs = (each.parametrizations.a[0] for each in (module, other))
    assert isinstance(ours, Bnb4bitParametrization)
    assert (ours.quant_state.quant_type, ours.quant_state.nested) == ("nf4", True)
    assert ours.quant_state == theirs.quant_state
