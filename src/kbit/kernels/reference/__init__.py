"""Every operation in plain PyTorch. It runs on any device and defines the right answer.

Its matmul with float inputs is the dense one on the dequantized weight, which dispatch composes.
"""

import torch

from kbit.kernels.interface import STEP_KINDS
from kbit.kernels.reference.codec import plan_dequantize, quantize
from kbit.kernels.reference.int8 import int8_matmul, quantize_rows
from kbit.kernels.reference.int8_activations import plan_int8_activations
from kbit.kernels.reference.rounding import fake_quantize, fake_quantize_backward, rounded_to_fp8
from kbit.kernels.reference.search import best_scales, can_search
from kbit.kernels.reference.steps import plan_step
from kbit.kernels.reference.update import measure, update

OFFERS = {
    "quantize": range(1, 9),
    "plan_dequantize": (*range(1, 9), "int8", "compact", "other"),
    **dict.fromkeys(("quantize_rows", "int8_matmul", "fake_quantize", "best_scales"), ("int8",)),
    "plan_int8_activations": (4, "compact"),
    "rounded_to_fp8": ("int8",),
    "plan_step": STEP_KINDS,
    "update": (8, 32),
}


def load() -> str:
    return "plain PyTorch"


def runs_on(device: torch.device) -> bool:
    return True
