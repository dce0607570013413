"""Take the speed figures of docs/performance.md, on the GPU if there is one and else on the CPU.

    python benchmarks/measure.py [PART ...]

Each part is saved in benchmarks/results, from which report.py then rewrites the page. All parts
need bitsandbytes; some also Brevitas, GemLite, torchao, ONNX Runtime, transformers or peft.
On a CPU, `generate` includes llama.cpp if its `llama-bench` is on the PATH.
"""

import argparse
import dataclasses
import functools
import importlib
import json
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import peers
import report
import tables
import torch
from torch import nn

import kbit
from kbit import Format
from kbit.bench import contestants, suite
from kbit.bench.onnx_runtime import matmul_4bit
from kbit.bench.timing import Calls, eager_us
from kbit.cli.doctor import device_name

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
NF4, NESTED, INT8 = Format("nf4"), Format("nf4", nested=True), Format("int8")
LARGE, SQUARE = (14336, 4096), (4096, 4096)
SHAPES = [LARGE, LARGE[::-1], SQUARE] if ON_GPU else [SQUARE]
ROWS, MANY_ROWS = [1, 8, 16, 32, 64, 256] if ON_GPU else [1, 8, 256], [1024, 4096]
OTHER_SHAPES = [(1536, 576), (8192, 2048), (8192, 8192), (8192 if ON_GPU else 1024, 28672)]


def plain(timings: Iterable[Any]) -> list[dict[str, Any]]:
    return [dataclasses.asdict(timing) for timing in timings]


def layers(
    format: Format,
    shapes: Sequence[tuple[int, int]] = SHAPES,
    rows: Sequence[int] = ROWS,
    dtype: torch.dtype = DTYPE,
    only: Sequence[str] | None = None,
    **more: Callable[[torch.Tensor], contestants.Layer],
) -> list[dict[str, Any]]:
    """`only` names the peers to keep."""
    makers = contestants.layer_makers(format, DEVICE)
    if only is not None:
        makers = {name: makers[name] for name in (contestants.DENSE, "kbit", *only)}
    timings = (suite.time_layers(s, rows, format, dtype, DEVICE, makers | more) for s in shapes)
    return [timing for each in timings for timing in plain(each)]


def ceilings(dtype: torch.dtype, device: torch.device) -> dict[str, float]:
    """Per microsecond, the bytes that a copy reads and writes, and a dense matmul's operations."""
    side = 8192 if device.type == "cuda" else 2048
    large, square = (
        torch.randn(8 * side, side, dtype=dtype, device=device),
        torch.randn(side, side, dtype=dtype, device=device),
    )
    calls: dict[str, Calls] = {
        "copy": [functools.partial(torch.empty_like(large).copy_, large)],
        "matmul": [functools.partial(nn.functional.linear, square, square)],
    }
    if square.is_cpu and dtype == torch.float32 and torch.backends.mkldnn.is_available():
        # On AMD cores, oneDNN can be twice as fast as the BLAS that PyTorch uses by default.
        calls["oneDNN"] = [functools.partial(nn.functional.linear, *[square.to_mkldnn()] * 2)]
    times = eager_us(calls, device)
    copying = times.pop("copy")
    return {"bytes": 2 * large.nbytes / copying, "operations": 2 * side**3 / min(times.values())}


def main_layers() -> dict[str, Any]:
    found = {"ceilings": ceilings(DTYPE, DEVICE), "nf4": layers(NF4), "int8": layers(INT8)}
    if not ON_GPU:
        found["bfloat16"] = layers(NF4, dtype=torch.bfloat16, only=["bitsandbytes"])
        return found | {"int8 activations": int8_activations()}
    found["nf4"] += layers(NF4, rows=MANY_ROWS, only=["bitsandbytes"])  # int4 would take minutes
    found["int8"] += layers(INT8, rows=MANY_ROWS)
    return found | {"nested": layers(NESTED, rows=ROWS + MANY_ROWS, only=[])}


def int8_activations() -> list[dict[str, Any]]:
    peer = functools.partial(matmul_4bit, int8_activations=True)
    with kbit.int8_activations():
        return layers(NF4, only=[], **{"ONNX Runtime": peer})


def other_layers() -> dict[str, Any]:
    case = OTHER_SHAPES, [3, 24, 100], torch.float16 if ON_GPU else DTYPE, ["bitsandbytes"]
    return {format.name: layers(format, *case) for format in (NF4, INT8)}


def narrow_layers() -> dict[str, Any]:
    sizes = {"int4": 4096, "int3": 4096, "int2": 128, "ternary": 4096, "binary": 4096}
    formats = [*map(Format, sizes, sizes.values()), *map(Format, ("mxfp4", "nvfp4", "nf3", "fp8"))]
    return {format.name: layers(format, [LARGE], [1, 8, 64, 256], only=[]) for format in formats}


def codec() -> dict[str, Any]:
    formats = {"NF4": NF4, "NF4, nested": NESTED, "8-bit blocks": INT8}
    return {name: plain(suite.time_codec(each, DTYPE, DEVICE)) for name, each in formats.items()}


def optimizers(**more: contestants.OptimizerMaker) -> list[dict[str, Any]]:
    cases = [((8192, 8192), [4]) if ON_GPU else (SQUARE, [1]), ((16, 4096), [448])]
    makers = contestants.optimizers() | more
    return [t for case in cases for t in plain(suite.time_optimizers(*case, DTYPE, DEVICE, makers))]


def qat() -> list[dict[str, Any]]:
    cases = [((1024,) * 5, [256]), ((4096,) * 5, [4096])]
    threads = torch.get_num_threads()
    if not ON_GPU:
        cases = [((784, 256, 256, 10), [100])]
        torch.set_num_threads(1)
    found = [t for case in cases for t in plain(suite.time_qat(*case, torch.float32, DEVICE))]
    torch.set_num_threads(threads)
    return found


def from_module(module: str, name: str) -> Callable[[], Any]:
    """Only its parts need what it imports."""
    return lambda: getattr(importlib.import_module(module), name)()


PARTS: dict[str, Callable[[], Any]] = {
    "layers": main_layers,
    "other_layers": other_layers,
    "codec": codec,
    "optimizers": optimizers,
    "qat": qat,
    "generate": from_module("whole_models", "generate" if ON_GPU else "generate_on_cpu"),
    "experts": from_module("whole_models", "experts"),
    "fine_tuning": from_module("training", "fine_tuning"),
}
if ON_GPU:
    PARTS |= {
        "torchao": functools.partial(optimizers, torchao=peers.torchao_adamw),
        "narrow_layers": narrow_layers,
        "gemlite": lambda: layers(NF4, [LARGE], [1, 16, 64], only=[], GemLite=peers.gemlite_int4),
        "humming": lambda: layers(
            NF4, [LARGE], ROWS + MANY_ROWS, only=[], Humming=peers.humming_int4
        ),
        "generate_peers": from_module("whole_models", "generate_peers"),
        "training": lambda: plain(suite.time_training((16384, 4096), [16384], torch.half, DEVICE)),
        "formats": from_module("formats", "formats"),
        "older_gpus": from_module("older_gpus", "older_gpus"),
        **{name: from_module("whole_models", name) for name in ("generate_cases", "calibration")},
        **{name: from_module("costs", name) for name in ("first_calls", "growth")},
        **{name: from_module("llama", name) for name in ("eager", "replayed", "qlora")},
        **{name: from_module("llama", name) for name in ("compiled", "compiled_step")},
    }
else:
    PARTS["instruction_sets"] = from_module("instruction_sets", "each")


def save(part: str, figures: Any) -> None:
    result = {"device": device_name(DEVICE), "torch": torch.__version__, "figures": figures}
    exact = json.dumps(result, default=list)  # some parts are generators
    rounded = json.loads(exact, parse_float=lambda text: float(f"{float(text):.5g}"))
    tables.file(DEVICE.type, part).write_text(json.dumps(rounded) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parts = parser.parse_args().parts or [*PARTS]
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)} for this device")
    logging.disable(logging.WARNING)  # bitsandbytes would spend its time on one in each call
    for part in parts:
        print(part, flush=True)
        save(part, PARTS[part]())
        torch.cuda.empty_cache()
    report.main()


if __name__ == "__main__":
    main()
