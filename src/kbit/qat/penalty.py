"""The loss term that drives learned bit widths down."""

from typing import Literal

import torch
from torch import Tensor, nn

from kbit.qat.activations import InputQuantizer
from kbit.qat.quantizer import Quantizer
from kbit.qat.weights import WeightQuantizer

_KINDS: dict[str, type[Quantizer]] = {"weights": WeightQuantizer, "activations": InputQuantizer}


def size_penalty(model: nn.Module, of: Literal["weights", "activations"] = "weights") -> Tensor:
    """Compute the loss term that drives learned bit widths down. Add a multiple of it to the loss.

    Args:
        model: A model that was prepared with `Scheme(..., learn_bits=True)`.
        of: `"weights"` or `"activations"`. Activations count by their size in the last forward
            pass.

    Returns:
        The mean of the learned widths in bits, each weighted by how many values it applies to.

    Raises:
        ValueError: No such width is learned.
    """
    if of not in _KINDS:
        raise ValueError(f"a penalty is of 'weights' or 'activations', not {of!r}")
    found = [q for q in model.modules() if isinstance(q, _KINDS[of]) and q.width is not None]
    if not found:
        raise ValueError(f"no {of} have a learned width; see Scheme(learn_bits=True)")
    total = sum(quantizer._count for quantizer in found)
    return torch.stack([q._learned_bits() * (q._count / total) for q in found]).sum()
