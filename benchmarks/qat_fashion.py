"""Train a small residual network on Fashion-MNIST in few bits, with kbit and with Brevitas.

    python benchmarks/qat_fashion.py [--data FOLDER] [--libraries NAME ...] [--runs NAME ...]

The data are by Xiao, Rasul and Vollgraf of Zalando Research, and Debian packages them as
dataset-fashion-mnist. Both libraries get the same start, batches, optimizer and schedule. The first
and last layer have 8-bit weights and inputs. kbit also folds BatchNorm and rounds the residual sums
to 8 bits, which Brevitas leaves in float here.
"""

import argparse
import gzip
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import kbit

RUNS = {"W4A4": (4, 4), "W2A2": (2, 2), "W1A4": (1, 4)}
BATCH, LEARNING_RATE = 128, 1e-2
Data = tuple[Tensor, Tensor]


def load(folder: Path, part: str) -> Data:
    def read(name: str, header: int) -> Tensor:
        data = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(data, np.uint8, offset=header))

    return read("images-idx3", 16).view(-1, 1, 28, 28) / 255, read("labels-idx1", 8).long()


def normed(inputs: int, outputs: int, size: int, stride: int) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first, self.second = normed(inputs, outputs, 3, stride), normed(outputs, outputs, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else normed(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


def network() -> nn.Sequential:
    blocks = Block(16, 16, 1), Block(16, 32, 2), Block(32, 64, 2)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(normed(1, 16, 3, 2), nn.ReLU(), *blocks, *head)


def with_kbit(model: nn.Module, weights: int, inputs: int, example: Tensor) -> None:
    """At this learning rate, a learned 8-bit scale drifts into clipping. Statistics do not."""
    wide = kbit.qat.Scheme("int8", scale="statistics")
    ends = {name: {"weights": wide, "activations": wide} for name in ("0", "7")}
    format = "binary" if weights == 1 else f"int{weights}"
    kbit.qat.prepare(model, format, f"int{inputs}", overrides=ends, example=example)


def with_brevitas(model: nn.Module, weights: int, inputs: int, example: Tensor) -> None:
    """With all levels in use. At 2 bits that beat both its narrow range and a learned scale."""
    from brevitas import nn as qnn
    from brevitas import quant

    for name, old in list(model.named_modules()):
        if not isinstance(old, nn.Conv2d | nn.Linear):
            continue
        bits, input_bits = (8, 8) if name in ("0.0", "7") else (weights, inputs)
        options = {"input_quant": quant.Uint8ActPerTensorFloat, "input_bit_width": input_bits}
        options["input_collect_stats_steps"] = 100
        if bits == 1:
            options["weight_quant"] = quant.SignedBinaryWeightPerTensorConst
        else:
            options |= {"weight_quant": quant.Int8WeightPerChannelFloat, "weight_bit_width": bits}
            options["weight_narrow_range"] = False
        if isinstance(old, nn.Linear):
            new = qnn.QuantLinear(old.in_features, old.out_features, **options)
        else:
            sizes = old.in_channels, old.out_channels, old.kernel_size, old.stride, old.padding
            new = qnn.QuantConv2d(*sizes, bias=False, **options)
        for key, parameter in old.named_parameters():
            new.get_parameter(key).data.copy_(parameter)
        model.set_submodule(name, new)


LIBRARIES = {"kbit": with_kbit, "brevitas": with_brevitas, "float": lambda *_: None}


def train(model: nn.Module, data: Data, epochs: int, seed: int) -> None:
    (images, labels), order = data, torch.Generator().manual_seed(seed)
    orders = (torch.randperm(len(images), generator=order) for _ in range(epochs))
    batches = [batch for each in orders for batch in each.split(BATCH)]
    optimizer = torch.optim.Adam(model.to(memory_format=torch.channels_last).parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, len(batches))
    for batch in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    model.eval()


@torch.no_grad()
def predict(model: nn.Module, images: Tensor) -> Tensor:
    return torch.cat([model(batch).argmax(1) for batch in images.split(250)])


def predict_exported(model: nn.Module, images: Tensor) -> Tensor:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.x64quantprecision", "1")
    with tempfile.TemporaryDirectory() as folder:
        kbit.export_onnx(model, images[:2], path := Path(folder, "model.onnx"), input_names=["x"])
        session = onnxruntime.InferenceSession(path, options)
    return predict(lambda x: torch.tensor(session.run(None, {"x": x.numpy()})[0]), images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=["kbit", "brevitas"])
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(1)
    seen, (images, labels) = load(options.data, "train"), load(options.data, "t10k")

    for library, run in ((library, run) for library in options.libraries for run in options.runs):
        results = []
        for seed in range(options.seeds):
            torch.manual_seed(seed)
            LIBRARIES[library](model := network(), *RUNS[run], images[:2])
            start = time.process_time()
            train(model, seen, options.epochs, seed)
            seconds, found = time.process_time() - start, {"trained": predict(model, images)}
            if library == "kbit":
                kbit.qat.freeze(model)
                found |= {"frozen": predict(model, images), "ONNX": predict_exported(model, images)}
            results.append({k: (v == labels).float().mean().item() * 100 for k, v in found.items()})
            scores = ", ".join(f"{k} {v:.2f}%" for k, v in results[-1].items())
            print(f"{library} {run}, seed {seed}: {scores}; {seconds:.0f} s", flush=True)
        means = (f"{k} {statistics.mean(each[k] for each in results):.2f}%" for k in results[0])
        print(f"{library} {run}, mean: {', '.join(means)}", flush=True)


if __name__ == "__main__":
    main()
