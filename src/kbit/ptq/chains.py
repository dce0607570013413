"""A model is mostly a chain of blocks, each of which takes the output of the one before."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from kbit._torch import version_of
from kbit.ptq.job import Job
from kbit.ptq.stages import Finished
from kbit.tree import layers
from kbit.tree.running import moved, run_without_cache, streamed_copy, temporarily, working_dtype


class Call(NamedTuple):
    """A block's arguments, but for the first."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, block: nn.Module, x: Tensor) -> Any:
        args, kwargs = moved(tuple(self), x.device, working_dtype(x.device))
        return _hidden(block(x.clone(), *args, **kwargs))


class Chain(NamedTuple):
    blocks: dict[str, nn.Module]
    inputs: list[Tensor]
    """The first block's, by batch."""
    calls: list[list[Call]]
    """By block and batch."""
    can_be_skipped: bool
    """Whether the model takes nothing from a block but a tensor like its input."""


def candidates(model: nn.Module) -> list[str]:
    """The prefixes of the names of blocks that may form a chain."""
    return [
        f"{name}.".lstrip(".")
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > 1
    ]


def _blocks(model: nn.Module, prefix: str) -> dict[str, nn.Module]:
    holder = model.get_submodule(prefix.removesuffix("."))
    return {prefix + name: block for name, block in holder.named_children()}


def _hidden(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) and output else output


def trace(model: nn.Module, prefix: str, data: Sequence[Any], job: Job) -> Chain | None:
    """None if the blocks form no chain."""
    originals = _blocks(model, prefix)
    if any(
        "forward" in vars(b) or b._forward_hooks or b._forward_pre_hooks for b in originals.values()
    ):
        return None
    runner, device, dtype = model, next(model.parameters()).device, None
    if layers.is_pretrained(model):  # any other need not be fit for copying or moving
        device, dtype = job.where, working_dtype(job.where)
        runner = streamed_copy(model, device, job.release, in_pieces=True)
    inputs: list[Tensor] = []
    calls: list[list[Call]] = [[] for _ in originals]
    last: Any = None
    turn, is_chain, is_plain, is_skipped = 0, True, layers.is_pretrained(model), False

    def spy(index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal last, turn, is_chain, is_plain
        x = args[0] if args else None
        is_chain = isinstance(x, Tensor) and index == turn
        is_chain = is_chain and (not index or (x is last[0] and version_of(x) == last[1]))
        if not is_chain:
            raise Finished
        if not index:
            inputs.append(moved(args[0].clone(), job.where, working_dtype(job.where)))
        calls[index].append(Call(args[1:], kwargs))
        if (turn := turn + 1) == len(calls):
            raise Finished
        output = x if is_skipped else forward(*args, **kwargs)
        is_chain = isinstance(hidden := _hidden(output), Tensor)
        is_plain = is_plain and hidden is output and is_chain and output.shape == args[0].shape
        last = hidden, version_of(hidden)
        return output

    with contextlib.ExitStack() as patches:
        for index, block in enumerate(_blocks(runner, prefix).values()):
            own = functools.partial(spy, index, block.forward)
            patches.enter_context(temporarily(block, forward=own))
        for batch in data:
            turn = 0
            with contextlib.suppress(Finished):
                run_without_cache(runner, moved(batch, device, dtype))
            if not is_chain or turn != len(calls):
                return None
            is_skipped = is_plain  # they need not run to show the next one's arguments
    is_alike = len({*map(type, originals.values())}) == 1
    return Chain(originals, inputs, calls, is_plain and is_alike)


@contextlib.contextmanager
def skipping(model: nn.Module, outputs: Mapping[str, Tensor]) -> Iterator[None]:
    """The chains with these prefixes give these outputs, and do not run."""

    def give(output: Tensor, x: Tensor, /, *_: Any, **__: Any) -> Tensor:
        return output.to(x, copy=True)

    with contextlib.ExitStack() as patches:
        for prefix, output in outputs.items():
            for block in _blocks(model, prefix).values():
                patches.enter_context(temporarily(block, forward=functools.partial(give, output)))
        yield
