import pytest
import torch
from qat_support import Mixed, mlp, tokens, train
from support import assert_close, assert_equal, logits, tiny_model
from torch import nn

import kbit
from kbit import qat

onnx, onnxruntime = map(pytest.importorskip, ["onnx", "onnxruntime"])


def run(path, x):
    session = onnxruntime.InferenceSession(path)
    return torch.tensor(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])


@pytest.mark.parametrize(
    ("weights", "activations", "stored"),
    [
        ("binary", "binary", "INT4"),
        ("ternary", None, "INT4"),
        (qat.Scheme("int3", granularity=20, zero_point=True), "int4", "INT4"),
        (qat.Scheme("int4", granularity="tensor"), qat.Scheme("int8", zero_point=True), "INT4"),
        (qat.Scheme("nf4", granularity=64), None, "INT4"),
        ("int6", "int2", "INT8"),
    ],
    ids=str,
)
def test_runs_in_onnxruntime(tmp_path, weights, activations, stored):
    model, x, path = Mixed(), tokens(), tmp_path / "model.onnx"
    qat.prepare(model, weights, activations)
    train(model, x)
    qat.freeze(model)
    before = model(x)
    kbit.export_onnx(model, x, path, dynamic_shapes=[{0: "batch"}])
    assert model.training
    assert_equal(model(x), before)

    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    assert {node.domain for node in graph.node} == {""}
    kinds = [tensor.data_type for tensor in graph.initializer if tensor.name.endswith("levels")]
    assert kinds == [getattr(onnx.TensorProto, stored)] * 6
    assert_close(run(path, x[:3]), before[:3], 1e-5)


def test_the_file_takes_half_a_byte_for_each_weight(tmp_path):
    model, x, path = nn.Linear(1024, 512), torch.randn(2, 1024), tmp_path / "model.onnx"
    qat.prepare(model, "int4")
    qat.freeze(model)
    kbit.export_onnx(model, x, path)
    assert path.stat().st_size < 1024 * 512 / 2 * 1.03
    assert_close(run(path, x), model(x), 1e-5)


@pytest.mark.parametrize("format", [kbit.Format("nf4", nested=True), "int8", "int4"], ids=str)
def test_quantized_language_model(tmp_path, format):
    model, path = tiny_model(use_cache=False), tmp_path / "model.onnx"
    kbit.quantize(model, format)
    ids = torch.arange(1, 25).view(2, 12)
    kbit.export_onnx(model, ids, path)
    assert_close(run(path, ids), logits(model), 1e-5)


def test_refusals(tmp_path):
    model, x, path = mlp(), torch.randn(2, 32), tmp_path / "model.onnx"
    qat.prepare(model)
    with pytest.raises(ValueError, match="freeze first"):
        kbit.export_onnx(model, x, path)
    with pytest.raises(TypeError, match="Linear4bit"):
        kbit.export_onnx(nn.Sequential(kbit.nn.Linear4bit(32, 4)), x, path)
    assert not path.exists()
