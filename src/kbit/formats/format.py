"""`Format`: a preset, with its options chosen."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from kbit.formats.codebooks import Codebook
from kbit.formats.presets import BLOCK_SIZES, PRESETS, Preset, preset_of
from kbit.formats.scales import DOUBLE_QUANTIZED, E4M3, E4M3_ALIGNED, FLOAT32, TwoLevelScales


@dataclass(frozen=True, init=False)
class Format:
    """How a quantized tensor is stored: `value = codebook[code] * scale[block]`.

    Each value is stored as a code of a few bits, and each block (or group) of consecutive values
    shares a scale. Some formats add a zero point or an offset for each block. Wherever a format is
    expected, its name stands for its defaults.

    Args:
        name: `"nf4"` (4-bit NormalFloat), `"fp4"` or `"int8"`, as in bitsandbytes; `"int2"` to
            `"int6"`, `"ternary"`, `"binary"`, `"fp8"` or another of kbit's own, to which the suffix
            `"-fp16"` or `"-bf16"` gives 16-bit scales; `"mxfp4"` or `"nvfp4"`; a GGUF type, such as
            `"q4_k"`; or, for tensors but not layers, `"dynamic8"`.
        block_size: The group size: how many values share a scale. It is any number in kbit's own
            formats; a power of two from 32 to 4096 in NF4, FP4, `"dynamic8"` and with `nested`; and
            fixed in MXFP4, NVFP4 and GGUF types. `"int8"` has per-channel scales, one for each row,
            and takes None.
        nested: Double quantization: store the scales themselves in 8 bits. MXFP4 and NVFP4 always
            do.
        codebook: With the name `"custom"`, from 2 to 256 values of your own.

    Raises:
        ValueError: The name is unknown, or the format does not support these options.

    Examples:
        >>> from kbit import Format
        >>> Format("nf4").bits_per_weight
        4.5
        >>> Format("int4-bf16", block_size=128).bits_per_weight  # W4A16, group size 128
        4.125

    References:
        Dettmers et al., "QLoRA: Efficient Finetuning of Quantized LLMs", 2023, for NF4 and double
        quantization.
    """

    name: str
    block_size: int | None
    nested: bool
    _table: Codebook = field(repr=False)
    _is_aligned = False  # no field, since PyTorch 2.10's compiler would pass it to `__init__`

    def __init__(
        self,
        name: str,
        block_size: int | None = None,
        nested: bool = False,
        *,
        codebook: Sequence[float] | None = None,
    ) -> None:
        table: Codebook = ()
        if codebook is not None:
            name, table = _custom(name, codebook)
        if not isinstance(name, str) or (preset := preset_of(name)) is None:
            known = ", ".join(known for known in PRESETS if not known.startswith("custom"))
            raise ValueError(f"unknown format {name!r}; choose from {known}, or give a codebook")
        if not isinstance(nested, bool):
            raise TypeError(f"nested must be True or False, not {nested!r}")
        sizes = preset.block_sizes
        is_two_level = isinstance(preset.scales, TwoLevelScales)
        if preset.block_size is None and (block_size is not None or nested):
            raise ValueError(f"{name} has per-channel scales: no block size, and no nesting")
        is_plain = preset.scales is FLOAT32 and not (preset.offset.numbers or preset.ordered)
        if nested and not is_two_level and (not is_plain or preset.codes.table is None):
            raise ValueError(f"{name} does not support double quantization (nested scales)")
        if block_size is not None:
            _check_block_size(name, block_size, sizes or (BLOCK_SIZES if nested else None))
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "block_size", block_size or preset.block_size)
        object.__setattr__(self, "nested", nested or is_two_level)
        object.__setattr__(self, "_table", table)

    @property
    def _parts(self) -> Preset:
        """What this format is made of. All behaviour follows from these, and none from its name."""
        preset = preset_of(self.name)
        assert preset is not None
        if self._table:
            preset = preset._replace(codes=preset.codes._replace(table=self._table))
        if self._is_aligned:
            preset = preset._replace(scales=E4M3_ALIGNED)
        nests = self.nested and not isinstance(preset.scales, TwoLevelScales)
        return preset._replace(scales=DOUBLE_QUANTIZED) if nests else preset

    @property
    def bits(self) -> int:
        """The bit width of one code, without scales."""
        return self._parts.codes.bits

    @property
    def codebook(self) -> Codebook | None:
        """The value of each code before scaling, or None if codes are signed 8-bit integers."""
        return self._parts.codes.table

    @property
    def bits_per_weight(self) -> float:
        """The average bits for one value of a large tensor, scales and zero points included."""
        stored = self._parts.scales, self._parts.offset.numbers
        block_bits = sum(each.bits_per_block for each in stored if each)
        return self.bits + (block_bits / self.block_size if self.block_size else 0)

    def __str__(self) -> str:
        if self.block_size is None:
            return self.name
        is_optional = self._parts.scales is DOUBLE_QUANTIZED
        return f"{self.name}, blocks of {self.block_size}{', nested' * is_optional}"


def _check_block_size(name: str, size: object, allowed: Sequence[int] | None) -> None:
    if type(size) is int and (size in allowed if allowed else 0 < size < 2**62):
        return
    if allowed and len(allowed) == 1:
        raise ValueError(f"{name} has blocks of {allowed[0]}, not {size!r}")
    kind = "power of two from 32 to 4096" if allowed else "positive whole number"
    raise ValueError(f"block size must be a {kind}, not {size!r}")


def _custom(name: str, codebook: Sequence[float]) -> tuple[str, Codebook]:
    """The narrowest row that holds it, and the table with its last value repeated to fill that."""
    values = torch.as_tensor(codebook, dtype=torch.float32, device="cpu")
    table = tuple(values.tolist()) if values.dim() == 1 else ()
    if len(set(table)) < 2 or len(table) > 256 or not all(map(math.isfinite, table)):
        raise ValueError("a codebook is a list of 2 to 256 finite values, not all the same")
    if not 2**-6 <= max(map(abs, table)) <= 2**15:  # GPUs hold it in float16
        raise ValueError("a codebook's largest magnitude must be from 1/64 to 32768; rescale it")
    bits = next(bits for bits in (1, 2, 3, 4, 8) if len(table) <= 2**bits)
    if name not in ("custom", f"custom{bits}"):
        raise ValueError(f"a codebook goes with the name 'custom', not {name!r}")
    return f"custom{bits}", table + table[-1:] * (2**bits - len(table))


def with_plain_scales(format: Format) -> str:
    """The name of a format with the same codes, and float32 scales and offsets in any blocks."""
    (codes, *_), offset = format._parts, format._parts.offset
    if offset.numbers:
        name = f"{'affine' if offset.is_zero_point else 'offset'}{codes.bits}"
    elif codes.table is None:
        name = "sint8" if codes.unit == 1 else format.name
    else:
        name = f"custom{codes.bits}" if f"custom{codes.bits}" in PRESETS else f"int{codes.bits}"
    return name


def for_a_model(format: Format) -> Format:
    """Runtimes fuse layers such as q, k and v, and NVFP4 then has one outer scale for them all."""
    if format._parts.scales is E4M3:
        object.__setattr__(format := copy.copy(format), "_is_aligned", True)
    return format


def as_format(
    format: Format | str, block_size: int | None = None, nested: bool | None = None
) -> Format:
    """The format that a call's `format`, `block_size` and `nested` arguments describe."""
    base = format if isinstance(format, Format) else Format(format)
    if block_size is None and nested is None:
        return base
    return Format(
        base.name,
        base.block_size if block_size is None else block_size,
        base.nested if nested is None else nested,
        codebook=base._table or None,
    )
