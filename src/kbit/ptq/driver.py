"""Quantize a model's layers in order, each for the inputs that the quantized model gives it.

A model is mostly a chain of blocks, each of which takes the output of the one before. One block is
worked on at a time, from saved inputs, so neither memory nor time per block grows with the depth.
Layers outside any chain are observed in runs of the whole model.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.types import Device

from kbit._torch import version_of
from kbit.formats import Format, QuantizedTensor
from kbit.methods import CALIBRATED, DATA_FREE, FALLBACK, Observer
from kbit.tree import experts, layers
from kbit.tree.checks import is_finite
from kbit.tree.running import call, moved, working_copy, working_dtype

_MOST_BYTES = 2**30  # of Hessians, for layers outside a chain
_MOST_STAGES = 6
_Seen = dict[str, list[Tensor]]
_Results = Iterator[tuple[str, QuantizedTensor]]


class _Call(NamedTuple):
    """A block's arguments, but for the first."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Finished(Exception):
    """Nothing more needs to run."""


def quantized_weights(
    model: nn.Module,
    formats: Mapping[str, Format],
    method: str,
    data: Sequence[Any],
    device: Device,
) -> Iterator[tuple[str, QuantizedTensor | None, str]]:
    """Each named layer's weight, or None if it is not finite, with the method that gave it.

    Put each in its place before asking for the next. Without a `device`, each is made where it is.
    """
    left = dict(formats)
    if method in CALIBRATED and left:
        where = torch.device(device or "cpu")
        observable = {name: own for name, own in left.items() if not experts.is_stack(model, name)}
        for name, weight in _calibrated(model, observable, data, where, method):
            del left[name]
            yield name, weight, method
        method = FALLBACK
    for name, format in left.items():
        dense = layers.weight_of(model, name).detach().to(device)
        yield name, DATA_FREE[method](dense, format) if is_finite(dense) else None, method


def _calibrated(
    model: nn.Module,
    waiting: dict[str, Format],
    data: Sequence[Any],
    device: torch.device,
    method: str,
) -> _Results:
    """Those of the `waiting` layers that the data reach."""
    for prefix, holder in list(model.named_modules()):
        inside = f"{prefix}.".lstrip(".")
        is_list = isinstance(holder, nn.ModuleList | nn.Sequential) and len(holder) > 1
        if is_list and any(name.startswith(inside) for name in waiting):
            blocks = {inside + name: block for name, block in holder.named_children()}
            if traced := _trace_chain(model, list(blocks.values()), data):
                yield from _along_chain(blocks, *traced, waiting, device, method)
    while waiting:
        stage, size = {}, 0
        while waiting and size < _MOST_BYTES:
            name = next(iter(waiting))
            stage[name] = waiting.pop(name)
            size += 4 * layers.weight_of(model, name).shape[1] ** 2
        observer = _Stage(method, device, stage)
        for batch in data:
            with _watching(model, stage) as seen:
                _run(model, batch)
            observer.add(seen, None)
        yield from observer.quantize(lambda name: layers.weight_of(model, name))


def _run(model: Any, batch: Any) -> None:
    batch = moved(batch, next(model.parameters()).device, None)
    if layers.is_pretrained(model) and getattr(model.config.get_text_config(), "use_cache", False):
        given = batch[0] if isinstance(batch, tuple | list) else batch
        given = given if isinstance(given, Mapping) else {model.main_input_name: given}
        batch = {**given, "use_cache": False}
    call(model, batch)


def _hidden(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) and output else output


def _trace_chain(
    model: nn.Module, blocks: list[nn.Module], data: Sequence[Any]
) -> tuple[list[Tensor], list[list[_Call]]] | None:
    """The first block's input and each block's other arguments, by batch; or None if no chain."""
    firsts: list[Tensor] = []
    calls: list[list[_Call]] = [[] for _ in blocks]
    last: Any = None
    turn, is_chain, is_plain, skipping = 0, True, True, False

    def spy(index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal last, turn, is_chain, is_plain
        x = args[0] if args else None
        is_chain = isinstance(x, Tensor) and index == turn
        is_chain = is_chain and (not index or (x is last[0] and version_of(x) == last[1]))
        if not is_chain:
            raise _Finished
        if not index:
            firsts.append(args[0].clone())
        calls[index].append(_Call(args[1:], kwargs))
        if (turn := turn + 1) == len(blocks):
            raise _Finished
        output = x if skipping else forward(*args, **kwargs)
        is_chain = isinstance(hidden := _hidden(output), Tensor)
        is_plain = is_plain and hidden is output and is_chain and output.shape == args[0].shape
        last = hidden, version_of(hidden)
        return output

    if any("forward" in vars(b) or b._forward_hooks or b._forward_pre_hooks for b in blocks):
        return None
    try:
        for index, block in enumerate(blocks):
            vars(block)["forward"] = functools.partial(spy, index, block.forward)
        for batch in data:
            turn = 0
            with contextlib.suppress(_Finished):
                _run(model, batch)
            if not is_chain or turn != len(blocks):
                return None
            # Blocks that give only a like tensor need not run to show the next one's arguments.
            skipping = is_plain and layers.is_pretrained(model)
    finally:
        for block in blocks:
            vars(block).pop("forward", None)
    return firsts, calls


def _along_chain(
    blocks: dict[str, nn.Module],
    firsts: list[Tensor],
    calls: list[list[_Call]],
    waiting: dict[str, Format],
    device: torch.device,
    method: str,
) -> _Results:
    """There are two streams of activations: the float model's, and the quantized one's."""
    dtype = working_dtype(device)
    exact = moved(firsts, device, dtype)
    rounded, differ = list(exact), False
    for (prefix, original), arguments in zip(blocks.items(), calls, strict=True):
        block = nn.ModuleDict({"block": working_copy(original, device)})
        names = {
            "block" + name.removeprefix(prefix): name
            for name in waiting
            if f"{name}.".startswith(f"{prefix}.")
        }
        formats = {own: waiting.pop(name) for own, name in names.items()}
        run = [functools.partial(_output, block, call, device) for call in arguments]
        holder, in_float = nn.ModuleDict({"block": original}), []
        for index, x in enumerate(exact):
            with _watching(block, formats) as seen:
                exact[index] = run[index](x)
            in_float.append(seen)
        for stage in _stages(in_float):
            observer = _Stage(method, device, {own: formats[own] for own in stage})
            for index, x in enumerate(rounded):
                with _watching(
                    block, stage, stop_at=stage[-1] if _once(in_float[index], stage) else None
                ) as seen:
                    run[index](x)
                observer.add(seen, in_float[index] if differ else None)
            for own, weight in observer.quantize(functools.partial(layers.weight_of, holder)):
                dense = weight.dequantize().to(dtype or weight.dtype)
                layer = block.get_submodule(own)
                layer.weight = nn.Parameter(
                    dense.T if layers.is_transposed(layer) else dense, False
                )
                differ = True
                yield names[own], weight
        rounded = [each(x) for each, x in zip(run, rounded, strict=True)]
        arguments.clear()


def _once(seen: _Seen, names: Sequence[str]) -> bool:
    return all(len(seen.get(name, ())) == 1 for name in names)


def _stages(in_float: Sequence[_Seen]) -> list[list[str]]:
    """The layers in the order of their calls. Each stage costs a run of the block up to it."""
    groups = _by_input(
        {name: given for seen in in_float for name, given in seen.items()} | in_float[0]
    )
    rest = [name for names in groups[_MOST_STAGES - 1 :] for name in names]
    return [*groups[: _MOST_STAGES - 1], *[rest] * bool(rest)]


def _by_input(seen: _Seen) -> list[list[str]]:
    sharers: dict[tuple[int, ...], list[str]] = {}
    for name, given in seen.items():
        sharers.setdefault(tuple(map(id, given)), []).append(name)
    return list(sharers.values())


def _output(block: nn.ModuleDict, call: _Call, device: torch.device, x: Tensor) -> Any:
    args, kwargs = moved(tuple(call), device, working_dtype(device))
    return _hidden(block["block"](x.clone(), *args, **kwargs))


@contextlib.contextmanager
def _watching(root: nn.Module, names: Iterable[str], stop_at: str | None = None) -> Iterator[_Seen]:
    """What each named layer is given. Layers with one input get the same copy of it."""
    seen: _Seen = {}
    copies: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}  # an input may be overwritten

    def note(name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        x = (*args, *kwargs.values())[0]
        if (key := (id(x), version_of(x))) not in copies:
            copies[key] = x, x.clone()
        seen.setdefault(name, []).append(copies[key][1])
        if name == stop_at:
            raise _Finished

    with contextlib.ExitStack() as hooks, contextlib.suppress(_Finished):
        for name in names:
            layer, hook = root.get_submodule(name), functools.partial(note, name)
            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        yield seen


class _Stage:
    """Hands the inputs of some layers to a method. Layers with one input share an observer."""

    def __init__(self, method: str, device: torch.device, formats: dict[str, Format]) -> None:
        self._method, self._device, self._formats = CALIBRATED[method], device, formats
        self._observers: dict[tuple[str, ...], Observer] = {}

    def add(self, seen: _Seen, in_float: _Seen | None) -> None:
        for names in map(tuple, _by_input(seen)):
            given, twins = seen[names[0]], (in_float or {}).get(names[0], [])
            if names not in self._observers:
                self._observers[names] = self._method(given[0].shape[-1], self._device)
            # Rows that a router chose need not be the same ones in the float model.
            is_routed = "expert" in names[0]
            paired = not is_routed and [x.shape for x in given] == [x.shape for x in twins]
            for index, x in enumerate(given):
                self._observers[names].add(x, twins[index] if paired else None)

    def quantize(self, weight_of: Callable[[str], Tensor]) -> _Results:
        for sharers in sorted(self._observers, key=lambda key: -self._observers[key].rows):
            observer = self._observers.pop(sharers)
            if names := [name for name in sharers if name in self._formats]:
                weights = [weight_of(name).detach().to(self._device) for name in names]
                found = observer.quantize(weights, [self._formats[name] for name in names])
                for name, weight in zip(names, found, strict=False):
                    del self._formats[name]
                    yield name, weight
