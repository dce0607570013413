"""Quantization-aware training (QAT): `prepare` a model, train it, and `freeze` it.

In training, weights and activations are fake-quantized: they are rounded, but stay in floating
point, and gradients pass through the rounding. The names of `kbit.qat.brevitas` are here too.
"""

from kbit.qat import brevitas
from kbit.qat.activations import calibrate, synchronize
from kbit.qat.brevitas import *  # noqa: F403
from kbit.qat.convert import freeze, prepare
from kbit.qat.layers import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    Embedding,
    Linear,
)
from kbit.qat.penalty import size_penalty
from kbit.qat.report import QatReport as Report
from kbit.qat.scheme import Scheme

__all__ = ["Report", "Scheme", "calibrate", "freeze", "prepare", "size_penalty", "synchronize"]
__all__ += ["Conv1d", "Conv2d", "Conv3d", "Embedding", "Linear"]
__all__ += ["ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]
__all__ += brevitas.__all__
