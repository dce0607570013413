"""Where a kernel finds a tensor."""

from torch import Tensor


def address_of(tensor: Tensor) -> int:
    """Never 0 for values, which a kernel would take as "absent", or crash on."""
    address = tensor.data_ptr()
    if not address and tensor.numel():
        raise RuntimeError("a tensor has no memory: it was freed, or only wraps another tensor")
    return address
