"""The helpers in `bitsandbytes.utils`."""

import shlex
import subprocess
from collections.abc import Callable, Container

import torch
from torch import Tensor, nn

from kbit.functional import pack_dict_to_tensor as pack_dict_to_tensor
from kbit.functional import unpack_tensor_to_dict as unpack_tensor_to_dict
from kbit.nn import Int8Params, Params4bit

INVERSE_LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING = dict(
    enumerate(("row", "col32", "col_turing", "col_ampere"))
)
LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING = {
    name: number for number, name in INVERSE_LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING.items()
}


def replace_linear(
    model: nn.Module,
    linear_replacement: Callable[[int, int, bool], nn.Module],
    skip_modules: Container[str] = ("lm_head",),
    copy_weights: bool = False,
    post_processing_function: str | None = None,
) -> nn.Module:
    """Put `linear_replacement(in_features, out_features, bias)` in place of each `nn.Linear`.

    Args:
        skip_modules: Layers to leave, by the last part of their names.
        copy_weights: Give each new layer the old one's weight and bias.
        post_processing_function: The name of a method. Each old layer that has it is passed to it.
    """
    options = linear_replacement, skip_modules, copy_weights, post_processing_function
    for name, old in [*model.named_children()]:
        replace_linear(old, *options)
        if isinstance(old, nn.Linear) and name not in skip_modules:
            new = linear_replacement(old.in_features, old.out_features, old.bias is not None)
            if copy_weights:
                new.weight, new.bias = _held_like(old.weight, new), old.bias
            setattr(model, name, new)
            if post_processing_function and hasattr(old, post_processing_function):
                getattr(old, post_processing_function)(old)
    return model


def _held_like(weight: Tensor, layer: nn.Module) -> Tensor:
    """A plain parameter would never be quantized when the layer moves."""
    own = getattr(layer, "weight", None)
    waits = isinstance(own, Params4bit | Int8Params) and not vars(own).get("has_fp16_weights")
    if own is None or not waits or type(weight) is not nn.Parameter:
        return weight
    held: Tensor = type(own)(weight, False, **vars(own))
    return held


def find_outlier_dims(
    weight: Tensor,
    reduction_dim: int = 0,
    zscore: float = 4.0,
    topk: int | None = None,
    rdm: bool = False,
) -> Tensor:
    """The indices whose standard deviation along `reduction_dim` has a z-score above `zscore`.

    With `topk`, they are that many of the highest; with `rdm` too, that many random columns.
    """
    if rdm:
        if topk is None:
            raise ValueError("rdm needs topk, the number of columns to draw")
        return torch.randint(weight.shape[1], (topk,), device=weight.device)
    spread = weight.detach().std(reduction_dim)
    if topk is not None:
        return spread.topk(topk, 0).indices
    return ((spread - spread.mean()) / spread.std() > zscore).nonzero()[:, 0]


def execute_and_return(command_string: str) -> tuple[str, str]:
    """Run a command without a shell, and return its stripped output and error text."""
    done = subprocess.run(shlex.split(command_string), capture_output=True, encoding="utf-8")
    return done.stdout.strip(), done.stderr.strip()


def sync_gpu(t: Tensor) -> None:
    """Wait for the work that is queued on the tensor's GPU."""
    if t.device.type in ("cuda", "xpu"):
        torch.get_device_module(t.device).synchronize(t.device)
