"""Have transformers multiply by packed experts in groups, and peft put LoRA adapters on them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kbit.integrations.patching import around, when_defined
from kbit.nn import QuantExperts
from kbit.tree import adapters, grouping
from kbit.tree.experts import put_parameter
from kbit.tree.running import temporarily

_Method = Callable[..., Any]
_LLAMA4 = "transformers.models.llama4.modeling_llama4"


@when_defined("transformers.integrations.moe", "ALL_EXPERTS_FUNCTIONS")
def _register(functions: Any) -> None:
    functions.register(grouping.IMPLEMENTATION, grouping.forward)


@around(_LLAMA4, "Llama4TextMoe.forward")
def _route_llama4(original: _Method, moe: Any, hidden_states: Tensor) -> Any:
    """Its own code gives each token to every expert, scaled by a score that is mostly zero."""
    if not grouping.is_taken_over(adapters.unwrapped(moe.experts)):
        return original(moe, hidden_states)
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    scores, logits = moe.router(x)
    chosen, ids = scores.topk(moe.top_k)
    rows, own = (x[:, None] * chosen[..., None]).flatten(0, 1), ids.reshape(-1, 1)
    routed = moe.experts(rows, own, torch.ones_like(own, dtype=x.dtype))
    return moe.shared_expert(x) + routed.unflatten(0, ids.shape).sum(1), logits


@around(_LLAMA4, "Llama4TextExperts.forward")
def _multiply_llama4(original: _Method, holder: Any, hidden_states: Tensor, *routing: Any) -> Any:
    return (grouping.forward if routing else original)(holder, hidden_states, *routing)


@around("peft.tuners.lora.layer", "ParamWrapper._activate_lora")
def _adapt(original: _Method, wrapper: Any, names: Any) -> Any:
    """peft would add the whole update to a dense stack."""
    if not isinstance(stack := wrapper.get_param(), QuantExperts):
        return original(wrapper, names)
    added = adapters.of_stack(wrapper, names, stack.transposed)
    return temporarily(stack, _adapters=(*stack._adapters, *added))


@contextlib.contextmanager
def stacks_as_parameters(model: nn.Module) -> Iterator[None]:
    """While peft looks for its targets, each packed stack is a parameter that takes no memory."""
    for holder in [*model.modules()]:
        for name, stack in [*holder._modules.items()]:
            if isinstance(stack, QuantExperts):
                values = torch.empty((), dtype=stack.dtype, device=stack.device)
                stand_in = nn.Parameter(values.expand(stack.shape), requires_grad=False)
                vars(stand_in)["_packed"] = stack
                put_parameter(holder, name, stand_in)
    try:
        yield
    finally:
        put_stacks_back(model)


def put_stacks_back(model: nn.Module) -> None:
    for holder in [*model.modules()]:
        for name, held in [*holder._parameters.items()]:
            if isinstance(stack := getattr(held, "_packed", None), QuantExperts):
                holder._modules[name] = stack
                del holder._parameters[name]
