"""The options that all optimizers share, and the checks on every setting."""

import numbers
from collections.abc import Mapping
from typing import Any, TypedDict

from torch import Tensor

from kbit.ops.clipping import HISTORY

Settings = Mapping[str, Any]
"""A parameter group, with any overrides for one parameter."""


class Options(TypedDict, total=False):
    """Keyword arguments of every optimizer. The docstring of `kbit.optim` describes them."""

    optim_bits: int
    min_8bit_size: int
    is_paged: bool
    percentile_clipping: int
    block_wise: bool
    maximize: bool
    stochastic_rounding: bool
    args: Any


DEFAULTS: Options = {
    "optim_bits": 32,
    "min_8bit_size": 4096,
    "is_paged": False,
    "percentile_clipping": HISTORY,
    "block_wise": True,
    "maximize": False,
    "stochastic_rounding": False,
}
STORAGE = ("optim_bits", "min_8bit_size", "is_paged")
"""These belong to an optimizer, and are not taken from a checkpoint that it loads."""

_NO_SKIPPING = "skip_zeros is not supported: a zero gradient steps like any other"
_NOT_NEGATIVE = frozenset(
    {"eps", "weight_decay", "momentum", "dampening", "alpha", "lr_decay", "max_unorm"}
    | {"initial_accumulator_value", "min_8bit_size", "t_alpha", "t_beta3", "ns_steps"}
)


def with_options(hyperparameters: Settings, presets: Options, options: Options) -> dict[str, Any]:
    """An optimizer's defaults, from its constructor's arguments."""
    given = dict(options)
    args = given.pop("args", None)
    if unknown := given.keys() - DEFAULTS.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    defaults = {**hyperparameters, **DEFAULTS, **presets, **given}
    return defaults | from_args(args, defaults)


def from_args(args: Any, defaults: Settings) -> dict[str, Any]:
    """The settings that an `args` object has. Any rule but Muon's takes a `max_unorm` that way."""
    if getattr(args, "skip_zeros", False):
        raise ValueError(_NO_SKIPPING)
    adds_limit = bool(getattr(args, "max_unorm", 0)) and "ns_steps" not in defaults
    names = [*DEFAULTS, "max_unorm"] if adds_limit or "max_unorm" in defaults else [*DEFAULTS]
    return {name: getattr(args, name) for name in names if hasattr(args, name)}


def check(settings: Settings, defaults: Settings, beta_count: int) -> None:
    """All but the sign of the learning rate, which a schedule may round to just below zero."""
    lr = settings["lr"]
    if not (lr.numel() == 1 if isinstance(lr, Tensor) else _is_number(lr) and lr == lr):
        raise ValueError(f"lr must be a number or a tensor with one element, not {lr!r}")
    for name in _NOT_NEGATIVE & defaults.keys():
        value = settings[name]
        if not (value >= 0 if _is_number(value) else value is None and name.startswith("t_")):
            raise ValueError(f"{name} must be a number that is not negative, not {value!r}")
    betas = settings.get("betas", ())
    if "betas" in settings and not beta_count:
        raise ValueError("this optimizer has no betas; set its momentum or alpha")
    fits = hasattr(betas, "__len__") and len(betas) == beta_count
    if not (fits and all(_is_number(beta) and 0 <= beta < 1 for beta in betas)):
        raise ValueError(f"betas must be {beta_count} numbers from 0 to below 1, not {betas!r}")
    if settings.get("skip_zeros"):
        raise ValueError(_NO_SKIPPING)
    if settings.get("max_unorm") and "max_unorm" not in defaults:
        raise ValueError("this optimizer does not support max_unorm")
    if (bits := settings["optim_bits"]) not in (8, 32):
        raise ValueError(f"optim_bits must be 8 or 32, not {bits!r}")
    if (percentile := settings["percentile_clipping"]) not in range(HISTORY + 1):
        raise ValueError(f"percentile_clipping is a whole number up to 100, not {percentile!r}")


def _is_number(value: object) -> bool:
    return isinstance(value, float | int | Tensor | numbers.Real)
