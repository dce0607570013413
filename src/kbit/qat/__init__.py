"""Quantization-aware training: `prepare`, train, `freeze`; and the primitives of Brevitas."""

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
