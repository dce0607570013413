"""`QuantState`, and the zero-copy translation between it and kbit's own form."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.types import Device

from kbit.formats import Format, QuantizedTensor
from kbit.formats.scales import SCALES_PER_OUTER
from kbit.formats.tensor import TensorSpec, assemble, parts_of, spec_of
from kbit.layouts import bnb_4bit
from kbit.layouts.header import FIELDS, encode_json
from kbit.ops.codec import dequantize_parts


class QuantState:
    """The scales and settings that decode the codes from `quantize_4bit` or `quantize_blockwise`.

    Args:
        absmax: The scale of each block, or with double quantization their 8-bit codes.
        shape: The shape that was quantized. 8-bit codes have it themselves, and take None.
        code: The codebook. By default, that of `quant_type`.
        blocksize: The group size.
        quant_type: `"nf4"`, `"fp4"`, or None for 8-bit codes.
        dtype: The dtype that was quantized.
        offset: With double quantization, what is added to every decoded scale.
        state2: With double quantization, the state that decodes `absmax`.
    """

    valid_quant_types = ("fp4", "nf4")
    valid_qs_type_keys: ClassVar = [f"bitsandbytes__{name}" for name in valid_quant_types]
    valid_qs_keys: ClassVar = [*bnb_4bit.PART_KEYS.values(), "quant_state", *FIELDS]
    valid_qs_keys += ["nested_blocksize", "nested_dtype", "nested_offset"]

    def __init__(
        self,
        absmax: Tensor,
        shape: Sequence[int] | None = None,
        code: Tensor | None = None,
        blocksize: int | None = None,
        quant_type: str | None = None,
        dtype: torch.dtype | None = None,
        offset: Tensor | float | None = None,
        state2: "QuantState | None" = None,
    ) -> None:
        self.absmax = absmax
        self.shape = shape
        self.code = code
        self.dtype = dtype
        self.blocksize = blocksize
        self.quant_type = quant_type
        self.offset = offset
        self.state2 = state2
        self.nested = state2 is not None

    def __getitem__(self, index: int) -> Any:
        """The state as the list that early versions of bitsandbytes used."""
        nesting = [self.offset, self.state2] if self.nested else None
        fields = [self.absmax, self.shape, self.dtype, self.blocksize, nesting, self.quant_type]
        return fields[index]

    def __getattr__(self, name: str) -> Tensor:
        # FSDP resolves each state-dict key, `weight.quant_state.bitsandbytes__nf4` too, by getattr.
        if name.startswith("bitsandbytes__") and name == f"bitsandbytes__{self.quant_type}":
            header: Tensor = self.as_dict(packed=True)[f"quant_state.{name}"]
            return header
        raise AttributeError(f"'QuantState' object has no attribute {name!r}")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, QuantState):
            return NotImplemented
        return all(same(value, getattr(other, name, None)) for name, value in vars(self).items())

    @classmethod
    def from_dict(cls, qs_dict: Mapping[str, Any], device: Device) -> "QuantState":
        """Rebuild a state from what `as_dict` gave, packed or not.

        Args:
            qs_dict: The entries. Keys may have a prefix such as `weight.`.
            device: Where to put the tensors.

        Returns:
            The state.

        Raises:
            CheckpointError: An entry is missing or invalid.
        """
        entries = {}
        for key, value in qs_dict.items():
            _, marker, name = key.rpartition("quant_state.")
            entries[marker + name if marker else key.rpartition(".")[2]] = value
        is_8bit = entries.get("quant_type", "") is None
        if is_8bit:  # its fields are checked as a 4-bit state's are
            entries |= {"quant_type": "nf4", "shape": ()}
        spec, dtype, parts = bnb_4bit.read(entries)
        spec = spec._replace(format_name="dynamic8") if is_8bit else spec
        return state_of(spec, dtype, [part.to(device) for part in parts])

    def as_dict(self, packed: bool = False) -> dict[str, Any]:
        """Convert the state to the entries of a checkpoint.

        Args:
            packed: Store the settings of a 4-bit state as one tensor of JSON, so that every entry
                is a tensor, as safetensors needs.

        Returns:
            The tensors and settings, by name.
        """
        spec, parts = state_parts(self, None if packed else ())
        dtype = self.dtype or torch.float32
        if packed:
            return bnb_4bit.write_state(spec, dtype, parts)
        header = bnb_4bit.fields_of(spec, dtype, parts)
        if self.quant_type is None:
            header |= {"quant_type": None, "shape": None}
        return header | dict(zip(bnb_4bit.PART_KEYS.values(), parts, strict=False))

    def to(self, device: Device) -> None:
        """Move the state's tensors to `device`, in place."""
        vars(self).update(vars(map_state(self, lambda tensor: tensor.to(device))))


def pack_dict_to_tensor(source_dict: dict[str, Any]) -> Tensor:
    """Encode `source_dict` as a uint8 tensor of JSON, which is how checkpoints hold settings."""
    return encode_json(source_dict)


def unpack_tensor_to_dict(tensor_data: Tensor) -> dict[str, Any]:
    """Decode `tensor_data`, from `pack_dict_to_tensor`, back into a dict."""
    fields: dict[str, Any] = json.loads(bytes(tensor_data.tolist()))
    return fields


def same(a: object, b: object) -> bool:
    """`a == b`, with tensors compared by their values, on whichever devices."""
    if a is b:
        return True
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor) and torch.equal(a, b.to(a.device))
    return a == b


def map_state(state: QuantState, fn: Callable[[Tensor], Tensor]) -> QuantState:
    """A new state, with `fn` applied to each tensor."""
    mapped = QuantState(state.absmax)
    for name, value in vars(state).items():
        if isinstance(value, Tensor):
            value = fn(value)
        elif isinstance(value, QuantState):
            value = map_state(value, fn)
        setattr(mapped, name, value)
    return mapped


def state_parts(
    state: QuantState, codes_shape: Sequence[int] | None = None
) -> tuple[TensorSpec, list[Tensor]]:
    """The layout, and all parts but the codes. This runs in each forward pass.

    A state of 8-bit blocks has no type, and takes its shape from the codes.
    """
    name, shape, code, inner = state.quant_type, state.shape, state.code, state.state2
    if name is None and codes_shape is not None:
        name, shape = "dynamic8", codes_shape
    if name is None or shape is None or state.blocksize is None:
        raise ValueError("this QuantState needs a quant_type, a shape and a blocksize")
    if code is None:
        code = _float32(Format(name).codebook or (), state.absmax)
    spec = TensorSpec(name, state.blocksize, inner is not None, tuple(shape))
    if inner is None:
        return spec, [state.absmax, code]
    offset = state.offset
    if offset is None or inner.code is None or inner.blocksize != SCALES_PER_OUTER:
        raise ValueError("nested scales need an offset, and a state2 with a code and blocksize 256")
    if not isinstance(offset, Tensor):
        offset = _float32([offset], state.absmax)
    return spec, [state.absmax, code, inner.absmax, inner.code, offset]


def _float32(values: Sequence[float], like: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=like.device)


def join(packed: Tensor, state: QuantState) -> QuantizedTensor:
    """View packed codes and their state as one checked tensor."""
    spec, parts = state_parts(state, packed.shape)
    return assemble(spec, [packed, *parts], state.dtype or torch.float32)


def decode(packed: Tensor, state: QuantState, dtype: torch.dtype | None = None) -> Tensor:
    """`join(...).dequantize(dtype)`, but checked only the first time that such sizes come."""
    spec, parts = state_parts(state, packed.shape)
    dtype = dtype or state.dtype or torch.float32
    try:
        dense = dequantize_parts([packed, *parts], *spec, dtype)
    except RuntimeError:  # for a field of the wrong type, the dispatcher only prints its schema
        join(packed, state)
        raise
    return dense


def split(tensor: QuantizedTensor, storage: torch.dtype) -> tuple[Tensor, QuantState]:
    """Invert `join`, with the codes as one column of `storage`."""
    codes, *parts = parts_of(tensor)
    if len(codes) % storage.itemsize:
        raise ValueError(f"{len(codes)} bytes of codes do not divide into {storage} elements")
    packed = codes.view(storage) if len(codes) else codes.new_empty(0, dtype=storage)
    return packed.view(-1, 1), state_of(spec_of(tensor), tensor.dtype, parts)


def state_of(spec: TensorSpec, dtype: torch.dtype, parts: Sequence[Tensor]) -> QuantState:
    offset = inner = None
    if spec.nested:
        offset = parts[4].reshape(())
        inner = QuantState(parts[2], None, parts[3], SCALES_PER_OUTER, None, torch.float32)
    is_8bit = spec.format_name == "dynamic8"
    shape, name = (None, None) if is_8bit else (torch.Size(spec.shape), spec.format_name)
    return QuantState(parts[0], shape, parts[1], spec.block_size, name, dtype, offset, inner)
