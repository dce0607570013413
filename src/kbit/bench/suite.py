"""The measurements: layers, training passes, optimizer steps, quantize and dequantize."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from kbit.bench import contestants
from kbit.bench.timing import Calls, device_us, eager_us
from kbit.formats import Format, QuantizedTensor
from kbit.formats.blocks import ceil_div
from kbit.kernels import backends
from kbit.methods import quantize_tensor
from kbit.ops import which_backend
from kbit.ops.int8_linear import has_few_rows

# Copies of a weight take turns until their codes alone fill this much, which no cache holds.
_ROTATED_BYTES = 128 * 2**20
_MAX_COPIES = 256
_QAT_STEPS = 10
_CODEC_SIDE = {"cuda": 16384, "cpu": 4096}


@dataclass
class LayerTiming:
    """Microseconds per call, by contestant. One that cannot run the case is in `refused`."""

    shape: tuple[int, ...]
    rows: int
    backend: str
    eager_us: dict[str, float]
    device_us: dict[str, float] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)


@dataclass
class CodecTiming:
    """Microseconds per call, and bytes moved per second as a share of a plain copy's."""

    operation: str
    values: int
    eager_us: dict[str, float]
    share_of_copy: dict[str, float]


def time_layers(
    shape: tuple[int, ...],
    row_counts: Sequence[int],
    format: Format,
    dtype: torch.dtype,
    device: torch.device,
    makers: Mapping[str, Callable[[Tensor], contestants.Layer]] | None = None,
) -> Iterator[LayerTiming]:
    weight = torch.randn(shape, dtype=dtype, device=device)
    packed = quantize_tensor(weight, format)
    copies = min(_MAX_COPIES, ceil_div(_ROTATED_BYTES, packed.nbytes))
    layers, refused = {}, {}
    for name, make in (makers or contestants.layer_makers(format, device)).items():
        try:
            layers[name] = [make(weight) for _ in range(copies)]
            layers[name][0](weight[:1])
        except (RuntimeError, AssertionError) as error:
            if name in ("kbit", contestants.DENSE):
                raise
            layers.pop(name, None)
            refused[name] = str(error).partition("\n")[0]
    for rows in row_counts:
        x = torch.randn(rows, shape[1], dtype=dtype, device=device).clamp_(-4, 4)
        x[:, ::700] = 20  # outlier columns, as language models have
        # With many rows a CPU is bound by arithmetic, so the cache no longer matters.
        used = 1 if device.type == "cpu" and rows > 32 else copies
        calls: dict[str, Calls] = {
            name: [functools.partial(layer, x) for layer in group[:used]]
            for name, group in layers.items()
        }
        with torch.no_grad():
            eager = eager_us(calls, device, rounds=9 if device.type == "cuda" else 5)
            quiet = {n: c for n, c in calls.items() if not contestants.synchronises(n, format)}
            on_device = device_us(quiet) if device.type == "cuda" else {}
        yield LayerTiming(shape, rows, _backend(x, packed), eager, on_device, refused)


def _backend(x: Tensor, weight: QuantizedTensor) -> str:
    if weight.format._parts.activations == "token" and not has_few_rows(x, weight.shape[1]):
        return f"{backends.pick('int8_matmul', x.device, 'int8')[0]}, int8 activations"
    return str(which_backend(x, weight))


def time_training(
    shape: tuple[int, ...], row_counts: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Iterator[LayerTiming]:
    """A forward and a backward pass, with gradients for the input, the weight and the bias."""

    def step(layer: nn.Module, x: Tensor, grad: Tensor) -> None:
        layer(x).backward(grad)
        x.grad = None
        layer.zero_grad()

    height, width = shape
    layers = {
        name: kind(width, height).to(device).to(dtype)
        for name, kind in contestants.training_layers().items()
    }
    for rows in row_counts:
        x, grad = (torch.randn(rows, size, dtype=dtype, device=device) for size in (width, height))
        calls: dict[str, Calls] = {
            name: [functools.partial(step, layer, x.requires_grad_(), grad)]
            for name, layer in layers.items()
        }
        yield LayerTiming(
            shape, rows, backends.pick("int8_matmul", device, "int8")[0], eager_us(calls, device)
        )


def time_qat(
    widths: tuple[int, ...], row_counts: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Iterator[LayerTiming]:
    """A whole step of Adam on an MLP with BatchNorm and ReLU. A GPU may use TF32."""

    def step(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, labels: Tensor) -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()

    for rows in row_counts:
        x = torch.randn(rows, widths[0], dtype=dtype, device=device)
        labels = torch.randint(widths[-1], (rows,), device=device)
        calls: dict[str, Calls] = {}
        for name, linear in contestants.qat_layers().items():
            model = nn.Sequential()
            for width, height in itertools.pairwise(widths):
                model.extend(
                    [linear(width, height, bool(model)), nn.BatchNorm1d(height), nn.ReLU()]
                )
            del model[-1]
            model.to(device, dtype)
            optimizer = torch.optim.Adam(model.parameters())
            calls[name] = [functools.partial(step, model, optimizer, x, labels)] * _QAT_STEPS
        precision = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high" if device.type == "cuda" else precision)
        try:
            times = eager_us(calls, device)
        finally:
            torch.set_float32_matmul_precision(precision)
        yield LayerTiming(widths, rows, backends.pick("fake_quantize", device, "int8")[0], times)


def time_optimizers(
    shape: tuple[int, ...],
    counts: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    makers: Mapping[str, contestants.OptimizerMaker] | None = None,
) -> Iterator[LayerTiming]:
    """A step of AdamW on each count of parameters, which takes the place of the rows."""
    for count in counts:
        calls: dict[str, Calls] = {}
        for name, make in (makers or contestants.optimizers()).items():
            weights = (torch.randn(shape, dtype=dtype, device=device) for _ in range(count))
            params = [nn.Parameter(weight) for weight in weights]
            for param in params:
                param.grad = torch.randn_like(param)
            calls[name] = [make(params).step]
        backend = backends.pick("update", device, 8)[0]
        yield LayerTiming(shape, count, backend, eager_us(calls, device))


def time_codec(format: Format, dtype: torch.dtype, device: torch.device) -> Iterator[CodecTiming]:
    side = _CODEC_SIDE.get(device.type, _CODEC_SIDE["cpu"])
    values = torch.randn(side, side, dtype=dtype, device=device)
    copy = functools.partial(torch.empty_like(values).copy_, values)
    quantizers: dict[str, Calls] = {}
    dequantizers: dict[str, Calls] = {}
    for name, library in contestants.libraries().items():
        quantize, dequantize = contestants.codec(library.functional, format, values)
        quantizers[name], dequantizers[name] = [quantize], [dequantize]
    moved = values.nbytes + values.numel() * format.bits_per_weight / 8
    for operation, calls in (("quantize", quantizers), ("dequantize", dequantizers)):
        times = eager_us(calls | {"copy": [copy]}, device)
        copy_rate = 2 * values.nbytes / times.pop("copy")
        shares = {name: moved / time / copy_rate for name, time in times.items()}
        yield CodecTiming(operation, values.numel(), times, shares)
