"""A model's own code around small random weights, in float32 on the CPU.

With its real weights, a model's rounding errors would hide a small term that it adds. The surrogate
shows one down to 1e-4, takes next to no memory, and is the same whatever the model's device.
"""

import copy
import functools
import re
from typing import Any

import torch
from torch import Tensor, nn

from kbit.fused.structure import Block, Decoder

WINDOW = 3  # a sliding window's length there
_RANK = 16
_SIZE = 4.0  # of a layer's outputs: enough for a cap or a clamp to show
_WORDS = 32


@functools.lru_cache(64)
def noise(seed: int, *shape: int) -> Tensor:
    with torch.inference_mode(False):
        generator = torch.Generator().manual_seed(seed)
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)


class LowRank(nn.Module):
    def __init__(self, width: int, height: int, seed: int) -> None:
        super().__init__()
        self.down, self.up = noise(seed, _RANK, width), noise(~seed, height, _RANK)
        self.factor: float = _SIZE / (_RANK * width) ** 0.5

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.down.T @ self.up.T * self.factor


class _Embedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = noise(0, _WORDS, width)

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight[ids]


def _unchanged(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return hidden_states


def surrogate(model: nn.Module, decoder: Decoder, blocks: list[Block], width: int) -> Any:
    """Blocks other than these pass their input on, and parts outside the decoder are hollow."""
    twins: dict[Any, Any] = {decoder.body.embed_tokens: _Embedding(width)}
    if decoder.head is not None:
        twins[decoder.head] = LowRank(width, _WORDS, 0)
    for block in blocks:
        for seed, linear in enumerate((each for group in block.linears for each in group), 1):
            twins[linear] = LowRank(linear.in_features, linear.out_features, seed)
    path = decoder.name.split(".")
    whole = {model.get_submodule(".".join(path[:depth])) for depth in range(len(path))}
    others = set(decoder.body.layers) - {block.layer for block in blocks}
    whole |= set(decoder.body.modules()) - others
    configs: dict[int, Any] = {}

    def twin_of(module: Any, seed: int) -> Any:
        if module is None or module in twins:
            return twins.get(module)
        twin = object.__new__(type(module))
        vars(twin).update(vars(module))
        nn.Module.__init__(twin)  # without tensors, children and hooks
        twin.training = False
        for name in "forward", "_compiled_call_impl":
            vars(twin).pop(name, None)
        if hasattr(config := vars(module).get("config"), "_attn_implementation"):
            twin.config = _for_probe(copy.deepcopy(config, configs))
        if module not in whole:
            twin.forward = _unchanged
            return twin
        for name, held in module._parameters.items():
            random = None if held is None else nn.Parameter(noise(seed, *held.shape), False)
            twin._parameters[name] = random
        twin._buffers = {
            n: b if b is None else b.to("cpu", copy=True) for n, b in module._buffers.items()
        }
        twin._modules = {n: twin_of(m, i) for i, (n, m) in enumerate(module._modules.items())}
        return twin

    return twin_of(model, 0)


def _for_probe(config: Any) -> Any:
    # These need a GPU. Any other stays, since it may differ: some "sdpa" leave out a soft cap.
    if re.search(r"flash.att(entio)?n|^flex_attention$", config._attn_implementation or ""):
        config._attn_implementation_internal = "eager"
    if getattr(config, "sliding_window", None):
        config.sliding_window = WINDOW
    return config
