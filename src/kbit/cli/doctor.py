"""`kbit doctor`."""

import os
import platform
import warnings
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import typer

from kbit._version import __version__
from kbit.cli import options, terminal, trials
from kbit.kernels import backends, failures
from kbit.methods import quantize_tensor
from kbit.ops import which_backend

_PACKAGES = ("torch", "triton", "cuda-bindings", "safetensors", "transformers", "bitsandbytes")


def doctor(as_json: options.Json = False) -> None:
    """Check the installation.

    It shows versions, devices and backends, and tries each kind of kernel on each device.
    """
    statuses = {name: backends.status(name) for name in backends.BACKENDS}
    loaded = {
        name: {"available": status.backend is not None, "detail": status.detail}
        for name, status in statuses.items()
    }
    names = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    names += ["mps"] * torch.backends.mps.is_available()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "kbit's ")  # the tables say it
        devices = {name: _examine(torch.device(name)) for name in names}
    failed = [
        {"device": str(site.device), "backend": site.backend, "kernel": site.job, "cause": cause}
        for site, cause in failures.causes.items()
    ]
    forced = os.environ.get("KBIT_BACKEND") or None
    if as_json:
        found = {"versions": versions(), "backends": loaded, "devices": devices}
        terminal.show_json({**found, "forced": forced, "failed_kernels": failed})
    else:
        rows = [(name, version or "not installed") for name, version in versions().items()]
        terminal.show_table(["Package", "Version"], rows, numeric=False)
        terminal.show()
        terminal.show_table(
            ["Backend", "Available", "Detail"],
            [(name, "yes" if s.backend else "no", s.detail) for name, s in statuses.items()],
            numeric=False,
        )
        terminal.show(f"\nKBIT_BACKEND forces {forced}\n" if forced else "")
        terminal.show_table(
            ["Device", "Name", "Backend at batch size 1", "Check"],
            [(name, *found.values()) for name, found in devices.items()],
            numeric=False,
        )
        if failed:
            terminal.show("\nThese kernels failed, so slower ones run in their place:")
            lines = [[*each.values()] for each in failed]
            terminal.show_table(["Device", "Backend", "Kernel", "Cause"], lines, numeric=False)
    if any(found["check"] != "ok" for found in devices.values()):
        raise typer.Exit(1)


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"kbit": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = None
    return found


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(models, platform.machine())}, {torch.get_num_threads()} threads"


def _examine(device: torch.device) -> dict[str, Any]:
    found = {"name": device_name(device), "backend": "none"}
    try:
        dtype = torch.float32 if device.type == "cpu" else torch.float16
        faults = [trials.fault_of(name, device, dtype) for name in trials.TRIALS]
        x = torch.randn(1, 256, dtype=dtype, device=device)
        weight = quantize_tensor(torch.randn(64, 256, device=device))
        found["backend"] = str(which_backend(x, weight))
        return found | {"check": "; ".join(filter(None, faults)) or "ok"}
    except Exception as error:  # whatever went wrong is what the user came to learn
        return found | {"check": f"failed: {error}"}
