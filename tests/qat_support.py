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


class Residual(nn.Module):
    """As torchvision writes it: one ReLU for all uses, and work in place."""

    def __init__(self, inputs, outputs, stride=1):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        self.conv2, self.relu = nn.Conv2d(outputs, outputs, 3, 1, 1), nn.ReLU(inplace=True)
        shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else None

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += x if self.downsample is None else self.downsample(x)
        return self.relu(y)


class Branches(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.left = nn.Conv2d(width, 8, 1)
        self.right = nn.Sequential(
            nn.ZeroPad2d((0, 2, 1, 1)),
            nn.Conv2d(width, width, 3, groups=width),
            nn.BatchNorm2d(width),
            nn.Hardtanh(0, 0.6),
        )

    def forward(self, x):
        return torch.cat([self.left(x), self.right(x)], 1)


class Network(nn.Module):
    """Sums, a concatenation and pooling. Its BatchNorm has factors of either sign, and of zero."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        self.blocks = nn.Sequential(Residual(8, 8), Residual(8, 16, 2), Branches(16))
        self.pool, self.head = nn.AdaptiveAvgPool2d(1), nn.Linear(24, 5)
        for norm in (m for m in self.modules() if isinstance(m, nn.BatchNorm2d)):
            nn.init.uniform_(norm.weight, 0.5, 1.5), nn.init.normal_(norm.bias, std=0.3)
            norm.weight.data[:3] *= torch.tensor([-1, 0, 1e-9])

    def forward(self, x):
        x = nn.functional.max_pool2d(self.norm(self.stem(x)), 2).relu()
        return self.head(self.pool(self.blocks(x)).flatten(1))


def images(count=8):
    return torch.randn(count, 3, 12, 12)


class Sequences(nn.Module):
    """With the layers that `all_layers` adds."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 4, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(8, 8, batch_first=True)
        layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)
        self.up = nn.ConvTranspose1d(8, 6, 3, 2, groups=2, bias=False)
        self.norm = nn.BatchNorm1d(6)

    def forward(self, x):
        y = self.encoder(self.gru(self.lstm(x)[0])[0])
        return self.norm(self.up(y.mT, output_size=[2 * x.shape[1] + 2]))
