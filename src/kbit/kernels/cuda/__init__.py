"""CUDA C++, compiled at run time, for the matmuls that Triton does not do fast enough."""

import torch

from kbit.kernels.cuda import compiler
from kbit.kernels.cuda.grouped import plan_grouped
from kbit.kernels.cuda.int8_matmul import int8_matmul, plan_llm_int8
from kbit.kernels.cuda.linear import plan_linear
from kbit.kernels.cuda.steps import plan_step
from kbit.kernels.interface import TUNED_KINDS, require_gpu
from kbit.kernels.steps import Project

OFFERS = {
    **dict.fromkeys(("plan_linear", "plan_grouped"), TUNED_KINDS),
    **dict.fromkeys(("int8_matmul", "plan_llm_int8"), ("int8",)),
    "plan_step": (Project,),
}


def load() -> str:
    require_gpu()
    return "NVRTC {}.{}".format(*compiler.version())


def runs_on(device: torch.device) -> bool:
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    return (major, minor) >= (7, 5) and 10 * major + minor in compiler.architectures()
