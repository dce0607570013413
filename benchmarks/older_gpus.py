"""The paths of older GPUs, forced on this one, in float16. Each gets a process."""

import json
import os
import subprocess
import sys
from typing import Any

import torch
from whole_models import deepened, llama, ms_per_token

from kbit import Format
from kbit.bench import contestants, suite

DEVICE = torch.device("cuda")


def older_gpus() -> list[dict[str, Any]]:
    command, forced = [sys.executable, __file__], ("", "sm_80", "sm_75")
    settings = (os.environ | {"KBIT_GPU_CAPABILITY": name} for name in forced)
    return [json.loads(subprocess.check_output(command, env=each)) for each in settings]


def own_row() -> dict[str, Any]:
    row: dict[str, Any] = {"Paths": os.environ.get("KBIT_GPU_CAPABILITY") or "Its own"}
    for format, counts in (Format("nf4"), [1, 16, 64, 256]), (Format("int8"), [1, 4096]):
        makers = contestants.layer_makers(format, DEVICE)
        makers = {name: makers[name] for name in (contestants.DENSE, "kbit")}
        timings = suite.time_layers((14336, 4096), counts, format, torch.float16, DEVICE, makers)
        for each in timings:
            speed = each.device_us[contestants.DENSE] / each.device_us["kbit"]
            row[f"{format.name}, {each.rows} row{'s' * (each.rows > 1)}"] = speed
    model = deepened(llama(), Format("nf4"), torch.float16)
    return row | {"8B, ms per token": ms_per_token(model, 1, 128)}


if __name__ == "__main__":
    print(json.dumps(own_row()))
