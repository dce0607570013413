"""Make checkpoints with the real quantizers, and record the weights that the real readers give.

    python tests/producers.py --install PACKAGES   # once; their pins conflict with kbit's extras
    python tests/producers.py PACKAGES TOOL FOLDER

Each checkpoint is a folder within FOLDER, with the readers' weights in `expected.pt`.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

EXPECTED = "expected.pt"
_CURRENT = "llmcompressor==0.15.0 compressed-tensors==0.20.1 auto-round==0.16.1 autoawq==0.2.9"
_CURRENT += " gptqmodel==7.7.0 device-smi pypcre tokenicer logbar defuser torchao"
_CURRENT += " py-cpuinfo nvidia-ml-py threadpoolctl"
_PACKAGES = {"current": _CURRENT, "old": "compressed-tensors==0.13.0"}


def install(packages):
    for name, pins in _PACKAGES.items():
        options = "--quiet", "--no-deps", "--upgrade", "--target", packages / name
        subprocess.run(
            [sys.executable, "-m", "pip", "install", *options, *pins.split()], check=True
        )


def float_model(folder, kind="llama"):
    from support import save_tiny_model, tiny_model

    sizes = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128}
    tiny_model(kind, **sizes, head_dim=32).bfloat16().save_pretrained(save_tiny_model(folder))
    return folder


def entries_by_layer(folder, mark):
    from safetensors.torch import load_file

    entries = {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
    for prefix in [key.removesuffix(mark) for key in entries if key.endswith(f".{mark}")]:
        own = {k.removeprefix(prefix): v for k, v in entries.items() if k.startswith(prefix)}
        yield f"{prefix}weight", own


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def llm_compressor(folder):
    import torch
    import transformers
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    dense = "W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16"
    cases = [("llama", name) for name in (*dense, "MXFP4A16")]
    for kind, name in [*cases, ("qwen3_moe", "W4A16_ASYM"), ("qwen3_moe", "NVFP4A16")]:
        source, target = float_model(folder / "float", kind), folder / f"{kind}-{name}"
        ignore = ["lm_head", "re:.*mlp.gate$"]
        recipe = QuantizationModifier(targets="Linear", scheme=name, ignore=ignore)
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
        oneshot(model=model, recipe=recipe, output_dir=str(target))
        (group,) = settings_of(target)["config_groups"].values()
        scheme = QuantizationScheme.model_validate(group)
        reader = BaseCompressor.get_value_from_registry(scheme.format)
        layers = entries_by_layer(target, "weight_scale")
        weights = {key: reader.decompress(own, scheme)["weight"] for key, own in layers}
        torch.save(weights, target / EXPECTED)


def _by_gptqmodel(own, bits, size, version):
    import torch
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    sides = {"in_features": len(own["qweight"]) * 32 // bits, "out_features": len(own["scales"].T)}
    layer = TorchLinear(bits, size, False, True, **sides, bias=False, register_buffers=True)
    layer.load_state_dict(own, strict=False)
    if version == 1:
        convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
    layer.post_init()
    return layer.dequantize_weight().t()


def _by_autoawq(own, size):
    from awq.utils.packing_utils import dequantize_gemm

    return dequantize_gemm(own["qweight"], own["qzeros"], own["scales"], 4, size).t()


def auto_round(folder):
    import torch
    from auto_round import AutoRound

    source = float_model(folder / "float")
    cases = [("auto_gptq", bits, True) for bits in (2, 3, 4, 8)]
    cases += [(format, 4, sym) for format in ("auto_awq", "auto_round") for sym in (True, False)]
    for format, bits, sym in [*cases, ("auto_round", 2, False), ("auto_gptq", 4, False)]:
        options = {"bits": bits, "sym": sym, "group_size": 32, "iters": 0, "disable_opt_rtn": True}
        AutoRound(str(source), **options).quantize_and_save(str(folder / "new"), format=format)
        written = next((folder / "new").rglob("config.json")).parent
        target = written.rename(folder / f"{format}-{bits}-{'sym' if sym else 'asym'}")
        shutil.rmtree(folder / "new", ignore_errors=True)
        packing = settings_of(target).get("packing_format", format)
        version = 1 if packing.endswith("auto_gptq") else 2
        weights = {
            key: _by_autoawq(own, 32) if "awq" in packing else _by_gptqmodel(own, bits, 32, version)
            for key, own in entries_by_layer(target, "qweight")
        }
        torch.save(weights, target / EXPECTED)


def gptqmodel(folder):
    """Random words, in which a zero point of all ones occurs, and an activation order."""
    import foreign_support as made
    import torch

    for bits in 2, 3, 4, 8:
        settings, layer = made.gptq(bits, desc_act=True, version=2)
        target = folder / f"ordered-{bits}"
        made.checkpoint(target, (settings | {"checkpoint_format": "gptq"}, layer))
        layers = entries_by_layer(target, "qweight")
        torch.save({k: _by_gptqmodel(own, bits, 32, 1) for k, own in layers}, target / EXPECTED)


def old_compressed_tensors(folder):
    """Version 0.13 reads activation orders, and lets no code straddle two words."""
    import foreign_support as made
    import torch
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs

    for bits in 3, 4, 6:
        target, reader = folder / f"ordered-{bits}", PackedQuantizationCompressor()
        made.checkpoint(target, made.packed(bits, 32, False, True, made.unstraddled))
        how = QuantizationArgs(num_bits=bits, group_size=32, symmetric=False, actorder="group")
        layers = entries_by_layer(target, "weight_scale")
        torch.save({k: reader.decompress_weight(own, how) for k, own in layers}, target / EXPECTED)


TOOLS = {f.__name__: f for f in (llm_compressor, auto_round, gptqmodel, old_compressed_tensors)}

if __name__ == "__main__":
    if sys.argv[1] == "--install":
        install(Path(sys.argv[2]))
    else:
        packages, tool, output = sys.argv[1:]
        sys.path.insert(0, str(Path(packages, "old" if tool.startswith("old") else "current")))
        os.environ |= {"HF_HUB_OFFLINE": "1", "GPTQMODEL_CPU_WORKERS": "2"}
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
        os.chdir(output)  # they leave logs
        TOOLS[tool](Path.cwd())
