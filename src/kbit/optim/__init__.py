"""Optimizers with 8-bit, 32-bit and paged state, under the names of bitsandbytes."""

from kbit.optim import optimizer as optimizer
from kbit.optim.adam import (
    Adam,
    Adam8bit,
    Adam32bit,
    AdamW,
    AdamW8bit,
    AdamW32bit,
    PagedAdam,
    PagedAdam8bit,
    PagedAdam32bit,
    PagedAdamW,
    PagedAdamW8bit,
    PagedAdamW32bit,
)
from kbit.optim.ademamix import (
    AdEMAMix,
    AdEMAMix8bit,
    AdEMAMix32bit,
    PagedAdEMAMix,
    PagedAdEMAMix8bit,
    PagedAdEMAMix32bit,
)
from kbit.optim.lamb import LAMB, LAMB8bit, LAMB32bit
from kbit.optim.lion import Lion, Lion8bit, Lion32bit, PagedLion, PagedLion8bit, PagedLion32bit
from kbit.optim.muon import Muon8bit
from kbit.optim.overrides import GlobalOptimManager
from kbit.optim.rmsprop import (
    Adagrad,
    Adagrad8bit,
    Adagrad32bit,
    RMSprop,
    RMSprop8bit,
    RMSprop32bit,
)
from kbit.optim.sgd import LARS, SGD, LARS8bit, LARS32bit, PytorchLARS, SGD8bit, SGD32bit

__all__ = ["GlobalOptimManager", "Muon8bit"]
__all__ += ["Adam", "Adam8bit", "Adam32bit", "PagedAdam", "PagedAdam8bit", "PagedAdam32bit"]
__all__ += ["AdamW", "AdamW8bit", "AdamW32bit", "PagedAdamW", "PagedAdamW8bit", "PagedAdamW32bit"]
__all__ += ["AdEMAMix", "AdEMAMix8bit", "AdEMAMix32bit"]
__all__ += ["PagedAdEMAMix", "PagedAdEMAMix8bit", "PagedAdEMAMix32bit"]
__all__ += ["Lion", "Lion8bit", "Lion32bit", "PagedLion", "PagedLion8bit", "PagedLion32bit"]
__all__ += ["LAMB", "LAMB8bit", "LAMB32bit"]
__all__ += ["LARS", "SGD", "LARS8bit", "LARS32bit", "PytorchLARS", "SGD8bit", "SGD32bit"]
__all__ += ["Adagrad", "Adagrad8bit", "Adagrad32bit", "RMSprop", "RMSprop8bit", "RMSprop32bit"]
