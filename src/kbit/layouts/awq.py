"""AWQ's GEMM layout: matrices of (in, out), with eight shuffled outputs in each int32 word."""

from torch import Tensor

from kbit.formats import QuantizedTensor
from kbit.layouts.foreign import Layer, Settings
from kbit.layouts.gptq import WORDS, Variants
from kbit.layouts.streams import codes_from, unpack_rows


class Awq:
    MARKS: tuple[str, ...] = ".qweight", ".scales"

    def __init__(self, variants: Variants) -> None:
        self._variants = variants

    @classmethod
    def of(cls, settings: Settings) -> "Awq":
        settings.choice("bits", (4,))
        for name in "version", "format", "checkpoint_format":
            settings.choice(name, ("gemm",), "gemm")
        if settings.values.get("backend") == "llm-awq":  # any other only names a kernel
            settings.refuse("backend", "llm-awq")
        settings.forbid("rotation", "adapter")
        symmetric = not settings.choice("zero_point", (True, False), True)
        return cls(Variants.of(settings, "dynamic", symmetric))

    def read(self, layer: Layer) -> QuantizedTensor:
        if layer.get("qweight") is None and getattr(layer.get("scales"), "ndim", 0) == 1:
            layer.refuse("scales", "has AWQ's scales for an activation, which kbit does not apply")
        words = layer.take("qweight", WORDS, None, None)
        width, height = len(words), 8 * words.shape[1]
        scales = layer.take_scales("scales", None, height)
        zeros = _outputs(layer.take("qzeros", WORDS, len(scales), height // 8))
        codes = codes_from(
            lambda rows: _outputs(words[:, rows.start // 8 : rows.stop // 8]).t(),
            (height, width),
            4,
        )
        return self._variants.matrix(layer, codes, 4, width, scales, zeros)


def _outputs(words: Tensor) -> Tensor:
    """From its lowest bits up, a word has the outputs 0, 2, 4, 6, 1, 3, 5 and 7."""
    fields = unpack_rows(words, 4, 8 * words.shape[1])
    return fields.reshape(len(words), -1, 2, 4).transpose(2, 3).flatten(1)
