"""Tiny decoders of the architectures that `kbit.optimize` knows, and ways to compare them."""

import contextlib
import copy
from unittest import mock

import torch
import transformers
from support import relative_error

import kbit
from kbit.fused.decoding import Decoding

_SIZES = {"vocab_size": 160, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.06}
_SIZES |= {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20}
_GEMMA = _MIXED | {"head_dim": 64, "query_pre_attn_scalar": 24}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
_LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
ARCHITECTURES = {
    "llama": {"rope_parameters": _LLAMA3, "mlp_bias": True},
    "mistral": {"sliding_window": 20},
    "qwen2": _MIXED | {"use_sliding_window": True},
    "qwen3": {"head_dim": 48},
    "gemma": {"head_dim": 32},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA,
    "phi3": {"partial_rotary_factor": 0.75},
    "smollm3": {"no_rope_layers": [1, 0]},
    "granite": {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 8.0}
    | {"attention_multiplier": 0.1},
}
TOLERANCE = {torch.float32: 2e-4, torch.float16: 6e-3, torch.bfloat16: 5e-2}


def decoder(name="llama", format="nf4", device="cpu", dtype=torch.float32, **settings):
    torch.manual_seed(0)
    config = transformers.CONFIG_MAPPING[name](**_SIZES | ARCHITECTURES.get(name, {}) | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for parameter in model.parameters():  # norms and biases start as ones or zeros
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    if format:
        kbit.quantize(model, format, method="rtn")
    return model.to(device)


def optimized(model):
    report = kbit.optimize(twin := copy.deepcopy(model))
    assert (report.left, report.obstacle) == ({}, None)
    return twin


def prompts(model, rows=2, length=9):
    """All but the first are padded on the left."""
    ids = torch.randint(2, 160, (rows, length), generator=torch.Generator().manual_seed(length))
    mask = (torch.arange(length) >= 3 * torch.arange(rows)[:, None] % length).long()
    return {"input_ids": (ids * mask).to(model.device), "attention_mask": mask.to(model.device)}


@contextlib.contextmanager
def expecting(fast=True):
    with mock.patch.object(Decoding, "logits", autospec=True, side_effect=Decoding.logits) as spy:
        yield
    assert spy.called == fast


def generated(model, count=12, **options):
    given = options if options.keys() & {"input_ids", "inputs_embeds"} else prompts(model) | options
    wanted = {"output_logits": True, "return_dict_in_generate": True}
    return model.generate(max_new_tokens=count, **wanted, **given)


def assert_generates_like(fast, plain, count=12, is_fast=True, **options):
    """The plain model is made to take the same tokens, so that a near tie does not part them."""

    def follow(ids, scores):
        wanted = got.sequences[:, ids.shape[1], None]
        return torch.full_like(scores, -torch.inf).scatter(1, wanted, 0)

    with expecting(is_fast):
        got = generated(fast, count, **options)
    want = generated(plain, count, logits_processor=[follow], **options)
    assert len(got.logits) == count
    errors = [relative_error(*pair) for pair in zip(got.logits, want.logits, strict=True)]
    assert max(errors) <= TOLERANCE[plain.dtype]
    return got
