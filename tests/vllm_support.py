"""vLLM 0.35's rules for a compressed-tensors folder, checked on its files and without kbit."""

import json
import re

import torch
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import load_file

F8 = torch.float8_e4m3fn
_FUSED = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3")


def _matches(name, targets):
    return any(re.match(t[3:], name) if t.startswith("re:") else t == name for t in targets)


def _group_of(name, config):
    if _matches(name, config.ignore):
        return None
    groups = config.config_groups.values()
    by_class = [g for g in groups if "Linear" in g.targets and "lm_head" not in name]
    (group,) = [g for g in groups if _matches(name, g.targets)] or by_class
    return group


def _expected(group, height, width, dtype):
    """The dtype and shape of each of a layer's tensors."""
    weights, inputs = group.weights, group.input_activations
    bits, size = weights.num_bits, weights.group_size
    assert not weights.actorder
    assert width % (size or width) == 0
    groups = width // (size or width)
    assert inputs is None or (inputs.dynamic is True and inputs.type == weights.type)
    if group.format == "pack-quantized":
        assert inputs is None
        assert size in (32, 64, 128) or weights.strategy == "channel"
        assert weights.symmetric or bits != 8
        zeros = {"weight_zero_point": (torch.int32, (-(-height * bits // 32), groups))}
        return ({} if weights.symmetric else zeros) | {
            "weight_packed": (torch.int32, (height, -(-width * bits // 32))),
            "weight_scale": (dtype, (height, groups)),
            "weight_shape": (torch.int64, (2,)),
        }
    assert weights.symmetric
    if group.format == "int-quantized":
        assert (bits, weights.strategy, inputs.strategy) == (8, "channel", "token")
        return {"weight": (torch.int8, (height, width)), "weight_scale": (torch.float, (height, 1))}
    if group.format == "float-quantized":
        shapes = {"channel": (height, 1), "block": (-(-height // 128), -(-width // 128))}
        assert inputs is None or inputs.group_size == (weights.block_structure and 128)
        scales = torch.float32, shapes[weights.strategy]
        return {"weight": (F8, (height, width)), "weight_scale": scales}
    codes = {"weight_packed": (torch.uint8, (height, width // 2))}
    if group.format == "mxfp4-pack-quantized":
        assert (size, weights.strategy, weights.scale_dtype) == (32, "group", torch.uint8)
        return codes | {"weight_scale": (torch.uint8, (height, groups))}
    assert (group.format, size, weights.strategy) == ("nvfp4-pack-quantized", 16, "tensor_group")
    outer = {"weight_global_scale": (torch.float32, (1,))}
    return codes | outer | {"weight_scale": (F8, (height, groups))}


def _shape(own):
    if "weight_shape" in own:
        return own["weight_shape"].tolist()
    if "weight_packed" in own:
        return len(own["weight_packed"]), 2 * own["weight_packed"].shape[1]
    return own["weight"].shape


def assert_vllm_takes(folder):
    settings = json.loads((folder / "config.json").read_text())
    config = QuantizationConfig.model_validate(settings["quantization_config"])
    assert (config.quant_method, config.quantization_status) == ("compressed-tensors", "compressed")
    formats = {group.format for group in config.config_groups.values()}
    assert config.format == ("mixed-precision" if len(formats) > 1 else formats.pop())
    layers = {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        assert tensor.dim() != 3, f"{key} is not a layer for each expert"
        name, _, part = key.rpartition(".")
        if part != "bias" and "norm" not in name and "embed" not in name:
            layers.setdefault(name, {})[part] = tensor
    assert any(name.endswith("lm_head") for name in (*layers, *config.ignore))
    dtype, groups = getattr(torch, settings["dtype"]), {n: _group_of(n, config) for n in layers}
    for name, own in layers.items():
        (height, width), group = _shape(own), groups[name]
        floats = {"weight": (dtype, (height, width))}
        found = {part: (tensor.dtype, tuple(tensor.shape)) for part, tensor in own.items()}
        assert found == (_expected(group, height, width, dtype) if group else floats), name
        if "weight_global_scale" in own:
            scales = own["weight_scale"]
            assert scales.view(torch.uint8).max() < 0x7F
            assert ((scales.float() == 0) | (scales.float() >= 2**-6)).all()
        parent, _, child = name.rpartition(".")
        for first, *others in (names for names in _FUSED if child in names):
            assert group == groups[f"{parent}.{first}"]
            outer = layers[f"{parent}.{first}"].get("weight_global_scale")
            assert own.get("weight_global_scale") == outer
            is_tiled = group and group.weights.strategy == "block"
            assert not is_tiled or child == others[-1] or height % 128 == 0
        if holder := re.match(r"(.*\.experts)\.\d+\.", name):
            assert all(group == groups[other] for other in layers if other.startswith(holder[1]))
            if group and group.format == "float-quantized":
                assert group.input_activations
            elif group and group.format != "int-quantized":
                assert settings["hidden_size"] % 128 == 0
