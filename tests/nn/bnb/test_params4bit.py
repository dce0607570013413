import copy

import pytest
import torch
from support import assert_equal
from torch import nn

import kbit
from kbit.nn import Params4bit
from kbit.nn.modules import fix_4bit_weight_quant_state_from_module as fix

PROXIES = ["absmax", "code", "quant_map", "offset", "state2"]
PROXIES += [f"nested_{name}" for name in ("absmax", "blocksize", "dtype", "offset", "quant_map")]


def shown(weight):
    found = {name: getattr(weight, name) for name in PROXIES if hasattr(weight, name)}
    if found.get("state2"):
        found |= {"state2": found["state2"].absmax, "nested_dtype": found["nested_dtype"].itemsize}
    return found


@pytest.mark.parametrize("nested", [False, True])
def test_it_shows_the_fields_of_its_state_as_the_peer_does(bnb, nested):
    theirs = bnb.nn.Params4bit(torch.randn(64, 128), compress_statistics=nested)
    assert shown(Params4bit(theirs.data)) == shown(theirs) == {}
    theirs = theirs.to("cpu")
    ours = Params4bit.from_prequantized(theirs.data, theirs.quant_state.as_dict(True), device="cpu")
    assert_equal(shown(ours), shown(theirs))
    for name in "valid_qs_keys", "valid_qs_type_keys":
        assert getattr(ours.quant_state, name) == getattr(theirs.quant_state, name)


@pytest.mark.parametrize("packed", [False, True])
def test_chunk_and_split_keep_the_class(device, packed):
    weight = Params4bit(torch.randn(8, 64), blocksize=128, quant_type="nf4")
    weight = weight.to(device) if packed else weight
    for pieces in torch.chunk(input=weight, chunks=2), torch.split(weight, [2, len(weight) - 2]):
        assert [(type(piece), vars(piece)) for piece in pieces] == [(Params4bit, vars(weight))] * 2
        assert pieces[0].data_ptr() == weight.data_ptr()
        assert_equal(torch.cat(pieces), weight.data)
    assert {type(each) for each in (weight.t(), weight + 1, *weight.chunk(2))} == {torch.Tensor}


def test_a_piece_quantizes_before_packing_and_is_refused_after():
    values = torch.randn(8, 64)
    piece = torch.chunk(Params4bit(values), 2)[1].to("cpu")
    assert_equal(piece.data, Params4bit(values[4:]).to("cpu").data)
    with pytest.raises(ValueError, match="needs"):
        kbit.functional.dequantize_4bit(torch.chunk(piece, 2)[0], piece.quant_state)


def test_gradients_and_other_subclasses_pass_through():
    class Marked(torch.Tensor):
        pass

    weight = Params4bit(torch.ones(4), requires_grad=True)
    torch.chunk(weight, 2)[0].sum().backward()
    product = weight * torch.full((4,), 2.0).as_subclass(Marked)
    assert type(product) is Marked
    product.sum().backward()
    assert weight.grad.tolist() == [3, 3, 2, 2]


def forget(layer):
    layer.weight.quant_state = None


def replace(layer):
    layer.weight = nn.Parameter(layer.weight.data, requires_grad=False)


@pytest.mark.parametrize("lose", [forget, replace])
@pytest.mark.parametrize("kind", [kbit.nn.LinearNF4, kbit.nn.EmbeddingNF4])
def test_a_weight_gets_its_state_back(device, kind, lose):
    layer = kind(64, 64, quant_storage=torch.bfloat16).to(device)
    x = torch.randn(2, 64) if kind is kbit.nn.LinearNF4 else torch.tensor([1, 5])
    want, before = layer(x := x.to(device)), copy.copy(layer.weight)
    for restore in lambda: assert_equal(layer(x), want), lambda: fix(layer):
        lose(layer)
        with torch.inference_mode():
            restore()
        assert (type(layer.weight), vars(layer.weight)) == (Params4bit, vars(before))
        assert layer.weight.data_ptr() == before.data_ptr()
        assert not layer.weight.is_inference()


def test_a_state_is_not_given_to_other_codes():
    layer = kbit.nn.LinearNF4(64, 64).to("cpu")
    layer.weight = nn.Parameter(layer.weight.data[:8], requires_grad=False)
    with pytest.raises(ValueError, match="needs"):
        fix(layer)
    assert type(layer.weight) is nn.Parameter


def test_set_compute_type():
    layer = kbit.nn.Linear4bit(64, 8)
    for dtype, want in (torch.float16, None), (torch.bfloat16, torch.bfloat16):
        layer.set_compute_type(torch.ones(64, dtype=dtype))
        assert layer.compute_dtype == want
