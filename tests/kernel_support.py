"""What the tests of several backends share."""

import dataclasses

import torch

import kbit


def random_weight(format, *shape):
    """With every code, of which a method would leave some out."""
    values = (torch.randn(shape) + 0.3) * (torch.rand(*shape[:-1], 1) + 0.2)
    with kbit.use_backend("reference"):
        weight = kbit.quantize_tensor(values, format)
    columns = None if weight.columns is None else torch.randperm(shape[-1], dtype=torch.int32)
    return dataclasses.replace(weight, codes=weight.codes.random_(256), columns=columns)


def shifted(tensor):
    """A copy that starts one item after an aligned address."""
    return torch.cat([tensor.new_zeros(1), tensor.view(-1)])[1:].view(tensor.shape)
