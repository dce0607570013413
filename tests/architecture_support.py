"""Build any architecture of transformers in a tiny size, with inputs that it accepts."""

import contextlib
import copy
import inspect
import re

import torch
import transformers
from support import relative_error
from torch.utils._pytree import tree_leaves
from transformers.models.auto import modeling_auto

# The first of these that has an architecture gives its class.
_TASKS = "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "MASKED_LM"
_MOST_WEIGHTS, _MOST_BUFFER_VALUES = 25 * 10**6, 10**7
_IMAGE = "arguments of get_image_features"

# The most that a setting may be. The first pattern that fits its name counts.
_LIMITS = {
    r"(num_|n_)?(shared|routed|local)?_?experts|moe_num_experts": 4,
    r"index_topk": 16,
    r".*(experts_per_tok(en)?|top_?k(_experts)?|selected_experts)|moe_k": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers|(mamba_)?n_?groups": 1,
    r".*(layers?|depth|blocks)": 2,
    r"(mamba_|linear_).*heads|n_mamba_heads": 8,
    r".*heads?|head_num|(num_)?(kv|query)_groups": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r".*head_(dim|size)|d_head|d_kv|kv_channels|dim_head|.*d_state|.*state_size|mamba_d_head": 16,
    r".*lora_rank": 32,
    r".*(intermediate|ffn|feed_?forward|inner|mlp|_ff|dff).*(size|dim)?|mamba_d_ssm": 128,
    r".*(hidden|embed|embedding|proj|projection|model|output|out)_?(size|dim|dims)(_.*)?": 64,
    r"d_(model|embed)|n_embd|emb_dim|dim|.*width|hidden_dimension|upsample_groups": 64,
    r"codebook_(dim|size)|upsample_initial_channel|image_size": 64,
    r".*vocab_size(_per_layer_input)?|encoder_hash_byte_group_vocab": 320,
    r".*chunk_size|num_filters": 16,
}
# For settings that have no default.
_FILLINGS = {"head_dim": 16, "num_key_value_heads": 4, "vocab_size": 320, "prediction_length": 4}
_FILLINGS |= dict.fromkeys(("n_routed_experts", "num_experts"), 4) | {"n_shared_experts": 1}
_FILLINGS |= {"num_experts_per_tok": 2, "top_k_experts": 2, "moe_intermediate_size": 64}
_HYBRID, _MAMBA = {"layer_types": ["conv", "full_attention"]}, {"mamba_d_head": 16}
_OWN = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 128, "hidden_size": 64},
    },
    "esm": {"pad_token_id": 0},
    "falcon_h1": _MAMBA,
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "lfm2_moe": _HYBRID,
    "mamba2": {"num_heads": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": ["hybrid", "mamba"], "attention_hidden_size": 128},
}


def architectures():
    return sorted({name for names in _mappings() for name in names})


def _mappings():
    by_task = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in _TASKS]
    return [*by_task, modeling_auto.MODEL_MAPPING_NAMES]


class TooOdd(Exception):
    """These rules do not give a float model that runs, so there is nothing to compare with."""


def tiny_architecture(name):
    """The model, and its inputs for `outputs`."""
    problems = []
    for kinds in dict.fromkeys(names[name] for names in _mappings() if name in names):
        for keep in "", "layers?|depth|blocks", "vocab|image_size", "head|dim|size|width", ".":
            try:
                kind = getattr(transformers, kinds if isinstance(kinds, str) else kinds[0])
                model = _built(kind, _shrunk(transformers.CONFIG_MAPPING[name](), keep))
                _check_steady(model, inputs := _accepted_inputs(model))
                return model, inputs
            except Exception as error:
                problems.append(f"{type(error).__name__}: {error}"[:300])
    raise TooOdd(problems[0])


def _shrunk(config, keep):
    """`keep` matches the settings to leave as they are."""
    settings, given = {}, vars(config)
    for name, value in given.items():
        limit = next((n for key, n in _LIMITS.items() if re.fullmatch(key, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = _shrunk(value, keep)
        elif keep and re.search(keep, name):
            continue
        elif limit and type(value) is int and value > limit:
            settings[name] = limit
        elif value is None and name in _FILLINGS:
            settings[name] = _FILLINGS[name]
        elif re.search("token_(id|index)$", name) and type(value) is int and "vocab" not in keep:
            settings[name] = value if value < 320 else 300 + len(settings) % 20
        elif name in ("depths", "num_heads") and isinstance(value, list | tuple):
            settings[name] = [1 if name == "depths" else 2] * len(value)
        elif name in ("hidden_sizes", "conv_dim", "embed_dim") and isinstance(value, list | tuple):
            settings[name] = [min(each, 32 + 32 * index) for index, each in enumerate(value)]
    depth = getattr(config, "num_hidden_layers", None)
    for name, value in given.items() if any(re.search("layers?$", k) for k in settings) else ():
        # A list with an entry for each layer keeps as many kinds as there is room for.
        if isinstance(value, list | tuple) and len(value) == depth and name not in settings:
            settings[name] = [value[0], next((v for v in value if v != value[0]), value[0])]
    if "qk_rope_head_dim" in given:  # these are computed from it
        settings = {k: v for k, v in settings.items() if k not in ("head_dim", "qk_head_dim")}
    rope = getattr(config, "rope_parameters", None) or {}
    if "mrope_section" in rope or re.search("_vl|glm(4v|_ocr|_image)", config.model_type):
        sections = [2, 1, 1] if rope.get("partial_rotary_factor") == 0.5 else [3, 3, 2]
        settings["rope_parameters"] = rope | {"mrope_section": sections}
    return type(config)(**settings | _OWN.get(config.model_type, {}))


def _built(kind, config):
    with torch.device("meta"):
        outline = kind(config)
    if outline.num_parameters() > _MOST_WEIGHTS:
        raise ValueError(f"it still has {outline.num_parameters():,} weights")
    if sum(buffer.numel() for buffer in outline.buffers()) > _MOST_BUFFER_VALUES:
        raise ValueError("its buffers are large")
    torch.manual_seed(0)
    model = kind(config).eval()
    for parameter in model.parameters():  # zeros would hide a layer's mistakes
        if parameter.is_floating_point() and parameter.dim() == 2 and not parameter.any():
            parameter.data.normal_(std=0.05)
    return model


def _check_steady(model, inputs):
    """A deep random model may blow rounding errors up, which would look like a mistake."""
    twin = copy.deepcopy(model)
    for parameter in twin.parameters():
        if parameter.is_floating_point():
            parameter.data *= 1 + 1e-6 * torch.randn_like(parameter)
    if relative_error(outputs(twin, inputs), outputs(model, inputs)) > 2e-4:
        raise ValueError("it is chaotic")


def _accepted_inputs(model):
    """A model that reads texts and images shows its vision tower by `get_image_features`."""
    inputs = _first_accepted(model, model.forward, lambda given: given)
    if "pixel_values" not in inputs and hasattr(model, "get_image_features"):
        with contextlib.suppress(Exception):
            return _first_accepted(model, model.get_image_features, lambda x: inputs | {_IMAGE: x})
    return inputs


def _first_accepted(model, method, arrange):
    takes, problems = inspect.signature(method).parameters, []
    for offered in _offers(model.config):
        given = {name: value for name, value in offered.items() if name in takes}
        if given.keys() - {"decoder_input_ids", "attention_mask"}:
            try:
                if outputs(model, arrange(given)).isfinite().all():
                    return arrange(given)
            except Exception as error:
                problems.append(error)
    raise problems[0] if problems else ValueError(f"it takes {model.main_input_name}")


def _offers(config):
    def setting(default, *names):
        parts = config, getattr(config, "vision_config", None), getattr(config, "encoder", None)
        found = (getattr(part, name, None) for name in names for part in parts)
        return next(filter(None, found), default)

    size, channels = setting(64, "image_size"), setting(3, "num_channels")
    size = (size, size) if isinstance(size, int) else size[-2:]
    bins = setting(80, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel")
    ids, image = torch.arange(3, 27).view(2, 12), torch.randn(1, channels, *size)
    text = {"input_ids": ids[:1], "attention_mask": torch.ones_like(ids[:1])}
    decoder = {"decoder_input_ids": ids[:1]}
    yield {"input_ids": ids, "decoder_input_ids": ids}
    yield {"pixel_values": image} | decoder
    yield {"pixel_values": image, "qformer_input_ids": ids[:1]} | text | decoder
    yield {"pixel_values": image, "image_sizes": torch.tensor([size])}
    yield {"bbox": torch.zeros(1, 12, 4, dtype=torch.long)} | text | decoder
    video = image[:, None].repeat(1, setting(2, "num_frames", "frames_per_clip"), 1, 1, 1)
    yield {"pixel_values": video, "pixel_values_videos": video} | text
    if isinstance(patch := setting(14, "patch_size"), int):
        grid = dict.fromkeys(("grid_thw", "image_grid_thw"), torch.tensor([[1, 4, 4]]))
        for frames in setting(1, "temporal_patch_size"), 1:
            patches = torch.randn(16, channels * frames * patch**2)
            yield {"pixel_values": patches, "hidden_states": patches} | grid
    for shape in (1, 1920), (1, 1, 1920), (1, setting(64, "max_length"), bins):
        yield {"input_values": torch.randn(shape)} | decoder
    for shape in (1, bins, 2 * setting(32, "max_source_positions")), (1, 64, bins):
        yield {"input_features": torch.randn(shape)} | decoder
    yield {"past_values": torch.randn(2, setting(32, "context_length"), 1)}


def outputs(model, inputs):
    """Its main results, as one vector. Some models sample, also for inference."""
    torch.manual_seed(0)
    with torch.no_grad():
        results = [model(**{name: value for name, value in inputs.items() if name != _IMAGE})]
        results += [model.get_image_features(**inputs[_IMAGE])] if _IMAGE in inputs else []
    return torch.cat([part for result in results for part in _vectors(result)[:4]])


def _vectors(result):
    floats = (t for t in tree_leaves(result) if torch.is_tensor(t) and t.is_floating_point())
    return [each.flatten().double().nan_to_num(torch.nan, 0, 0) for each in floats]
