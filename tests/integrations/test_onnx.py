from collections import Counter

import pytest
import torch
from qat_support import Mixed, Network, Sequences, images, mlp, tokens, train
from support import assert_close, assert_equal, logits, tiny_model
from torch import nn

import kbit
from kbit import qat

onnx, onnxruntime = map(pytest.importorskip, ["onnx", "onnxruntime"])


def run(path, x, exact=False):
    """Without VNNI, products of full bytes saturate unless `exact`."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = f"{path}.optimized", 3
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    session = onnxruntime.InferenceSession(path, options)
    return torch.tensor(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])


@pytest.mark.parametrize(
    ("weights", "activations", "stored"),
    [
        ("binary", "binary", "INT2"),
        ("ternary", None, "INT2"),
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
    graph, (opset,) = (file := onnx.load(path)).graph, file.opset_import
    assert opset.version == (25 if stored == "INT2" else 21)
    assert {node.domain for node in graph.node} == {""}
    kinds = [tensor.data_type for tensor in graph.initializer if tensor.name.endswith("levels")]
    assert kinds == [getattr(onnx.TensorProto, stored)] * 6
    if stored == "INT2":
        pytest.importorskip("onnxruntime", "1.24")  # Python 3.10 has none that knows opset 25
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
    kbit.export_onnx(model, ids, path, dynamic_shapes=None)
    assert onnx.load(path).graph.input[0].type.tensor_type.shape.dim[0].dim_value == 2
    assert_close(run(path, ids), logits(model), 1e-5)


def kernels(path):
    graph = onnx.load(f"{path}.optimized", "protobuf").graph
    return Counter(node.op_type for node in graph.node)


def scales_and_types(path):
    """Of what `DequantizeLinear` takes from the file itself."""
    graph = onnx.load(path).graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    names = [node.input[1] for node in graph.node if node.op_type == "DequantizeLinear"]
    scales = [torch.tensor(onnx.numpy_helper.to_array(stored[name])).flatten() for name in names]
    kinds = (onnx.TensorProto.DataType.Name(tensor.data_type) for tensor in stored.values())
    return torch.cat(scales), set(kinds)


@pytest.mark.parametrize("format", ["int8", pytest.param("int2", marks=pytest.mark.thorough)])
@torch.no_grad()
def test_a_network_runs_in_integers_from_end_to_end(tmp_path, format):
    model, x, path = Network().eval(), images(), tmp_path / "model.onnx"
    qat.prepare(model, format, format, example=x)
    qat.calibrate(model, x)
    want = model(x)
    qat.freeze(model)
    kbit.export_onnx(model, x[:1], path)
    assert_close(run(path, x, exact=True), want, 2e-3)
    found = kernels(path)
    assert (found["QLinearConv"], found["QLinearAdd"], found["QGemm"]) == (8, 2, 1)
    assert found["QLinearConcat"] == found["QLinearGlobalAveragePool"] == 1
    assert found["Pad"] == 0
    scales, kinds = scales_and_types(path)
    assert scales.min() > 0
    assert {format.upper(), "INT32"} <= kinds


@pytest.mark.parametrize("zero_point", [False, True])
@torch.no_grad()
def test_w8a8_layers_do_not_saturate_outside_an_integer_network(tmp_path, zero_point):
    layers = nn.Conv1d(8, 8, 3, bias=False), nn.Flatten(), nn.Linear(32, 4, bias=False)
    model, x, path = nn.Sequential(*layers), torch.randn(8, 8, 6), tmp_path / "model.onnx"
    qat.prepare(model, qat.Scheme("int8", zero_point=zero_point), "int8")
    qat.calibrate(model, x)
    qat.freeze(model)
    kbit.export_onnx(model, x, path)
    assert_close(run(path, x), model(x), 2e-3)  # a value between two levels may take the other
    assert (kernels(path)["QLinearConv"], kernels(path)["QGemm"]) == (not zero_point, 1)


@torch.no_grad()
def test_a_float_layer_of_an_integer_network_stays_float(tmp_path):
    model = nn.Sequential(*(nn.Conv2d(3, 3, 3) for _ in range(3))).eval()
    x, path = images(), tmp_path / "model.onnx"
    qat.prepare(model, "int7", "int8", overrides={"1": None}, example=x)
    qat.calibrate(model, x)
    qat.freeze(model)
    kbit.export_onnx(model, x, path)
    assert_close(run(path, x), model(x), 2e-3)
    assert kernels(path)["QLinearConv"] == 2


def test_an_input_that_is_broadcast_over_the_batch_keeps_its_size(tmp_path):
    class Shifted(nn.Sequential):
        def forward(self, x, shift):
            return super().forward(x + shift)

    kbit.quantize(model := Shifted(nn.Linear(64, 64)), "int4")
    kbit.export_onnx(model, (torch.randn(2, 64), torch.randn(1, 64)), path := tmp_path / "m.onnx")
    batch, lone = (given.type.tensor_type.shape.dim[0] for given in onnx.load(path).graph.input)
    assert batch.dim_param
    assert lone.dim_value == 1


def test_two_bits_take_half_the_room_unless_opset_21_is_asked_for(tmp_path):
    pytest.importorskip("onnxruntime", "1.24")
    model, x, sizes = nn.Linear(1024, 512), torch.randn(2, 1024), {}
    qat.prepare(model, "int2")
    qat.freeze(model)
    for opset in None, 21:
        kbit.export_onnx(model, x, path := tmp_path / f"{opset}.onnx", opset_version=opset)
        assert_close(run(path, x), model(x), 1e-5)
        sizes[onnx.load(path).opset_import[0].version] = path.stat().st_size / (1024 * 512)
    assert sizes == pytest.approx({25: 1 / 4, 21: 1 / 2}, 0.06)


def test_negative_scales_become_positive(tmp_path):
    model, x, path = nn.Linear(64, 8), torch.randn(2, 64), tmp_path / "model.onnx"
    qat.prepare(model, "q4_0")
    qat.freeze(model)
    assert model.quantized_weight.scales.min() < 0
    kbit.export_onnx(model, x, path)
    scales, kinds = scales_and_types(path)
    assert scales.min() > 0
    assert "INT4" in kinds
    assert_close(run(path, x), model(x), 1e-5)


@pytest.mark.thorough
@torch.no_grad()
def test_attention_recurrence_and_transposed_convolutions(tmp_path):
    model, x, path = Sequences().eval(), torch.randn(4, 3, 8), tmp_path / "model.onnx"
    qat.prepare(model, "int4", "int8", example=x, all_layers=True)
    qat.calibrate(model, x)
    want = model(x)
    qat.freeze(model)
    kbit.export_onnx(model, x[:2], path)
    assert_close(run(path, x), want, 2e-3)


def test_refusals(tmp_path):
    model, x, path = mlp(), torch.randn(2, 32), tmp_path / "model.onnx"
    qat.prepare(model)
    with pytest.raises(ValueError, match="freeze first"):
        kbit.export_onnx(model, x, path)
    with pytest.raises(TypeError, match="Linear4bit"):
        kbit.export_onnx(nn.Sequential(kbit.nn.Linear4bit(32, 4)), x, path)
    with pytest.raises(ValueError, match="opset 21 to 25, not 17"):
        kbit.export_onnx(mlp(), x, path, opset_version=17)
    assert not path.exists()
