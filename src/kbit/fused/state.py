"""What is remembered of an optimized model. It is checked against the model before each use."""

import contextlib
import dataclasses
import inspect
import threading
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import nn

from kbit.fused import checkpointing, modules, rotary
from kbit.fused.blocks import BlockWeights, Traits
from kbit.fused.hooks import FLAG, has_hooks, own_forward
from kbit.fused.probing import Findings, probe
from kbit.fused.stack import Blueprint, Stack, key_of
from kbit.fused.structure import Decoder, Unfusable, read_block
from kbit.fused.weights import mixture_of, vector, weights_of
from kbit.kernels.interface import KERNEL_TYPES
from kbit.nn.base import PackedLayer
from kbit.ops.activations import is_on
from kbit.tree.adapters import unwrapped

_MOST_GRAPHS = 4
_SCALARS = {bool, int, float, str, type(None)}
_LAYER_TYPES = {"full_attention", "sliding_attention"}


@dataclasses.dataclass
class _Memory:
    fingerprint: Hashable
    findings: Findings
    idle: list[tuple[Hashable, Stack]] = dataclasses.field(default_factory=list)


_memories: weakref.WeakKeyDictionary[nn.Module, _Memory] = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def _code(module: nn.Module) -> Iterator[nn.Module]:
    """The modules whose code a probe runs: all but the layers with matrices."""
    yield module
    for child in map(unwrapped, module._modules.values()):
        if not (child is None or "in_features" in vars(child) or isinstance(child, PackedLayer)):
            yield from _code(child)


def _functions_used(kind: Any) -> list[object]:
    """Libraries patch these too, such as a model file's `apply_rotary_pos_emb`."""
    forward = inspect.unwrap(kind.forward)
    names = forward.__code__.co_names if inspect.isfunction(forward) else ()
    return [*filter(callable, (forward.__globals__.get(name) for name in names))]


def _fingerprint(model: nn.Module, decoder: Decoder) -> Hashable:
    def settings(holder: object) -> list[Any]:
        own = vars(holder).items()
        return [(k, v) for k, v in own if type(v) in _SCALARS and k[0] != "_" and k != "training"]

    config, parts = decoder.body.config, [*_code(decoder.body)]
    code = [(type(m).forward, own_forward(m), *m._parameters, *settings(m)) for m in parts]
    lists = repr([value for value in vars(config).values() if isinstance(value, list)])
    used = map(_functions_used, dict.fromkeys(map(type, parts)))
    return type(model).forward, *code, *used, *settings(config), lists, config._attn_implementation


def findings_of(model: nn.Module, decoder: Decoder) -> Findings:
    """From a new probe, if the model's code or settings have changed since the last."""
    fingerprint = _fingerprint(model, decoder)
    with _lock:
        if model not in _memories or _memories[model].fingerprint != fingerprint:
            findings = probe(model, decoder)
            _fuse_modules(decoder, findings)
            _memories[model] = _Memory(fingerprint, findings)
        return _memories[model].findings


def _fuse_modules(decoder: Decoder, findings: Findings) -> None:
    _unfuse_modules(decoder.body)
    for layer, traits in zip(decoder.body.layers, findings.blocks, strict=True):
        if isinstance(traits, Traits):
            block = read_block(layer)
            rotary.fuse_rotary(layer.self_attn)
            checkpointing.fuse_checkpoint(block, traits)
            if block.activation and traits.curve:
                modules.fuse_mlp(block.dense, block.activation, traits.curve)
            for norm, kind in zip(block.norms, traits.norms, strict=True):
                if kind:
                    modules.fuse_norm(norm, kind)
    if not isinstance(findings.ends, str):
        modules.fuse_norm(decoder.body.norm, findings.ends.norm)


def _unfuse_modules(model: nn.Module) -> None:
    for module in model.modules():
        modules.unfuse(module)
        checkpointing.give_back(module)


def mark(model: nn.Module) -> None:
    for module in model.modules():
        if module is model or isinstance(module, nn.Linear):
            vars(module)[FLAG] = True


def forget(model: nn.Module) -> None:
    _memories.pop(model, None)
    for module in model.modules():
        vars(module).pop(FLAG, None)
    _unfuse_modules(model)


def read_blueprint(model: Any, decoder: Decoder, findings: Findings, rows: int) -> Blueprint:
    """Raises `Unfusable` unless a stack can take the place of the model's own forward pass."""
    body = decoder.body
    if left := [index for index, each in enumerate(findings.blocks) if isinstance(each, str)]:
        raise Unfusable(f"block {left[0]} is not fused")
    if isinstance(findings.ends, str):
        raise Unfusable(findings.ends)
    if not _LAYER_TYPES.issuperset(getattr(body.config, "layer_types", None) or ()):
        raise Unfusable("its attention is of another kind")
    called = {*body.embed_tokens.modules(), *model.lm_head.modules()}  # these run as they are
    everything = [*model.modules()]
    for module in everything:
        if module not in called and (has_hooks(module) or not own_forward(module)):
            raise Unfusable(f"a {type(module).__name__} in it has hooks")
    like = getattr(body.embed_tokens, "weight", body.norm.weight)
    if like.dtype not in KERNEL_TYPES or like.device.type not in ("cpu", "cuda"):
        raise Unfusable(f"it is in {like.dtype} on {like.device}")
    blocks, norm = [], findings.ends.norm.of(body.norm)
    for layer, traits in zip(body.layers, findings.blocks, strict=True):
        assert isinstance(traits, Traits)
        block = read_block(layer)
        linears = [[weights_of(each, like.dtype) for each in group] for group in block.linears]
        widths = tuple(tuple(each.matrix.shape[0] for each in group) for group in linears)
        if widths != traits.widths:
            raise Unfusable("a layer of it has changed its size; call kbit.optimize again")
        others = vector(block.sinks, like.dtype), mixture_of(block, like.dtype)
        blocks.append(BlockWeights(traits, traits.norms_of(block.norms), linears, *others))
    if len({block.traits.repeats_rotary for block in blocks}) > 1:
        raise Unfusable("its blocks take the rotary embedding in different ways")
    norms = [norm.weight, *(each.weight for block in blocks for each in block.norms if each)]
    if {(type(w), w.dtype, w.is_contiguous()) for w in norms} != {(nn.Parameter, like.dtype, True)}:
        raise Unfusable("its norms have another dtype than its embeddings, or are sharded")
    head = {*model.lm_head.modules()}
    held = (p for module in everything if module not in head for p in module._parameters.values())
    if {parameter.device for parameter in held if parameter is not None} != {like.device}:
        raise Unfusable("it is on several devices")
    return Blueprint(blocks, norm, rows, (), is_on())


@contextlib.contextmanager
def borrowed_stack(model: nn.Module, blueprint: Blueprint) -> Iterator[Stack]:
    """For this thread alone. One that met an error is not used again."""
    key, idle = key_of(blueprint), getattr(_memories.get(model), "idle", [])
    with _lock:
        at = next((index for index, (other, _) in enumerate(idle) if other == key), None)
        stack = None if at is None else idle.pop(at)[1]
    with torch.inference_mode(False), torch.no_grad():  # it may be used outside that mode later
        stack = stack or Stack(blueprint)
    yield stack
    if stack.can_be_kept:
        if stack.hidden.is_cuda:
            torch.cuda.current_stream(stack.hidden.device).synchronize()
        with _lock:
            idle[:] = [(key, stack), *idle][:_MOST_GRAPHS]
