"""A model's graph from `torch.export`, with a mark wherever a tensor enters or leaves a module."""

import contextlib
import io
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from kbit._torch import tree_leaves, tree_map_only
from kbit.nn.wiring import ARGUMENT, RESULT
from kbit.tree.running import evaluating

Call = tuple[tuple[Any, ...], dict[str, Any]]

_library = torch.library.Library("kbit_tracing", "DEF")
_library.define("mark(Tensor x, int place) -> Tensor")
_library.impl("mark", lambda x, place: x.clone(), "CompositeExplicitAutograd")
_mark = torch.ops.kbit_tracing.mark.default


class Place(NamedTuple):
    module: nn.Module
    side: str


class Trace(NamedTuple):
    nodes: list[fx.Node]
    """In order, of the whole model or of the largest parts that could be traced."""
    places: dict[fx.Node, Place]
    """Of the nodes that are marks."""
    inputs: set[fx.Node]
    once: set[nn.Module]
    """The modules that were called exactly once."""
    failures: dict[nn.Module, str]


class _OnTensors(nn.Module):
    """`torch.export` refuses arguments and results of unknown types, such as a KV cache."""

    def __init__(self, module: nn.Module, call: Call) -> None:
        super().__init__()
        self.module = module
        self._call: Callable[[], Call] = lambda: call  # out of the exporter's sight

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        args, kwargs = tree_map_only(Tensor, lambda _: next(given), self._call())
        return _tensors(self.module(*args, **kwargs))


def _tensors(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _calls(model: nn.Module, example: Any) -> dict[nn.Module, list[Call]]:
    if not isinstance(example, Tensor | tuple | Mapping):
        raise TypeError(
            "example is a tensor, a tuple of arguments or a mapping of keyword arguments, "
            f"not a {type(example).__name__}"
        )
    calls, given = defaultdict(list), example if isinstance(example, tuple) else (example,)
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            record = lambda module, *call: calls[module].append(call)  # noqa: E731
            hooks.enter_context(
                module.register_forward_pre_hook(record, prepend=True, with_kwargs=True)
            )
        model(**example) if isinstance(example, Mapping) else model(*given)
    return calls


@contextlib.contextmanager
def _marking(model: nn.Module) -> Iterator[list[Place]]:
    """Marks are where `attach` would put a quantizer. Each has its position in the list."""
    places: list[Place] = []

    def marked(module: nn.Module, side: str, x: object) -> object:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            return x
        places.append(Place(module, side))
        return _mark(x, len(places) - 1)

    enter: Callable[..., Any] = lambda m, args: args and (marked(m, ARGUMENT, args[0]), *args[1:])  # noqa: E731
    leave: Callable[..., Any] = lambda m, args, y: marked(m, RESULT, y)  # noqa: E731
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(leave, prepend=True))
        yield places


def _export(module: nn.Module, call: Call) -> torch.export.ExportedProgram:
    # On a failure it prints the graph so far. The report has the reason.
    with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        tensors = tuple(tensor.detach() for tensor in _tensors(call))
        return torch.export.export(_OnTensors(module, call), tensors, strict=False)


def trace(model: nn.Module, example: Any) -> Trace:
    """In evaluation mode. Where a module cannot be traced, its children are."""

    def visit(module: nn.Module) -> None:
        if module in seen or not module._modules:
            return
        seen.add(module)
        if module in found.once:
            try:
                program = _export(module, calls[module][0])
            except Exception as error:  # someone's own code, on tensors that have no values
                why = str(error).strip().partition("\n")[0][:120]
                found.failures[module] = f"torch.export failed with {type(error).__name__}: {why}"
            else:
                found.nodes.extend(nodes := list(program.graph.nodes))
                found.places.update({n: places[n.args[1]] for n in nodes if n.target == _mark})
                found.inputs.update(
                    n for n in nodes if n.name in program.graph_signature.user_inputs
                )
                return
        for child in module.children():
            visit(child)

    with evaluating(model):
        calls, seen = _calls(model, example), set[nn.Module]()
        found = Trace([], {}, set(), {m for m, own in calls.items() if len(own) == 1}, {})
        with _marking(model) as places:
            visit(model)
    return found
