"""Small models with every kind of layer that trains."""

import torch
from torch import nn

PRESETS = ["binary", "ternary", *(f"int{bits}" for bits in range(2, 9)), "nf4"]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 24, padding_idx=0)
        self.conv1 = nn.Conv1d(6, 4, 3, padding=1, padding_mode="circular")
        self.conv2 = nn.Conv2d(4, 6, 3, padding="same", groups=2, bias=False)
        self.conv3 = nn.Conv3d(2, 3, (1, 2, 3), stride=(1, 2, 1))
        self.head = nn.Sequential(nn.Linear(72, 64), nn.ReLU(), nn.Linear(64, 5))

    def forward(self, tokens):
        x = self.conv2(self.conv1(self.embed(tokens)).relu().unflatten(2, (4, 6)))
        return self.head(self.conv3(x.unflatten(1, (2, 3))).flatten(1))


def tokens(count=8, device="cpu"):
    return torch.randint(20, (count, 6), device=device)


def mlp(device="cpu"):
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 4)).to(device)


def train(model, x, steps=3, penalty=lambda: 0, lr=1e-2):
    """Fit random targets, and return the losses."""
    optimizer, losses, target = torch.optim.Adam(model.parameters(), lr), [], None
    for _ in range(steps):
        y = model(x).float()
        target = torch.randn_like(y) if target is None else target
        loss = (y - target).square().mean()
        optimizer.zero_grad()
        (loss + penalty()).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
