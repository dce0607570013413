"""Low-level functions, with the names and signatures of `bitsandbytes.functional`.

New code can use `kbit.quantize_tensor` and `kbit.linear` instead, which take every format.

"absmax" is the largest magnitude in a block, which serves as its scale. An argument that receives a
result, such as `out`, must match it in shape, dtype and device, or a `ValueError` is raised. Values
to quantize must be dense and floating-point, or a `TypeError` is raised.
"""

from kbit.functional.eight_bit import (
    dequantize,
    dequantize_blockwise,
    dequantize_no_absmax,
    quantize,
    quantize_blockwise,
    quantize_no_absmax,
)
from kbit.functional.four_bit import (
    dequantize_4bit,
    dequantize_fp4,
    dequantize_nf4,
    gemv_4bit,
    get_4bit_type,
    has_avx512bf16,
    quantize_4bit,
    quantize_fp4,
    quantize_nf4,
)
from kbit.functional.int8 import (
    batched_igemm,
    igemm,
    int8_double_quant,
    int8_linear_matmul,
    int8_mm_dequant,
    int8_vectorwise_dequant,
    int8_vectorwise_quant,
)
from kbit.functional.maps import (
    create_dynamic_map,
    create_fp8_map,
    create_linear_map,
    create_normal_map,
)
from kbit.functional.quant_state import QuantState, pack_dict_to_tensor, unpack_tensor_to_dict
from kbit.functional.simulation import fake_quantize_int8, simulate_8bit_storage_
from kbit.functional.statistics import (
    estimate_quantiles,
    histogram_scatter_add_2d,
    percentile_clipping,
)
from kbit.functional.update import optimizer_update_8bit_blockwise, optimizer_update_32bit

__all__ = ["QuantState", "gemv_4bit", "get_4bit_type", "has_avx512bf16"]
__all__ += ["pack_dict_to_tensor", "unpack_tensor_to_dict"]
__all__ += ["quantize_4bit", "quantize_fp4", "quantize_nf4"]
__all__ += ["dequantize_4bit", "dequantize_fp4", "dequantize_nf4"]
__all__ += ["quantize", "quantize_blockwise", "quantize_no_absmax"]
__all__ += ["dequantize", "dequantize_blockwise", "dequantize_no_absmax"]
__all__ += ["batched_igemm", "igemm", "int8_linear_matmul", "int8_mm_dequant"]
__all__ += ["int8_double_quant", "int8_vectorwise_dequant", "int8_vectorwise_quant"]
__all__ += ["create_dynamic_map", "create_fp8_map", "create_linear_map", "create_normal_map"]
__all__ += ["fake_quantize_int8", "simulate_8bit_storage_"]
__all__ += ["estimate_quantiles", "histogram_scatter_add_2d", "percentile_clipping"]
__all__ += ["optimizer_update_8bit_blockwise", "optimizer_update_32bit"]
