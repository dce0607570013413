"""Load a checkpoint into a module that the user built."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from kbit.formats import QuantizedTensor
from kbit.formats.format import FOUR_BIT_NAMES
from kbit.formats.grid import Grid
from kbit.formats.serialization import (
    CheckpointError,
    quantized_keys,
    read_tensor,
    state_keys,
    write_input_grid,
    write_tensor,
)
from kbit.formats.untrusted import misfit_of
from kbit.model import experts, layers
from kbit.model.memory import memory_key
from kbit.nn import Linear8bitLt, QuantLinear
from kbit.nn.base import PackedLayer
from kbit.nn.int8params import Int8Layer
from kbit.nn.params4bit import FourBitLayer


def load_into(
    model: nn.Module,
    dense: dict[str, Tensor],
    packed: dict[str, QuantizedTensor],
    thresholds: dict[str, float],
    grids: dict[str, Grid | None],
) -> None:
    """Check everything first, and then fill `model`. Its own ties are kept, and no others made."""
    ties = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        ties[parameter].append(name)
    for names in ties.values():  # transformers stores a tied weight under one of its names
        for stored in [name for name in names if name in dense]:
            dense = dict.fromkeys(set(names) - packed.keys(), dense[stored]) | dense
    _check_fit(model, dense, packed)
    for key, grid in grids.items():
        if grid and not _can_round_input(model, key):
            raise CheckpointError(f"{key} comes with a rounded input, which that layer cannot have")

    for name, stack in experts.all_stacks(model).items():
        if weight := packed.get(f"{name}.weight"):
            experts.replace(
                model, name, weight.to("cpu" if stack.is_meta else stack.device, copy=True)
            )
    sharers = defaultdict(list)
    for key, weight in packed.items():
        held = next(p for name, p in _owner(model, key).named_parameters() if name != "bias")
        sharers[held, memory_key(weight.codes)].append(key)
    for (held, _), keys in sharers.items():
        if not isinstance(_owner(model, keys[0]), PackedLayer):
            weight = packed[keys[0]].to("cpu" if held.is_meta else held.device, copy=True)
            names = [key.removesuffix(".weight") for key in keys]
            layers.replace(model, names, weight)

    # Assigning fills meta tensors, but gives each name a parameter of its own.
    on_meta = any(parameter.is_meta for parameter in ties)
    entries = dict(dense)
    for key, weight in packed.items():
        entries |= write_tensor(weight, key) | write_input_grid(grids[key], key)
    model.load_state_dict(
        {k: v.clone() for k, v in entries.items()} if on_meta else entries, assign=on_meta
    )
    for keys in sharers.values():
        layers.tie([_owner(model, key) for key in keys])
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for first, *others in ties.values() if on_meta else ():
        for name in others:
            if name in parameters and first in parameters:
                setattr(_owner(model, name), name.rpartition(".")[2], parameters[first])
    for key in packed.keys() & thresholds.keys():
        layer = _owner(model, key)
        if isinstance(layer, QuantLinear | Linear8bitLt):
            getattr(layer, "state", layer).threshold = thresholds[key]


def _owner(model: nn.Module, key: str) -> nn.Module:
    return model.get_submodule(key.rpartition(".")[0])


def _can_round_input(model: nn.Module, key: str) -> bool:
    if experts.is_stack(model, key.removesuffix(".weight")):
        return False
    owner = _owner(model, key)
    return bool(getattr(owner, "_rounds_input", not isinstance(owner, nn.Embedding)))


def _check_fit(
    model: nn.Module, dense: dict[str, Tensor], packed: dict[str, QuantizedTensor]
) -> None:
    state = model.state_dict()
    expected = {key: tuple(tensor.shape) for key, tensor in state.items()}
    held_packed = dict.fromkeys(quantized_keys(state))
    for key in held_packed:
        expected[key] = tuple(read_tensor(state, key).shape)
        for name in state_keys(state, key):
            del expected[name]
    stacks = {f"{name}.weight": name for name in experts.all_stacks(model)}
    for key in stacks.keys() & packed.keys():
        del expected[stacks[key]]
        expected[key] = tuple(experts.as_rows(model, stacks[key]).shape)
    for name, buffer in model.named_buffers():
        if buffer.is_meta and name not in state:
            raise CheckpointError(
                f"the buffer {name} is on the meta device, and no checkpoint holds it; "
                "build the model with real buffers, as accelerate.init_empty_weights does"
            )
    for key in sorted(expected.keys() ^ (dense.keys() | packed.keys())):
        raise CheckpointError(f"{key} is not in the {'checkpoint' if key in expected else 'model'}")
    for key, shape in expected.items():
        found = tuple((packed[key] if key in packed else dense[key]).shape)
        if key in packed and key not in stacks:
            owner = _owner(model, key)
            replaceable = layers.is_replaceable(owner) and owner is not model
            if not replaceable and not isinstance(owner, PackedLayer):
                raise CheckpointError(f"{key} is quantized, but that layer cannot be replaced")
            held = FOUR_BIT_NAMES if isinstance(owner, FourBitLayer) else ("int8",)
            if isinstance(owner, Int8Layer | FourBitLayer) and packed[key].format.name not in held:
                raise CheckpointError(
                    f"{key} is {packed[key].format.name}, which that layer cannot hold"
                )
            found = found[::-1] if layers.is_transposed(owner) else found
        if found != shape:
            raise CheckpointError(f"{key} has shape {found}, but the model's is {shape}")
        if key in dense:
            dtype = torch.float32 if key in held_packed else state[key].dtype
            if why := misfit_of(dense[key], torch.empty(shape, dtype=dtype, device="meta")):
                raise CheckpointError(f"{key} {why}")
    for name, module in model.named_modules():
        misfits = getattr(module, "_misfits", None)  # the layers of kbit.qat
        for problem in misfits(dense, f"{name}." if name else "") if misfits else ():
            raise CheckpointError(problem)
