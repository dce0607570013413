"""Helpers for the tests that run in several processes."""

import torch
import torch.distributed as dist
from support import assert_equal
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils._pytree import tree_map_only

FULL = StateDictOptions(full_state_dict=True)


def spread(tensor, mesh, placements=None):
    return distribute_tensor(tensor, mesh, placements or [Shard(0)], src_data_rank=None)


def whole(tree):
    gathered = tree_map_only(DTensor, DTensor.full_tensor, tree)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), gathered)


def shard(model, mesh, dtype=None, **options):
    """Each child with parameters gets a group of its own."""
    policy = MixedPrecisionPolicy(dtype, torch.float32)
    for module in [*(child for child in model if [*child.parameters()]), model]:
        fully_shard(module, mesh=mesh, mp_policy=policy, **options)
    return model


def batch(step, device, width=96):
    """Twelve rows, which one to four ranks share evenly. Later ones are larger."""
    rows = torch.randn(12, width, generator=torch.Generator().manual_seed(step))
    return (rows * torch.linspace(0.5, 2, 12)[:, None]).to(device)


def own_rows(rows):
    return rows.chunk(dist.get_world_size())[dist.get_rank()]


def train(model, optimizer, steps, device, rows=own_rows):
    for step in range(steps) if isinstance(steps, int) else steps:
        (model(rows(batch(step, device))).float() - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def trainable(model):
    return [param for param in model.parameters() if param.requires_grad]


def assert_ranks_agree(tree):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, tree_map_only(torch.Tensor, torch.Tensor.cpu, tree))
    assert_equal(everyone[-1], everyone[0])


def held_bytes(tensors):
    """Of this rank's memory behind them, padding included."""
    storages = {}
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor):
            shard = tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor
            storage = getattr(shard, "_bits", shard).untyped_storage()
            storages[storage.data_ptr()] = storage.nbytes()
    return sum(storages.values())


class Adapted(nn.Module):
    """LoRA around a frozen layer."""

    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Linear(base.in_features, 5, bias=False)
        self.up = nn.Linear(5, base.out_features, bias=False)

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x))).tanh()
