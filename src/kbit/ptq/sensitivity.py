"""Which errors in a layer's output reach the model's output, from the float model's gradients."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kbit.formats.blocks import ceil_div
from kbit.methods.curvature import in_groups
from kbit.ptq.gradients import noting_gradients, output_of
from kbit.ptq.job import Job
from kbit.ptq.losses import Target
from kbit.tree import layers
from kbit.tree.running import streamed_copy

_LEAST_WEIGHT = 0.02  # of a row, where the mean is one
_TEMPER = 0.6  # an exponent on the weights of rows, or a few would drown the rest
# Outputs whose errors are weighed together. More are better, while their Hessians fit.
_GROUPS, _MOST_BYTES = (2048, 1024, 512, 256), 3 * 2**30


class Sensitivity(NamedTuple):
    rows: Mapping[str, Mapping[int, Tensor]] = {}
    """By layer and batch: how much each row of the input counts. The mean is one."""
    outputs: Mapping[str, Tensor] = {}
    """By layer: the Hessian of its outputs, as the blocks on its diagonal."""
    targets: Sequence[Target] = ()
    """For each batch, the held-out ones last."""

    def weighted(self, x: Tensor, names: Sequence[str], batch: int) -> Tensor:
        """The input of these layers, so that a row's share of the Hessian is what it counts."""
        known = [self.rows.get(name, {}).get(batch) for name in names]
        fitting = [
            each for each in known if each is not None and len(each) * x.shape[-1] == x.numel()
        ]
        if not fitting:
            return x
        weights = torch.stack(fitting).mean(0).add_(_LEAST_WEIGHT).sqrt_()
        return x * weights.to(x.device).view(*x.shape[:-1], 1)


def group_sizes(heights: Mapping[str, int]) -> dict[str, int]:
    """For layers with so many outputs, the sizes of the blocks of their Hessians."""
    for most in _GROUPS:
        sizes = {name: ceil_div(own, ceil_div(own, most)) for name, own in heights.items()}
        if sum(4 * heights[name] * size for name, size in sizes.items()) <= _MOST_BYTES:
            break
    return sizes


def measure(
    model: nn.Module, names: Sequence[str], data: Sequence[Any], held_out: Sequence[Any], job: Job
) -> tuple[Any, ...]:
    """The fields of a `Sensitivity` of the named linear layers."""
    twin = streamed_copy(model, job.where, job.release)
    generator = torch.Generator(job.where).manual_seed(0)
    rows: dict[str, dict[int, Tensor]] = {name: {} for name in names}
    outputs: dict[str, Tensor] = {}
    targets: list[Target] = []
    repeated: set[str] = set()
    sizes = group_sizes({name: layers.outline_of(model, name).shape[0] for name in names})

    def note(name: str, x: Tensor, gradient: Tensor) -> None:
        if len(targets) in rows[name]:
            repeated.add(name)
        rows[name][len(targets)] = gradient.float().square().sum(1).pow(_TEMPER).cpu()
        # A row with a large input has a large error.
        weighted = gradient * x.float().norm(dim=1, keepdim=True).pow(_TEMPER)
        groups = in_groups(weighted.T, sizes[name])
        if name in outputs:
            outputs[name].baddbmm_(groups, groups.mT)
        else:
            outputs[name] = groups @ groups.mT

    with noting_gradients(twin, names, note):
        for batch in job.track([*data, *held_out], "Weighing"):
            output = output_of(twin, batch, job.where)
            if len(targets) < len(data):
                output.probe(generator).backward()
            targets.append(output.as_target())
            del output
    weights = {}
    for name, own in rows.items():
        if (
            own
            and name not in repeated
            and 0 < (mean := torch.cat([*own.values()]).mean()) < torch.inf
        ):
            weights[name] = {batch: each / mean for batch, each in own.items()}
    return weights, {name: blocks.cpu() for name, blocks in outputs.items()}, targets
