"""What a quantized tensor is: codebooks, bit packing, scale encodings and checkpoint keys."""

from kbit.formats.format import Format
from kbit.formats.tensor import QuantizedTensor

__all__ = ["Format", "QuantizedTensor"]
