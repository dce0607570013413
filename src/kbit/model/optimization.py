"""`kbit.optimize`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from kbit._torch import has_function_mode
from kbit.fused import head, state
from kbit.fused.generation import check_preparation
from kbit.fused.hooks import FLAG
from kbit.fused.logits import Logits
from kbit.fused.structure import Unfusable, find_decoder
from kbit.ptq.report import some_names
from kbit.tree.checks import check_model
from kbit.tree.heap import keep_freed_memory
from kbit.tree.layers import is_pretrained
from kbit.tree.running import evaluating

_MODE = "a default device or another mode of PyTorch is in force"


@dataclass(frozen=True)
class OptimizeReport:
    """What `kbit.optimize` fused, and what it left as it was. Print it for a summary.

    Attributes:
        fused: The names of the decoder blocks that run as fused kernels.
        left: The names of the other blocks, each with the reason.
        obstacle: Why `generate` uses the ordinary loop of transformers, or None if it uses kbit's.
        loss_obstacle: Why the loss holds all logits at once, or None if it is computed in chunks.
    """

    fused: tuple[str, ...]
    left: Mapping[str, str]
    obstacle: str | None
    loss_obstacle: str | None = None

    def __str__(self) -> str:
        lines = [f"Fused {len(self.fused)} of {len(self.fused) + len(self.left)} blocks"]
        for reason in dict.fromkeys(self.left.values()):
            names = [name for name, own in self.left.items() if own == reason]
            lines.append(f"Left {some_names(names)}: {reason}")
        loop = f"the ordinary loop: {self.obstacle}" if self.obstacle else "the fast loop"
        loss = f"holds all logits: {self.loss_obstacle}" if self.loss_obstacle else "is fused"
        return "\n".join([*lines, f"generate() takes {loop}", f"The loss {loss}"])


def optimize(model: nn.Module, enabled: bool = True) -> OptimizeReport:
    """Make a transformers language model generate faster, and fine-tune in less time and memory.

    Each decoder block is recognised by its structure, and its kernels are fused only if a trial
    shows that the result is the same. `generate` then runs all blocks for a token as one CUDA
    graph, or on a CPU in one call. Training gets fused LoRA layers, norms, activations and rotary
    embeddings, and a chunked cross-entropy loss that never holds all logits.

    It works in place, and does not use `torch.compile`. No weight is copied or changed, and the
    model may be moved or given adapters afterwards. Whatever is not supported runs as before.

    Args:
        model: A quantized or floating-point model, or a peft model around one.
        enabled: False undoes the optimization.

    Returns:
        What was fused, and the reason for all that was not.

    Raises:
        TypeError: `model` is not a module, or `enabled` is not a bool.
        RuntimeError: FSDP has sharded the model already.

    Examples:
        ```python
        import kbit, torch

        model = kbit.load("HuggingFaceTB/SmolLM2-135M")
        kbit.quantize(model, "nf4", method="rtn")
        print(kbit.optimize(model))
        model.generate(torch.tensor([[504, 6376]]), max_new_tokens=16)
        ```
    """
    check_model(model)
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled must be True or False, not {enabled!r}")
    inner: Any = next(filter(is_pretrained, model.modules()), None)
    if inner is None:
        return OptimizeReport((), {}, *["it is not a transformers model"] * 2)
    state.forget(inner)
    if not enabled:
        return OptimizeReport((), {}, *["it is not optimized"] * 2)
    state.mark(inner)
    loss_obstacle = _fuse_loss(inner)
    try:
        decoder = find_decoder(inner)
    except Unfusable as reason:
        return OptimizeReport((), {}, str(reason), loss_obstacle or _try_loss(inner))
    keep_freed_memory()
    findings, obstacle = state.findings_of(inner, decoder), None
    try:
        state.read_blueprint(inner, decoder, findings, rows=1)
        check_preparation(inner)
        obstacle = _MODE if has_function_mode() else None
    except Unfusable as reason:
        obstacle = str(reason)
    blocks = {f"{decoder.name}.layers.{i}".lstrip("."): b for i, b in enumerate(findings.blocks)}
    left = {name: reason for name, reason in blocks.items() if isinstance(reason, str)}
    fused = tuple(name for name in blocks if name not in left)
    return OptimizeReport(fused, left, obstacle, loss_obstacle)


def _fuse_loss(model: Any) -> str | None:
    if not model.can_generate():
        return "it is not a language model"
    head.wrap_forward(type(model))
    if not hasattr(model.forward, FLAG):
        return "its forward method has been replaced; call kbit.optimize before that"
    if has_function_mode():
        return _MODE
    try:
        head.read_head(model)
    except Unfusable as reason:
        return str(reason)
    return None


def _try_loss(model: Any) -> str | None:
    """Only a call shows what an unknown architecture does with its logits."""
    ids = torch.ones(1, 2, dtype=torch.int64, device=model.device)
    try:
        with evaluating(model):
            logits = model(input_ids=ids, labels=ids, return_dict=True).logits
    except Exception:  # its own code, which may need other inputs than tokens
        return None
    is_fused = isinstance(logits, Logits) and logits._is_pending()
    return None if is_fused else "the model's own code needs their values"
