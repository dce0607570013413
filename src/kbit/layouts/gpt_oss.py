"""gpt-oss's MXFP4: a stack of experts as `<name>_blocks` and `<name>_scales`."""

import torch

from kbit.formats import Format, QuantizedTensor
from kbit.layouts.foreign import Layer, Settings, e8m0_scales, fp4


class GptOss:
    MARKS: tuple[str, ...] = ("_blocks",)

    def __init__(self, settings: Settings) -> None:
        """The method has no variants."""

    def read(self, layer: Layer) -> QuantizedTensor:
        """All experts' rows. The file has them as (out, in), although the model has not."""
        blocks = layer.take("blocks", (torch.uint8,), None, None, None, 16)
        scales = e8m0_scales(layer, "scales", *blocks.shape[:3])
        return fp4(Format("mxfp4"), blocks.flatten(0, 1).flatten(1), scales)
