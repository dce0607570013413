"""Opening another library's checkpoint of over 1 GB takes little more memory than the file."""

import sys

import foreign_support as made
import pytest
import torch
import transformers
from support import run_python

from kbit.checkpoint import files

pytestmark = [pytest.mark.thorough, pytest.mark.skipif(sys.platform != "linux", reason="/proc")]

_SIZES = {"hidden_size": 2048, "num_attention_heads": 16, "vocab_size": 65536, "dtype": "float16"}
_DENSE = _SIZES | {"intermediate_size": 8192, "num_hidden_layers": 16}
_EXPERTS = _SIZES | {"moe_intermediate_size": 768, "num_experts": 32, "num_hidden_layers": 8}
_SCRIPT = """
import re, sys, time, torch, transformers, kbit, kbit.checkpoint.quantizer
getattr(transformers, sys.argv[2])
def held(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before, start = held("VmRSS"), time.perf_counter()
model = kbit.load(sys.argv[1])
print(held("VmHWM") - before, round(time.perf_counter() - start, 1))
"""


@pytest.mark.parametrize(
    ("kind", "variant"),
    [
        ("llama", made.gptq(size=128)),
        ("llama", made.gptq(size=128, desc_act=True)),
        ("llama", made.awq(128)),
        ("llama", made.block_fp8()),
        ("qwen3_moe", made.packed(size=128)),
        ("qwen3_moe", made.fp4("nvfp4")),
    ],
    ids=["gptq", "gptq ordered", "awq", "block fp8", "packed experts", "nvfp4 experts"],
)
def test_peak(tmp_path, kind, variant):
    config = transformers.CONFIG_MAPPING[kind](**_DENSE if kind == "llama" else _EXPERTS)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shapes = {key: tuple(value.shape) for key, value in model.state_dict().items()}
    for key in [key for key in shapes if len(shapes[key]) == 3]:
        (count, height, width), (holder, _, own) = shapes.pop(key), key.rpartition(".")
        parts = own.split("_")[:-1]
        names = (f"{holder}.{e}.{part}_proj.weight" for e in range(count) for part in parts)
        shapes |= dict.fromkeys(names, (height // len(parts), width))
    (settings, layer), entries, by_shape = variant, {}, {}
    for key, shape in shapes.items():
        if not key.endswith("proj.weight"):
            entries[key] = torch.ones(shape, dtype=torch.float16)
            continue
        own = by_shape[shape] = by_shape.get(shape) or layer(shape)[0]
        entries |= {key.removesuffix("weight") + part: own[part] for part in own}
    config.save_pretrained(tmp_path)
    made.rewrite(tmp_path, entries, settings)
    size, one_layer = (tmp_path / files.WEIGHTS).stat().st_size, 2 * 2048 * 8192
    peak, seconds = run_python("-c", _SCRIPT, tmp_path, type(model).__name__).split()
    (tmp_path / files.WEIGHTS).unlink()
    print(f"{size / 1e9:.2f} GB in {seconds} s, at {int(peak) / size:.2f} times the file")
    assert size > 10**9
    assert int(peak) <= 1.3 * size + one_layer
