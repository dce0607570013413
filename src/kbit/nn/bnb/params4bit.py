"""`Params4bit`, and what a layer needs to hold one."""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from kbit._torch import is_managed_by_fsdp, make_subclass, tree_map_only, without_subclass_functions
from kbit.formats import QuantizedTensor
from kbit.functional import QuantState, quantize_4bit
from kbit.functional.quant_state import join, map_state, split
from kbit.layouts.bnb_4bit import FOUR_BIT_NAMES, four_bit_format
from kbit.nn.bnb.parameter import QuantizingParameter
from kbit.nn.bnb.parameter_layer import NOT_MOVED, NOT_SHARDABLE, ParameterLayer


def _of_state(path: str) -> Any:
    read = attrgetter(f"quant_state.{path}")

    def get(self: "Params4bit") -> Any:
        try:
            return read(self)
        except AttributeError:
            lack = "is not quantized" if self.quant_state is None else "has no nested scales"
            raise AttributeError(f"this Params4bit {lack}, so it has no {path}") from None

    return property(get)


class Params4bit(QuantizingParameter):
    """The weight of a `Linear4bit`: a parameter that quantizes itself to 4 bits on its first move.

    Any `.to(device)` counts, even from CPU to CPU. Once quantized, no cast changes it, and it shows
    the fields of its `quant_state` as attributes, such as `absmax` and `code`. The constructor
    takes the attributes below and the format arguments of `kbit.functional.quantize_4bit`, and
    ignores other `kwargs`.

    Attributes:
        data: Floating-point values, or packed codes.
        requires_grad: Whether it gets a gradient until it is quantized.
        quant_state: The state that decodes `data`, if that is packed codes.
        module: The layer that owns it, which is given the state too.
        bnb_quantized: Whether `data` is packed codes. Integer data with a state implies it.
    """

    blocksize: int | None
    compress_statistics: bool
    quant_type: str
    quant_state: QuantState | None
    quant_storage: torch.dtype
    bnb_quantized: bool
    module: Any

    def __new__(
        cls,
        data: Tensor | None = None,
        requires_grad: bool = False,
        quant_state: QuantState | None = None,
        blocksize: int | None = None,
        compress_statistics: bool = True,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        module: nn.Module | None = None,
        bnb_quantized: bool = False,
        **kwargs: Any,
    ) -> "Params4bit":
        data = torch.empty(0) if data is None else data.detach()
        self = make_subclass(cls, data, requires_grad)
        self.blocksize = four_bit_format(quant_type, blocksize).block_size
        self.compress_statistics = compress_statistics
        self.quant_type = quant_type
        self.quant_state = quant_state
        self.quant_storage = quant_storage
        # A state may be stale and the data float again, so only integer data implies the flag.
        self.bnb_quantized = bnb_quantized or bool(quant_state and not data.is_floating_point())
        self.module = module
        return self

    @classmethod
    def from_prequantized(
        cls,
        data: Tensor,
        quantized_stats: Mapping[str, Any],
        requires_grad: bool = False,
        device: Device = "cuda",
        module: nn.Module | None = None,
        **kwargs: Any,
    ) -> "Params4bit":
        """Build a parameter from a checkpoint's packed codes.

        Args:
            data: The packed codes.
            quantized_stats: The entries that go with them, as from `QuantState.as_dict`.
            requires_grad: Leave it False: codes cannot be trained.
            device: Where to put the codes and scales.
            module: The layer that owns it, which is given the state too.
            **kwargs: Ignored.

        Returns:
            The quantized parameter.

        Raises:
            ValueError: The entries are invalid, or do not fit the codes.
        """
        data, state = data.to(device), QuantState.from_dict(quantized_stats, device)
        join(data, state)  # raises if the two do not fit
        self = cls(data, requires_grad, module=module)
        self._describe(state)
        return self

    def _describe(self, state: QuantState) -> None:
        """Record that the data is now the packed codes of `state`."""
        self.quant_state, self.bnb_quantized, self.quant_storage = state, True, self.dtype
        self.blocksize = state.blocksize or self.blocksize
        self.quant_type = state.quant_type or self.quant_type
        self.compress_statistics = state.nested
        if self.module is not None:
            self.module.quant_state, self.module._codes_dtype = state, self.dtype

    def _is_packed(self) -> bool:
        return self.bnb_quantized

    def _map_state(self, fn: Callable[[Tensor], Tensor]) -> None:
        self.quant_state = self.quant_state and map_state(self.quant_state, fn)

    def _adopt(self, other: "Params4bit") -> None:
        if other.quant_state:
            self._describe(other.quant_state)

    def _quantize(self, device: torch.device) -> bool:
        packed, state = quantize_4bit(
            self.detach().to(device),
            blocksize=self.blocksize,
            compress_statistics=self.compress_statistics,
            quant_type=self.quant_type,
            quant_storage=self.quant_storage,
        )
        self.requires_grad_(False)
        self.data = packed
        self._describe(state)
        return True

    # FSDP resolves each state-dict key, `weight.absmax` too, as an attribute. A `__getattr__` would
    # hide `quant_state` from torch.compile.
    absmax = _of_state("absmax")
    code = quant_map = _of_state("code")
    offset = nested_offset = _of_state("offset")
    state2 = _of_state("state2")
    nested_absmax = _of_state("state2.absmax")
    nested_blocksize = _of_state("state2.blocksize")
    nested_dtype = _of_state("state2.dtype")
    nested_quant_map = _of_state("state2.code")

    def data_ptr(self) -> int:
        # Each matmul asks, and the way through `__torch_function__` takes a tenth of its Python.
        with without_subclass_functions():
            return Tensor.data_ptr(self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """`torch.chunk` and `torch.split` give pieces with the class and attributes of the whole.

        Any other result is a plain tensor.
        """
        kwargs = kwargs or {}
        if len(types) > 1 and any(t is not Tensor and not issubclass(t, Params4bit) for t in types):
            args, kwargs = tree_map_only(Params4bit, _plain, (args, kwargs))
            return func(*args, **kwargs)  # for the other subclass to handle
        with without_subclass_functions():
            result = func(*args, **kwargs)
            if func is not torch.chunk and func is not torch.split:
                return result
            whole = args[0] if args else kwargs["input"]
            pieces = tuple(piece.as_subclass(cls) for piece in result)
        for piece in pieces:
            vars(piece).update(vars(whole))
        return pieces


def _plain(weight: Tensor) -> Tensor:
    """A view whose methods do not go through Python."""
    with without_subclass_functions():
        return weight.as_subclass(Tensor)


class FourBitLayer(ParameterLayer):
    """A layer whose weight is a `Params4bit`, unless a wrapper such as FSDP has replaced it."""

    quant_state: QuantState | None = None  # for when the weight has lost its own
    _codes_dtype: torch.dtype | None = None

    def _state_of(self, weight: Any) -> QuantState | None:
        state: QuantState | None = getattr(weight, "quant_state", None)
        if state is not None and getattr(weight, "bnb_quantized", True):
            return state
        if weight.shape == self._weight_shape():
            return None
        if state is None and self._codes_dtype not in (None, weight.dtype):
            cast = f"from {self._codes_dtype} to {weight.dtype}"
            raise RuntimeError(f"the packed weight was cast {cast}; under FSDP2, {NOT_SHARDABLE}")
        return state or self.quant_state

    def _state_in_use(self, weight: Any) -> QuantState:
        """`_state_of` for a forward pass, which also gives it back to a weight that has lost it."""
        if (state := self._state_of(weight)) is None:
            raise RuntimeError(NOT_MOVED)
        if getattr(weight, "quant_state", None) is None and not torch.compiler.is_compiling():
            self._restore(weight, state)
        return state

    def _restore(self, weight: Any, state: QuantState) -> None:
        if is_managed_by_fsdp(self) or type(weight) is Tensor:
            weight.quant_state = state  # the wrapper goes on using that very object
            return
        join(weight, state)  # raises if the two do not fit
        if type(weight) is nn.Parameter:
            with torch.inference_mode(False):
                self.weight = weight = Params4bit(weight, module=self)
        if isinstance(weight, Params4bit):
            weight._describe(state)

    def _packed_weight(self) -> QuantizedTensor | None:
        state = self._state_of(self.weight)
        with without_subclass_functions():
            return join(self.weight, state) if state else None

    def _wrap(self, weight: QuantizedTensor, storage: torch.dtype) -> Params4bit:
        if weight.format.name not in FOUR_BIT_NAMES:
            raise ValueError(f"it is {weight.format.name}, which a 4-bit layer cannot hold")
        packed, state = split(weight, storage)
        parameter = Params4bit(packed, module=self)
        parameter._describe(state)
        return parameter

    def _weight_changed(self) -> None:
        self.quant_state = getattr(self.weight, "quant_state", None)
        self._codes_dtype = self.weight.dtype if self.quant_state else None

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if state := self._state_of(self.weight):
            for name, tensor in state.as_dict(packed=True).items():
                destination[f"{prefix}weight.{name}"] = tensor
