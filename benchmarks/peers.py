"""Peers that tune or compile for too long to be part of `kbit bench`."""

import torch
from torch import Tensor, nn

from kbit.bench.contestants import Layer


def gemlite_int4(weight: Tensor) -> Layer:
    """Random codes in groups of 64."""
    import gemlite

    height, width = weight.shape
    dtype = gemlite.DType.BF16
    layer = gemlite.GemLiteLinear(4, 64, width, height, input_dtype=dtype, output_dtype=dtype)
    codes = torch.randint(16, weight.shape, dtype=torch.uint8, device=weight.device)
    scales = weight.new_empty(height * width // 64, 1).uniform_(0.01, 0.02)
    layer.pack(codes, scales, torch.full_like(scales, 8))
    return layer


def humming_int4(weight: Tensor) -> Layer:
    """vLLM's kernel, with groups of 64."""
    from humming.layer import HummingLayer

    (height, width), config = weight.shape, {"dtype": "int4", "group_size": 64}
    layer = HummingLayer(
        shape_n=height, shape_k=width, weight_config=config, torch_dtype=weight.dtype
    ).cuda()
    layer.load_from_unquantized(weight)
    layer.transform()
    return layer


def torchao_adamw(params: list[nn.Parameter]) -> torch.optim.Optimizer:
    from torchao.optim import AdamW8bit

    return AdamW8bit(params)
