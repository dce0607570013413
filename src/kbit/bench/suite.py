"""The measurements: layers at several row counts, then quantize and dequantize."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from kbit.bench import contestants
from kbit.bench.timing import Calls, device_us, eager_us
from kbit.formats import Format
from kbit.formats.packing import ceil_div
from kbit.ops import quantize_tensor, which_backend

# Copies of a weight take turns until their codes alone fill this much, which no cache holds.
_ROTATED_BYTES = 128 * 2**20
_MAX_COPIES = 256
_CODEC_SIDE = {"cuda": 16384, "cpu": 4096}


@dataclass
class LayerTiming:
    """Microseconds per call, by contestant. One that cannot run the case is in `refused`."""

    shape: tuple[int, int]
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
    shape: tuple[int, int],
    row_counts: Sequence[int],
    format: Format,
    dtype: torch.dtype,
    device: torch.device,
) -> Iterator[LayerTiming]:
    weight = torch.randn(shape, dtype=dtype, device=device)
    packed = quantize_tensor(weight, format)
    copies = min(_MAX_COPIES, ceil_div(_ROTATED_BYTES, packed.nbytes))
    layers, refused = {}, {}
    for name, make in contestants.layer_makers(format).items():
        try:
            layers[name] = [make(weight) for _ in range(copies)]
            layers[name][0](weight[:1])
        except RuntimeError as error:
            if name in ("kbit", contestants.DENSE):
                raise
            layers.pop(name, None)
            refused[name] = str(error).partition("\n")[0]
    for rows in row_counts:
        x = torch.randn(rows, shape[1], dtype=dtype, device=device)
        # With many rows a CPU is bound by arithmetic, so the cache no longer matters.
        used = 1 if device.type == "cpu" and rows > 32 else copies
        calls: dict[str, Calls] = {
            name: [functools.partial(layer, x) for layer in group[:used]]
            for name, group in layers.items()
        }
        with torch.no_grad():
            eager = eager_us(calls, device, rounds=9 if device.type == "cuda" else 5)
            on_device = device_us(calls) if device.type == "cuda" else {}
        yield LayerTiming(shape, rows, str(which_backend(x, packed)), eager, on_device, refused)


def time_codec(format: Format, dtype: torch.dtype, device: torch.device) -> Iterator[CodecTiming]:
    side = _CODEC_SIDE[device.type]
    values = torch.randn(side, side, dtype=dtype, device=device)
    copy = functools.partial(torch.empty_like(values).copy_, values)
    quantizers: dict[str, Calls] = {}
    dequantizers: dict[str, Calls] = {}
    for name, (_, functional) in contestants.libraries().items():
        options = format.block_size, format.nested, format.name
        quantize = functools.partial(functional.quantize_4bit, values, None, None, *options)
        quantizers[name] = [quantize]
        dequantizers[name] = [functools.partial(functional.dequantize_4bit, *quantize())]
    moved = values.nbytes + values.numel() * format.bits_per_weight / 8
    for operation, calls in (("quantize", quantizers), ("dequantize", dequantizers)):
        times = eager_us(calls | {"copy": [copy]}, device)
        copy_rate = 2 * values.nbytes / times.pop("copy")
        shares = {name: moved / time / copy_rate for name, time in times.items()}
        yield CodecTiming(operation, values.numel(), times, shares)
