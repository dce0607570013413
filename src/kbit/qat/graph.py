"""Read from a traced model which BatchNorm folds, and where activations are to be rounded.

A tensor is rounded once, before its readers part. The model's code stays as it is, so that can be
only at a layer's input, or where the tensor enters or leaves a module.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from kbit.nn.conv_transpose import TRANSPOSED
from kbit.nn.wiring import ARGUMENT, RESULT
from kbit.qat.scheme import Scheme
from kbit.qat.tracing import Place, Trace
from kbit.tree import layers
from kbit.tree.rewiring import NORMS, can_round

# Rounding before one of these gives the same as rounding after it.
_COMMUTING = {
    *("relu", "dropout", "feature_dropout", "alias", "clone", "contiguous", "detach"),
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose"),
    *(f"{name}{n}d" for name in ("max_pool", "upsample_nearest") for n in (1, 2, 3)),
}
_CLAMPS = {"relu6", "hardtanh", "clamp"}  # an integer kernel includes these in its own rounding
_POOLS = {"mean", *(f"{name}avg_pool{n}d" for name in ("", "adaptive_") for n in (1, 2, 3))}
_JOINS = {"add": "a sum", "cat": "a concatenation", "concat": "a concatenation"}
_JOINS |= dict.fromkeys(_POOLS, "a pooling")


class Boundary(NamedTuple):
    place: Place
    scheme: Scheme
    before_relu: bool
    readers: list[nn.Module]
    """The layers that need no quantizer of their own."""
    device: torch.device


class Roundings(NamedTuple):
    boundaries: list[Boundary]
    sharers: list[list[nn.Module]]
    """Layers that read one tensor, and so can have one quantizer."""
    gaps: list[tuple[nn.Module, str]]


def _operator(node: fx.Node) -> str:
    """Its name, in place or not. Padding with zeros commutes as a view does."""
    name = getattr(node.target, "__name__", "").partition(".")[0].removesuffix("_")
    pads_zeros = name == "pad" and node.args[2:] in ((), ("constant",), ("constant", 0))
    return "view" if pads_zeros else name


def _is_convolution(module: object) -> bool:
    return isinstance(module, (nn.Conv1d, nn.Conv2d, nn.Conv3d, *TRANSPOSED))


class Graph:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._varying = trace, set(trace.inputs)
        for node in trace.nodes:
            if not self._varying.isdisjoint(node.all_input_nodes):
                self._varying.add(node)

    def _layer(self, node: fx.Node, side: str) -> Any:
        """The layer or BatchNorm of which this is the mark. What lies within one is not read."""
        module, own = self._trace.places.get(node, (None, None))
        is_layer = _is_convolution(module) or isinstance(module, NORMS) or layers.is_linear(module)  # type: ignore[arg-type]
        return module if own == side and is_layer else None

    def _is_plain_mark(self, node: fx.Node) -> bool:
        is_layer = self._layer(node, ARGUMENT) or self._layer(node, RESULT)
        return node in self._trace.places and not is_layer

    def _commutes(self, node: fx.Node) -> bool:
        return self._is_plain_mark(node) or _operator(node) in _COMMUTING

    def _users(self, node: fx.Node) -> list[fx.Node]:
        return [user for user in node.users if not _operator(user).startswith("_assert")]

    def _trunk(self, node: fx.Node) -> list[fx.Node]:
        """From `node` on, until the tensor has several users or one that computes."""
        trunk = [node]
        while len(users := self._users(trunk[-1])) == 1:
            if not (self._commutes(users[0]) or _operator(users[0]) in _CLAMPS):
                break
            trunk += users
        return trunk

    def _readers(self, node: fx.Node) -> Iterator[fx.Node]:
        for user in self._users(node):
            yield from self._readers(user) if self._commutes(user) else [user]

    def norms(self) -> dict[nn.Module, nn.Module]:
        """For each layer, the BatchNorm that alone reads its output, by its channels."""
        found: dict[nn.Module, Any] = {}
        for node in self._trace.nodes:
            if (layer := self._layer(node, RESULT)) not in self._trace.once:
                continue
            rank, parameters = node.meta["val"].dim(), node.all_input_nodes[0].all_input_nodes[1:]
            if any(len(self._users(parameter)) > 1 for parameter in parameters):
                continue  # other code reads the weight, and would see it change
            while len(users := self._users(node)) == 1 and self._is_plain_mark(users[0]):
                node = users[0]
            norm = self._layer(users[0], ARGUMENT) if len(users) == 1 else None
            is_norm = type(norm) in NORMS and norm in self._trace.once
            if is_norm and not isinstance(layer, NORMS) and rank == layer.weight.dim():
                found[layer] = norm
        return found

    def roundings(
        self,
        schemes: Mapping[nn.Module, Scheme],
        folds: Mapping[nn.Module, nn.Module],
        residuals: Scheme | None,
    ) -> Roundings:
        """`schemes` has that of each layer's input, if it is quantized."""
        sources: dict[fx.Node, fx.Node] = {}
        trunks: dict[fx.Node, list[fx.Node]] = {}
        integer, needs = set[fx.Node](), dict[fx.Node, str]()
        folded_into = {norm: layer for layer, norm in folds.items()}
        for node in self._trace.nodes:
            if node not in sources and self._commutes(node):
                sources[node] = sources[node.all_input_nodes[0]]
            if node in sources:
                continue
            trunks[node] = self._trunk(node)
            sources |= dict.fromkeys(trunks[node], node)
            layer = self._layer(node, RESULT)
            operands = [sources[operand] for operand in node.all_input_nodes]
            if layer not in folds and (layer := folded_into.get(layer, layer)) in schemes:
                integer.add(node)
                if _is_convolution(layer):  # its integer kernel has no float output
                    needs[node] = "a convolution"
            elif not integer.isdisjoint(operands) and self._is_join(node, trunks[node][-1]):
                integer.add(node)
                needs = dict.fromkeys([*operands, node], _JOINS[_operator(node)]) | needs

        found = Roundings([], [], [])
        for node, trunk in trunks.items():
            readers, groups = [*self._readers(trunk[-1])], defaultdict(list)
            for layer in (self._layer(reader, ARGUMENT) for reader in readers):
                if layer in schemes and layer in self._trace.once:
                    groups[schemes[layer]].append(layer)
            is_rounded = [*map(len, groups.values())] == [len(readers)]
            if residuals and node in needs and not is_rounded:
                scheme = next((s for s in groups if s.format == residuals.format), residuals)
                if spot := self._spot(trunk):
                    # A ReLU or padding on the way to a layer makes zeros, which are no signs.
                    served = [] if scheme.format == "binary" else groups.pop(scheme, [])
                    device = node.meta["val"].device
                    found.boundaries.append(Boundary(spot[0], scheme, spot[1], served, device))
                else:
                    why = f"{needs[node]} stays float, since a tensor of it passes no module's edge"
                    found.gaps.append((self._owner(node), why))
            found.sharers.extend(group for group in groups.values() if len(group) > 1)
        return found

    def _is_join(self, node: fx.Node, end: fx.Node) -> bool:
        """Whether it can run in integers, to some use. A transformer's sums feed float norms."""
        is_plain = _operator(node) != "add" or (len(node.all_input_nodes) == 2 and not node.kwargs)
        if _operator(node) not in _JOINS or not is_plain:
            return False
        return all(
            operand in self._varying and operand.meta["val"].is_floating_point()
            for operand in node.all_input_nodes
        ) and all(
            self._layer(reader, ARGUMENT) or _operator(reader) in _JOINS or reader.op == "output"
            for reader in self._readers(end)
        )

    def _spot(self, trunk: list[fx.Node]) -> tuple[Place, bool] | None:
        """The last place on it that can round, and whether a ReLU comes after that."""
        before_relu = False
        for node in reversed(trunk):
            place = self._trace.places.get(node)
            if place and place.module in self._trace.once and can_round(place.module):
                return place, before_relu
            if _operator(node) in _CLAMPS:
                break
            before_relu |= _operator(node) == "relu"
        return None

    def _owner(self, node: fx.Node) -> nn.Module:
        """The innermost module that returns after it, and was not entered after it."""
        entered = set()
        for later in self._trace.nodes[self._trace.nodes.index(node) :]:
            module, side = self._trace.places.get(later, (None, None))
            if side == RESULT and module not in entered and module is not None:
                return module
            entered.add(module)
        return next(iter(self._trace.once))
