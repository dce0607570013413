"""What the quantizers of weights and of activations share: their state, and how it is stored."""

import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.types import Device

from kbit.formats.grid import Grid
from kbit.layouts.untrusted import flaw_of
from kbit.qat.brevitas.ste import round_ste
from kbit.qat.scheme import GRIDS, Scheme, bits_of

_FEWEST_BITS, _MOST_BITS = 2, 8
# Adam moves a parameter by about its learning rate in a step, too little for whole bits.
_BITS_PER_UNIT = 10
_VERSION = 1
_DAMAGED = "the checkpoint's settings are damaged, or from a newer kbit"


class Quantizer(nn.Module):
    """A scale is `scales * exp(gain)`: a fitted start, times a learned factor.

    So it stays positive, one learning rate suits scales of any size, and weight decay pulls it
    toward its start and not toward zero. A learned width is likewise its start plus `width`.
    """

    scales: Tensor
    settings: Tensor
    gain: nn.Parameter | None
    width: nn.Parameter | None

    def __init__(self, scheme: Scheme, blocks: int, block_size: int, device: Device) -> None:
        super().__init__()
        self.scheme, self._block_size = scheme, block_size
        self._grid, self._fitted = GRIDS[scheme.format], False
        self._set_warm_up(0)
        self._count = 1  # of the values that it rounds, for the size penalty
        zeros = torch.zeros(blocks, dtype=torch.float32, device=device)
        self.register_buffer("scales", zeros + 1)
        # torch.distributed.checkpoint takes only keys that it finds among a module's tensors.
        self.register_buffer("settings", zeros.new_empty(0, dtype=torch.int64))
        self.register_parameter("gain", nn.Parameter(zeros) if scheme.scale == "learned" else None)
        self.register_parameter(
            "width", nn.Parameter(zeros.new_zeros(())) if scheme.learn_bits else None
        )

    @property
    def bits(self) -> int:
        """The width at present."""
        return bits_of(self._grid) if self.width is None else int(self._learned_bits().detach())

    def _learned_bits(self) -> Tensor:
        assert self.width is not None
        start = bits_of(self._grid)
        with torch.no_grad():  # or a penalty would push it ever further past a limit
            self.width.clamp_(*((n - start) / _BITS_PER_UNIT for n in (_FEWEST_BITS, _MOST_BITS)))
        return round_ste(self.width * _BITS_PER_UNIT + start)

    def _gain_and_bounds(self) -> tuple[Tensor | None, Tensor | None]:
        parameters = self._parameters  # nn.Module's attribute lookup is slow
        if parameters["width"] is None:
            return parameters["gain"], None
        bits = self._learned_bits()
        # The range stays as the width changes: a bit less makes the steps twice as long.
        gain = (bits_of(self._grid) - bits) * math.log(2) + cast(Tensor, self.gain)
        levels = bits.exp2()
        lowest = levels * (-0.5 if self._grid.lowest else 0)
        return gain, torch.stack([lowest, lowest + levels - 1])

    def _present_grid(self, bounds: Tensor | None) -> Grid:
        return self._grid if bounds is None else Grid(*bounds.round().tolist())

    @torch.no_grad()
    def _start_from(self, scales: Tensor) -> None:
        self.scales.copy_(scales)
        for parameter in self.parameters():
            parameter.zero_()
        self._fitted = True
        self._set_warm_up(0)

    def _forget(self, device: torch.device) -> None:
        if self.scales.is_meta:
            self.to_empty(device=device)
        self._start_from(torch.ones_like(self.scales))
        self._fitted = False

    def _set_warm_up(self, steps: int) -> None:
        """A compiler sees only the flag, or each count would be compiled afresh."""
        self._warm_up, self._warms_up = steps, steps > 0

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Quantizer":
        def keep_float32(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        was_meta = self.scales.is_meta
        nn.Module._apply(self, keep_float32, recurse)
        if was_meta:  # now, since under FSDP2 a forward pass can change only copies
            for tensor in *self.parameters(), self.settings:
                tensor.detach().zero_()
        return self

    def _settings(self) -> list[int]:
        """All that must agree with a checkpoint."""
        scheme = self.scheme
        flags = scheme.zero_point, scheme.scale == "learned", scheme.learn_bits
        signed = -1 if scheme.signed is None else scheme.signed
        return [_VERSION, list(GRIDS).index(scheme.format), self._block_size, *flags, signed]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        grid = *self._grid[:2], self._grid.kind == "signs"
        numbers = [*self._settings(), self._fitted, self._warm_up, *grid]
        destination[prefix + "settings"] = torch.tensor([int(n) for n in numbers], device="cpu")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        *_, missing_keys, _, error_msgs = args
        stored = state_dict.pop(key := prefix + "settings", None)
        if stored is None:
            missing_keys.append(key)
        elif problem := self._misfit(stored):
            error_msgs.append(f"{prefix.rstrip('.')}: {problem}")
            return
        else:
            fitted, warm_up, lowest, highest, signs = map(int, stored[-5:].tolist())
            self._set_warm_up(warm_up)
            kind: Any = "nf4" if self._grid.kind == "nf4" else "signs" if signs else "integers"
            self._grid, self._fitted = Grid(lowest, highest, kind), bool(fitted)
        state_dict[key] = self._shown(state_dict.get(prefix + "scales", self.scales).device)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _shown(self, device: torch.device) -> Tensor:
        """What the buffer `settings` holds. A state dict has other numbers under its name."""
        return torch.empty(0, dtype=torch.int64, device=device)

    def _misfit(self, stored: Any) -> str | None:
        mine = self._settings()
        if flaw_of(stored) or stored.shape != (len(mine) + 5,) or not _is_whole(stored):
            return _DAMAGED
        *theirs, fitted, warm_up, lowest, highest, signs = map(int, stored.tolist())
        if theirs != mine:
            return f"the checkpoint is {_text(theirs)}, not {_text(mine)}"
        own = GRIDS[self.scheme.format]
        sound = fitted in (0, 1) and warm_up >= 0
        return None if sound and self._can_have(own, lowest, highest, signs) else _DAMAGED

    def _can_have(self, own: Grid, lowest: int, highest: int, signs: int) -> bool:
        """Whether fitting could have made these levels of the scheme's `own`."""
        return (lowest, highest, signs) == (own.lowest, own.highest, own.kind == "signs")

    def extra_repr(self) -> str:
        return str(self.scheme)


def _is_whole(settings: Tensor) -> bool:
    return all(number % 1 == 0 for number in settings.tolist())


def _text(settings: list[int]) -> str:
    version, format, block_size, zero_point, learned, learn_bits, signed = settings
    try:
        if version == _VERSION:
            options: Any = {"zero_point": bool(zero_point), "learn_bits": bool(learn_bits)}
            options |= {} if learned else {"scale": "statistics"}
            options |= {} if signed < 0 else {"signed": bool(signed)}
            return str(Scheme(list(GRIDS)[format], granularity=block_size or None, **options))
    except (ValueError, IndexError):
        pass
    return "damaged or from a newer kbit"
