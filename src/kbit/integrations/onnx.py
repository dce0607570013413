"""Export a quantized model to ONNX, with its weights still in integers."""

import copy
import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kbit._extras import require
from kbit._torch import convolve, uncompiled
from kbit.formats import QuantizedTensor
from kbit.formats.blocks import as_blocks
from kbit.formats.packing import unpack
from kbit.formats.tensor import block_length, block_scales, block_zeros
from kbit.kernels.reference.rounding import nearest_levels
from kbit.nn import QuantEmbedding, QuantLinear
from kbit.nn.base import PackedLayer
from kbit.nn.stored import StoredWeightLayer
from kbit.qat.layers import TrainingLayer
from kbit.tree.checks import check_model
from kbit.tree.memory import memory_key

_OPSET = 21  # the first with 4-bit integers
_LEVELS, _ZEROS = "kbit_levels", "kbit_zeros"


class _Weight(nn.Module):
    """`DequantizeLinear` with a row for each block. Fractional levels go through a table."""

    scales: Tensor
    table: Tensor | None
    offsets: Tensor | None
    places: Tensor | None

    def __init__(self, weight: QuantizedTensor) -> None:
        super().__init__()
        self.shape, self.dtype = weight.shape, weight.dtype
        table, zeros, offsets = weight.codebook, block_zeros(weight), None
        if not weight.format._parts.offset.is_zero_point:
            zeros, offsets = None, zeros
        codes = unpack(weight.codes, weight.format.bits, weight.numel()).view(torch.int8)
        if table is not None and _fits(table, 4 if zeros is None else 8):
            codes, table = table.to(torch.int8)[codes.int()], None
        elif table is not None:
            codes = (codes.view(torch.uint8).int() - len(table) // 2).to(torch.int8)
        if zeros is not None and not _fits(zeros, 8):
            raise ValueError("ONNX has only whole zero points within the range of the levels")
        self.register_buffer(_LEVELS, as_blocks(codes, min(block_length(weight), len(codes))))
        self.register_buffer(_ZEROS, None if zeros is None else zeros.to(torch.int8))
        self.register_buffer("scales", block_scales(weight) * weight.format._parts.codes.unit)
        self.register_buffer("table", table)
        self.register_buffer("offsets", offsets)
        self.register_buffer("places", None if weight.columns is None else weight.columns.argsort())

    def forward(self) -> Tensor:
        levels, zeros = self.get_buffer(_LEVELS), self._buffers[_ZEROS]
        scales = self.scales if self.table is None else self.scales.new_ones(())
        values = torch.onnx.ops.symbolic(
            "DequantizeLinear",
            [levels, scales, *([] if zeros is None else [zeros])],
            {"axis": 0},
            dtype=torch.float32,
            shape=levels.shape,
            version=_OPSET,
        ).to(levels.device)
        if self.table is not None:
            values = self.table[values.long() + len(self.table) // 2] * self.scales[:, None]
        if self.offsets is not None:
            values = values + self.offsets[:, None]
        if values.numel() > self.shape.numel():
            values = values.view(-1)[: self.shape.numel()]
        values = values.view(self.shape).to(self.dtype)
        return values if self.places is None else values.index_select(-1, self.places)


def _fits(values: Tensor, bits: int) -> bool:
    limit = 2 ** (bits - 1)
    return torch.equal(values, values.float().round().clamp(-limit, limit - 1).to(values.dtype))


class _Layer(nn.Module):
    """A packed layer in standard operators, with its settings and hooks."""

    def __init__(self, layer: StoredWeightLayer, weight: _Weight) -> None:
        super().__init__()
        own = ("_parameters", "_buffers", "_modules")
        vars(self).update({key: value for key, value in vars(layer).items() if key not in own})
        self.kind: Any = type(layer)
        self.decode, self.grid, self.bias = (
            weight,
            layer._activations.grid,
            getattr(layer, "bias", None),
        )

    @property
    def weight(self) -> Tensor:
        dense: Tensor = self.decode()
        return dense

    def forward(self, input: Tensor) -> Tensor:
        if issubclass(self.kind, QuantEmbedding):
            return F.embedding(input, self.weight)
        x, grid = input, self.grid
        if grid:
            x = (nearest_levels(x.float() / grid.scale, grid, None)[0] * grid.scale).to(x.dtype)
        weight, bias = self.weight.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype)
        if issubclass(self.kind, QuantLinear):
            # As a matrix, which gives a Gemm. onnxruntime would round a MatMul's input to int8.
            return F.linear(x.reshape(-1, x.shape[-1]), weight, bias).view(
                *x.shape[:-1], len(weight)
            )
        return convolve(self.kind._twin, self, x, weight, bias)


def _standard_twin(model: nn.Module) -> nn.Module:
    """A copy with `_Layer`s, which shares all other tensors."""
    shared: dict[int, Any] = {id(t): t for t in (*model.parameters(), *model.buffers())}
    weights: dict[object, _Weight] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, TrainingLayer):
            raise ValueError(f"{name or 'the layer'} still trains; call kbit.qat.freeze first")
        if isinstance(layer, StoredWeightLayer):
            packed = layer.quantized_weight
            if (key := memory_key(packed.codes)) not in weights:
                weights[key] = _Weight(packed)
            shared[id(layer)] = _Layer(layer, weights[key])
        elif isinstance(layer, PackedLayer):
            raise TypeError(f"{name} is a {type(layer).__name__}; only Quant* layers are exported")
    return copy.deepcopy(model, shared).eval()


def _narrow_to_4_bits(graph: Any, ir: Any) -> None:
    """PyTorch has no such dtype, so the levels were exported as bytes."""
    for node in graph:
        if node.op_type == "DequantizeLinear" and node.inputs[0].name.endswith(_LEVELS):
            arrays = {value: value.const_value.numpy() for value in node.inputs[::2]}
            if all(array.min() >= -8 and array.max() < 8 for array in arrays.values()):
                for value, array in arrays.items():
                    narrow = array.astype(ir.DataType.INT4.numpy())
                    value.const_value = ir.tensor(narrow, name=value.name)
                    value.dtype = ir.DataType.INT4


def export_onnx(
    model: nn.Module, args: Tensor | tuple[Any, ...], path: str | os.PathLike[str], **options: Any
) -> None:
    """Write a frozen or quantized model, in evaluation mode, in standard operators of opset 21.

    Weights of up to 4 bits are stored as int4, and wider ones as int8. The model is not changed.

    Args:
        model: A module whose quantized layers are `QuantLinear`, `QuantConv*` or `QuantEmbedding`.
        args: Example inputs.
        path: The file to write. Weights beyond the format's limit of 2 GB go in a file beside it.
        options: For `torch.onnx.export`, such as `dynamic_shapes` and `input_names`.
    """
    check_model(model)
    ir = require("onnxscript").ir
    if (opset := options.pop("opset_version", _OPSET)) != _OPSET:
        raise ValueError(f"the export is in opset {_OPSET}, not {opset}")
    program = torch.onnx.export(
        _standard_twin(uncompiled(model)),
        args if isinstance(args, tuple) else (args,),
        dynamo=True,
        opset_version=_OPSET,
        optimize=False,
        verbose=options.pop("verbose", False),
        **options,
    )
    assert program is not None
    _narrow_to_4_bits(program.model.graph, ir)
    program.optimize()
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.save(path)
