"""The one installer: check that packed weights fit a model, and put them in its layers."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from kbit.checkpoint.reader import Checkpoint, PackedWeight, parse, zero_biases
from kbit.formats import QuantizedTensor
from kbit.formats.tensor import parts_of, spec_of
from kbit.layouts import bnb_4bit, bnb_int8, write_tensor
from kbit.layouts.native import write_input_grid
from kbit.layouts.untrusted import CheckpointError, misfit_of
from kbit.nn import QuantExperts, QuantLinear
from kbit.nn.base import PackedLayer
from kbit.nn.bnb.linear8bit import Linear8bitLt
from kbit.nn.bnb.parameter_layer import ParameterLayer
from kbit.nn.bnb.params4bit import FourBitLayer
from kbit.nn.conv_transpose import TRANSPOSED, swap_channels
from kbit.tree import experts, layers
from kbit.tree.replacing import replace, tie
from kbit.tree.rewiring import rewire, undone_on_error

_Value = TypeVar("_Value")


def check_place(model: nn.Module, key: str, weight: PackedWeight) -> None:
    """Raise unless the layer or stack of experts whose weight has this key can take it."""
    name, format = key.rpartition(".")[0], weight.tensor.format
    owner: Any = None if experts.is_stack(model, name) else model.get_submodule(name)
    found = tuple(weight.tensor.shape)
    if isinstance(owner, QuantExperts) and owner._takes_untransposed(found):
        shapes, rounds = [found], False
    elif isinstance(owner, PackedLayer):
        shapes, rounds = [owner._weight_shape()], owner._rounds_input
        layout = bnb_4bit if isinstance(owner, FourBitLayer) else bnb_int8
        if isinstance(owner, ParameterLayer) and not layout.holds(format):
            raise CheckpointError(f"{key} is {format.name}, which that layer cannot hold")
    elif owner is None:
        shapes, rounds = experts.stored_shapes(model, name), False
    elif name and key.endswith(".weight") and type(owner) in TRANSPOSED:
        shapes, rounds = [tuple(swap_channels(owner.weight.to("meta"), owner.groups).shape)], True
    elif name and key.endswith(".weight") and layers.is_replaceable(owner):
        shapes = [tuple(layers.dense_weight(owner).shape)]
        rounds = not isinstance(owner, nn.Embedding)
    else:
        raise CheckpointError(f"{key} is quantized, but that layer cannot be replaced")
    if found not in shapes:
        raise CheckpointError(f"{key} has shape {found}, but the model's is {shapes[0]}")
    if weight.grid and not rounds:
        raise CheckpointError(f"{key} comes with a rounded input, which that layer cannot have")


def check_dtypes(outline: nn.Module, dense: Mapping[str, Tensor]) -> None:
    """transformers would cast codes that have lost their scales to floats."""
    for name, parameter in outline.named_parameters(remove_duplicate=False):
        if (stored := dense.get(name)) is None or not parameter.is_floating_point():
            continue
        if stored.dtype in (torch.int8, torch.uint8):
            raise CheckpointError(
                f"{name} is {stored.dtype}, but no weight's quantization state is with it"
            )
        if stored.shape == parameter.shape and (why := misfit_of(stored, parameter)):
            raise CheckpointError(f"{name} {why}")


def install(model: nn.Module, packed: Mapping[str, PackedWeight], copy: bool) -> list[list[str]]:
    """Replace the float layers whose weights have these keys. Returns the keys, grouped by ties.

    Layers share codes only if they shared their weight, and the checkpoint has the same for both.
    """
    sharers = defaultdict(list)
    tied: dict[int, list[str]] = defaultdict(list)
    for key, weight in packed.items():
        (others := tied[id(_held(model, key))]).append(key)
        sharers[next(k for k in others if _are_equal(packed[k].tensor, weight.tensor))].append(key)
    for keys in sharers.values():
        held, weight = _held(model, keys[0]), packed[keys[0]]
        names = [key.rpartition(".")[0] for key in keys]
        if experts.is_stack(model, names[0]) or not isinstance(_owner(model, keys[0]), PackedLayer):
            # What is on the meta device is offloaded or about to be filled, and may stay mapped.
            copies = copy and not weight.is_private
            tensor = weight.tensor if held.is_meta else weight.tensor.to(held.device, copy=copies)
            replace(model, names, tensor, weight.activations)
    return [*sharers.values()]


def _are_equal(a: QuantizedTensor, b: QuantizedTensor) -> bool:
    return a is b or (spec_of(a) == spec_of(b) and all(map(torch.equal, parts_of(a), parts_of(b))))


def _held(model: nn.Module, key: str) -> Tensor:
    """The parameter that has the weight now, or its codes."""
    if experts.is_stack(model, name := key.rpartition(".")[0]):
        return model.get_parameter(name)
    own = dict(model.get_submodule(name).named_parameters(recurse=False))
    return own["weight" if "weight" in own else "codes"]


def with_ties(model: nn.Module, stored: Mapping[str, _Value]) -> dict[str, _Value]:
    """transformers stores a tied weight under one of its names. This adds the others."""
    found: dict[str, _Value] = {}
    for names in _ties(model):
        keys = [re.sub(r"\.codes$", ".weight", name) for name in names]
        found |= {other: stored[key] for key in keys if key in stored for other in keys}
    return found | dict(stored)


def _ties(model: nn.Module) -> list[list[str]]:
    ties = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        ties[parameter].append(name)
    return [names for names in ties.values() if len(names) > 1]


def load_into(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Fill a module that the user built, or leave it unchanged if anything does not fit."""
    with undone_on_error(model):
        rewire(model, checkpoint.dense, checkpoint.packed)
        spare = {*zero_biases(checkpoint)} - model.state_dict().keys()
        ties, stored = _ties(model), {k: v for k, v in checkpoint.dense.items() if k not in spare}
        packed = {k: v for k, v in with_ties(model, checkpoint.packed).items() if k not in stored}
        dense = {k: v for k, v in with_ties(model, stored).items() if k not in packed}
        _check_fit(model, dense, packed)
    on_meta = any(parameter.is_meta for parameter in model.parameters())
    sharers = install(model, packed, copy=True)

    entries = dict(dense)
    for key, weight in packed.items():
        entries |= write_tensor(weight.tensor, key) | write_input_grid(weight.grid, key)
    # Assigning fills meta tensors, but gives each name a parameter of its own.
    model.load_state_dict(
        {k: v.clone() for k, v in entries.items()} if on_meta else entries, assign=on_meta
    )
    for key, weight in packed.items():
        layer = _owner(model, key)
        if isinstance(layer, QuantLinear | Linear8bitLt) and weight.threshold is not None:
            getattr(layer, "state", layer).threshold = weight.threshold
    for keys in sharers:
        tie([_owner(model, key) for key in keys])
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for first, *others in ties if on_meta else ():
        for name in others:
            if name in parameters and first in parameters:
                setattr(_owner(model, name), name.rpartition(".")[2], parameters[first])


def _owner(model: nn.Module, key: str) -> nn.Module:
    return model.get_submodule(key.rpartition(".")[0])


def _check_fit(model: nn.Module, dense: dict[str, Tensor], packed: dict[str, PackedWeight]) -> None:
    state = model.state_dict()
    expected, held, _ = parse(state)
    for key, weight in held.items():  # a packed layer takes a float weight too
        expected[key] = torch.empty(weight.tensor.shape, dtype=torch.float32, device="meta")
    for name in experts.all_stacks(model):
        if f"{name}.weight" in packed:
            expected[f"{name}.weight"] = expected.pop(name)
    for name, buffer in model.named_buffers():
        if buffer.is_meta and name not in state:
            raise CheckpointError(
                f"the buffer {name} is on the meta device, and no checkpoint holds it; "
                "build the model with real buffers, as accelerate.init_empty_weights does"
            )
    for key in sorted(expected.keys() ^ (dense.keys() | packed.keys())):
        raise CheckpointError(f"{key} is not in the {'checkpoint' if key in expected else 'model'}")
    for key, own in expected.items():
        if key in packed:
            check_place(model, key, packed[key])
        elif why := misfit_of(dense[key], torch.empty(own.shape, dtype=own.dtype, device="meta")):
            raise CheckpointError(f"{key} {why}")
    for name, module in model.named_modules():
        misfits = getattr(module, "_misfits", None)  # the layers of kbit.qat
        for problem in misfits(dense, f"{name}." if name else "") if misfits else ():
            raise CheckpointError(problem)
