"""The function API of bitsandbytes, as thin wrappers over `kbit.ops`."""

from kbit.functional.four_bit import (
    dequantize_4bit,
    dequantize_fp4,
    dequantize_nf4,
    gemv_4bit,
    get_4bit_type,
    quantize_4bit,
    quantize_fp4,
    quantize_nf4,
)
from kbit.functional.quant_state import QuantState

__all__ = [
    "QuantState",
    "dequantize_4bit",
    "dequantize_fp4",
    "dequantize_nf4",
    "gemv_4bit",
    "get_4bit_type",
    "quantize_4bit",
    "quantize_fp4",
    "quantize_nf4",
]
