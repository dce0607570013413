"""What is timed. Each contestant is built through its library's public interface."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import kbit.nn
import kbit.qat
from kbit._torch import int4_kernels
from kbit.bench.onnx_runtime import matmul_4bit
from kbit.formats import Format
from kbit.layouts import native
from kbit.methods import quantize_tensor

Layer = Callable[[Tensor], Tensor]
OptimizerMaker = Callable[[list[nn.Parameter]], torch.optim.Optimizer]

DENSE = "dense"


def libraries() -> dict[str, Any]:
    """Each installed library that has bitsandbytes' interface."""
    found = {"kbit": importlib.import_module("kbit")}
    if importlib.util.find_spec("bitsandbytes"):
        found["bitsandbytes"] = importlib.import_module("bitsandbytes")
    return found


def layer_makers(format: Format, device: torch.device) -> dict[str, Callable[[Tensor], Layer]]:
    makers: dict[str, Callable[[Tensor], Layer]] = {DENSE: _dense}
    if native.holds(format):
        return makers | {"kbit": functools.partial(_quant_linear, format)}
    for name, library in libraries().items():
        makers[name] = functools.partial(
            _linear4bit if format.bits == 4 else _llm_int8, library.nn, format
        )
    if format.bits == 4:
        makers["torch int4"] = _torch_int4
        if device.type == "cpu" and all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
            makers["ONNX Runtime"] = functools.partial(matmul_4bit, int8_activations=False)
    return makers


def synchronises(name: str, format: Format) -> bool:
    """Such a layer cannot be captured in a CUDA graph."""
    return name == "bitsandbytes" and format.bits == 8


def codec(
    functional: Any, format: Format, values: Tensor
) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Calls that quantize `values` and dequantize them. For int8, these are 8-bit blocks of 256."""
    if format.bits == 4:
        options = format.block_size, format.nested, format.name
        quantize = functools.partial(functional.quantize_4bit, values, None, None, *options)
        return quantize, functools.partial(functional.dequantize_4bit, *quantize())
    quantize = functools.partial(functional.quantize_blockwise, values, blocksize=256)
    return quantize, functools.partial(functional.dequantize_blockwise, *quantize())


def training_layers() -> dict[str, Callable[[int, int], nn.Module]]:
    found: dict[str, Callable[[int, int], nn.Module]] = {DENSE: nn.Linear}
    for name, library in libraries().items():
        found[f"{name} Linear8bitLt"] = library.nn.Linear8bitLt
    return found | {"kbit SwitchBack": kbit.nn.SwitchBackLinear}


def qat_layers() -> dict[str, Callable[[int, int, bool], nn.Module]]:
    """Linear layers without a bias, in 4 bits. The flag says whether the input is in 4 bits too.

    They skip the first steps of training, in which they would still be finding their ranges.
    """
    found: dict[str, Callable[[int, int, bool], nn.Module]] = {
        DENSE: lambda width, height, _: nn.Linear(width, height, False),
        "kbit": _qat_linear,
    }
    return found | {"Brevitas": _brevitas} if importlib.util.find_spec("brevitas") else found


def _qat_linear(width: int, height: int, rounds: bool) -> nn.Module:
    layer = kbit.qat.Linear(width, height, False, activations="int4" if rounds else None)
    if rounds:
        kbit.qat.calibrate(layer, torch.randn(16, width).relu())
    return layer


def _brevitas(width: int, height: int, rounds: bool) -> nn.Module:
    layers, presets = map(importlib.import_module, ("brevitas.nn", "brevitas.quant"))
    options: dict[str, Any] = {"weight_bit_width": 4}
    if rounds:
        options |= {"input_quant": presets.Uint8ActPerTensorFloat, "input_bit_width": 4}
        options["input_collect_stats_steps"] = 1
    layer: nn.Module = layers.QuantLinear(width, height, False, **options)
    return layer


def optimizers() -> dict[str, OptimizerMaker]:
    found = {name: library.optim.AdamW8bit for name, library in libraries().items()}
    return {DENSE: functools.partial(torch.optim.AdamW, fused=True)} | found


def _dense(weight: Tensor) -> Layer:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight.clone(), requires_grad=False)
    return layer


def _quant_linear(format: Format, weight: Tensor) -> Layer:
    return kbit.nn.QuantLinear.from_quantized(quantize_tensor(weight, format))


def _linear4bit(layers: Any, format: Format, weight: Tensor) -> Layer:
    options = {"compress_statistics": format.nested, "quant_type": format.name}
    layer = layers.Linear4bit(*weight.shape[::-1], False, weight.dtype, device="meta", **options)
    parameter = layers.Params4bit(weight.clone(), blocksize=format.block_size, **options)
    layer.weight = parameter.to(weight.device)
    evaluating: Layer = layer.eval()
    return evaluating


def _llm_int8(layers: Any, format: Format, weight: Tensor) -> Layer:
    layer = layers.Linear8bitLt(*weight.shape[::-1], False, False, threshold=6.0, device="meta")
    layer.weight = layers.Int8Params(weight.to("cpu", copy=True), requires_grad=False).to(
        weight.device
    )
    evaluating: Layer = layer.eval()
    return evaluating


def _torch_int4(weight: Tensor) -> Layer:
    """PyTorch's int4 kernel, which torchao also uses: random codes, groups of 64, bfloat16."""
    height, width = weight.shape
    scales = torch.randn(width // 64, height, 2, dtype=torch.bfloat16, device=weight.device)
    pack, multiply = int4_kernels(weight.is_cuda)
    if weight.is_cuda:
        packed = pack(
            torch.randint(256, (height, width // 2), dtype=torch.uint8).to(weight.device), 8
        )
    else:
        packed = pack(torch.randint(16, (height, width), dtype=torch.int32), 1)
    return lambda x: multiply(x.bfloat16(), packed, 64, scales)
