"""The import path under which bitsandbytes defines its layers."""

from kbit.nn.bnb import *  # noqa: F403
