"""The `out=` arguments of the bitsandbytes functions: filled, or refused."""

from torch import Tensor


def check_buffer(name: str, buffer: Tensor | None, result: Tensor) -> None:
    if buffer is None:
        return
    same_size = buffer.squeeze().shape == result.squeeze().shape
    if not same_size or buffer.dtype != result.dtype or buffer.device != result.device:
        raise ValueError(
            f"{name} must have shape {tuple(result.shape)} and be {result.dtype} on "
            f"{result.device}, but has shape {tuple(buffer.shape)} and is {buffer.dtype} on "
            f"{buffer.device}"
        )


def deliver(result: Tensor, buffer: Tensor | None, name: str = "out") -> Tensor:
    check_buffer(name, buffer, result)
    return result if buffer is None else buffer.copy_(result.reshape(buffer.shape))
