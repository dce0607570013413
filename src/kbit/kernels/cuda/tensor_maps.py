"""The descriptions from which sm_90 copies boxes of a matrix to and from shared memory."""

import ctypes
import functools
import struct
from collections.abc import Callable

from cuda.bindings import driver

from kbit.kernels.cuda.driver import call_in_context, entry_point

ALIGNMENT = 64
_BYTES = 128
_SWIZZLES = {
    32: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_NONE,
    64: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
    128: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
}
_TYPES = {
    1: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
}
_PROMOTION = driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B


def mapper(
    device: int, shape: tuple[int, int], box: tuple[int, int], item_bytes: int = 1
) -> Callable[[int], bytes]:
    """A function from a contiguous matrix's address, a multiple of 16, to its tensor map.

    Rows of 64 or 128 bytes are swizzled in shared memory.
    """
    number, pointer = ctypes.c_uint, ctypes.c_void_p
    arguments = pointer, number, number, *[pointer] * 5, *[number] * 4
    encode = entry_point("cuTensorMapEncodeTiled", *arguments)
    geometry = (
        struct.pack("2Q", *shape[::-1]),
        struct.pack("Q", shape[1] * item_bytes),
        struct.pack("2I", *box[::-1]),
        struct.pack("2I", 1, 1),
    )
    options = 0, int(_SWIZZLES[box[1] * item_bytes]), int(_PROMOTION), 0

    # A map depends on nothing but these numbers, and PyTorch's allocator reuses its addresses.
    @functools.lru_cache(maxsize=256)
    def map_at(address: int) -> bytes:
        buffer = ctypes.create_string_buffer(_BYTES + ALIGNMENT)
        aligned = -(-ctypes.addressof(buffer) // ALIGNMENT) * ALIGNMENT
        call = aligned, int(_TYPES[item_bytes]), 2, address, *geometry, *options
        if encode(*call):
            call_in_context(device, encode, *call)
        return ctypes.string_at(aligned, _BYTES)

    return map_at
