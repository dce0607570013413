"""Optimizers with 8-bit, 32-bit and paged state, under the names of bitsandbytes.

8-bit state takes about a quarter of the memory of float32 state. It is quantized block-wise, with a
scale for every 256 values. A preset such as `AdamW8bit` or `PagedLion` only changes the defaults of
its family's options. An invalid setting raises a `ValueError`.

Every optimizer takes these options by keyword, and all but the last also per parameter group:

- `optim_bits` (32): The bit width of the state, 8 or 32.
- `min_8bit_size` (4096): A parameter with fewer values has 32-bit state.
- `is_paged` (False): Keep state in pinned CPU memory where the GPU has no room for it.
- `percentile_clipping` (100, which is off): Clip each gradient at this percentile of its last 100
  norms.
- `block_wise` (True): If False, 8-bit state has one scale per tensor, which is less exact.
- `maximize` (False): Climb the gradient instead of descending it.
- `stochastic_rounding` (False): Round bfloat16 parameters without bias, so that small updates add
  up. float16 parameters are refused.
- `args` (None): An object whose attributes replace the options of the same names.

Examples:
    >>> import kbit, torch
    >>> model = torch.nn.Linear(64, 64)
    >>> optimizer = kbit.optim.AdamW8bit(model.parameters(), lr=1e-3)
    >>> model(torch.randn(8, 64)).square().mean().backward()
    >>> optimizer.step()
    >>> optimizer.state[model.weight]["state1"].dtype
    torch.uint8

References:
    - Dettmers et al., "8-bit Optimizers via Block-wise Quantization", 2022.
    - Dettmers et al., "QLoRA: Efficient Finetuning of Quantized LLMs", 2023, for paging.
"""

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
