"""Generation and calibration of whole models, through the calls that a user makes.

On a GPU the models have real shapes and random weights. On a CPU they are real. Each function is a
part of measure.py, and gives the rows of a table.
"""

import copy
import itertools
import json
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3MoeConfig

import kbit
from kbit.bench.language_model import measure, time_generation, time_prompt

Rows = Iterator[dict[str, Any]]
_SIZES = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"
_LLAMAS = {"1B": (16, 2048, 8192, 32), "3B": (28, 3072, 8192, 24), "8B": (32, 4096, 14336, 32)}
_LLAMAS |= {"70B": (80, 8192, 28672, 64)}
_MOE = {"hidden_size": 2048, "num_hidden_layers": 8, "num_attention_heads": 32, "head_dim": 128}
_MOE |= {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
_MOE |= {"moe_intermediate_size": 768}
_VARIANTS = {
    "NF4": ("nf4", None, False),
    "NF4, optimized": ("nf4", None, True),
    "NF4 with an int8 head, optimized": ("nf4", "int8", True),
}

transformers.logging.set_verbosity_error()


def llama(size: str = "8B") -> LlamaConfig:
    own = dict(zip(_SIZES, _LLAMAS[size], strict=True))
    return LlamaConfig(
        **own, vocab_size=128256, num_key_value_heads=8, max_position_embeddings=2**16
    )


def random_model(config: Any, dtype: torch.dtype = torch.bfloat16) -> Any:
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def _prepared(dense: Any, format: Any, head: Any, optimized: bool, **options: Any) -> Any:
    model = copy.deepcopy(dense)
    if format:
        kbit.quantize(model, format, method="rtn", head=head, **options)
    kbit.optimize(model, optimized)
    return model


def _compared(dense: Any, variants: dict[str, Any]) -> Rows:
    context, prompt = (128, 2048) if dense.device.type == "cuda" else (2, 512)
    for name, (format, head, optimized) in variants.items():
        model = _prepared(dense, format, head, optimized)
        tokens = 256 if optimized and dense.device.type == "cuda" else 16
        rates = {n: n * tokens / time_generation(model, n, context, tokens) for n in (1, 16)}
        cells = {f"Batch size {rows}": rate for rows, rate in rates.items()}
        yield {"Model": name, **cells, f"Prompt of {prompt}, ms": 1e3 * time_prompt(model, prompt)}


def generate() -> Rows:
    floats = {"bf16": (None, None, False), "bf16, optimized": (None, None, True)}
    return _compared(random_model(llama()), floats | _VARIANTS)


def _in_bitsandbytes(model: Any) -> Any:
    import bitsandbytes
    from llama import converted

    return converted(model, bitsandbytes, 4)


def _in_torchao(model: Any) -> Any:
    """With a static cache, transformers compiles the step and replays it as a CUDA graph."""
    from torchao.quantization import Int4WeightOnlyConfig, quantize_

    quantize_(model.model, Int4WeightOnlyConfig(64, int4_packing_format="tile_packed_to_4d"))
    model.generation_config.cache_implementation = "static"
    return model


PEERS = {
    "bitsandbytes NF4": _in_bitsandbytes,
    "torchao int4, torch.compile": _in_torchao,
    "kbit NF4, optimized": lambda model: _prepared(model, "nf4", None, True),
}


def peer_row(name: str, model: Any) -> dict[str, Any]:
    tokens = 16 if name.startswith("bitsandbytes") else 256
    rate, prompt = tokens / time_generation(model, 1, 128, tokens), time_prompt(model, 2048)
    return {"Model": name, "Batch size 1": rate, "Prompt of 2048, ms": 1e3 * prompt}


def generate_peers() -> Rows:
    return (peer_row(name, prepare(random_model(llama()))) for name, prepare in PEERS.items())


def experts() -> Rows:
    if torch.cuda.is_available():
        name, dense = "bf16", random_model(Qwen3MoeConfig(**_MOE))
    else:
        name, real = "float32", "ibm-granite/granite-3.1-1b-a400m-instruct"
        dense = AutoModelForCausalLM.from_pretrained(real, dtype=torch.float32)
    return _compared(dense, {name: (None, None, False)} | _VARIANTS)


class _Clock(list[float]):
    """A streamer."""

    def put(self, _: object) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def ms_per_token(model: Any, rows: int, context: int) -> float:
    ids, clock = torch.randint(1000, 30000, (rows, context), device="cuda"), _Clock()
    model.generate(ids, min_new_tokens=20, max_new_tokens=20, do_sample=False, streamer=clock)
    return 1e3 * statistics.median(b - a for a, b in itertools.pairwise(clock))


def deepened(config: Any, format: kbit.Format, dtype: torch.dtype) -> Any:
    """From copies of one quantized block, since the float model may not fit."""
    count, config.num_hidden_layers = config.num_hidden_layers, 1
    kbit.quantize(model := random_model(config, dtype), format, method="rtn", head="int8")
    layers, model.config.num_hidden_layers = model.model.layers, count
    for index in range(1, count):
        layers.append(copy.deepcopy(layers[0], {id(model.config): model.config}))
        layers[index].self_attn.layer_idx = index
    kbit.optimize(model)
    return model


def generate_cases() -> Rows:
    nf4, others = kbit.Format("nf4"), [kbit.Format("q4_k"), kbit.Format("uint4-fp16", 128)]
    others.append(kbit.Format("uint4-fp16-actorder", 128))
    cases = [(size, nf4, torch.bfloat16) for size in _LLAMAS]
    for size, format, dtype in cases + [("8B", each, torch.float16) for each in (nf4, *others)]:
        model = deepened(llama(size), format, dtype)
        yield {
            "Model": f"{size}, `{format.name}`, {str(dtype).removeprefix('torch.')}",
            **{f"Batch size {n}": ms_per_token(model, n, 128) for n in (1, 2, 5, 32, 64)},
            **{f"After {n} tokens": ms_per_token(model, 1, n) for n in (4096, 32768)},
        }
        del model


def calibration() -> Rows:
    """The model stays in RAM."""
    model = random_model(llama()).cpu()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    kbit.quantize(model, "nf4", method="gptq", compute_device="cuda")
    seconds, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated()
    yield {"Time, s": seconds, "Peak GPU memory, GiB": peak / 2**30}


def _llama_cpp(name: str) -> tuple[float, float]:
    """kbit writes the file: Q4_0, with the embeddings in Q8_0 as `llama-quantize` has them."""
    with tempfile.TemporaryDirectory() as folder:
        kbit.quantize(model := kbit.load(name), "q4_0", method="rtn", embeddings="q8_0")
        kbit.save(model, file := f"{folder}/model.gguf", tokenizer=kbit.load_tokenizer(name))
        options = f"-t {torch.get_num_threads()} -p 512 -n 64 -r 3 -o json".split()
        prompt, tokens = json.loads(subprocess.check_output(["llama-bench", "-m", file, *options]))
    return tokens["avg_ts"], prompt["avg_ts"]


def generate_on_cpu() -> Rows:
    """Medians of three rounds, in which the contestants take turns."""
    rates: dict[str, dict[str, list[float]]] = {}
    for size in "135M", "360M":
        name = f"HuggingFaceTB/SmolLM2-{size}"
        dense = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        plain, fast = (_prepared(dense, "nf4", "int8", o, embeddings="int8") for o in (False, True))
        for _ in range(3):
            found = {"llama.cpp, Q4_0": _llama_cpp(name)} if shutil.which("llama-bench") else {}
            found["NF4"] = measure(plain, 1, 2, 16, 512)[:2]
            found["NF4, optimized"] = measure(fast, 1, 2, 64, 512)[:2]
            with kbit.int8_activations():
                found["NF4, optimized, int8 activations"] = measure(fast, 1, 2, 64, 512)[:2]
            for label, pair in found.items():
                for work, rate in zip(("generating", "prompt of 512"), pair, strict=True):
                    rates.setdefault(label, {}).setdefault(f"{size}, {work}", []).append(rate)
    for label, cells in rates.items():
        yield {"SmolLM2": label} | {key: statistics.median(each) for key, each in cells.items()}
