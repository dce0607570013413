"""The import path under which bitsandbytes defined `SwitchBackLinear`."""

from kbit.nn.bnb.training import SwitchBackLinear

__all__ = ["SwitchBackLinear"]
