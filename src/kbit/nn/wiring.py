"""What lies between the layers of a frozen integer network: roundings, and folded BatchNorm."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from kbit.formats.grid import Grid
from kbit.formats.tensor import as_integers
from kbit.layouts.native import INPUT_GRID, read_input_grid, write_input_grid
from kbit.layouts.untrusted import CheckpointError, flaw_of
from kbit.ops.rounding import on_grid

# The child that rounds a module's first argument, and the one that rounds its result.
ARGUMENT, RESULT = "argument_quantizer", "result_quantizer"


def round_argument(module: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Pickles name this hook, and the next."""
    if not args:
        raise TypeError(f"{type(module).__name__} rounds its first argument; pass it by position")
    return module._modules[ARGUMENT](args[0]), *args[1:]


def round_result(module: Any, args: tuple[Any, ...], y: Tensor) -> Any:
    return module._modules[RESULT](y)


def attach(module: nn.Module, side: str, rounding: nn.Module) -> None:
    """It runs next to the module, inside any other hooks."""
    setattr(module, side, rounding.train(module.training))
    if side == ARGUMENT and round_argument not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(round_argument)
    elif side == RESULT and round_result not in module._forward_hooks.values():
        module.register_forward_hook(round_result, prepend=True)


def writable(y: Tensor) -> Tensor:
    """A residual is often added in place, which autograd forbids for a custom function's view."""
    return y.clone() if y.requires_grad and y._base is not None else y


class FixedRounding(nn.Module):
    """Rounds to a trained grid. That is stored as bit patterns, which casts leave alone."""

    grid: Tensor
    _is_hf_initialized = True

    def __init__(self, grid: Grid, device: torch.device | None = None) -> None:
        super().__init__()
        (numbers,) = write_input_grid(grid, "").values()
        self.register_buffer("grid", as_integers(numbers).to(device))
        self._grid = grid

    @staticmethod
    def _read(entries: Mapping[str, Any], key: str) -> Grid:
        stored = entries[key]
        if not flaw_of(stored) and stored.dtype == torch.int32:
            try:
                return read_input_grid({f".{INPUT_GRID}": stored.view(torch.float32)}, "")  # type: ignore[return-value]
            except CheckpointError:
                pass
        raise CheckpointError(f"{key} is not a scale, two levels and a flag")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        try:
            if (key := prefix + "grid") in state_dict:
                self._grid = self._read(state_dict, key)
        except CheckpointError as error:
            args[-1].append(str(error))
        else:
            super()._load_from_state_dict(state_dict, prefix, *args)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "FixedRounding":
        self.grid = self.grid.to(fn(self.grid).device)  # `Module.type` casts even integers
        return self

    def forward(self, x: Tensor) -> Tensor:
        return writable(on_grid(x, self._grid))

    def extra_repr(self) -> str:
        return f"levels={self._grid.lowest:g} to {self._grid.highest:g}"


class FoldedAway(nn.Identity):
    """Where a BatchNorm was. Its one entry says so in a checkpoint."""

    _is_hf_initialized = True

    def __init__(self, device: torch.device | None = None) -> None:
        super().__init__()
        self.register_buffer("folded", torch.ones(1, dtype=torch.int32, device=device))
