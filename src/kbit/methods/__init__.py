"""Choose one tensor's codes and scales."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from kbit.formats import Format, QuantizedTensor
from kbit.formats.format import as_format
from kbit.methods.gptq import ExpertInputs, Gptq
from kbit.methods.rtn import round_to_nearest
from kbit.methods.search import search_scales


class Observer(Protocol):
    """What a calibrated method learns of an input, which several layers may share."""

    rows: int

    def __init__(self, width: int, device: torch.device) -> None: ...

    def add(self, x: Tensor, in_float: Tensor | None) -> None:
        """`in_float` is the same input in the float model, if that differs and is known."""

    def quantize(
        self, weights: Sequence[Tensor], formats: Sequence[Format], outputs: Sequence[Tensor | None]
    ) -> list[QuantizedTensor]:
        """The weights of those layers, or none if the inputs were of no use. It is called once.

        `outputs` has the Hessian of each one's outputs, as the blocks on its diagonal, if known.
        """

    @classmethod
    def quantize_stack(
        cls, weight: Tensor, format: Format, count: int, inputs: ExpertInputs
    ) -> QuantizedTensor:
        """The rows of `count` experts, each for its own inputs."""


DATA_FREE = {"rtn": round_to_nearest, "search": search_scales}
CALIBRATED: dict[str, type[Observer]] = {"gptq": Gptq, "distill": Gptq}
END_TO_END = {"distill"}  # these also go by the whole model's output
FALLBACK = "search"  # for a layer that a calibrated method cannot observe


def check_method(method: str) -> None:
    if method not in (methods := [*DATA_FREE, *CALIBRATED]):
        raise ValueError(f"unknown method {method!r}; choose from {', '.join(methods)}")


def quantize_tensor(
    tensor: Tensor,
    format: Format | str = "nf4",
    *,
    block_size: int | None = None,
    nested: bool | None = None,
    method: str = "rtn",
) -> QuantizedTensor:
    """Quantize a floating-point tensor of any shape, on its own device.

    A NaN or an infinity makes its whole block non-finite.

    Args:
        tensor: The values. They are not changed.
        format: A `Format` or its name.
        block_size: The group size, in place of the format's own.
        nested: Whether to use double quantization, in place of the format's own setting.
        method: `"rtn"` is round-to-nearest, with scales that cover each block's range (absmax);
            with four levels or fewer, they follow its mean magnitude. `"search"` tries many scales
            for each block, which is slower and never worse.

    Returns:
        The codes and scales. Its `dequantize` method gives the rounded values.

    Raises:
        ValueError: The format or method is unknown, or the method needs calibration data. With
            double quantization, also for a NaN or an infinity, which would spoil other blocks.
        TypeError: `tensor` is not a dense floating-point tensor.

    Examples:
        >>> import kbit, torch
        >>> kbit.quantize_tensor(torch.tensor([-2.0, 0.0, 0.9, 2.0]), "nf4").dequantize()
        tensor([-2.0000,  0.0000,  0.8814,  2.0000])
    """
    format = as_format(format, block_size, nested)
    check_method(method)
    if method in CALIBRATED:
        raise ValueError(f"{method} needs calibration data; use kbit.quantize on a model")
    return DATA_FREE[method](tensor, format)
