"""The quantizer of a layer's weight."""

import math
from typing import Any

import torch
from torch import Tensor

from kbit._torch import disable_dynamo, is_sharded
from kbit.formats import QuantizedTensor
from kbit.formats.blocks import ceil_div
from kbit.formats.tensor import block_scales
from kbit.kernels.interface import Rounding
from kbit.methods.codes import to_grid, with_codes, without_codes
from kbit.methods.ranges import by_statistics
from kbit.methods.scales import store_zeros
from kbit.methods.search import search_grid, search_scales
from kbit.ops.rounding import fake_quantize, with_gain
from kbit.qat.quantizer import Quantizer
from kbit.qat.scheme import Scheme, bits_of, gguf_format, packed_format, scale_dtype


def _fingerprint(weight: Tensor) -> float:
    return float(weight.detach().float().norm())


class WeightQuantizer(Quantizer):
    """Rounds a weight whose first dimension is its channels.

    The scales are fitted at once, and again in the first call if the weight was set in between.
    A clipped weight keeps its gradient, or it could never come back.
    """

    zeros: Tensor | None
    _scale_dtype = torch.float32

    def __init__(self, scheme: Scheme, weight: Tensor) -> None:
        if not (count := weight.numel()):
            raise ValueError(f"a weight of shape {tuple(weight.shape)} has nothing to quantize")
        row, unit = count // len(weight), scheme.granularity
        if own := gguf_format(scheme):
            unit = own.block_size
        size = min(unit, count) if isinstance(unit, int) else count if unit == "tensor" else row
        blocks = ceil_div(count, size) if scheme.scale == "learned" else 0
        super().__init__(scheme, blocks, size, weight.device)
        self._count, self._scale_dtype = count, scale_dtype(scheme)
        self.register_buffer("zeros", torch.zeros_like(self.scales) if scheme.zero_point else None)
        self._fit(weight)

    @torch.no_grad()
    def _fit(self, weight: Tensor) -> None:
        if is_sharded(weight):
            raise RuntimeError(
                "a sharded weight cannot be fitted; load float weights before fully_shard"
            )
        self._fitted, self._fitted_to = False, math.nan
        if self.gain is None or weight.is_meta:
            return
        scales: Tensor | None
        if own := gguf_format(self.scheme):  # its scales have either sign
            scales, zeros = block_scales(search_scales(weight, own)), None
        else:
            is_shifted = self.zeros is not None
            _, _, scales, zeros = search_grid(weight, self._grid, self._block_size, is_shifted)
        assert scales is not None
        # No factor lifts a scale off zero. Such a block takes the others' mean, or a usual start.
        empty = scales == 0
        usual = math.sqrt(len(weight) / weight.numel()) / self._grid.highest
        mean = (scales.abs().nan_to_num(0, 0).sum() / (~empty).sum()).nan_to_num(usual)
        self._start_from(torch.where(empty, mean, scales))
        if self.zeros is not None and zeros is not None:
            self.zeros.copy_(zeros.masked_fill(empty, 0))
        self._fitted, self._fitted_to = False, _fingerprint(weight)

    @disable_dynamo
    def _confirm(self, weight: Tensor) -> None:
        """Gains that are set, as in a moving average of a model, go with the scales as they are."""
        if not weight.is_meta:
            learned = not math.isnan(self._fitted_to) and any(p.any() for p in self.parameters())
            if not learned and _fingerprint(weight) != self._fitted_to:
                self._fit(weight)
            self._fitted = True

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if prefix + "settings" in state_dict:
            self._fitted_to = math.inf  # to a weight that is not known
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _rounding(self, weight: Tensor) -> Rounding:
        if self.scheme.scale == "statistics":
            return by_statistics(weight, self._grid, self._block_size, self.scheme.zero_point)
        if not self._fitted and (math.isnan(self._fitted_to) or not torch.compiler.is_compiling()):
            self._confirm(weight)
        buffers = self._buffers
        return Rounding(self._grid, self._block_size, buffers["scales"], buffers["zeros"])

    def forward(self, weight: Tensor) -> Tensor:
        if weight.numel() != self._count:
            raise ValueError(f"the weight has {weight.numel()} values now, and not {self._count}")
        how, (gain, bounds) = self._rounding(weight), self._gain_and_bounds()
        if self._scale_dtype != torch.float32:  # the gain is in the scales, and keeps its gradient
            how, gain = self._as_stored(how, gain), None if gain is None else gain - gain.detach()
        return fake_quantize(weight, how, gain, bounds, mask=False)

    @torch.no_grad()
    def _as_stored(self, how: Rounding, gain: Tensor | None) -> Rounding:
        scales = with_gain(how, gain).scales
        assert scales is not None
        return how._replace(scales=scales.to(self._scale_dtype).float())

    def _channel_scales(self, weight: Tensor) -> Tensor | None:
        """If the levels are integers and each channel has one scale, as integer kernels need."""
        if self._grid.kind == "nf4" or self._block_size not in (weight[0].numel(), self._count):
            return None
        return self._as_stored(self._rounding(weight), self._gain_and_bounds()[0]).scales

    @torch.no_grad()
    def _pack(self, weight: Tensor) -> QuantizedTensor:
        """What decodes to `self(weight)`."""
        start, (gain, bounds) = self._rounding(weight), self._gain_and_bounds()
        _, size, scales, zeros = self._as_stored(start, gain)
        if size == weight.numel() and not gguf_format(self.scheme):  # kernels take one for each row
            size //= len(weight)
            scales, zeros = (t if t is None else t.repeat(len(weight)) for t in (scales, zeros))
        assert scales is not None
        grid = self._present_grid(bounds)
        format = packed_format(self.scheme, bits_of(grid), size)
        stored = [part.clone() for part in store_zeros(format._parts.offset, zeros)]
        like = without_codes(weight, format, [scales.to(self._scale_dtype, copy=True)], stored)
        return with_codes(weight, like, to_grid(grid))
