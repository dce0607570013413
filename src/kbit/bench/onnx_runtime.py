"""ONNX Runtime's 4-bit matmul on the CPU, as a contestant. It needs onnx and onnxruntime."""

import importlib
from collections.abc import Callable

import torch
from torch import Tensor

_BLOCK = 64
_ZERO = 8  # the code that MatMulNBits takes for zero
_FLOAT32, _INT8 = 1, 4  # its accuracy levels


def matmul_4bit(weight: Tensor, int8_activations: bool) -> Callable[[Tensor], Tensor]:
    """`x @ weight.T` by MatMulNBits, with blocks of 64 and as many threads as PyTorch has."""
    onnx, runtime = map(importlib.import_module, ("onnx", "onnxruntime"))
    helper, (height, width) = onnx.helper, weight.shape
    parts = dict(zip(("codes", "scales"), _quantize(weight), strict=True))
    node = helper.make_node(
        "MatMulNBits",
        ["x", *parts],
        ["y"],
        domain="com.microsoft",
        K=width,
        N=height,
        bits=4,
        block_size=_BLOCK,
        accuracy_level=_INT8 if int8_activations else _FLOAT32,
    )
    graph = helper.make_graph(
        [node],
        "matmul_4bit",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["rows", width])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["rows", height])],
        [onnx.numpy_helper.from_array(part.numpy(), name) for name, part in parts.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Each session has its own threads, which would otherwise spin on while the next one is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    run = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run
    return lambda x: torch.from_numpy(run(["y"], {"x": x.float().numpy()})[0])


def _quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each row is padded to whole blocks, and a byte has its first code in the low bits."""
    padded = torch.nn.functional.pad(weight.detach().float(), (0, -weight.shape[1] % _BLOCK))
    blocks = padded.view(len(weight), -1, _BLOCK)
    scales = blocks.abs().amax(2, keepdim=True).clamp_min(torch.finfo().tiny) / (_ZERO - 1)
    codes = (blocks / scales).round_().add_(_ZERO).to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales.view(-1)
