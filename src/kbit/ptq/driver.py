"""Quantize a model's layers in order; with a calibrated method, each for the inputs it then gets.

A model is mostly a chain of blocks, each of which takes the output of the one before. One block is
worked on at a time, from saved inputs, so neither memory nor time per block grows with the depth.
Layers outside any chain are observed in runs of the whole model.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.types import Device

from kbit._torch import version_of
from kbit.formats import Format, QuantizedTensor
from kbit.methods import CALIBRATED, DATA_FREE, FALLBACK, Observer
from kbit.ptq.padding import Padding
from kbit.tree import layers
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


class _Stage:
    """Layers that are observed in the same runs, and then quantized together.

    Those with one input, such as attention's three projections, share the method's observer.
    """

    def __init__(self, method: str, device: torch.device, formats: dict[str, Format]) -> None:
        self._method, self._device, self._formats = CALIBRATED[method], device, formats
        self._observers: dict[tuple[str, ...], Observer] = {}

    def add(self, seen: _Seen, in_float: _Seen | None, padding: Padding) -> None:
        for names in map(tuple, _by_input(seen)):
            given, twins = seen[names[0]], (in_float or {}).get(names[0], [])
            if names not in self._observers:
                self._observers[names] = self._method(given[0].shape[-1], self._device)
            # Rows that a router chose need not be the same ones in the float model.
            is_routed = "expert" in names[0]
            paired = not is_routed and [x.shape for x in given] == [x.shape for x in twins]
            for index, x in enumerate(given):
                twin = padding.without(twins[index], names[0]) if paired else None
                self._observers[names].add(padding.without(x, names[0]), twin)

    def quantize(self, dense: dict[str, Tensor]) -> _Results:
        for sharers in sorted(self._observers, key=lambda key: -self._observers[key].rows):
            observer = self._observers.pop(sharers)
            if names := [name for name in sharers if name in self._formats]:
                weights = [dense.pop(name).detach().to(self._device) for name in names]
                found = observer.quantize(weights, [self._formats[name] for name in names])
                for name, weight in zip(names, found, strict=False):  # none, if of no use
                    del self._formats[name]
                    yield name, weight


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
        where = torch.device("cpu" if device is None else device)
        linear = {name for name, layer in model.named_modules() if layers.is_linear(layer)}
        observable = {name: format for name, format in left.items() if name in linear}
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
    """Those of the `waiting` layers that the data reach. Each is taken from there in its turn."""
    new_stage, paddings = functools.partial(_Stage, method, device), [*map(Padding, data)]
    lists = {
        f"{name}.".lstrip("."): module
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > 1
    }
    for prefix, holder in lists.items():
        if any(name.startswith(prefix) for name in waiting):
            blocks = {prefix + name: block for name, block in holder.named_children()}
            if traced := _trace_chain(model, list(blocks.values()), data):
                yield from _along_chain(blocks, *traced, paddings, waiting, new_stage, device)
    while waiting:  # outside any chain: as many as fit in memory, from runs of the whole model
        formats, size = {}, 0
        while waiting and size < _MOST_BYTES:
            name = next(iter(waiting))
            formats[name] = waiting.pop(name)
            size += 4 * layers.weight_of(model, name).shape[1] ** 2
        stage, watched = new_stage(formats), {name: model.get_submodule(name) for name in formats}
        for batch, padding in zip(data, paddings, strict=True):
            with _watching(watched) as seen:
                _run(model, batch)
            stage.add(seen, None, padding)
        yield from stage.quantize(
            {name: layers.dense_weight(watched.pop(name)) for name in formats}
        )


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

    def spy(index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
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
    paddings: list[Padding],
    waiting: dict[str, Format],
    new_stage: Callable[[dict[str, Format]], _Stage],
    device: torch.device,
) -> _Results:
    """Two streams pass through the blocks: one as they were, and one as they are quantized."""
    dtype = working_dtype(device)
    exact = moved(firsts, device, dtype)
    rounded, streams_differ = list(exact), False
    for (prefix, original), arguments in zip(blocks.items(), calls, strict=True):
        block = working_copy(original, device)
        formats = {
            name: waiting.pop(name) for name in [*waiting] if f"{name}.".startswith(f"{prefix}.")
        }
        # The layers of the working copy, by their names in the model.
        watched = {
            name: layer for name, layer in block.named_modules(prefix=prefix) if name in formats
        }
        weights = {
            n: layers.dense_weight(m)
            for n, m in original.named_modules(prefix=prefix)
            if n in formats
        }
        run = [functools.partial(_output, block, call, device) for call in arguments]

        in_float = []
        for index, x in enumerate(exact):
            with _watching(watched) as seen:
                exact[index] = run[index](x)
            in_float.append(seen)

        for names in _stages(in_float):
            stage = new_stage({name: formats[name] for name in names})
            for index, x in enumerate(rounded):
                stop_at = names[-1] if _once(in_float[index], names) else None
                with _watching({name: watched[name] for name in names}, stop_at) as seen:
                    run[index](x)
                stage.add(seen, in_float[index] if streams_differ else None, paddings[index])
            for name, weight in stage.quantize({name: weights.pop(name) for name in names}):
                layer, dense = watched[name], weight.dequantize().to(dtype or weight.dtype)
                layer.weight = nn.Parameter(
                    dense.T if layers.is_transposed(layer) else dense, False
                )
                streams_differ = True
                yield name, weight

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


def _output(block: nn.Module, call: _Call, device: torch.device, x: Tensor) -> Any:
    args, kwargs = moved(tuple(call), device, working_dtype(device))
    return _hidden(block(x.clone(), *args, **kwargs))


@contextlib.contextmanager
def _watching(watched: Mapping[str, nn.Module], stop_at: str | None = None) -> Iterator[_Seen]:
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
        for name, layer in watched.items():
            hook = functools.partial(note, name)
            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        yield seen
