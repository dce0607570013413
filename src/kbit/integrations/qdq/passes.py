"""Changes to the exported graph that keep its values, and let a runtime use integer kernels."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from kbit.integrations.qdq.weights import LEVELS

_Q, _DQ = "QuantizeLinear", "DequantizeLinear"
_NARROW = {2: ir.DataType.INT2, 4: ir.DataType.INT4}
# Rounding before one of these changes nothing, if its result is rounded in the same way.
_MONOTONE = {"Relu", "Clip", "MaxPool", "Pad", "Reshape", "Transpose", "Squeeze", "Unsqueeze"}


def narrow_weights(graph: Any, fewest_bits: int) -> bool:
    """Store the levels at their width. Returns whether any has 2 bits."""
    widths = set()
    for node in _nodes(graph, _DQ):
        for own in (bits for bits in _NARROW if node.inputs[0].name.endswith(LEVELS[bits])):
            widths.add(bits := max(own, fewest_bits))
            for value in node.inputs[::2]:
                narrow = value.const_value.numpy().astype(_NARROW[bits].numpy())
                value.const_value = ir.tensor(narrow, name=value.name)
                value.dtype = _NARROW[bits]
    return 2 in widths


def arrange_for_integer_kernels(model: Any) -> None:
    graph = model.graph
    for node in _nodes(graph, "Conv"):
        _pad_within(node)
    common.RemoveUnusedNodesPass()(model)
    for node in _nodes(graph, "Conv", "Gemm"):
        if all(_maker(value) == _DQ for value in node.inputs):
            _widen_weight(graph, node.inputs[1].producer())
            if node.op_type == "Conv":
                _round_at_once(graph, node)
    for node in _nodes(graph, "Conv", "ConvTranspose", "Gemm", "MatMul"):
        _keep_float(graph, node)
    for node in _nodes(graph, "ReduceMean"):
        _as_pooling(graph, node)
    for node in _nodes(graph, _Q):
        _round_once(graph, node)
    common.CommonSubexpressionEliminationPass()(model)
    common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)


def _nodes(graph: Any, *kinds: str) -> list[Any]:
    return [node for node in graph if node.op_type in kinds]


def _maker(value: Any) -> str | None:
    return getattr(value and value.producer(), "op_type", None)


def _constant(value: Any) -> Any:
    tensor: Any = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy().tolist()


def _widen_weight(graph: Any, dequantize: Any) -> None:
    """Integer kernels take bytes. A runtime does this cast once, as it loads the file."""
    zeros = dequantize.inputs[-1]
    if len(dequantize.inputs) == 3 and zeros.is_initializer() and len(zeros.uses()) > 1:
        # onnxruntime fails to rewrite a shared one for `session.x64quantprecision`.
        values = ir.tensor(zeros.const_value.numpy())
        own = ir.val(f"{dequantize.name}_zeros", zeros.dtype, zeros.shape, const_value=values)
        graph.register_initializer(own)
        dequantize.replace_input_with(2, own)
    for place in range(0, len(dequantize.inputs), 2):
        if (value := dequantize.inputs[place]).dtype in _NARROW.values():
            graph.insert_before(
                dequantize, cast := ir.node("Cast", [value], {"to": ir.DataType.INT8})
            )
            dequantize.replace_input_with(place, cast.outputs[0])


def _keep_float(graph: Any, layer: Any) -> None:
    """onnxruntime quantizes a float weight between two roundings. A sum of one term hides them."""
    source = layer.inputs[0]
    while _maker(source) in (*_MONOTONE, "Slice"):
        source = source.producer().inputs[0]
    if _maker(source) == _DQ and ir.convenience.get_const_tensor(layer.inputs[1]) is not None:
        graph.insert_before(layer, copy := ir.node("Sum", [layer.inputs[0]]))
        layer.replace_input_with(0, copy.outputs[0])


def _round_at_once(graph: Any, convolution: Any) -> None:
    """A convolution fuses only with a `QuantizeLinear` that comes right after it."""
    chain = [convolution]
    while len(uses := list(chain[-1].outputs[0].uses())) == 1 and uses[0].idx == 0:
        if chain[-1].outputs[0].is_graph_output():
            return
        if (node := uses[0].node).op_type not in _MONOTONE:
            break
        chain.append(node)
    else:
        return
    if node.op_type != _Q or len(chain) == 1:
        return
    settings = node.inputs[1:]
    if [link.op_type for link in chain[1:]] == ["Relu"] and _constant(settings[1]) == 0:
        return  # runtimes drop this one
    quantize = ir.node(_Q, [convolution.outputs[0], *settings])
    graph.insert_after(
        convolution, [quantize, back := ir.node(_DQ, [*quantize.outputs, *settings])]
    )
    chain[1].replace_input_with(0, back.outputs[0])


def _as_pooling(graph: Any, mean: Any) -> None:
    """PyTorch writes global average pooling as a mean, which has no integer kernel."""
    x, y = mean.inputs[0], mean.outputs[0]
    if _maker(x) != _DQ or x.shape is None or len(mean.inputs) < 2:
        return
    axes, rank = np.ravel(_constant(mean.inputs[1]) or [0]), len(x.shape)
    if sorted(axes % rank) != [*range(2, rank)]:
        return
    nodes = [ir.node("GlobalAveragePool", [x])]
    if not mean.attributes.get_int("keepdims", 1):
        nodes.append(ir.node("Squeeze", [*nodes[0].outputs, mean.inputs[1]]))
    ir.convenience.replace_nodes_and_values(graph, mean, [mean], nodes, [y], nodes[-1].outputs)


def _pad_within(convolution: Any) -> None:
    """Zeros that are padded before the input's rounding become the convolution's own padding."""
    node, rounded = convolution, []
    while _maker(x := node.inputs[0]) in (_DQ, "Clip", _Q) and len(x.uses()) == 1:
        node = x.producer()
        rounded.append(x)
    if node.op_type != _Q or _maker(x) != "Pad":
        return
    source, *options = x.producer().inputs
    pads, value, axes = (*options, None, None)[:3]
    is_plain = x.producer().attributes.get_string("mode", "constant") == "constant" and not axes
    if not is_plain or (value and _constant(value) != 0) or not (amounts := _constant(pads)):
        return
    added = np.reshape(amounts, (2, -1))
    if added.min() >= 0 and not added[:, :2].any():
        total = added[:, 2:].ravel() + convolution.attributes.get_ints("pads", 0)
        convolution.attributes["pads"] = ir.AttrInt64s("pads", total.tolist())
        node.replace_input_with(0, source)
        for each in rounded:
            each.shape = source.shape


def _round_once(graph: Any, quantize: Any) -> None:
    """What was rounded so already stays in integers, also through a clamp such as ReLU6."""
    x, limits = quantize.inputs[0], [-np.inf, np.inf]
    if _maker(x) == "Relu":
        x, limits = x.producer().inputs[0], [0, np.inf]
    elif _maker(x) == "Clip":
        x, *given = (*x.producer().inputs, None, None)[:3]
        limits = [_constant(own) if own else end for own, end in zip(given, limits, strict=True)]
    if _maker(x) != _DQ or None in limits:
        return
    codes, *settings = x.producer().inputs
    if [*map(_constant, settings)] != (own := [*map(_constant, quantize.inputs[1:])]):
        return
    scaled = np.array(limits, np.float32) / np.float32(own[0])
    levels = (np.rint(scaled) + own[1]).clip(0, 255).astype(np.uint8)
    if levels.tolist() != [0, 255]:
        ends = [ir.node("Constant", [], {"value": ir.tensor(np.array(end))}) for end in levels]
        clip = ir.node("Clip", [codes, *(end.outputs[0] for end in ends)])
        graph.insert_before(quantize, [*ends, clip])
        codes = clip.outputs[0]
    quantize.outputs[0].replace_all_uses_with(codes)
