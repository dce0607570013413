"""Take the place of a fused block's gradient checkpoint, in each call that `replayed` can serve."""

import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from kbit._torch import in_forward_mode, is_managed_by_fsdp, tree_leaves
from kbit.formats.tensor import TensorSpec
from kbit.fused.blocks import Traits
from kbit.fused.hooks import is_fused, is_plain
from kbit.fused.modules import knows_of_training
from kbit.fused.projection import Projection, read_projection
from kbit.fused.replay import Parts, replayed
from kbit.fused.structure import Block, Unfusable, find_parts
from kbit.kernels import backends
from kbit.kernels.interface import KERNEL_TYPES, kind_of
from kbit.kernels.steps import HIGHEST_MERGED_RANK, Merge
from kbit.nn import Linear4bit, QuantLinear
from kbit.ops.modes import is_observed

_PROBED, _FUNCTION = "_kbit_probed", "_gradient_checkpointing_func"
_USUAL_OPTIONS = {"use_reentrant", "preserve_rng_state", "determinism_check"}


class _Probed(NamedTuple):
    traits: Traits
    code: list[Any]


def _skipped(block: Block) -> list[Any]:
    """The modules whose code `replayed` does not run, or could not train."""
    return [block.layer, block.mlp, block.activation, *filter(None, block.norms)]


def fuse_checkpoint(block: Block, traits: Traits) -> None:
    is_unaware = "training" not in inspect.unwrap(type(block.layer).forward).__code__.co_names
    if is_unaware and not traits.mixture and not knows_of_training(block.mlp):
        vars(block.layer)[_PROBED] = _Probed(traits, [type(m).forward for m in _skipped(block)])
        take_over(block.layer)


def take_over(module: nn.Module) -> None:
    """Only PyTorch's plain checkpoint: any other may offload, or keep more."""
    own = vars(module)
    usual: Any = own.get(_FUNCTION) if _PROBED in own else None
    if getattr(usual, "func", None) is checkpoint and _USUAL_OPTIONS.issuperset(usual.keywords):
        own[_FUNCTION] = functools.partial(_checkpoint, module, usual)


def give_back(module: nn.Module) -> None:
    own = vars(module)
    if own.pop(_PROBED, None) and is_fused(own.get(_FUNCTION)):
        own[_FUNCTION] = own[_FUNCTION].args[1]


def _checkpoint(layer: nn.Module, usual: Any, function: Any, /, *args: Any) -> Any:
    if len(args) == 1 and not is_observed(x := args[0]) and type(function) is functools.partial:
        try:
            return replayed(_read(layer, x, function.keywords), x.contiguous(), function.keywords)
        except Unfusable:
            pass
    return usual(function, *args)


def _pays_on(device: torch.device) -> bool:
    """A CPU multiplies by packed weights faster than by decoded ones."""
    return device.type == "cuda" and backends.pick("plan_step", device, Merge)[0] == "triton"


def _read(layer: Any, x: Tensor, keywords: dict[str, Any]) -> Parts:
    """The block as it stands now."""
    if not (torch.is_grad_enabled() and x.dtype in KERNEL_TYPES and x.numel()):
        raise Unfusable("there is nothing to train")
    if not _pays_on(x.device) or in_forward_mode() or is_managed_by_fsdp(layer):
        raise Unfusable("it runs in another way")
    (traits, code), block = vars(layer)[_PROBED], find_parts(layer)
    skipped, attention = _skipped(block), layer._modules["self_attn"]
    called = [*skipped, attention, *(each for group in block.linears for each in group)]
    # Those of transformers, which collect hidden states and attention weights, count here.
    is_hooked = layer._forward_hooks or attention._forward_hooks or not all(map(is_plain, called))
    if is_hooked or code != [type(m).forward for m in skipped]:
        raise Unfusable("it has hooks, or other code")
    if any(m not in called and getattr(m, "p", 1) for m in layer._modules.values()):
        raise Unfusable("it has dropout")
    linears = [[*map(read_projection, group)] for group in block.linears[:4]]
    layers, norms = [each for group in linears for each in group], traits.norms_of(block.norms)[:4]
    holders = *called, *(each.base for each in layers)
    given = *(p for m in holders for p in m._parameters.values()), *tree_leaves(keywords)
    if any(getattr(each, "requires_grad", False) for each in given):
        raise Unfusable("more than its adapters is trained")
    if torch.promote_types(dtype := layers[0].dtypes(x)[0], x.dtype) != x.dtype:
        raise Unfusable("its hidden states would widen on the way")
    weights = [each.weight for each in norms if each]
    if any((w.dtype, w.device, type(w)) != (x.dtype, x.device, nn.Parameter) for w in weights):
        raise Unfusable("its norms have another dtype")
    if not all(_can_merge(each, x, dtype) for each in layers):
        raise Unfusable("a layer of it cannot be merged")
    factor = float(vars(layer).get("residual_multiplier", 1))
    return Parts(layer, norms, linears, traits.curve, factor, dtype)


def _can_merge(layer: Projection, x: Tensor, dtype: torch.dtype) -> bool:
    (spec, parts, _), how = layer.matrix, vars(layer.base).get("_activations")
    if type(layer.base) not in (QuantLinear, Linear4bit) or (how and how.int8):
        return False
    is_usual = len(layer.adapters) <= 1 and not any(layer.dropouts) and _has_kernel(spec)
    is_here = all(
        a.down.shape[0] <= HIGHEST_MERGED_RANK and a.down.device == x.device for a in layer.adapters
    )
    is_alike = torch.is_autocast_enabled(x.device.type) or dtype == x.dtype == layer.dtypes(x)[0]
    return is_usual and is_here and is_alike and parts[0].device == x.device


@functools.cache
def _has_kernel(spec: TensorSpec) -> bool:
    has_runs = spec.shape[1] % 32 == (spec.block_size or 0) % 8 == 0
    return has_runs and kind_of(spec.format) != "other"
