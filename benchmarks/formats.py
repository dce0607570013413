"""Check the formats of other tools against the reference on a GPU, and time them against bf16.

    python benchmarks/formats.py [NAME[:BLOCK_SIZE] ...] [--rows 1 8] [--shape 4096 14336] [--sweep]

Times are the device's, over copies of a layer that together outgrow its cache. `--sweep` times
other choices of kernel and tiles instead, and takes some seconds for each format and row count.
"""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import report
import tables
import torch
from torch import Tensor, nn

import kbit
from kbit import Format, QuantizedTensor
from kbit.bench.timing import device_us
from kbit.formats.presets import GGUF_PRESETS
from kbit.formats.rows import join_rows
from kbit.formats.scales import TILE
from kbit.kernels import backends
from kbit.kernels.cuda import compiler, few_rows, many_rows, persistent
from kbit.kernels.cuda.driver import properties
from kbit.kernels.cuda.launcher import Kernel
from kbit.kernels.reference.rounding import rounded_to_fp8
from kbit.kernels.triton import fp8_matmul

DEVICE, DTYPE, TOLERANCE = torch.device("cuda"), torch.bfloat16, 2**-7
W8A8 = "fp8_w8a8"
NAMES = ["int4", "affine4", "int4-bf16:128", "uint4-fp16:128", "uint4-fp16:32", *GGUF_PRESETS]
NAMES += ["uint4-fp16-actorder:128", "uint8-fp16:128", "fp8_tiles", W8A8]
ROTATED_BYTES = 2**28
SHAPE, ROWS = (14336, 4096), [1, 8, 16, 64, 256, 4096]

Shape = tuple[int, int]
Row = dict[str, Any]


def format_of(name: str, width: int) -> Format:
    name, _, size = name.partition(":")
    return Format(name, width if name == W8A8 else int(size) if size else None)


def weight_of(format: Format, shape: Shape) -> QuantizedTensor:
    """A few rows' scales are repeated, and their codes are drawn anew for all rows."""
    values = torch.randn(TILE, shape[1]) * (torch.rand(TILE, 1) + 0.5) / 50
    some = kbit.quantize_tensor(values, format)
    weight = join_rows([some] * (shape[0] // TILE)).to(DEVICE)
    drawn = torch.randint(len(some.codes), weight.codes.shape, device=DEVICE)
    columns = None if some.columns is None else torch.randperm(shape[1], device=DEVICE).int()
    return dataclasses.replace(weight, codes=weight.codes[drawn], columns=columns)


class Case:
    """Copies of a layer, and what it should give."""

    def __init__(self, format: Format, shape: Shape) -> None:
        self.weight = weight = weight_of(format, shape)
        copies = (weight.to(DEVICE, copy=True) for _ in range(copy_count(weight.nbytes)))
        self.layers = [*map(kbit.nn.QuantLinear.from_quantized, copies)]
        with kbit.use_backend("reference"):
            self.dense = weight.dequantize(torch.float32)

    def decodes_exactly(self) -> bool:
        return self.weight.dequantize(DTYPE).equal(self.dense.to(DTYPE))

    def error(self, x: Tensor) -> float:
        given = rounded_to_fp8(x.float()) if self.weight.format.name == W8A8 else x.float()
        want = given @ self.dense.T
        return float((self.layers[0](x) - want).norm() / want.norm())


def copy_count(size: int) -> int:
    return min(math.ceil(ROTATED_BYTES / size), 32)


def time_of(layers: Sequence[Any], x: Tensor) -> float:
    layers[0](x)
    return device_us({"": [functools.partial(layer, x) for layer in layers]}, rounds=9)[""]


def precompile(kernels: Iterable[Kernel | None]) -> None:
    """Into the cache on disk, on all cores."""
    builds = {(k.name, *k.defines.items()): k for k in kernels if k}
    architecture = properties(0).architecture
    with ThreadPoolExecutor() as pool:
        for kernel in builds.values():  # an error shows again when the kernel is used
            pool.submit(compiler.compile_cubin, f"{kernel.name}.cu", kernel.defines, architecture)


def chosen(rows: int, shape: Shape, format: Format) -> Kernel | None:
    case = rows, shape, format, DTYPE, properties(0)
    return persistent.choose(*case) or many_rows.choose(*case) or few_rows.choose(*case)


def compare(names: Sequence[str], shape: Shape, inputs: dict[int, Tensor]) -> Iterator[Row]:
    """Speed against the dense layer, whose row has microseconds."""
    formats = {name: format_of(name, shape[1]) for name in names}
    precompile(chosen(rows, shape, each) for each in formats.values() for rows in inputs)
    count = copy_count(math.prod(shape) * DTYPE.itemsize)
    floats = [nn.Linear(*shape[::-1], False, DEVICE, DTYPE) for _ in range(count)]
    dense = {rows: time_of(floats, x) for rows, x in inputs.items()}
    yield {"Rows": "Dense, µs"} | {str(rows): time for rows, time in dense.items()}
    for name, format in formats.items():
        case = Case(format, shape)
        if not (
            case.decodes_exactly() and all(case.error(x) <= TOLERANCE for x in inputs.values())
        ):
            raise AssertionError(f"{name} gives wrong results")
        speeds = {str(rows): dense[rows] / time_of(case.layers, x) for rows, x in inputs.items()}
        yield {"Rows": f"`{name}`, {8 * case.weight.nbytes / math.prod(shape):.2f} bits"} | speeds


def inputs_for(rows: Iterable[int], width: int) -> dict[int, Tensor]:
    return {count: torch.randn(count, width).to(DEVICE, DTYPE) for count in rows}


@torch.no_grad()
def formats() -> list[Row]:
    """For measure.py."""
    return [*compare(NAMES, SHAPE, inputs_for(ROWS, SHAPE[1]))]


def alternatives(rows: int, shape: Shape, format: Format) -> Iterator[Kernel | None]:
    """None stands for the next backend."""
    case = rows, shape, format, DTYPE, properties(0)
    yield from (chosen(rows, shape, format), None)
    for ring, tiles in itertools.product([(16, 2), (16, 3), (8, 2), (8, 3), (8, 4)], [7, 4]):
        rings = dict.fromkeys(few_rows._RINGS, ring)
        with mock.patch.multiple(few_rows, _RINGS=rings, _DEPTHS={}, _MAX_TILES=tiles):
            kernel = few_rows.choose(*case) if rows <= 64 else None
        yield kernel
    if many_rows.can_run(shape[1], format, properties(0)):
        yield persistent._kernel(*case) if rows > 128 else None
        for _, tiling, split in sorted(many_rows._estimates(rows, shape, properties(0)))[:6]:
            yield many_rows._kernel(tiling, split, *case)


def label_of(kernel: Kernel | None) -> str:
    if kernel is None:
        return "Triton"
    keys = "TILES", "WARPS", "DEPTH", "ROWS", "SHARES", "SPLIT"
    return " ".join(
        [kernel.name, *(f"{k}={kernel.defines[k]}" for k in keys if k in kernel.defines)]
    )


@contextlib.contextmanager
def forced(kernel: Kernel | None, in_fp8: bool = False) -> Iterator[None]:
    with (
        mock.patch.object(persistent, "choose", return_value=None),
        mock.patch.object(many_rows, "choose", return_value=None),
        mock.patch.object(few_rows, "choose", return_value=kernel),
        mock.patch.object(fp8_matmul, "_FEW_ROWS", 0 if in_fp8 else math.inf),
    ):
        backends.plans.clear()
        yield
    backends.plans.clear()


def sweep(names: Sequence[str], shape: Shape, inputs: dict[int, Tensor]) -> bool:
    all_right = True
    for name in names:
        case = Case(format := format_of(name, shape[1]), shape)
        kernels = {
            rows: {label_of(k): k for k in alternatives(rows, shape, format)} for rows in inputs
        }
        precompile(kernel for each in kernels.values() for kernel in each.values())
        for rows, x in inputs.items():
            ways = {label: forced(kernel) for label, kernel in kernels[rows].items()}
            ways |= {"FP8 tensor cores": forced(None, in_fp8=True)} if name == W8A8 else {}
            results = []
            for label, way in ways.items():
                with way:
                    results.append((time_of(case.layers, x), label, case.error(x) <= TOLERANCE))
            print(f"\n{name}, {rows} rows, in microseconds; the usual tiles are {next(iter(ways))}")
            for time, label, is_right in sorted(results):
                print(f"{time:8.1f}  {label}{'' if is_right else '  WRONG'}", flush=True)
                all_right &= is_right
    return all_right


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS)
    parser.add_argument("--shape", nargs=2, type=int, default=SHAPE, metavar=("OUT", "IN"))
    parser.add_argument("--sweep", action="store_true")
    given = parser.parse_args()
    if given.shape[0] % TILE or given.shape[1] % 256:
        parser.error(f"OUT must be a multiple of {TILE}, and IN of 256")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    print(torch.cuda.get_device_name(), "{} x {}".format(*given.shape))
    case = given.names, tuple(given.shape), inputs_for(given.rows, given.shape[1])
    if given.sweep:
        sys.exit(0 if sweep(*case) else "some results are wrong")
    print(report.markdown(tables.from_rows([*compare(*case)])))


if __name__ == "__main__":
    main()
