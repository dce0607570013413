"""The memory that a model holds, and which tensors share theirs."""

import math

from torch import Tensor, nn

from kbit.functional.quant_state import state_parts
from kbit.nn import QuantEmbedding
from kbit.nn.lazy_weight import LazyWeight
from kbit.nn.stored import StoredWeightLayer


def model_bytes(model: nn.Module, recurse: bool = True) -> int:
    """Bytes in parameters, buffers and quantization state. Shared tensors count once."""
    tensors: list[Tensor] = [*model.parameters(recurse), *model.buffers(recurse)]
    for parameter in model.parameters(recurse):
        if state := getattr(parameter, "quant_state", None):
            tensors += state_parts(state)[1]
        elif (scales := getattr(parameter, "SCB", None)) is not None:
            tensors.append(scales)
    return sum({memory_key(t): t.nbytes for t in tensors if not nn.parameter.is_lazy(t)}.values())


def packed_surplus(model: nn.Module, embeddings: bool = True) -> int:
    """How many more weights the packed layers stand for than their parameters have elements."""
    packed = {
        id(layer._parts()[0]): layer
        for layer in model.modules()
        if isinstance(layer, StoredWeightLayer)
    }
    tables = {id(m._parts()[0]) for m in model.modules() if isinstance(m, QuantEmbedding)}
    return sum(
        math.prod(layer._spec.shape) * (embeddings or key not in tables)
        - sum(part.numel() for part in layer._parts())
        for key, layer in packed.items()
    )


def memory_key(tensor: Tensor) -> object:
    """Equal for two tensors that are the same view of the same memory."""
    if tensor.is_meta or tensor.is_sparse or not tensor.numel() or isinstance(tensor, LazyWeight):
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
