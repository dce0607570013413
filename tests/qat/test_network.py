import copy
import functools
import pickle

import pytest
import torch
from qat_support import Network, Residual, images, train
from support import assert_close, assert_equal, through_disk
from torch import nn
from torch.utils.checkpoint import checkpoint

import kbit
from kbit import qat
from kbit.qat import Scheme

PER_TENSOR = Scheme("int4", granularity="tensor")


@functools.cache
def _prepared(weights, activations):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = Network()
        return model, qat.prepare(model, weights, activations, example=images())


def prepared(weights="int8", activations="int8"):
    return copy.deepcopy(_prepared(weights, activations)[0])


def grids(frozen):
    state = frozen.state_dict()
    return [value.view(torch.float32) for key, value in state.items() if key.endswith("grid")]


def normed(norm=nn.BatchNorm2d):
    return nn.Sequential(nn.Conv2d(3, 4, 3), norm(4))


def test_each_tensor_has_one_quantizer():
    model, report = _prepared("int8", "int8")
    assert len(report.folded) == 7
    assert report.folded["blocks.1.downsample.1"] == "blocks.1.downsample.0"
    assert {name.removesuffix("_quantizer") for name in report.rounded} == {
        *("blocks.0.argument", "blocks.0.bn2.result", "pool.argument"),
        *("blocks.1.bn2.result", "blocks.1.downsample.1.result"),
        *("blocks.2.left.result", "blocks.2.right.3.result"),
    }
    assert not report.notes
    assert model.blocks[0].conv1.input_quantizer is None
    assert model.blocks[1].downsample[0].input_quantizer is None


@pytest.mark.parametrize(
    ("weights", "activations"),
    [("int8", "int8"), ("int2", "int2"), ("binary", None), (PER_TENSOR, "int4")],
    ids=str,
)
def test_the_frozen_network_is_the_trained_one(device, weights, activations):
    model, x = prepared(weights, activations).to(device), images().to(device)
    losses = train(model, x, 15)
    assert losses[-1] < losses[0]
    with torch.no_grad():
        model.norm.weight[1:3] = torch.tensor([0, 1e-9])
        want, norm = model.eval()(x), model.norm
        factors = norm.weight / (norm.running_var + norm.eps).sqrt()
        folded = model.stem.quantized_weight() * factors.view(-1, 1, 1, 1)
        assert len(qat.freeze(model).folded) == 7
        assert not any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
        assert_close(model.stem.quantized_weight.dequantize(), folded, 1e-6)
        assert_close(model(x), want, 2e-3)  # a value between two levels may take the other
        assert_equal(pickle.loads(pickle.dumps(model))(x), model(x))
    assert model.stem.quantized_weight.scales.min() >= 0
    if weights == PER_TENSOR:
        scales = model.stem.quantized_weight.scales[3:]
        assert_close(scales, scales[:1].expand(5), 1e-6)


def test_calibration_alone_stays_close_and_training_starts_from_it():
    plain, x = Network().eval(), images(32)
    qat.prepare(model := copy.deepcopy(plain), "int8", "int8", example=x[:1])
    qat.calibrate(model, x)
    assert_close(model(x), plain(x), 0.02)
    scales = {k: v.clone() for k, v in model.state_dict().items() if k.endswith(".scales")}
    train(model.train(), x, 2)
    assert_equal({key: model.state_dict()[key] for key in scales}, scales)
    assert model.pool.argument_quantizer.gain != 0


def test_state_dicts():
    model, fresh, plain, x = prepared(), prepared(), Network(), images()
    train(model, x)
    fresh.load_state_dict(through_disk(model.state_dict()))
    assert_equal((fresh(x), fresh.eval()(x)), (model(x), model.eval()(x)))
    model.load_state_dict(plain.state_dict())
    with pytest.raises(RuntimeError, match="not calibrated"):
        model.pool(x)
    qat.calibrate(model, x)
    assert_close(model(x), plain.eval()(x), 0.02)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("weights", ["int8", PER_TENSOR], ids=str)
def test_checkpointing_changes_no_gradient_or_statistic(monkeypatch, weights, reentrant):
    monkeypatch.setattr(qat.activations, "_WARM_UP", 2)
    plain, saving = (prepared(weights, "int8" if weights == "int8" else "int4") for _ in range(2))
    for _ in range(5):
        views = [images(2).requires_grad_() * size for size in (1, 3)]
        sum(plain(x.detach()).square().sum() for x in views).backward()
        sum(checkpoint(saving, x, use_reentrant=reentrant).square().sum() for x in views).backward()
        assert_equal(saving.state_dict(), plain.state_dict())
        gradients = ([p.grad for p in model.parameters()] for model in (saving, plain))
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert not plain.stem.input_quantizer._warms_up


@torch.no_grad()
def test_warming_up_also_ends_without_gradients():
    layer, x = qat.Linear(8, 2, activations="int8"), torch.randn(4, 8)
    for _ in range(101):
        layer(x)
    scale = layer.input_quantizer.scales.clone()
    layer(x * 3)
    assert_equal(layer.input_quantizer.scales, scale)


@pytest.mark.parametrize("use_buffers", [False, True])
def test_a_moving_average_evaluates_and_freezes(use_buffers):
    model, x = prepared(), images()
    halfway = torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)
    average = torch.optim.swa_utils.AveragedModel(model, None, None, halfway, use_buffers)
    average.update_parameters(model)
    for shift in 0, 2:  # the second calibration gives other zero points
        train(model.train(), x)
        qat.calibrate(model, x + shift)
        for _ in range(40):
            average.update_parameters(model)
        qat.freeze(frozen := copy.deepcopy(average))
        qat.freeze(want := copy.deepcopy(model))
        torch.testing.assert_close(grids(frozen), grids(want))
        assert_close(frozen.eval()(x), average.eval()(x), 2e-3)


def test_a_sum_in_place_has_a_gradient_on_the_reference_backend():
    model = prepared()
    with kbit.use_backend("reference"):
        model(images()).sum().backward()
    assert model.blocks[0].bn2.result_quantizer.gain.grad != 0


class Moody(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = normed(), nn.Conv2d(4, 4, 1)
        self.norm = nn.BatchNorm2d(4)

    def forward(self, x):
        y = self.second(self.first(x))
        return self.norm(y) if y.sum() > 0 else self.norm(-y)


def test_what_cannot_be_traced_is_reported_and_its_parts_are_traced(capfd):
    report = qat.prepare(Moody(), "int8", "int8", example=images())
    assert report.folded == {"first.1": "first.0"}
    assert "(the model itself): torch.export failed" in str(report)
    assert "norm: not folded" in str(report)
    assert not capfd.readouterr().out


class Flat(Residual):
    def forward(self, x):
        y = self.conv1(x)
        x = self.bn1(y) + y
        return self.conv2(x) + x


def test_what_cannot_be_folded_or_rounded_is_reported():
    report = qat.prepare(nn.Sequential(Flat(3, 3)), "int8", "int8", example=images())
    assert not report.folded
    assert "0.bn1, 0.bn2: not folded, since it is not the only reader" in str(report)
    assert "0: a sum stays float" in str(report)


@pytest.mark.parametrize(
    ("model", "weights", "why"),
    [
        (normed(functools.partial(nn.BatchNorm2d, track_running_stats=False)), "int4", "running"),
        (normed(), Scheme("int4", granularity=5), "cross its channels"),
        (normed(), "int4-fp16", "16-bit scales"),
        (nn.Sequential(nn.Flatten(2), nn.Linear(144, 3), nn.BatchNorm1d(3)), "int4", "channels"),
    ],
)
def test_batch_norm_that_does_not_fold(model, weights, why):
    report = qat.prepare(model, weights, example=images())
    assert not report.folded
    assert why in report.notes[0][1]


@torch.no_grad()
def test_batch_norm_does_not_fold_into_a_weight_that_other_code_reads():
    class Autoencoder(nn.Sequential):
        def forward(self, x):
            return torch.conv_transpose2d(super().forward(x), self[0].weight)

    model, x = Autoencoder(*normed()).eval(), images()
    model[1].weight.normal_()
    want = model(x)
    assert not qat.prepare(model, "int8", example=x).folded
    qat.freeze(model)
    assert_close(model(x), want, 0.02)


@torch.no_grad()
def test_signs_are_rounded_again_after_a_relu():
    class PreActivated(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 3, 1)

        def forward(self, x):
            return x + self.conv(x.relu())

    model, x = nn.Sequential(PreActivated()).eval(), images()
    qat.prepare(model, "int8", "binary", example=x, residuals="binary")
    qat.calibrate(model, x)
    want = model[0].conv(x.sign().relu())
    qat.freeze(model)
    assert_close(model[0].conv(x.sign().relu()), want, 1e-5)


def test_refusals_change_nothing():
    model = nn.Sequential(normed(), nn.Flatten(1, 2), nn.GRU(10, 2))
    before = repr(model), [*model.parameters()]
    for options, message in [
        ({"example": [images()]}, "not a list"),
        ({"example": torch.ones(2, 5, 4, 4)}, "3 channels"),
        ({"residuals": "int4"}, "pass an input as example"),
        ({"example": images(), "residuals": "nf4"}, "for weights"),
        ({"all_layers": True, "overrides": {"9": None}}, "matches no layer"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            qat.prepare(model, **options)
        assert (repr(model), [*model.parameters()]) == before
    with pytest.raises(ValueError, match="prepared already"):
        qat.prepare(prepared(), example=images())
    qat.prepare(model := normed(), example=images())
    with pytest.raises(ValueError, match="SyncBatchNorm before prepare"):
        qat.freeze(nn.SyncBatchNorm.convert_sync_batchnorm(model))
