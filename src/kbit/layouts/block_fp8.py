"""The method `fp8`: E4M3 weights with scales for tiles, as in DeepSeek and Qwen, or one for all."""

from kbit.formats import QuantizedTensor
from kbit.formats.scales import TILE
from kbit.layouts.foreign import Layer, Settings, fp8


class BlockFp8:
    MARKS: tuple[str, ...] = ".weight_scale_inv", ".weight_scale"  # both multiply

    def __init__(self, settings: Settings) -> None:
        settings.choice("fmt", ("e4m3",), "e4m3")
        self._is_tiled = bool(settings.choice("weight_block_size", (None, [TILE, TILE])))

    def read(self, layer: Layer) -> QuantizedTensor:
        part = "weight_scale" if layer.get("weight_scale_inv") is None else "weight_scale_inv"
        return fp8(layer, part, self._is_tiled)
