"""`Scheme`: how a group of layers is quantized, and its entry in `config_groups`."""

from typing import Any, NamedTuple

from kbit.formats.scales import TILE
from kbit.layouts.foreign import INTEGER_BITS, Settings

METHOD = "compressed-tensors"
PACKED, INT8, FP8 = "pack-quantized", "int-quantized", "float-quantized"
NVFP4, MXFP4 = "nvfp4-pack-quantized", "mxfp4-pack-quantized"
MIXED = "mixed-precision"
_UNPACKED = "naive-quantized"  # an older name for both `INT8` and `FP8`
FORMATS = PACKED, INT8, FP8, NVFP4, MXFP4, _UNPACKED
_FP8_INPUTS = {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True}


class _Options(NamedTuple):
    type: str
    bits: tuple[int, ...]
    strategies: tuple[str, ...]
    scale_dtype: str | None = None
    group_size: int | None = None


_INTEGERS = _Options("int", INTEGER_BITS, ("tensor", "channel", "group"))
_OPTIONS = {
    PACKED: _INTEGERS,
    INT8: _INTEGERS,
    FP8: _Options("float", (8,), ("tensor", "channel", "block")),
    NVFP4: _Options("float", (4,), ("tensor_group",), "torch.float8_e4m3fn", 16),
    MXFP4: _Options("float", (4,), ("group",), "torch.uint8", 32),
}


class Scheme(NamedTuple):
    format: str
    bits: int
    strategy: str
    group_size: int | None = None
    symmetric: bool = True
    rounds_input: bool = False
    """To the weight's type, with dynamic scales: per token, or with tiles per group."""

    def __str__(self) -> str:
        kind = {PACKED: f"int{self.bits}", INT8: f"int{self.bits}", FP8: "FP8"}.get(self.format)
        groups = f"in groups of {self.group_size}" if self.group_size else f"per {self.strategy}"
        name = f"{kind} {groups}" if kind else self.format.partition("-")[0].upper()
        return name + " with zero points" * (not self.symmetric) + ", W8A8" * self.rounds_input


def read_scheme(group: Settings, default_format: str) -> Scheme:
    """Of what it says of inputs, only that which kbit computes alike is kept: FP8 per token."""
    weights = Settings(group.method, group.values["weights"], "weights")
    kind = weights.choice("type", ("int", "float"), "int")
    format = group.choice("format", FORMATS, default_format)
    format = (INT8 if kind == "int" else FP8) if format == _UNPACKED else format
    options, size = _OPTIONS[format], weights.group_size()
    weights.choice("type", (options.type,), "int")
    weights.forbid("dynamic", "sub_block_structure")
    implied = "group" if size else "channel" if weights.values.get("group_size") else "tensor"
    strategy = weights.choice("strategy", options.strategies, implied)
    if options.group_size:
        weights.choice("group_size", (options.group_size,))
    if strategy.endswith("group") != bool(size):
        weights.refuse(f"strategy {strategy} and group_size", size)
    if strategy == "block":
        weights.choice("block_structure", ([TILE, TILE], f"{TILE}x{TILE}"))
    symmetric = weights.choice("symmetric", (True, False) if kind == "int" else (True,), True)
    bits = weights.choice("num_bits", options.bits, 8)
    inputs = Settings(group.method, group.values.get("input_activations") or {}, "inputs").values
    rounds = format == FP8 and all(inputs.get(key) == value for key, value in _FP8_INPUTS.items())
    return Scheme(format, bits, strategy, size, symmetric, rounds)


def write_scheme(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    options, is_tiled = _OPTIONS[scheme.format], scheme.strategy == "block"
    shared = {"type": options.type, "num_bits": scheme.bits, "symmetric": scheme.symmetric}
    weights: dict[str, Any]
    weights = {"strategy": scheme.strategy, "group_size": scheme.group_size, "dynamic": False}
    weights |= {"block_structure": [TILE, TILE]} if is_tiled else {}
    weights |= {"scale_dtype": options.scale_dtype} if options.scale_dtype else {}
    inputs = {"strategy": "group", "group_size": TILE} if is_tiled else {"strategy": "token"}
    return {
        "targets": targets,
        "format": scheme.format,
        "weights": shared | weights,
        "input_activations": shared | inputs | {"dynamic": True} if scheme.rounds_input else None,
    }
