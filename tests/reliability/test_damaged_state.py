"""Damaged state is refused and changes nothing, or it gives something that works."""

import copy

import pytest
import torch
from damage_support import ODD_VALUES, damaged, snapshot
from optim_support import build, drive, start
from support import assert_equal

import kbit
from kbit import Format
from kbit.distributed import layer_state
from kbit.nn import QuantLinear
from kbit.qat import Scheme


def trained(weights="int3", activations="int4"):
    layer = kbit.qat.Linear(64, 8, weights=weights, activations=activations)
    layer(torch.randn(4, 64))
    return layer


def frozen():
    kbit.qat.freeze(layer := trained())
    return layer


LAYERS = {
    "affine": lambda: QuantLinear(64, 8, format="affine4"),
    "custom": lambda: QuantLinear(64, 8, format=Format("custom", codebook=[-1, 0, 1])),
    "Linear4bit": lambda: kbit.nn.LinearNF4(64, 8).to("cpu"),
    "Linear8bitLt": lambda: kbit.nn.Linear8bitLt(64, 8, has_fp16_weights=False).to("cpu"),
    "frozen": frozen,
    "gathered": frozen,
    "training": lambda: trained(Scheme("int4", zero_point=True), Scheme("int4", learn_bits=True)),
}


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize("kind", LAYERS)
def test_layers(kind):
    source, layer, x = LAYERS[kind](), LAYERS[kind](), torch.randn(2, 64)
    state, own, before = source.state_dict(), copy.deepcopy(layer.state_dict()), snapshot(layer)
    if kind == "gathered":
        header = layer_state.write_header(source._spec, source._dtype, source._activations.grid)
        state = dict(source.named_parameters()) | {"_layout": header}
    refusals = {}
    for label, bad in damaged({key: value.detach() for key, value in state.items()}):
        try:
            layer.load_state_dict(bad)
        except RuntimeError as error:
            refusals[label] = str(error)
            # PyTorch loads what is there before it reports what is missing.
            assert "Missing key" in refusals[label] or snapshot(layer) == before, label
        else:
            assert layer(x).shape == (2, 8), label
            assert repr(layer)
        if snapshot(layer) != before:
            layer.load_state_dict(own)
    assert len(refusals) > 10 * len(state)
    for label, message in refusals.items():
        assert message.startswith("Error(s) in loading state_dict"), label
        assert "\x1b" not in message, label


def test_an_expanded_float_weight_is_no_damage():
    layer, row = QuantLinear(64, 8, bias=False), torch.randn(64)
    layer.load_state_dict({"weight": row.expand(8, 64)})
    assert_equal(layer.weight[7], kbit.quantize_tensor(row).dequantize())


@pytest.mark.parametrize("quantizer", ["weight_quantizer", "input_quantizer"])
@pytest.mark.parametrize(("at", "value"), [(-5, 2), (-4, -1), (-3, 5), (-2, 1000), (-1, 1)])
def test_levels_that_no_fit_gives(quantizer, at, value):
    state = trained().state_dict()
    state[f"{quantizer}.settings"][at] = value
    with pytest.raises(RuntimeError, match=f"{quantizer}: .* damaged"):
        trained().load_state_dict(state)


def test_a_training_layer_takes_no_codes_for_floats():
    layer = trained()
    before = snapshot(layer)
    for format, message in (("int8", "no scales"), ("nf4", "has shape")):
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(QuantLinear(64, 8, format=format).state_dict(), strict=False)
        assert snapshot(layer) == before


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam8bit", {"percentile_clipping": 5}),
        ("AdEMAMix8bit", {}),
        ("RMSprop", {"centered": True}),
        ("LARS8bit", {}),
        ("Muon8bit", {}),
    ],
)
def test_optimizers(name, options):
    def fresh():
        return build(name, start(shapes=[(8, 40)]), min_8bit_size=0, **options)

    drive(source := fresh(), 2)
    good, optimizer = source.state_dict(), fresh()
    cases = [
        *damaged(good),
        *((label, good | {"state": {0: bad}}) for label, bad in damaged(good["state"][0])),
        *((why, good | {"param_groups": [bad]}) for why, bad in damaged(good["param_groups"][0])),
        *(("entry", good | {"state": {0: value}}) for value in ODD_VALUES),
        *(("group", good | {"param_groups": [value]}) for value in ODD_VALUES),
    ]
    before, refused = optimizer.state_dict(), 0
    for label, bad in cases:
        try:
            optimizer.load_state_dict(bad)
        except kbit.CheckpointError:
            refused += 1
            assert optimizer.state_dict() == before, label
        else:
            drive(optimizer, 1)
            optimizer = fresh()
    assert refused > len(cases) / 2
