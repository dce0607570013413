"""Run a frozen model so that the gradients at its linear layers can be seen."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kbit.ptq.losses import Output
from kbit.tree.heap import trim_heap
from kbit.tree.running import moved, run_without_cache, working_dtype

Note = Callable[[str, Tensor, Tensor], None]
"""Takes a layer's name, its input, and the gradient of its output. Both are matrices."""


def output_of(model: nn.Module, batch: Any, device: torch.device) -> Output:
    if device.type == "cpu":
        trim_heap()  # or each batch would add a tenth of its activations to the process for good
    with torch.enable_grad():
        batch = moved(batch, device, working_dtype(device))
        return Output.of(run_without_cache(model, batch), batch)


@contextlib.contextmanager
def noting_gradients(model: nn.Module, names: Iterable[str], note: Note) -> Iterator[None]:
    def watch(name: str, _: nn.Module, args: Any, kwargs: Any, y: Tensor) -> Tensor:
        held = [(*args, *kwargs.values())[0].detach().clone()]  # it may be overwritten

        def on_gradient(gradient: Tensor) -> None:
            note(name, *(t.reshape(-1, t.shape[-1]) for t in (held.pop(), gradient)))

        y = y + y.new_zeros((), requires_grad=True)
        if y.requires_grad:
            y.register_hook(on_gradient)
        return y

    with contextlib.ExitStack() as hooks, torch.enable_grad():
        for name in names:
            layer, hook = model.get_submodule(name), functools.partial(watch, name)
            hooks.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
        yield
