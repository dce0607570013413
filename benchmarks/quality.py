"""Quality against size, across formats and methods, as a table and a picture.

    python benchmarks/quality.py TEXT [--model NAME] [--plot FILE] [--gptq FORMAT ...]

It needs transformers, bitsandbytes and matplotlib. Each gptq run takes minutes on a CPU.
"""

import argparse
import copy
from collections import defaultdict
from pathlib import Path

import bitsandbytes.functional as peer
import torch
import transformers
from matplotlib.figure import Figure
from torch import nn

import kbit
from kbit import Format
from kbit.ptq import evaluation
from kbit.ptq.data import calibration_batches
from kbit.ptq.plan import make_plan
from kbit.ptq.recipe import make_recipe
from kbit.ptq.text import read_text
from kbit.tree import layers

FORMATS = {
    "nf3 nested": Format("nf3", nested=True),
    "nf3": Format("nf3"),
    "nf4 nested": Format("nf4", nested=True),
    "mxfp4": Format("mxfp4"),
    "nvfp4": Format("nvfp4"),
    "fp4": Format("fp4"),
    "nf4": Format("nf4"),
    "int8": Format("int8"),
}
MIXED = 3.5, 4.5


def by_bitsandbytes(model: nn.Module, format: Format) -> None:
    """Its own rounding, decoded into the float layers."""
    for name in make_plan(model, make_recipe(None, None, None, "rtn", None, None, ())).sharers:
        weight = layers.weight_of(model, name).data
        options = {"quant_type": format.name, "compress_statistics": format.nested}
        weight.copy_(peer.dequantize_4bit(*peer.quantize_4bit(weight.contiguous(), **options)))


def plot(points: dict[str, list[tuple[float, float, str]]], file: Path) -> None:
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for (series, marks), style in zip(points.items(), ".o^sx", strict=False):
        axes.plot(*zip(*(mark[:2] for mark in marks), strict=True), style, label=series)
        for bits, kl, name in marks if series != "bitsandbytes" else ():
            left = bits < 4.4 or name == "int8"
            place = {"xytext": (-5 if left else 5, 0), "ha": "right" if left else "left"}
            axes.annotate(
                name, (bits, kl), textcoords="offset points", size=7, va="center", **place
            )
    axes.set(xlabel="bits per weight", ylabel="KL from the float model, nats", yscale="log")
    axes.set_xlim(left=2.3)
    axes.legend()
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--gptq", nargs="*", choices=FORMATS, default=["nf4"])
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    read = transformers.AutoModelForCausalLM.from_pretrained
    original = read(options.model, dtype=torch.float32).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    windows = evaluation.make_windows(tokenizer, read_text(options.text), None)
    with torch.no_grad():
        data = calibration_batches(original, None, device)
        exact = [evaluation.log_probabilities(original, window) for window in windows]

    runs = [(m, n, {"format": FORMATS[n], "method": m}) for m in ("rtn", "search") for n in FORMATS]
    runs += [("gptq", n, {"format": FORMATS[n], "method": "gptq"}) for n in options.gptq]
    runs += [("mixed, by search", str(bits), {"bits": bits}) for bits in MIXED]
    runs += [("bitsandbytes", name, None) for name in ("nf4", "nf4 nested", "fp4")]
    points = defaultdict(list)
    for series, name, how in runs:
        model = copy.deepcopy(original)
        if how is None:
            by_bitsandbytes(model, FORMATS[name])
            bits = next(bits for bits, _, same in points["rtn"] if same == name)
        else:
            calibration = None if series in ("rtn", "search") else data
            bits = kbit.quantize(model, **how, calibration=calibration).bits_per_weight
        with torch.no_grad():
            found = (evaluation.log_probabilities(model, window) for window in windows)
            kl = float(sum(map(evaluation.divergence, exact, found))) / sum(map(len, exact))
        points[series].append((bits, kl, name))
        print(f"{series:17} {name:11} {bits:5.2f} bits  KL {kl:.4f}", flush=True)
    if options.plot:
        plot(points, options.plot)


if __name__ == "__main__":
    main()
