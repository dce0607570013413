"""Keep an optimized model's blocks fused if gradient checkpointing is turned on afterwards."""

from collections.abc import Callable
from typing import Any

from kbit.fused.checkpointing import take_over
from kbit.integrations.patching import around


@around("transformers.modeling_utils", "PreTrainedModel._set_gradient_checkpointing")
def _set_checkpointing(
    original: Callable[..., None], model: Any, *args: Any, **options: Any
) -> None:
    original(model, *args, **options)
    for module in model.modules():
        take_over(module)
