"""The GPU kernels that did not compile or start in this process. They are not tried again."""

import warnings
from typing import NamedTuple

import torch

from kbit.kernels.interface import KernelError, Kind


class Site(NamedTuple):
    """What is given up together."""

    backend: str
    operation: str
    kind: Kind
    device: torch.device

    @property
    def job(self) -> str:
        """In a user's words."""
        if isinstance(self.kind, type):
            return f"the fused step {self.kind.__name__}"
        return self.operation.removeprefix("plan_")


causes: dict[Site, str] = {}


def record(site: Site, error: KernelError) -> None:
    """Only a backend's first failure warns, since a broken compiler fails all of its kernels."""
    is_first = all(known.backend != site.backend for known in [*causes])
    causes[site] = str(error)
    if is_first:
        warnings.warn(
            f"kbit's {site.backend} kernel for {site.job} failed on {site.device}, so a slower one "
            f"runs. `kbit doctor` tries all kernels. The cause: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
