"""Tiny mixtures of experts, and their twins with the same weights in float."""

import copy

import pytest
import torch
import transformers

import kbit

_SIZES = {"vocab_size": 160, "hidden_size": 64, "num_hidden_layers": 2, "head_dim": 16}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
_SIZES |= {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0, "intermediate_size": 96}
_LOCAL = {"num_local_experts": 6}
_QWEN = {"num_experts": 6, "moe_intermediate_size": 96, "shared_expert_intermediate_size": 32}
_GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "moe_intermediate_size": 96}
_GROUPS |= {"first_k_dense_replace": 0, "routed_scaling_factor": 2.5, "num_experts_per_tok": 3}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16}
_HYBRID |= {"linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
MIXTURES = {
    "mixtral": _LOCAL,
    "qwen2_moe": _QWEN,
    "qwen3_moe": _QWEN | {"norm_topk_prob": True},
    "qwen3_5_moe_text": _QWEN | _HYBRID,
    "deepseek_v3": _GROUPS | _LATENT | {"v_head_dim": 16, "num_key_value_heads": 4},
    "glm4_moe": _GROUPS,
    "olmoe": {"num_experts": 6},
    "granitemoe": _LOCAL | {"residual_multiplier": 0.5},
    # With a square stack, a transpose that is left out would not show in any shape.
    "llama4_text": _LOCAL | {"intermediate_size": 64, "intermediate_size_mlp": 32},
    "gpt_oss": _LOCAL | {"sliding_window": 20},
}


def mixture(name="mixtral", dtype=torch.float32, **settings):
    """With weights large enough that experts, routers and biases all matter to the output."""
    torch.manual_seed(0)
    config = transformers.CONFIG_MAPPING[name](**_SIZES | MIXTURES[name] | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for key, tensor in model.state_dict().items():
        if any(word in key for word in ("expert", "router", ".gate.", "sinks", "self_attn")):
            tensor += 0.12 * torch.randn_like(tensor)
    return model


def twins(name="mixtral", format="nf4", device="cpu", dtype=torch.float32, **options):
    """A quantized model, and transformers' own loop on the weights that it decodes to."""
    model = mixture(name, dtype).to(device)
    kbit.quantize(model, format, **{"method": "rtn"} | options)
    return model, dequantized(model)


def dequantized(model):
    kbit.dequantize(twin := copy.deepcopy(model))
    twin.config._experts_implementation = "eager"
    return twin


def stack_names(model):
    return [n for n, m in model.named_modules() if isinstance(m, kbit.nn.QuantExperts)]


def token_ids(model, rows=2, length=12):
    generator = torch.Generator().manual_seed(length)
    return torch.randint(2, 160, (rows, length), generator=generator).to(model.device)


def skip_if_unlike_the_others(name):
    """Older versions of transformers give GraniteMoE a class of its own for its experts."""
    module = transformers.models.granitemoe.modeling_granitemoe
    if name == "granitemoe" and not hasattr(module, "GraniteMoeExperts"):
        pytest.skip("this transformers has the old experts of GraniteMoE")
