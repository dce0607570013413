"""Watch what layers are given, and quantize them for that."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from kbit._torch import version_of
from kbit.formats import Format, QuantizedTensor
from kbit.methods import CALIBRATED, Observer
from kbit.nn.lazy_weight import decoded
from kbit.ptq.padding import Padding
from kbit.ptq.routed import Routed, RoutedInputs
from kbit.ptq.sensitivity import Sensitivity
from kbit.tree import grouping

Seen = dict[str, list[Any]]
"""For each layer its inputs, and for each stack of experts its `Routed` ones."""
Results = Iterator[tuple[str, QuantizedTensor, tuple[int, ...] | None]]
"""Names and weights, and for a stack of experts how many tokens were routed to each."""


class Finished(Exception):
    """Nothing more needs to run."""


class Stage:
    """Layers that are observed in the same runs, and then quantized together.

    Those with one input, such as attention's three projections, share the method's observer.
    """

    def __init__(
        self,
        method: str,
        device: torch.device,
        sensitivity: Sensitivity,
        formats: Mapping[str, Format],
        watched: Mapping[str, nn.Module],
    ) -> None:
        self._method, self._device, self._formats = CALIBRATED[method], device, dict(formats)
        self._sensitivity, self._watched = sensitivity, watched
        self._observers: dict[tuple[str, ...], Observer] = {}
        self._mixtures: dict[tuple[str, ...], RoutedInputs] = {}

    def add(self, batch: int, seen: Seen, in_float: Seen | None, padding: Padding) -> None:
        for names in map(tuple, by_input(seen)):
            given, twins = seen[names[0]], (in_float or {}).get(names[0], [])
            if isinstance(given[0], Routed):
                self._add_routed(names, given, twins, padding)
                continue
            if names not in self._observers:
                self._observers[names] = self._method(given[0].shape[-1], self._device)
            # Rows that a router chose need not be the same ones in the float model.
            is_routed = "expert" in names[0]
            paired = not is_routed and [x.shape for x in given] == [x.shape for x in twins]
            for index, x in enumerate(given):
                own, *twin = (
                    padding.without(self._sensitivity.weighted(each, names, batch), names[0])
                    for each in [x, *twins[index : index + paired]]
                )
                self._observers[names].add(own, twin[0] if twin else None)

    def _add_routed(
        self, names: tuple[str, ...], given: list[Routed], twins: list[Routed], padding: Padding
    ) -> None:
        if names not in self._mixtures:
            holder = self._watched[names[0]]
            self._mixtures[names] = RoutedInputs(holder, self._method, self._device)
        paired = [each.x.shape for each in given] == [each.x.shape for each in twins]
        for index, routed in enumerate(given):
            twin = padding.without(twins[index].x, names[0]) if paired else None
            self._mixtures[names].add(Routed(*(padding.without(t, names[0]) for t in routed)), twin)

    def quantize(self, dense: dict[str, Tensor]) -> Results:
        for stacks in [*self._mixtures]:
            own = {name.rpartition(".")[2]: name for name in stacks}
            packed, tokens = self._mixtures.pop(stacks).quantize(
                {k: decoded(dense.pop(name)).detach().to(self._device) for k, name in own.items()},
                {k: self._formats[name] for k, name in own.items()},
            )
            yield from ((own[k], weight, tokens) for k, weight in packed.items())
        for sharers in sorted(self._observers, key=lambda key: -self._observers[key].rows):
            observer = self._observers.pop(sharers)
            if names := [name for name in sharers if name in self._formats]:
                weights = [dense.pop(name).detach().to(self._device) for name in names]
                outputs = [self._sensitivity.outputs.get(name) for name in names]
                found = observer.quantize(weights, [self._formats[name] for name in names], outputs)
                for name, weight in zip(names, found, strict=False):  # none, if of no use
                    del self._formats[name]
                    yield name, weight, None


def by_input(seen: Seen) -> list[list[str]]:
    sharers: dict[tuple[int, ...], list[str]] = {}
    for name, given in seen.items():
        sharers.setdefault(tuple(map(id, given)), []).append(name)
    return list(sharers.values())


@contextlib.contextmanager
def watching(watched: Mapping[str, nn.Module], stop_at: str | None = None) -> Iterator[Seen]:
    """What each named layer is given. Layers with one input get the same copy of it."""
    seen: Seen = {}
    copies: dict[object, tuple[Tensor, Any]] = {}  # an input may be overwritten

    def note(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        given = [*args, *kwargs.values()]
        x, routing = given[0], given[1:]
        is_routed = bool(grouping.stack_names(module))
        if is_routed and len(routing) != 2:
            return
        if (key := (id(x), version_of(x), is_routed and module)) not in copies:
            # The routing may have come by keyword, in either order. The ids are the integers.
            ordered = sorted(routing, key=Tensor.is_floating_point) if is_routed else ()
            clones = [each.clone() for each in (x, *ordered)]
            copies[key] = x, Routed(*clones) if is_routed else clones[0]
        seen.setdefault(name, []).append(copies[key][1])
        if name == stop_at:
            raise Finished

    with contextlib.ExitStack() as hooks, contextlib.suppress(Finished):
        for name, layer in watched.items():
            hook = functools.partial(note, name)
            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        yield seen
