"""Change a model's structure for quantization-aware training, and again to load its result."""

import contextlib
import copy
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from kbit.layouts.untrusted import CheckpointError
from kbit.nn.unfused import UNFUSED, unfuse
from kbit.nn.wiring import ARGUMENT, RESULT, FixedRounding, FoldedAway, attach
from kbit.tree.layers import dense_weight, module_names
from kbit.tree.replacing import put
from kbit.tree.selection import sharers_of

NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_UNFUSED_KEYS = "q_proj.weight", "ih_l0.weight"


class Snapshot:
    """A module's class, attributes, children and hooks. The values of tensors are not kept."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._kind, self._attributes = module, type(module), dict(vars(module))
        self._tables = [(t, copy.copy(t)) for t in vars(module).values() if isinstance(t, dict)]

    def restore(self) -> None:
        for table, content in self._tables:
            if [*table] != [*content] or any(table[key] is not content[key] for key in table):
                table.clear()
                table.update(content)
        self._module.__class__, self._module.__dict__ = self._kind, self._attributes


@contextlib.contextmanager
def undone_on_error(model: nn.Module) -> Iterator[dict[nn.Module, Snapshot]]:
    snapshots = {module: Snapshot(module) for module in model.modules()}
    try:
        yield snapshots
    except BaseException:
        for snapshot in snapshots.values():
            snapshot.restore()
        raise


def unfusable(model: nn.Module) -> list[nn.Module]:
    """Its attention and recurrent layers, unless their weights are computed or tied to others."""
    owners = sharers_of(model.modules())
    return [
        module
        for module in model.modules()
        if type(module) in UNFUSED and "forward" not in vars(module)
        if not any(isinstance(value, Tensor) for value in vars(module).values())
        if all(_is_plain(child) for child in module.children())
        if all(len(others) == 1 for others in owners.values() if module in others)
    ]


def _is_plain(projection: nn.Module) -> bool:
    is_linear = type(projection).forward is nn.Linear.forward
    return is_linear and isinstance(projection.weight, nn.Parameter)


def leave_fast_paths(model: nn.Module) -> None:
    """In evaluation, PyTorch's encoder would read its layers' float weights and not call them."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


def fold_away(model: nn.Module, names: Collection[str], device: torch.device) -> None:
    """Put nothing in the place of the BatchNorm with these names, other than its hooks."""
    old, new = model.get_submodule(next(iter(names))), FoldedAway(device)
    vars(new).update(
        {key: hooks for key, hooks in vars(old).items() if key.startswith("_forward_")}
    )
    new._modules = old._modules
    for name in names:
        put(model, name, new.train(old.training))


def is_rewired(model: nn.Module) -> bool:
    """Whether it has another structure than its class gives it."""
    kinds = FixedRounding, FoldedAway, *UNFUSED.values()
    return any(isinstance(module, kinds) for module in model.modules())


def rewire(model: nn.Module, dense: Mapping[str, Tensor], packed: Collection[str]) -> None:
    """Give a float model the structure of the frozen one whose entries have these keys."""

    def device(module: nn.Module) -> torch.device:
        return next(itertools.chain(module.parameters(), model.parameters())).device

    keys, modules = {*dense, *packed}, module_names(model)
    folds = any(key.endswith(".folded") for key in dense)
    module: Any
    for module, names in modules.items():
        prefix = f"{names[0]}." if names[0] else ""
        if type(module) in UNFUSED and any(prefix + key in keys for key in _UNFUSED_KEYS):
            unfuse(module)
            leave_fast_paths(model)
        for side in ARGUMENT, RESULT:
            if (key := f"{prefix}{side}.grid") in dense and not hasattr(module, side):
                if not can_round(module):
                    raise CheckpointError(f"{key} is not in the model")
                attach(module, side, FixedRounding(FixedRounding._read(dense, key), device(module)))
        if type(module) in NORMS and prefix + "folded" in dense:
            fold_away(model, names, device(module))
        gains_bias = folds and prefix + "weight" in keys and prefix + "bias" in dense
        if gains_bias and getattr(module, "bias", False) is None:
            size = getattr(module, "out_channels", None) or len(dense_weight(module))
            module.bias = nn.Parameter(module.weight.new_zeros(size))


def can_round(module: nn.Module) -> bool:
    """Whether it can have a quantizer as a child. A container would run that as a layer."""
    code = getattr(type(module).forward, "__code__", None)
    runs_children = {"children", "named_children", "_modules"} & {*getattr(code, "co_names", ())}
    return not (runs_children or isinstance(module, nn.Sequential | nn.ModuleDict | nn.ModuleList))
