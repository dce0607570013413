"""Helpers that several test files share."""

import io
import os
import re
import subprocess
import sys

import pytest
import torch

import kbit
from kbit.formats.presets import GGUF_PRESETS, PRESETS
from kbit.formats.tensor import parts_of

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# Those that hold other tools' files, at their true size.
COMPACT_FORMATS = [
    *map(kbit.Format, GGUF_PRESETS),
    *(kbit.Format(name, 128) for name in ("int4-fp16", "uint4-fp16", "uint8-bf16", "fp8_tiles")),
    *(kbit.Format(name, 32) for name in ("int5", "uint3", "affine6", "uint4-fp16-actorder")),
    kbit.Format("offset4"),
]
_IS_COMPACT = re.compile(r"i?q\d.*|uint\d|offset\d|(int|affine)[56]|fp8_.*").fullmatch
LAYER_FORMATS = [
    *(
        kbit.Format(name)
        for name in PRESETS
        if name != "dynamic8" and "custom" not in name and not _IS_COMPACT(name)
    ),
    *(kbit.Format(name, nested=True) for name in ("nf4", "int4", "nf3")),
    kbit.Format("custom", codebook=[-1, -0.3, 0, 0.4, 1]),
]
IMPORT_ORDERS = "kbit, transformers", "transformers.modeling_utils, kbit"

# Relative L2 error of a matmul: one unit of rounding for 16-bit types, a few sums' worth for fp32.
TOLERANCE = {
    torch.float64: 1e-12,
    torch.float32: 2e-6,
    torch.float16: 2**-10,
    torch.bfloat16: 2**-7,
}


def all_but(quick, cases):
    """As test parameters, of which `make test` runs the quick ones."""
    return [
        pytest.param(case, marks=[pytest.mark.thorough] * (case not in quick)) for case in cases
    ]


def matmul_tolerance(x):
    """For a lone row, the AVX2 kernel rounds both factors to 16 bits, which leaves about 3e-5."""
    lone_row = x.is_cpu and x.shape[:-1].numel() == 1
    return max(TOLERANCE[x.dtype], 2**-14 if lone_row else 0)


def relative_error(got, want):
    assert got.shape == want.shape
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    return float((got - want).norm() / want.norm().clamp_min(1e-300))


def assert_close(got, want, tolerance=None):
    assert relative_error(got, want) <= (tolerance or TOLERANCE[got.dtype])


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True, check_device=False)


def assert_same_tensor(got, want):
    assert (got.format, got.shape) == (want.format, want.shape)
    assert_equal(parts_of(got), parts_of(want))


def exact_linear(x, weight, bias=None):
    """The product in float64, from the reference's weights."""
    with kbit.use_backend("reference"):
        dense = weight.dequantize(torch.float32).double()
    return torch.nn.functional.linear(x.double(), dense, None if bias is None else bias.double())


def through_disk(value, weights_only=True):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=weights_only)


def run_python(*arguments, **environment):
    """Run a fresh interpreter and return what it printed. A variable set to None is removed."""
    merged = {name: value for name, value in (os.environ | environment).items() if value}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], env=merged, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def tiny_model(kind="llama", **overrides):
    """A random transformers model with a few thousand weights per layer."""
    import transformers

    sizes = {"vocab_size": 300, "num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 64}
    sizes |= {"max_position_embeddings": 128, "bos_token_id": 0, "eos_token_id": 0}
    wide = {"intermediate_size": 160}
    experts = {"intermediate_size": 96, "moe_intermediate_size": 96, "num_experts_per_tok": 2}
    experts |= {"num_key_value_heads": 2, "head_dim": 16}
    model_class, extra = {
        "llama": (transformers.LlamaForCausalLM, wide | {"tie_word_embeddings": True}),
        "gpt2": (transformers.GPT2LMHeadModel, {}),
        "bert": (transformers.BertForSequenceClassification, wide),
        "mixtral": (transformers.MixtralForCausalLM, wide | {"num_key_value_heads": 2}),
        "qwen3_moe": (transformers.Qwen3MoeForCausalLM, experts | {"num_experts": 4}),
        "gpt_oss": (transformers.GptOssForCausalLM, experts | {"num_local_experts": 4}),
        "llama4": (transformers.Llama4ForCausalLM, experts | {"intermediate_size_mlp": 32}),
        "t5": (transformers.T5ForConditionalGeneration, {"d_ff": 96, "decoder_start_token_id": 0}),
    }[kind]
    return model_class(model_class.config_class(**sizes | extra | overrides)).eval()


def save_tiny_model(folder):
    """With a tokenizer of bytes."""
    import tokenizers
    import transformers

    torch.manual_seed(0)
    tiny_model().save_pretrained(folder)
    by_byte, file = tokenizers.ByteLevelBPETokenizer(), str(folder / "tokenizer.json")
    by_byte.train_from_iterator(["a"], special_tokens=["<end>"], show_progress=False)
    by_byte.save(file)
    transformers.PreTrainedTokenizerFast(tokenizer_file=file).save_pretrained(folder)
    return folder


def logits(model):
    ids = torch.arange(1, 25, device=model.device).view(2, 12)
    extra = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(ids, **extra).logits


def assert_learns(model, optimizer):
    ids, losses = torch.arange(1, 25, device=model.device).view(2, 12), []
    for _ in range(10):
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] - 0.1
