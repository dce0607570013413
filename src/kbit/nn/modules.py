"""The import path under which bitsandbytes defines its layers."""

from kbit.functional import QuantState as QuantState
from kbit.nn.bnb import *  # noqa: F403
from kbit.nn.bnb.params4bit import FourBitLayer as _FourBitLayer
from kbit.optim import GlobalOptimManager as GlobalOptimManager


def fix_4bit_weight_quant_state_from_module(module: _FourBitLayer) -> None:
    """Give a 4-bit layer's weight the `quant_state` that it has lost, as a forward pass does."""
    module._state_in_use(module.weight)


def maybe_rearrange_weight(*args: object) -> None:
    """Pickles of bitsandbytes' `Linear8bitLt` name this hook. kbit's loader makes its check."""
