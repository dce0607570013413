"""Checkpoints of models whose structure quantization-aware training has changed."""

import pytest
import torch
import transformers
from qat_support import Network, Sequences, images
from safetensors.torch import load_file, save_file
from support import assert_close, assert_equal
from torch import nn

import kbit
from kbit import qat


def frozen(model, x, activations="int8"):
    qat.prepare(model.eval(), "int8", activations, example=x, all_layers=True)
    if activations:
        qat.calibrate(model, x)
    qat.freeze(model)
    return model


@pytest.mark.parametrize(("kind", "shape"), [(Network, (2, 3, 12, 12)), (Sequences, (2, 3, 8))])
@torch.no_grad()
def test_a_float_model_takes_the_structure(tmp_path, kind, shape):
    kbit.save(model := frozen(kind(), x := torch.randn(shape)), tmp_path)
    with torch.device("meta"):
        outline = kind()
    for target in kind(), outline, model:
        assert_equal(kbit.load(tmp_path, target).eval()(x), model(x))


def test_a_transformers_resnet(tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[2])
    kind, x = transformers.ResNetForImageClassification, images(2)
    kbit.save(model := frozen(kind(config), x), tmp_path)
    for loaded in (
        kbit.load(tmp_path),
        kind.from_pretrained(tmp_path),
        kbit.load(tmp_path, kind(config)),
    ):
        assert_equal(loaded.eval()(x).logits, model(x).logits)


def test_a_damaged_one_leaves_the_model_as_it_was(tmp_path):
    model, path = (
        nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4)),
        tmp_path / "m.safetensors",
    )
    target = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4))
    kbit.save(frozen(model, images()), path)
    before, entries = repr(target), {k: v.clone() for k, v in load_file(path).items()}
    for key in "1.result_quantizer.grid", "0.bias":
        save_file(entries | {key: entries[key][:3]}, path)
        with pytest.raises(kbit.CheckpointError, match=key):
            kbit.load(path, target)
        assert (repr(target), target[1]._forward_hooks) == (before, {})


def test_a_transposed_convolution_becomes_float_again():
    model = frozen(nn.Sequential(nn.ConvTranspose2d(3, 4, 3, 2)), x := images(), None)
    want = model(x)
    kbit.dequantize(model)
    assert type(model[0]) is nn.ConvTranspose2d
    assert_close(model(x), want)
