"""Building blocks for quantizers of your own, with the names and signatures of Brevitas.

They are plain PyTorch modules and functions, which `kbit.qat.freeze` does not know.

A name with `ste` is a straight-through estimator (STE): it has the value of an operation such as
rounding, but passes the gradient to its input unchanged (Bengio et al., 2013). Each such function
is also available with the suffix `_impl`.
"""

from kbit.qat.brevitas.bit_width import *
from kbit.qat.brevitas.composable import *
from kbit.qat.brevitas.functions import *
from kbit.qat.brevitas.restrictions import *
from kbit.qat.brevitas.scaling import *
from kbit.qat.brevitas.ste import *
from kbit.qat.brevitas.wrappers import *

__all__ = ["BinaryQuant", "ClampedBinaryQuant", "IntQuant", "RescalingIntQuant", "TernaryQuant"]
__all__ += ["BitWidthConst", "BitWidthParameter"]
__all__ += ["ConstScaling", "IntScaling", "ParameterScaling", "ZeroZeroPoint"]
__all__ += ["FloatRestrictValue", "IntRestrictValue"]
__all__ += ["LogFloatRestrictValue", "PowerOfTwoRestrictValue"]
__all__ += ["CeilSte", "DPURoundSte", "FloorSte", "Identity", "RoundSte", "RoundToZeroSte"]
__all__ += ["TensorClamp", "TensorClampSte", "tensor_clamp", "tensor_clamp_"]
__all__ += ["binary_sign", "dpu_round", "identity", "max_int", "min_int", "round_to_zero"]
__all__ += [
    "ceil_ste",
    "ceil_ste_impl",
    "floor_ste",
    "floor_ste_impl",
    "round_ste",
    "round_ste_impl",
]
__all__ += ["dpu_round_ste", "dpu_round_ste_impl", "round_to_zero_ste", "round_to_zero_ste_impl"]
__all__ += ["binary_sign_ste", "binary_sign_ste_impl", "ternary_sign_ste", "ternary_sign_ste_impl"]
__all__ += ["scalar_clamp_ste", "scalar_clamp_ste_impl"]
__all__ += ["scalar_clamp_min_ste", "scalar_clamp_min_ste_impl"]
__all__ += ["tensor_clamp_ste", "tensor_clamp_ste_impl"]
__all__ += ["tensor_clamp_ste_", "tensor_clamp_ste_impl_"]
__all__ += ["abs_binary_sign_grad", "abs_binary_sign_grad_impl"]
