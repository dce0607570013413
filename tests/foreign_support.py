"""Checkpoints in other libraries' layouts, packed bit by bit here, with the weights they hold."""

import numpy as np
import torch
from safetensors.torch import save_file
from support import tiny_model
from torch import nn

from kbit.checkpoint import files

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
F8 = torch.float8_e4m3fn


def low_stream(fields, bits, dtype=torch.int32):
    """Field `i` of each row at bit `i * bits` of a little-endian string of whole words."""
    stream = (fields.numpy()[..., None] >> np.arange(bits) & 1).reshape(len(fields), -1)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % (8 * dtype.itemsize))])
    return torch.from_numpy(np.packbits(stream, 1, bitorder="little").copy()).view(dtype)


def unstraddled(fields, bits):
    """As compressed-tensors 0.13 packed them: as many as fit in each word."""
    padded = nn.functional.pad(fields, (0, -fields.shape[1] % (32 // bits)))
    return low_stream(padded.reshape(-1, 32 // bits), bits).view(len(fields), -1)


def _integers(shape, bits, size, symmetric, scattered, dtype, lowest_zero=0):
    (height, width), size = shape, size if size > 0 else shape[1]
    count = -(-width // size)
    codes, groups = torch.randint(2**bits, shape), torch.arange(width) // size
    zeros = torch.randint(lowest_zero, 2**bits, (height, count))
    zeros = zeros.fill_(2 ** (bits - 1)) if symmetric else zeros
    scales = (torch.randn(height, count) / 2 ** (bits + 3)).to(dtype)
    groups = groups[torch.randperm(width)] if scattered else groups
    return codes, zeros, scales, groups, (codes - zeros[:, groups]) * scales.float()[:, groups]


def gptq(bits=4, size=32, sym=False, desc_act=False, version=1, g_idx=True):
    def layer(shape):
        options = sym, desc_act, torch.float16, 2 - version
        codes, zeros, scales, groups, weight = _integers(shape, bits, size, *options)
        entries = {"qweight": low_stream(codes, bits).t(), "scales": scales.t()}
        entries["qzeros"] = low_stream(zeros.t() - (2 - version), bits)
        return entries | ({"g_idx": groups.int()} if g_idx else {}), weight

    settings = {"quant_method": "gptq", "bits": bits, "group_size": size, "sym": sym}
    return settings | {"checkpoint_format": "gptq" + "_v2" * (version - 1)}, layer


def awq(size=32, zero_point=True):
    def shuffled(fields):
        by_word = fields.t().reshape(fields.shape[1], -1, 8)
        return low_stream(by_word[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def layer(shape):
        codes, zeros, scales, _, weight = _integers(shape, 4, size, not zero_point, 0, torch.half)
        return {"qweight": shuffled(codes), "qzeros": shuffled(zeros), "scales": scales.t()}, weight

    settings = {"quant_method": "awq", "bits": 4, "group_size": size, "zero_point": zero_point}
    return settings | {"version": "GEMM"}, layer


def _compressed(format, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    settings = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
    return settings | {"format": format, "config_groups": {"a": group}, "ignore": ["lm_head"]}


def packed(bits=4, size=32, symmetric=True, scattered=False, stream=low_stream):
    def layer(shape):
        options = symmetric, scattered, torch.float32
        codes, zeros, scales, groups, weight = _integers(shape, bits, size, *options)
        entries = {"weight_packed": stream(codes, bits), "weight_scale": scales}
        entries |= {} if symmetric else {"weight_zero_point": stream(zeros.t(), bits).t()}
        entries |= {"weight_g_idx": groups.int()} if scattered else {}
        return entries | {"weight_shape": torch.tensor(shape)}, weight

    groups = {"strategy": "group", "group_size": size} if size > 0 else {"strategy": "channel"}
    return _compressed("pack-quantized", num_bits=bits, symmetric=symmetric, **groups), layer


def _scaled(codes, strategy):
    height, width = codes.shape
    tiles = -(-height // 128), -(-width // 128)
    scales = torch.rand({"tensor": (1,), "channel": (height, 1), "block": tiles}[strategy]) / 1000
    each = scales.kron(torch.ones(128, 128))[:height, :width] if strategy == "block" else scales
    return scales, codes.float() * each


def eight_bit(kind="float", strategy="channel"):
    def layer(shape):
        codes = torch.randint(-128, 128, shape).to(F8 if kind == "float" else torch.int8)
        scales, weight = _scaled(codes, strategy)
        return {"weight": codes, "weight_scale": scales, "input_scale": torch.ones(1)}, weight

    tiles = {"block_structure": [128, 128]} if strategy == "block" else {}
    return _compressed(
        f"{kind}-quantized", num_bits=8, type=kind, strategy=strategy, **tiles
    ), layer


def block_fp8(tiled=True):
    def layer(shape):
        codes = torch.randint(-128, 128, shape).to(F8)
        scales, weight = _scaled(codes, "block" if tiled else "tensor")
        named = {"weight_scale_inv": scales} if tiled else {"weight_scale": scales[0]}
        return {"weight": codes} | named, weight

    return {"quant_method": "fp8", "weight_block_size": [128, 128] if tiled else None}, layer


def fp4(name):
    size, strategy = (16, "tensor_group") if name == "nvfp4" else (32, "group")

    def layer(shape):
        codes, groups = torch.randint(16, shape), (shape[0], shape[1] // size)
        entries = {"weight_packed": low_stream(codes, 4, torch.uint8)}
        if name == "nvfp4":
            entries["weight_scale"] = (stored := (1 + torch.rand(groups) * 447).to(F8))
            entries["weight_global_scale"] = torch.tensor([2.0**14])
            scales = stored.float() / 2**14
        else:
            entries["weight_scale"] = (stored := torch.randint(118, 123, groups).byte())
            scales = 2 ** (stored.float() - 127)
        return entries, E2M1[codes] * scales.repeat_interleave(size, 1)

    options = {"num_bits": 4, "type": "float", "strategy": strategy, "group_size": size}
    return _compressed(f"{name}-pack-quantized", **options), layer


def gpt_oss(folder):
    """Returns the float model with the same weights."""
    model = tiny_model("gpt_oss", intermediate_size=64)  # square, so that no shape shows a mistake
    entries = dict(model.state_dict())
    for key in [key for key in entries if key.endswith("_proj")]:
        count, width, height = (stack := entries.pop(key)).shape
        own, weight = fp4("mxfp4")[1]((count * height, width))
        entries[f"{key}_blocks"] = own["weight_packed"].view(count, height, -1, 16)
        entries[f"{key}_scales"] = own["weight_scale"].view(count, height, -1)
        stack.copy_(weight.view(count, height, width).mT)
    model.save_pretrained(folder)
    rewrite(folder, entries, {"quant_method": "mxfp4"})
    return model


def checkpoint(folder, variant, kind="llama", quantizes=("proj.weight",), **sizes):
    """Write one with random codes, and return the float model with the same weights."""
    (settings, layer), model = variant, tiny_model(kind, **{"num_hidden_layers": 1} | sizes)
    model.save_pretrained(folder)
    floats, entries = files.private_copies(files.read_tensors(folder)), {}
    for key, value in floats.items():
        if key.endswith(quantizes):
            own, floats[key] = layer(tuple(value.shape))
            entries |= {key.removesuffix("weight") + part: own[part] for part in own}
        else:
            entries[key] = value
    rewrite(folder, entries, settings)
    return type(model).from_pretrained(None, config=model.config, state_dict=floats)


def stored(folder):
    settings = files.read_json(folder / files.CONFIG).get("quantization_config")
    return files.private_copies(files.read_tensors(folder)), settings


def rewrite(folder, entries, settings):
    save_file({k: v.contiguous().clone() for k, v in entries.items()}, folder / files.WEIGHTS)
    config = files.read_json(folder / files.CONFIG) | {"quantization_config": settings}
    files.write_json({k: v for k, v in config.items() if v is not None}, folder / files.CONFIG)
