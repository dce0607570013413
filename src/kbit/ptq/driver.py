"""Quantize a model's layers in order; with a calibrated method, each for the inputs it then gets.

One block of a chain is worked on at a time, from saved inputs, so neither memory nor time per block
grows with the depth. Layers outside any chain are observed in runs of the whole model.
"""

import functools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kbit.formats import Format, QuantizedTensor
from kbit.methods import CALIBRATED, DATA_FREE, FALLBACK
from kbit.nn.lazy_weight import decoded
from kbit.ptq import chains
from kbit.ptq.chains import Call, Chain
from kbit.ptq.job import Job
from kbit.ptq.padding import Padding
from kbit.ptq.sensitivity import Sensitivity
from kbit.ptq.stages import Results, Seen, Stage, by_input, watching
from kbit.tree import experts, grouping, layers
from kbit.tree.checks import is_finite
from kbit.tree.running import moved, run_without_cache, working_copy, working_dtype

_MOST_BYTES = 2**30  # of Hessians, for layers outside a chain
_MOST_STAGES = 6


class Result(NamedTuple):
    name: str
    weight: QuantizedTensor | None
    """None if the float one is not finite."""
    method: str
    tokens: tuple[int, ...] | None = None
    """For a calibrated stack of experts, how many were routed to each."""


def quantized_weights(
    model: nn.Module,
    formats: Mapping[str, Format],
    method: str,
    data: Sequence[Any],
    sensitivity: Sensitivity,
    job: Job,
) -> Iterator[Result]:
    """Each named layer's weight, with the method that gave it.

    Put each in its place before asking for the next.
    """
    left = dict(formats)
    if method in CALIBRATED and left:
        linear = {name for name, layer in model.named_modules() if layers.is_linear(layer)}
        routed = [name for name in left if _is_routed(model, name)]
        for name in routed:  # Llama 4 tells its experts the routing only then
            grouping.take_over(_observed(model, name))
        observable = {name: left[name] for name in left if name in linear or name in routed}
        new_stage = functools.partial(Stage, method, job.where, sensitivity)
        for name, weight, tokens in _calibrated(model, observable, data, new_stage, job):
            del left[name]
            yield Result(name, weight, method, tokens)
        method = FALLBACK
    for name, format in left.items():
        dense = decoded(layers.weight_of(model, name)).detach().to(job.device)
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
    new_stage: Callable[..., Stage],
    job: Job,
) -> Results:
    """Those of the `waiting` layers that the data reach. Each is taken from there in its turn."""
    paddings = [*map(Padding, data)]
    known: dict[str, list[Tensor]] = {}  # what chains give for each batch, by their prefixes
    for prefix in chains.candidates(model):
        is_needed = any(name.startswith(prefix) for name in waiting)
        if is_needed and (chain := chains.trace(model, prefix, data, job)):
            outputs = yield from _along_chain(chain, paddings, waiting, new_stage, job)
            known |= {prefix: outputs} if chain.can_be_skipped else {}

    def in_whole_runs(formats: dict[str, Format]) -> Results:
        stage = new_stage(formats, watched := {name: _observed(model, name) for name in formats})
        head: Any = layers.is_pretrained(model) and model.get_output_embeddings()  # type: ignore[operator]
        # A head needs only the last block's output, where other layers may read any block's.
        stop_at = min(watched) if [*watched.values()] == [head] else None
        first = next(model.parameters())
        for index, batch in enumerate(data):
            given = {prefix: outputs[index] for prefix, outputs in known.items() if stop_at}
            with chains.skipping(model, given), watching(watched, stop_at) as seen:
                run_without_cache(model, moved(batch, first.device, None))
            stage.add(index, seen, None, paddings[index])
        return stage.quantize({name: layers.weight_of(model, name) for name in formats})

    while waiting:  # outside any chain: as many as fit in memory, from runs of the whole model
        formats, size = {}, 0
        while waiting and size < _MOST_BYTES:
            name = next(iter(waiting))
            formats[name] = waiting.pop(name)
            size += 4 * layers.outline_of(model, name).shape[1] ** 2
        yield from _remembered(in_whole_runs, formats, job)


def _remembered(
    work: Callable[[dict[str, Format]], Results], formats: dict[str, Format], job: Job
) -> Results:
    def as_plain_values() -> list[Any]:
        return [(name, vars(w) | {"format": None}, tokens) for name, w, tokens in work(formats)]

    found = job.remember(f"stage of {min(formats)}", as_plain_values) if formats else ()
    for name, fields, tokens in found:
        parts = {key: part.to(job.where) for key, part in fields.items() if torch.is_tensor(part)}
        yield name, QuantizedTensor(**fields | parts | {"format": formats[name]}), tokens


def _along_chain(
    chain: Chain,
    paddings: list[Padding],
    waiting: dict[str, Format],
    new_stage: Callable[..., Stage],
    job: Job,
) -> Generator[Any, None, list[Tensor]]:
    """Two streams pass through the blocks: one as they were, and one as they are quantized.

    It yields `Results`, and returns the end of the second stream.
    """
    streams = _Streams(chain.inputs, paddings, new_stage, job)
    for (prefix, block), calls in zip(chain.blocks.items(), chain.calls, strict=True):
        own = [name for name in waiting if f"{name}.".startswith(f"{prefix}.")]
        yield from streams.through(prefix, block, calls, {name: waiting.pop(name) for name in own})
        calls.clear()
    return streams.rounded


class _Streams:
    def __init__(
        self,
        inputs: list[Tensor],
        paddings: list[Padding],
        new_stage: Callable[..., Stage],
        job: Job,
    ) -> None:
        self._exact, self.rounded, self._differ = inputs, list(inputs), False
        self._paddings, self._new_stage, self._job = paddings, new_stage, job

    def through(
        self, prefix: str, original: nn.Module, calls: list[Call], formats: dict[str, Format]
    ) -> Results:
        # Under one more name each, so that a block may be a layer itself.
        source = nn.ModuleDict({"block": original})
        block = (twin := working_copy(source, self._job.where))["block"]
        # The layers of the working copy, by their names in the model.
        within = {name: f"block{name.removeprefix(prefix)}" for name in formats}
        watched = {name: _observed(twin, own) for name, own in within.items()}

        in_float = []
        for index, x in enumerate(self._exact):
            with watching(watched) as seen:
                self._exact[index] = calls[index].run(block, x)
            in_float.append(seen)

        def quantize(own: dict[str, Format]) -> Results:
            stage, names = self._new_stage(own, watched), [*own]
            for index, x in enumerate(self.rounded):
                stop_at = names[-1] if _once(in_float[index], names) else None
                with watching({name: watched[name] for name in names}, stop_at) as seen:
                    calls[index].run(block, x)
                before = {name: in_float[index].pop(name, []) for name in names}
                stage.add(index, seen, before if self._differ else None, self._paddings[index])
            return stage.quantize({name: layers.weight_of(source, within[name]) for name in names})

        for names in _stages(in_float):
            own = {name: formats[name] for name in names}
            for name, weight, tokens in _remembered(quantize, own, self._job):
                _put_rounded(
                    twin, within[name], weight, working_dtype(weight.device) or weight.dtype
                )
                self._differ = True
                yield name, weight, tokens
        for index, x in enumerate(self.rounded):
            self.rounded[index] = calls[index].run(block, x)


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
