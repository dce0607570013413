"""The main CPU layers and the optimizer, with kbit and PyTorch held to each x86 instruction set."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import torch

from kbit.bench import contestants, suite
from kbit.kernels.cpu import library

_RUNS = 5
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
    """For each case, the run with the median speed."""
    sets = {name: limits for name, limits in _SETS.items() if limits[0] in library.available()}
    rounds = [{name: _within(limits) for name, limits in sets.items()} for _ in range(_RUNS)]

    def medians(name: str, part: str) -> list[dict[str, Any]]:
        cases = zip(*(found[name][part] for found in rounds), strict=True)
        return [sorted(timings, key=_speed)[_RUNS // 2] for timings in cases]

    return {name: {part: medians(name, part) for part in rounds[0][name]} for name in sets}


def _within(limits: Sequence[str]) -> Any:
    """They are read when a process starts."""
    environment = os.environ | dict(zip(_LIMITS, limits, strict=False))
    return json.loads(subprocess.check_output([sys.executable, __file__], env=environment))


def _speed(timing: dict[str, Any]) -> float:
    return timing["eager_us"]["dense"] / timing["eager_us"]["kbit"]


def _onednn(weight: torch.Tensor) -> contestants.Layer:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 256)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")


def _here() -> dict[str, Any]:
    import measure

    makers = {name: contestants.optimizers()[name] for name in (contestants.DENSE, "kbit")}
    steps = suite.time_optimizers(measure.SQUARE, [1], measure.DTYPE, measure.DEVICE, makers)
    return {
        "nf4": measure.layers(measure.NF4, only=[], oneDNN=_onednn),
        "int8": measure.layers(measure.INT8, only=[], oneDNN=_onednn),
        "optimizer": measure.plain(steps),
    }


if __name__ == "__main__":
    print(json.dumps(_here()))
