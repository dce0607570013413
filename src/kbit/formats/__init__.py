"""What the bytes mean: `Format` and its parts, `QuantizedTensor`, and bit packing."""

from kbit.formats.format import Format
from kbit.formats.tensor import QuantizedTensor

__all__ = ["Format", "QuantizedTensor"]
