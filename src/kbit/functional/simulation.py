"""Simulate 8 bits in floating point, to study what a training run can bear."""

from typing import Literal

import torch
from torch import Tensor

from kbit.formats import Format
from kbit.formats.blocks import as_blocks
from kbit.formats.presets import INT8_MAX
from kbit.functional.eight_bit import dequantize_blockwise, quantize_blockwise
from kbit.functional.maps import create_dynamic_map
from kbit.functional.statistics import estimate_quantiles
from kbit.ops.codec import check_values


def fake_quantize_int8(
    x: Tensor, dim: int | None = None, *, trim: float | None = None, stochastic: bool = False
) -> Tensor:
    """Simulate symmetric int8 quantization: round to 255 even levels, but stay in floating point.

    The gradient passes straight through.

    Args:
        x: The values.
        dim: Each vector along this dimension has a scale. By default the whole tensor has one.
        trim: Clip at this many standard deviations, where that is below the largest magnitude.
        stochastic: Round up or down at random, without bias.

    Returns:
        The rounded values, in the shape and dtype of `x`.

    Raises:
        ValueError: `trim` is not positive.
    """
    check_values(x)
    if trim is not None and not trim > 0:
        raise ValueError(f"trim must be positive, not {trim}")
    if not x.numel():
        return x.clone()
    values = x.detach().to(torch.promote_types(x.dtype, torch.float32))
    scale = torch.linalg.vector_norm(values, torch.inf, dim, keepdim=True)
    if trim is not None:
        limit = trim * values.std(dim, correction=0, keepdim=True)
        scale = limit.where((limit > 0) & (limit < scale), scale)
    levels = (values / scale.masked_fill(scale == 0, 1) * INT8_MAX).clamp(-INT8_MAX, INT8_MAX)
    if stochastic:
        levels = levels.floor() + (torch.rand_like(levels) < levels - levels.floor())
    rounded: Tensor = (levels.round() / INT8_MAX * scale).to(x.dtype)
    return rounded + (x - x.detach())  # exactly `rounded`, unlike x + (rounded - x).detach()


@torch.no_grad()
def simulate_8bit_storage_(
    weight: Tensor,
    code: Literal["dynamic", "quantile"] = "dynamic",
    *,
    exponent_bits: int | None = None,
    block_size: int = 4096,
    stochastic: bool = False,
    keep_top: int = 0,
) -> Tensor:
    """Round a tensor in place to the values that 8-bit block-wise quantization would give back.

    Args:
        weight: The values.
        code: The codebook: `"dynamic"`, or the `"quantile"`s of the tensor's own scaled blocks.
        exponent_bits: The powers of ten that the dynamic codebook spans, 7 by default.
        block_size: The group size: a power of two from 32 to 4096.
        stochastic: Round up or down at random, without bias.
        keep_top: Keep this many of each block's largest magnitudes exact, and out of its scale.

    Returns:
        `weight` itself.

    Raises:
        ValueError: An option is out of range, or `exponent_bits` comes with `"quantile"`.
    """
    check_values(weight)
    Format("dynamic8", block_size)
    if code not in ("dynamic", "quantile") or (code == "quantile" and exponent_bits is not None):
        raise ValueError(f'code is "dynamic", with exponent_bits, or "quantile"; not {code!r}')
    if not 0 <= keep_top <= block_size:
        raise ValueError(f"keep_top must be from 0 to the block size, not {keep_top}")
    count = weight.numel()
    if not count:
        return weight
    blocks = as_blocks(weight.reshape(-1), block_size)
    top = blocks.abs().topk(keep_top, dim=1).indices
    rest = blocks.scatter(1, top, 0)
    if code == "dynamic":
        table = create_dynamic_map(n=exponent_bits)
    else:
        scaled = (rest.float() / rest.abs().amax(1, keepdim=True)).nan_to_num(0).view(-1)[:count]
        # Zero and the two extremes are in every such table.
        table = torch.cat(
            [estimate_quantiles(scaled, None, 1 / 512, 253), scaled.new_tensor([-1, 0, 1])]
        )
    rand = torch.rand(max(1024, rest.numel()), device=weight.device) if stochastic else None
    stored = dequantize_blockwise(*quantize_blockwise(rest, table, blocksize=block_size, rand=rand))
    return weight.copy_(
        stored.scatter_(1, top, blocks.gather(1, top)).view(-1)[:count].view(weight.shape)
    )
