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
from kbit.methods import CALIBRATED, DATA_FREE, FALLBACK
from kbit.nn.lazy_weight import decoded
from kbit.ptq.padding import Padding
from kbit.ptq.stages import Finished, Results, Seen, Stage, by_input, watching
from kbit.tree import experts, grouping, layers
from kbit.tree.checks import is_finite
from kbit.tree.running import call, moved, working_copy, working_dtype

_MOST_BYTES = 2**30  # of Hessians, for layers outside a chain
_MOST_STAGES = 6


class Result(NamedTuple):
    name: str
    weight: QuantizedTensor | None
    """None if the float one is not finite."""
    method: str
    tokens: tuple[int, ...] | None = None
    """For a calibrated stack of experts, how many were routed to each."""


class _Call(NamedTuple):
    """A block's arguments, but for the first."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def quantized_weights(
    model: nn.Module,
    formats: Mapping[str, Format],
    method: str,
    data: Sequence[Any],
    device: Device,
) -> Iterator[Result]:
    """Each named layer's weight, with the method that gave it.

    Put each in its place before asking for the next. Without a `device`, each is made where it is.
    """
    left = dict(formats)
    if method in CALIBRATED and left:
        where = torch.device("cpu" if device is None else device)
        linear = {name for name, layer in model.named_modules() if layers.is_linear(layer)}
        routed = [name for name in left if _is_routed(model, name)]
        for name in routed:  # Llama 4 tells its experts the routing only then
            grouping.take_over(_observed(model, name))
        observable = {name: left[name] for name in left if name in linear or name in routed}
        for name, weight, tokens in _calibrated(model, observable, data, where, method):
            del left[name]
            yield Result(name, weight, method, tokens)
        method = FALLBACK
    for name, format in left.items():
        dense = decoded(layers.weight_of(model, name)).detach().to(device)
        found = DATA_FREE[method](dense, format) if is_finite(dense) else None
        del dense  # or it would be held while the caller reads the weight again
        yield Result(name, found, method)


def _is_routed(model: nn.Module, name: str) -> bool:
    holder, own = experts.holder_of(model, name)
    return experts.is_stack(model, name) and own in grouping.stack_names(holder)


def _observed(model: nn.Module, name: str) -> nn.Module:
    """The module whose calls show the inputs of a layer or a stack."""
    return model.get_submodule(name.rpartition(".")[0] if experts.is_stack(model, name) else name)


def _calibrated(
    model: nn.Module,
    waiting: dict[str, Format],
    data: Sequence[Any],
    device: torch.device,
    method: str,
) -> Results:
    """Those of the `waiting` layers that the data reach. Each is taken from there in its turn."""
    new_stage, paddings = functools.partial(Stage, method, device), [*map(Padding, data)]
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
            size += 4 * layers.outline_of(model, name).shape[1] ** 2
        stage = new_stage(formats, watched := {name: _observed(model, name) for name in formats})
        for batch, padding in zip(data, paddings, strict=True):
            with watching(watched) as seen:
                _run(model, batch)
            stage.add(seen, None, padding)
        watched.clear()
        yield from stage.quantize({name: layers.weight_of(model, name) for name in formats})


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
            raise Finished
        if not index:
            firsts.append(args[0].clone())
        calls[index].append(_Call(args[1:], kwargs))
        if (turn := turn + 1) == len(blocks):
            raise Finished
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
            with contextlib.suppress(Finished):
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
    new_stage: Callable[..., Stage],
    device: torch.device,
) -> Results:
    """Two streams pass through the blocks: one as they were, and one as they are quantized."""
    dtype = working_dtype(device)
    exact = moved(firsts, device, dtype)
    rounded, streams_differ = list(exact), False
    for (prefix, original), arguments in zip(blocks.items(), calls, strict=True):
        # Under one more name each, so that a block may be a layer itself.
        source = nn.ModuleDict({"block": original})
        block = (twin := working_copy(source, device))["block"]
        formats = {
            name: waiting.pop(name) for name in [*waiting] if f"{name}.".startswith(f"{prefix}.")
        }
        # The layers of the working copy, by their names in the model.
        within = {name: f"block{name.removeprefix(prefix)}" for name in formats}
        watched = {name: _observed(twin, own) for name, own in within.items()}
        run = [functools.partial(_output, block, call, device) for call in arguments]

        in_float = []
        for index, x in enumerate(exact):
            with watching(watched) as seen:
                exact[index] = run[index](x)
            in_float.append(seen)

        for names in _stages(in_float):
            stage = new_stage({name: formats[name] for name in names}, watched)
            for index, x in enumerate(rounded):
                stop_at = names[-1] if _once(in_float[index], names) else None
                with watching({name: watched[name] for name in names}, stop_at) as seen:
                    run[index](x)
                stage.add(seen, in_float[index] if streams_differ else None, paddings[index])
            weights = {name: layers.weight_of(source, within[name]) for name in names}
            for name, weight, tokens in stage.quantize(weights):
                _put_rounded(twin, within[name], weight, dtype or weight.dtype)
                streams_differ = True
                yield name, weight, tokens

        rounded = [each(x) for each, x in zip(run, rounded, strict=True)]
        arguments.clear()
        del source, twin, block, watched, run  # before the next block is copied


def _put_rounded(copy: nn.Module, name: str, weight: QuantizedTensor, dtype: torch.dtype) -> None:
    if experts.is_stack(copy, name):
        experts.replace(copy, name, experts.as_stored(copy, name, weight))
    else:
        layer, dense = copy.get_submodule(name), weight.dequantize().to(dtype)
        layer.weight = nn.Parameter(dense.T if layers.is_transposed(layer) else dense, False)


def _once(seen: Seen, names: Sequence[str]) -> bool:
    return all(len(seen.get(name, ())) == 1 for name in names)


def _stages(in_float: Sequence[Seen]) -> list[list[str]]:
    """The layers in the order of their calls. Each stage costs a run of the block up to it."""
    groups = by_input(
        {name: given for seen in in_float for name, given in seen.items()} | in_float[0]
    )
    rest = [name for names in groups[_MOST_STAGES - 1 :] for name in names]
    return [*groups[: _MOST_STAGES - 1], *[rest] * bool(rest)]


def _output(block: nn.Module, call: _Call, device: torch.device, x: Tensor) -> Any:
    args, kwargs = moved(tuple(call), device, working_dtype(device))
    return _hidden(block(x.clone(), *args, **kwargs))
