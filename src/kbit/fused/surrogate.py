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

from kbit.fused.structure import CORRECTION, Block, Decoder
from kbit.tree import grouping
from kbit.tree.adapters import unwrapped

WINDOW = 3  # a sliding window's length there
_RANK = 16
_SIZE = 4.0  # of a layer's outputs: enough for a cap or a clamp to show
_WORDS = 32
_INNER = 8  # the width within an expert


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


def _matrices(seed: int, count: int, height: int, width: int, size: float) -> Tensor:
    """Outputs have about this `size`. They overlap in memory, each a few values further on."""
    values: Tensor = noise(seed, height * width + 17 * count) * (size / width**0.5)
    return values.as_strided((count, height, width), (17, width, 1))


def _mixture_tensors(block: Block, width: int) -> dict[nn.Module, dict[str, Tensor]]:
    """Logits and their correction are small, so that no expert is sure to be chosen."""
    router, holder = unwrapped(block.router), unwrapped(block.experts)
    count, tensors = len(router.weight), {}
    sizes = (2 * _INNER, width, _SIZE), (width, _INNER, 1.0)
    for seed, (name, own) in enumerate(zip(grouping.stack_names(holder), sizes, strict=True)):
        stack = _matrices(seed, count, *own)
        tensors[name] = stack.mT if grouping.is_transposed(holder) else stack
        if grouping.bias_of(holder, name) is not None:
            tensors[f"{name}_bias"] = noise(seed, count, own[0])
    logits = {"weight": noise(2, count, width) / width**0.5}
    if getattr(router, CORRECTION, None) is not None:
        logits[CORRECTION] = noise(3, count) / 10
    return {holder: tensors, router: logits}


def surrogate(model: nn.Module, decoder: Decoder, blocks: list[Block], width: int) -> Any:
    """Blocks other than these pass their input on, and parts outside the decoder are hollow."""
    twins: dict[Any, Any] = {decoder.body.embed_tokens: _Embedding(width)}
    if decoder.head is not None:
        twins[decoder.head] = LowRank(width, _WORDS, 0)
    given: dict[nn.Module, dict[str, Tensor]] = {}
    for block in blocks:
        given |= {} if block.experts is None else _mixture_tensors(block, width)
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
        own = given.get(module := unwrapped(module), {})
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
        parameters, buffers, children = (
            [(name, value) for name, value in each.items() if name not in own]
            for each in (module._parameters, module._buffers, module._modules)
        )
        values = {n: p if p is None else noise(seed, *p.shape) for n, p in parameters} | own
        twin._parameters = {
            n: v if v is None else nn.Parameter(v, False) for n, v in values.items()
        }
        twin._buffers = {n: b if b is None else b.to("cpu", copy=True) for n, b in buffers}
        twin._modules = {name: twin_of(child, i) for i, (name, child) in enumerate(children)}
        return twin

    return twin_of(model, 0)


def _for_probe(config: Any) -> Any:
    # These need a GPU. Any other stays, since it may differ: some "sdpa" leave out a soft cap.
    if re.search(r"flash.att(entio)?n|^flex_attention$", config._attn_implementation or ""):
        config._attn_implementation_internal = "eager"
    config._experts_implementation_internal = "eager"
    if getattr(config, "sliding_window", None):
        config.sliding_window = WINDOW
    return config
