"""The tables of docs/performance.md and the README, from what measure.py saved.

A function that returns a `Table` gives its heading and then its rows.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"
LARGE, SQUARE = [14336, 4096], [4096, 4096]
BNB = "bitsandbytes"
METHODS = "rtn", "search", "gptq", "distill"

Table = Iterator[list[Any]]
Timing = dict[str, Any]


def file(device: str, part: str) -> Path:
    return RESULTS / f"{device}-{part}.json"


def load(device: str, part: str) -> Any:
    return json.loads(file(device, part).read_text())["figures"]


def cases(timings: list[Timing]) -> dict[tuple[str, int], Timing]:
    """By shape and rows, in the order in which the shapes first came."""
    shapes = [timing["shape"] for timing in timings]
    ordered = sorted(timings, key=lambda timing: (shapes.index(timing["shape"]), timing["rows"]))
    return {(_shape(timing), timing["rows"]): timing for timing in ordered}


def times(timing: Timing, eager: bool = False) -> dict[str, float]:
    return timing["eager_us"] if eager or not timing["device_us"] else timing["device_us"]


def _shape(timing: Timing) -> str:
    return " x ".join(map(str, timing["shape"]))


def _speed(timing: Timing | None, name: str = "kbit", eager: bool = False) -> str:
    found = times(timing, eager) if timing else {}
    return f"{found['dense'] / found[name]:.2f}" if name in found else ""


def _dense(timing: Timing, unit: float = 1, eager: bool = False) -> str:
    return _three_digits(times(timing, eager)["dense"] / unit)


def _three_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _of_floor(timing: Timing, bits: float, ceilings: dict[str, float]) -> str:
    values = timing["shape"][0] * timing["shape"][1]
    moving = values * bits / 8 / ceilings["bytes"]
    multiplying = 2 * values * timing["rows"] / ceilings["operations"]
    return f"{max(moving, multiplying) / times(timing)['kbit']:.0%}"


def from_rows(rows: list[dict[str, Any]]) -> Table:
    """For a part that gives its table's rows."""
    yield [*rows[0]]
    for row in rows:
        yield [cell if isinstance(cell, str) else _three_digits(cell) for cell in row.values()]


def machines() -> Table:
    yield ["", "Hardware", "PyTorch", "Copy, GB/s", "Best dense matmul, TFLOP/s"]
    for label, device in ("GPU, bfloat16", "cuda"), ("CPU, float32", "cpu"):
        saved = json.loads(file(device, "layers").read_text())
        found = saved["figures"]["ceilings"]
        rates = f"{found['bytes'] / 1e3:.0f}", f"{found['operations'] / 1e6:.3g}"
        yield [label, saved["device"], saved["torch"], *rates]


def gpu_layers() -> Table:
    found = load("cuda", "layers")
    nested, int8 = cases(found["nested"]), cases(found["int8"])
    ours = "NF4", "Its share of the floor", "NF4, nested", "int8"
    yield ["Weight", "Rows", "Dense, µs", *ours, f"{BNB} NF4", "PyTorch int4"]
    for case, timing in cases(found["nf4"]).items():
        nf4 = _speed(timing), _of_floor(timing, 4.5, found["ceilings"])
        peers = _speed(timing, BNB), _speed(timing, "torch int4")
        yield [*case, _dense(timing), *nf4, _speed(nested[case]), _speed(int8[case]), *peers]


def humming() -> Table:
    timings = load("cuda", "humming")
    yield ["Rows", *(timing["rows"] for timing in timings)]
    for label, name in ("kbit NF4", "kbit"), ("Humming int4", "Humming"):
        yield [label, *(_speed(timing, name) for timing in timings)]


def gemlite() -> Table:
    timings = load("cuda", "gemlite")
    yield ["Rows", *(timing["rows"] for timing in timings)]
    yield ["GemLite int4", *(_speed(timing, "GemLite") for timing in timings)]


def narrow_layers() -> Table:
    found = load("cuda", "narrow_layers")
    yield ["Rows", *(f"`{name}`" for name in found)]
    for timings in zip(*found.values(), strict=True):
        yield [timings[0]["rows"], *map(_speed, timings)]


def eager_layers() -> Table:
    found = load("cuda", "layers")
    int8 = cases(found["int8"])
    yield ["Weight", "Rows", "Dense, µs", "NF4", f"{BNB} NF4", "int8", f"{BNB} int8"]
    for case, timing in cases(found["nf4"]).items():
        if timing["shape"] in (LARGE, SQUARE) and case[1] in (1, 64, 1024, 4096):
            speeds = (_speed(t, name, True) for t in (timing, int8[case]) for name in ("kbit", BNB))
            yield [*case, _dense(timing, eager=True), *speeds]


def _other_layers(device: str) -> Table:
    found = load(device, "other_layers")
    yield ["Weight", "Rows", "Dense, µs", "NF4", f"{BNB} NF4", "int8"]
    for nf4, int8 in zip(found["nf4"], found["int8"], strict=True):
        yield [_shape(nf4), nf4["rows"], _dense(nf4), _speed(nf4), _speed(nf4, BNB), _speed(int8)]


def other_gpu_layers() -> Table:
    return _other_layers("cuda")


def other_cpu_layers() -> Table:
    return _other_layers("cpu")


def cpu_layers() -> Table:
    found = load("cpu", "layers")
    nf4, int8, rounded = found["nf4"], found["int8"], found["int8 activations"]
    yield ["Rows", *(timing["rows"] for timing in nf4)]
    yield ["Dense, ms", *(_dense(timing, 1e3) for timing in nf4)]
    yield ["NF4", *map(_speed, nf4)]
    yield ["Its share of the floor", *(_of_floor(t, 4.5, found["ceilings"]) for t in nf4)]
    for label, timings, name in (
        (f"{BNB} NF4", nf4, BNB),
        ("PyTorch int4", nf4, "torch int4"),
        ("ONNX Runtime int4", nf4, "ONNX Runtime"),
        ("NF4 with int8 activations", rounded, "kbit"),
        ("ONNX Runtime int4 with int8 activations", rounded, "ONNX Runtime"),
        ("int8", int8, "kbit"),
        (f"{BNB} int8", int8, BNB),
        ("NF4 in bfloat16, against dense bfloat16", found["bfloat16"], "kbit"),
        (f"{BNB} likewise", found["bfloat16"], BNB),
    ):
        yield [label, *(_speed(timing, name) for timing in timings)]


def instruction_sets() -> Table:
    found = load("cpu", "instruction_sets")
    yield ["", *found]

    def row(label: str, part: str, cell: Callable[[Timing], str]) -> list[str]:
        return [label, *(" / ".join(map(cell, each[part])) for each in found.values())]

    def against_onednn(timing: Timing) -> str:
        return f"{times(timing)['oneDNN'] / times(timing)['kbit']:.2f}"

    yield row("Dense, ms", "nf4", lambda timing: _dense(timing, 1e3))
    for label, part in ("NF4", "nf4"), ("LLM.int8", "int8"):
        yield row(label, part, _speed)
        yield row(f"{label}, against oneDNN", part, against_onednn)
    yield row("AdamW8bit, against fused AdamW", "optimizer", _speed)


def codec() -> Table:
    gpu, cpu = load("cuda", "codec"), load("cpu", "codec")
    yield ["", "GPU: kbit", BNB, "CPU: kbit", BNB]
    for index, operation in enumerate(("Quantize", "Dequantize")):
        for name in gpu:
            shares = (f"{gpu[name][index]['share_of_copy'][who]:.2f}" for who in ("kbit", BNB))
            spans = (f"{cpu[name][index]['eager_us'][who] / 1e3:.1f}" for who in ("kbit", BNB))
            yield [f"{operation}, {name}", *shares, *spans]


def training() -> Table:
    (timing,) = load("cuda", "training")
    names = "kbit SwitchBack", "kbit Linear8bitLt", f"{BNB} Linear8bitLt"
    yield ["Dense, ms", "`SwitchBackLinear`", "`Linear8bitLt`", f"{BNB} `Linear8bitLt`"]
    yield [_dense(timing, 1e3), *(_speed(timing, name) for name in names)]


def optimizers() -> Table:
    torchao = cases(load("cuda", "torchao"))
    yield ["", "Tensors", "Fused, ms", "kbit", BNB, "torchao"]
    for label, device in ("GPU", "cuda"), ("CPU", "cpu"):
        for case, timing in cases(load(device, "optimizers")).items():
            peers = _speed(timing, BNB), _speed(torchao[case], "torchao") if label == "GPU" else ""
            yield [label, f"{case[1]} of {case[0]}", _dense(timing, 1e3), _speed(timing), *peers]


def qat() -> Table:
    yield ["", "Widths", "Rows", "Float, ms", "kbit", "Brevitas"]
    for label, device in ("GPU", "cuda"), ("CPU", "cpu"):
        for timing in load(device, "qat"):
            case = "-".join(map(str, timing["shape"])), timing["rows"], _dense(timing, 1e3)
            yield [label, *case, _speed(timing), _speed(timing, "Brevitas")]


def generation() -> Table:
    names = "dense", "kbit NF4", "kbit int8", f"{BNB} NF4", f"{BNB} int8"
    yield ["Tokens per second", "bf16", "NF4", "int8", *names[3:]]
    for label, part in (
        ("Eager `generate`", "eager"),
        ("`generate` with a static cache, which compiles", "compiled"),
        ("A step with a static cache, as a CUDA graph", "replayed"),
        ("That step compiled, as a CUDA graph", "compiled_step"),
    ):
        found = load("cuda", part)
        yield [label, *(f"{found[name]:.1f}" if name in found else "" for name in names)]


def qlora() -> Table:
    yield ["QLoRA step", "Time, ms", "Peak memory, MiB"]
    for name, found in load("cuda", "qlora").items():
        yield [name, f"{found['us'] / 1e3:.0f}", f"{found['bytes'] / 2**20:.1f}"]


def first_calls() -> Table:
    found = load("cuda", "first_calls")
    yield ["With empty caches, s", "In the next process, s"]
    yield [f"{found['empty']:.1f}", f"{found['cached']:.1f}"]


def growth() -> Table:
    found = load("cuda", "growth")
    yield ["Growth of", *found]
    for kind in "time", "memory":
        yield [kind.title(), *(f"{costs[kind]:.1f}" for costs in found.values())]


def headline() -> Table:
    def row(label: str, timing: Timing, eager: bool = False) -> list[str]:
        return [label, _speed(timing, "kbit", eager), _speed(timing, BNB, eager)]

    gpu, cpu, large = load("cuda", "layers"), load("cpu", "layers"), "14336 x 4096"
    nf4, int8 = cases(gpu["nf4"]), cases(gpu["int8"])
    yield ["Hardware", "Work", "kbit", BNB]
    yield ["H100, against bf16", *row(f"NF4 layer, {large}, 1 row", nf4[large, 1])]
    for rows in 8, 64, 256:
        yield ["", *row(f"{rows} rows", nf4[large, rows])]
    yield ["", *row("int8 layer with outliers, 4096 rows, eager", int8[large, 4096], True)]
    step = load("cuda", "optimizers")[0]
    yield ["", *row("AdamW8bit on 268M weights, against fused AdamW", step)]
    yield ["Two CPU cores, against fp32", *row("NF4 layer, 4096 x 4096, 1 row", cpu["nf4"][0])]
    yield ["", *row("8 rows", cpu["nf4"][1])]


def quality_results() -> list[dict[str, Any]]:
    return json.loads((RESULTS / "quality.json").read_text())


def quality() -> Table:
    """The points that were measured on all texts."""
    yield [
        "Model and format",
        "Maker",
        "Bits per weight",
        "Prose",
        "Code",
        "German",
        "Core-minutes",
    ]
    whole = [each for each in quality_results() if "German" in each]
    for each in sorted(whole, key=lambda each: (each["model"], each["format"], -each["prose"])):
        maker = f"kbit `{each['maker']}`" if each["maker"] in METHODS else each["maker"]
        divergences = [f"{each[text]:.4f}" for text in ("prose", "code", "German")]
        name, minutes = each["model"].rpartition("/")[2], f"{each['core_seconds'] / 60:.1f}"
        yield [f"{name}, `{each['format']}`", maker, f"{each['bits']:.2f}", *divergences, minutes]
