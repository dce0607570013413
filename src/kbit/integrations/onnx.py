"""Export a quantized model to ONNX, in the QDQ form and with its weights still in integers."""

import contextlib
import os
from typing import Any

import torch
from torch import Tensor, nn

from kbit._extras import require
from kbit._torch import tree_leaves, uncompiled
from kbit.integrations.qdq.layers import standard_twin
from kbit.integrations.qdq.weights import OPSET
from kbit.tree.checks import check_model

_TWO_BIT_OPSET = 25


def export_onnx(
    model: nn.Module, args: Tensor | tuple[Any, ...], path: str | os.PathLike[str], **options: Any
) -> None:
    """Export a model from `kbit.quantize` or `kbit.qat.freeze` to ONNX, in evaluation mode.

    The file has standard operators in the QDQ form (`QuantizeLinear` and `DequantizeLinear`), with
    weights in 2, 4 or 8 bits. The opset is 21, or 25 if that is needed for int2; `opset_version=21`
    stores those as int4. The model is not changed.

    Args:
        model: A module whose quantized layers are `QuantLinear`, `QuantConv*` or `QuantEmbedding`.
        args: An example input, or a tuple of them.
        path: The file to write. Weights beyond ONNX's limit of 2 GB go in a file beside it.
        **options: For `torch.onnx.export`, such as `input_names`. Without `dynamic_shapes`, each
            input's first dimension is dynamic if the model allows it.

    Raises:
        ValueError: `opset_version` is not from 21 to 25.
        ImportError: kbit's `onnx` extra is not installed.
    """
    check_model(model)
    require("onnxscript")
    passes = require("kbit.integrations.qdq.passes")
    opset = options.pop("opset_version", None)
    if opset is not None and opset not in range(OPSET, _TWO_BIT_OPSET + 1):
        raise ValueError(f"the export is in opset {OPSET} to {_TWO_BIT_OPSET}, not {opset}")
    twin = standard_twin(uncompiled(model))
    program = _export(twin, args if isinstance(args, tuple) else (args,), options)
    graph = program.model.graph
    has_two_bits = passes.narrow_weights(graph, 2 if opset in (None, _TWO_BIT_OPSET) else 4)
    program.optimize()
    passes.arrange_for_integer_kernels(program.model)
    # The later opsets change these operators only by adding types.
    if (opset := opset or (_TWO_BIT_OPSET if has_two_bits else OPSET)) != OPSET:
        graph.opset_imports[""] = opset
        helper = require("onnx.helper")
        program.model.ir_version = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    for node in graph:
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.save(path)


def _export(model: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    settings = {"verbose": False, **options, "opset_version": OPSET}
    if settings.keys().isdisjoint(["dynamic_shapes", "dynamic_axes"]):
        shapes = torch.export.ShapesCollection()
        leaves = tree_leaves((args, options.get("kwargs")))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.dim()]
        # Beside a larger batch, a size of 1 is broadcast. The exporter would equate the two.
        for tensor in [tensor for tensor in tensors if len(tensor) > 1] or tensors:
            shapes[tensor] = {0: torch.export.Dim.AUTO}
        batched = shapes.dynamic_shapes(model, args, options.get("kwargs"))
        # Some models can be exported only with fixed sizes.
        with contextlib.suppress(torch.onnx.OnnxExporterError):
            return _export(model, args, options | {"dynamic_shapes": batched})
    return torch.onnx.export(model, args, dynamo=True, optimize=False, **settings)
