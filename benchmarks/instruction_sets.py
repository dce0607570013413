"""The main CPU layers and the optimizer, with kbit and PyTorch held to each x86 instruction set."""

import json
import os
import subprocess
import sys
from typing import Any

import torch

from kbit.bench import contestants
from kbit.kernels.cpu import library

_LIMITS = (
    "KBIT_CPU_CAPABILITY",
    "ATEN_CPU_CAPABILITY",
    "MKL_ENABLE_INSTRUCTIONS",
    "ONEDNN_MAX_CPU_ISA",
)
_SETS = {
    "AVX2": ("avx2", "avx2", "AVX2", "AVX2"),
    "AVX-512": ("avx512bw", "avx512", "AVX512", "AVX512_CORE"),
    "AVX-512 with VBMI and VNNI": ("avx512",),
}


def each() -> dict[str, Any]:
    """The limits are read when a process starts."""
    found = {}
    for name, limits in _SETS.items():
        if limits[0] in library.available():
            environment = os.environ | dict(zip(_LIMITS, limits, strict=False))
            found[name] = json.loads(
                subprocess.check_output([sys.executable, __file__], env=environment)
            )
    return found


def _onednn(weight: torch.Tensor) -> contestants.Layer:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 256)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")


def _here() -> dict[str, Any]:
    import measure

    return {
        "nf4": measure.layers(measure.NF4, only=[], oneDNN=_onednn),
        "int8": measure.layers(measure.INT8, only=[], oneDNN=_onednn),
        "optimizer": measure.optimizers()[:1],
    }


if __name__ == "__main__":
    print(json.dumps(_here()))
