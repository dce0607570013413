"""The quantizer of a layer's input, and its calibration."""

from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.types import Device

from kbit._torch import disable_dynamo, has_dispatch_mode, has_transform, version_of
from kbit.distributed.ranks import Ranks, check_alone
from kbit.formats.grid import Grid
from kbit.kernels.interface import Rounding
from kbit.methods.search import search_grid
from kbit.ops.rounding import fake_quantize, with_gain
from kbit.qat.quantizer import Quantizer
from kbit.qat.scheme import GRIDS, Scheme
from kbit.qat.steps import Step, is_recomputing
from kbit.tree.running import call, evaluating, listed

UNCALIBRATED = "call kbit.qat.calibrate(model, batches), train, or load a checkpoint first"
_MOMENTUM = 0.1
_MOST_GROWTH = 4  # so that one wild batch does not linger in the average
_PATTERNS = 2**16
_WARM_UP = 100  # training steps


def _histogram(x: Tensor) -> Tensor:
    """A count for each bfloat16 number. That needs no range, and histograms add up exactly."""
    patterns = x.detach().bfloat16().reshape(-1).view(torch.int16).int() % _PATTERNS
    return patterns.bincount(minlength=_PATTERNS)


class InputQuantizer(Quantizer):
    """Rounds activations under one scale. Unless calibrated, it fits its first training batch.

    From statistics, the scale is a fixed multiple of the mean magnitude: that of the batch in
    training, and its running average otherwise. An uncalibrated learned scale warms up that way
    too, since early in training inputs can grow faster than a gain could follow.

    A moving average of a model copies or averages only tensors. So the levels are also shown in the
    buffer `settings`, from which the average's quantizer takes them.
    """

    multiple: Tensor
    _step: Step
    _ranks: Ranks | None = None
    _met_zeros = False  # before there was a scale, in this step

    def __init__(self, scheme: Scheme, device: Device) -> None:
        super().__init__(scheme, 1, 0, device)
        self.register_buffer("multiple", self.scales.clone())
        self._seen: Tensor | None = None  # a histogram, while `calibrate` runs
        self.__setstate__({})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        vars(self).setdefault("_step", Step())
        if not self.settings.numel():  # new, or from release 0.1.0
            self.settings = self._shown(self.scales.device)
        self._last_read = -1

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Quantizer:
        self._last_read = -1
        return super()._apply(fn, recurse)

    def _shown(self, device: torch.device) -> Tensor:
        """All zeros until fitted, so that any average of these is a multiple of the last."""
        numbers = [1, *self._grid[:2], self._grid.kind == "signs", self._warm_up]
        return torch.tensor(numbers, dtype=torch.float32, device=device) * self._fitted

    def _show(self) -> None:
        self.settings.copy_(self._shown(self.settings.device))
        self._last_read = version_of(self.settings)

    def _read_shown(self) -> None:
        shown: Any = self._buffers["settings"]
        is_current = version_of(shown) == self._last_read or has_transform() or has_dispatch_mode()
        if shown.is_meta or (self._fitted and is_current):
            return
        self._last_read, (share, *numbers) = version_of(shown), shown.tolist()
        if share > 0:
            lowest, highest, signs, warm_up = (round(number / share) for number in numbers)
            if self._can_have(GRIDS[self.scheme.format], lowest, highest, signs):
                self._grid = Grid(lowest, highest, "signs" if signs else "integers")
                self._fitted = True
                if warm_up != self._warm_up:
                    self._set_warm_up(warm_up)

    def _is_calibrated(self) -> bool:
        self._read_shown()
        return self._fitted

    def _forget(self, device: torch.device) -> None:
        super()._forget(device)
        self._show()

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._read_shown()
        super()._save_to_state_dict(*args, **kwargs)

    @torch.no_grad()
    def _fit(self, histogram: Tensor) -> None:
        """`histogram` becomes that of all ranks."""
        if self._ranks:
            self._ranks.total(histogram)
        else:
            check_alone()
        patterns = histogram.nonzero()[:, 0]
        values = patterns.to(torch.int16).view(torch.bfloat16).float()
        if not values.isfinite().all():
            raise ValueError("activations with a NaN or an infinity cannot be calibrated on")
        shares = histogram[patterns] / histogram.sum()
        if not (magnitude := (values.abs() * shares).sum()):
            return
        grid, scheme = GRIDS[self.scheme.format], self.scheme
        signed = bool(values.min() < 0) if scheme.signed is None else scheme.signed
        if not signed and not scheme.zero_point:
            grid = Grid(0, 1 if grid.kind == "signs" else grid.highest - grid.lowest)
        scale = magnitude
        if grid.kind != "signs":
            _, _, found, zero = search_grid(values, grid, len(values), scheme.zero_point, shares)
            shift = 0 if zero is None else int(zero)
            grid = Grid(grid.lowest - shift, grid.highest - shift)
            scale = found if found else magnitude
        self._grid = grid
        self._start_from(scale)
        self.multiple.copy_(scale / magnitude)

    def _can_have(self, own: Grid, lowest: int, highest: int, signs: int) -> bool:
        span = 1 if own.kind == "signs" else own.highest - own.lowest
        shifted = not signs and lowest <= 0 <= highest and highest - lowest == span
        return shifted or super()._can_have(own, lowest, highest, signs)

    @disable_dynamo
    def _observe(self, x: Tensor) -> bool:
        """Returns whether there is a scale for `x` now. Zeros alone give none, and need none."""
        if self._seen is not None:
            self._seen += _histogram(x)
            return False
        if not self._is_calibrated():
            if not self.training:
                raise RuntimeError(f"an activation quantizer is not calibrated; {UNCALIBRATED}")
            if not is_recomputing():
                self._fit(_histogram(x))
                self._set_warm_up(0 if self.gain is None else _WARM_UP)
                self._met_zeros |= not self._fitted
                self._show()
            return self._fitted
        if self.training and self._step.begins():
            # The last step's flag stays up until now, since that step may be recomputed.
            self._warm_up, self._warms_up = max(self._warm_up - 1, 0), self._warm_up > 0
            self._met_zeros = False
            self._show()
        return not (self._met_zeros and not self._ranks and not x.any())

    def forward(self, x: Tensor) -> Tensor:
        if not self.training and not torch.compiler.is_compiling():
            self._read_shown()
        is_young = self.training and (self._warms_up or self._met_zeros)
        settled = self._fitted and not is_young and self._seen is None
        if not settled and not self._observe(x):
            return x
        scales, (gain, bounds) = self._buffers["scales"], self._gain_and_bounds()
        if (gain is None or self._warms_up) and self.training and (x.numel() or self._ranks):
            scales = self._scale_for(x)
            if not is_recomputing():
                self.scales.lerp_(scales.minimum(self.scales * _MOST_GROWTH), _MOMENTUM)
        if bounds is not None:
            self._count = x.shape[1:].numel()
        y = fake_quantize(x, Rounding(self._grid, x.numel(), scales), gain, bounds)
        if not settled:
            self._step.watch(y)
        return y

    @torch.no_grad()
    def _steady_scale(self) -> Tensor | None:
        """The scale, unless it is being fitted or follows each batch."""
        follows = self.training and (self.gain is None or self._warms_up)
        if follows or not self._fitted or self._seen is not None:
            return None
        return with_gain(Rounding(self._grid, 1, self.scales), self._gain_and_bounds()[0]).scales

    @torch.no_grad()
    def _scale_for(self, x: Tensor) -> Tensor:
        if self._ranks:
            own = x.abs().sum(dtype=torch.float32)
            total, count = self._ranks.total(torch.stack([own, torch.full_like(own, x.numel())]))
            magnitude = total / count
        else:
            check_alone()
            magnitude = x.abs().mean(dtype=torch.float32)
        scale = magnitude * self.multiple
        # A batch of zeros, or one that overflowed, says nothing about the next.
        return torch.where(scale.isfinite() & (scale > 0), scale, self.scales)

    @torch.no_grad()
    def _frozen_grid(self) -> Grid:
        gain, bounds = self._gain_and_bounds()
        scale = with_gain(Rounding(self._grid, 1, self.scales), gain).scales
        assert scale is not None
        return self._present_grid(bounds)._replace(scale=float(scale))


def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    forward: Callable[[nn.Module, Any], object] | None = None,
) -> None:
    """Fit the scale of each quantized activation, for the least squared error on some data.

    The model runs in evaluation mode, with quantized weights and floating-point activations.
    Nothing else in it changes, and neither does a layer that the batches do not reach. Without this
    call, the first training batch sets the scales.

    Args:
        model: A model from `prepare`.
        batches: Each is an input, a mapping of keyword arguments, or a tuple or list whose first
            item is the input, as a `DataLoader` gives. A tensor alone is one batch.
        forward: Called with the model and each batch, for any other way of running it.

    Raises:
        ValueError: The model quantizes no activations, no batch reaches one, or one is not finite.
    """
    if not (quantizers := _input_quantizers(model)):
        raise ValueError("the model quantizes no activations; see prepare(activations=...)")
    histograms = {q: q.scales.new_zeros(_PATTERNS, dtype=torch.int64) for q in quantizers}
    try:
        for quantizer, histogram in histograms.items():
            quantizer._seen = histogram
        with evaluating(model):
            for batch in listed(batches):
                (forward or call)(model, batch)
    finally:
        for quantizer in quantizers:
            quantizer._seen = None
    for module in model.modules():
        if hasattr(module, "reshard"):  # FSDP2 may still show copies, in which a change is lost
            cast(Any, module).reshard()
    for quantizer, histogram in histograms.items():
        quantizer._read_shown()
        quantizer._fit(histogram)
        if histogram.any() and not quantizer._fitted:  # only zeros, which any scale keeps
            quantizer._start_from(torch.ones_like(quantizer.scales))
            quantizer._set_warm_up(_WARM_UP)
        quantizer._show()
    if not any(histogram.any() for histogram in histograms.values()):
        raise ValueError("no batch reached a layer with quantized activations")


def synchronize(model: nn.Module, group: Any = None) -> None:
    """In distributed training, pool the activation statistics of all ranks, so that scales agree.

    With several processes, a model raises an error where it would use statistics without this. With
    it, `calibrate` is a collective call. So is a layer's training pass while its scale comes from
    statistics or warms up, and all ranks must then run the same layers.

    Args:
        model: A model from `prepare`, before or after DDP or `fully_shard`.
        group: The process group that shares the model; by default, all processes.

    Raises:
        ValueError: The model is not prepared.
        RuntimeError: `torch.distributed` is not initialized.
    """
    if not any(isinstance(module, Quantizer) for module in model.modules()):
        raise ValueError("the model has no quantizers; call kbit.qat.prepare first")
    if not torch.distributed.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group first")
    for quantizer in _input_quantizers(model):
        quantizer._ranks = Ranks(group)


def _input_quantizers(model: nn.Module) -> list[InputQuantizer]:
    return [module for module in model.modules() if isinstance(module, InputQuantizer)]
