"""Train a small byte-level transformer in float, with SwitchBack and with AdamW8bit.

    python examples/train_in_8_bits.py [--text FILE] [--steps N] [--seeds N] [--plot FILE]

The runs of a seed have the same initial weights and batches. The default text is the Python
language reference that ships with the interpreter. The plot needs matplotlib.
"""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import kbit

WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 128, 4, 2, 64, 16
Linear = Callable[[int, int], nn.Module]


class Block(nn.Module):
    def __init__(self, linear: Linear) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), linear(WIDTH, 3 * WIDTH))
        self.out = linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), linear(WIDTH, 4 * WIDTH), nn.GELU(), linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, linear: Linear) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block(linear) for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each byte from those before it."""
        logits = self.head(self.blocks(self.tokens(windows[:, :-1]) + self.places.weight))
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def train(
    linear: Linear, adamw: type[torch.optim.Optimizer], data: Tensor, steps: int, seed: int
) -> dict[int, float]:
    """The loss on the held-out last tenth of the text, by step."""
    torch.manual_seed(seed)
    model, split = Transformer(linear).to(data.device), len(data) * 9 // 10
    seen = data[:split].unfold(0, CONTEXT + 1, 1)
    held_out = data[split:].unfold(0, CONTEXT + 1, CONTEXT)[:128]
    optimizer = adamw(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    losses = {}
    for step in range(1, steps + 1):
        model(seen[torch.randint(len(seen), (BATCH,))]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 50 == 0 or step == steps:
            with torch.no_grad():
                losses[step] = model(held_out).item()
    return losses


def plot(curves: dict[str, dict[int, float]], file: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(6, 3.2), layout="constrained")
    for (name, losses), style in zip(curves.items(), ("-", "--", ":"), strict=True):
        axes.plot(list(losses), list(losses.values()), style, label=name)
    axes.set(xlabel="step", ylabel="held-out loss, nats per byte")
    axes.legend()
    figure.savefig(file, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=1, help="runs to average")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    text = options.text.read_bytes() if options.text else "".join(topics.values()).encode()
    if len(text) < 20 * CONTEXT:
        parser.error(f"the text needs at least {20 * CONTEXT} bytes")
    data = torch.tensor(list(text), device="cuda" if torch.cuda.is_available() else "cpu")

    runs = {
        "float32": (nn.Linear, torch.optim.AdamW),
        "SwitchBack": (kbit.nn.SwitchBackLinear, torch.optim.AdamW),
        "AdamW8bit": (nn.Linear, kbit.optim.AdamW8bit),
    }
    curves = {}
    for name, parts in runs.items():
        each = [train(*parts, data, options.steps, seed) for seed in range(options.seeds)]
        curves[name] = {step: statistics.mean(run[step] for run in each) for step in each[0]}
        ends = ", ".join(f"{run[options.steps]:.3f}" for run in each)
        print(f"{name}: {curves[name][options.steps]:.4f}", f"({ends})" * (options.seeds > 1))
    if options.plot:
        plot(curves, options.plot)


if __name__ == "__main__":
    main()
