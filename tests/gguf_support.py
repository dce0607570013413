"""Tiny models of each architecture that GGUF is written for, tokenizers, and edited files."""

import itertools
import json

import gguf
import numpy as np
import tokenizers
import torch
import transformers
from transformers.tokenization_utils_base import generate_merges

import kbit
from kbit.checkpoint.gguf.pretokenizers import PRE_TOKENIZERS

VOCABULARY = 640
TEXTS = [
    "Hello, world! It's 12345.678 o'clock, and WE'LL see what they've done.",
    "a  1 b   22\tc\t\t333 \n\n  4\r\n    indented(code) {x+=1;}/\n",
    " leading and trailing spaces  ",
    "Größenwahn, déjà vu, ñandú; Привет, мир! Γειά; مرحبا ٣٤٥ שלום",
    "你好\uff0c世界。日本語のテキスト、한국어 文本 नमस्ते दुनिया สวัสดี ½ ² Ⅷ",
    "🙂👩\u200d👩\u200d👧 \u00a0nbsp\u3000wide camelCaseWord HTTPServer ...!!!",
    "<|im_start|>user\nHi <think>there</think><|im_end|>\n<|im_start|>assistant\n",
]
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
_SPECIAL = ["<unk>", "<s>", "<|im_end|>", "<|im_start|>"]
_LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SHORT = {"rope_theta": 1000.0, "original_max_position_embeddings": 32}
_GEMMA = {"num_hidden_layers": 6, "sliding_window": 8, "query_pre_attn_scalar": 32, "head_dim": 32}
_GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
_OTHER_ROPES = {kind: {"rope_type": "default", "rope_theta": 300.0} for kind in _GEMMA_ROPES}
_OTHER_GEMMA = {"layer_types": ["sliding_attention", "full_attention"] * 3}
_OTHER_GEMMA |= {"final_logit_softcapping": 3.0, "rope_parameters": _OTHER_ROPES}
_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "norm_topk_prob": True, "head_dim": 32}
MODELS = {
    "llama": ("llama", {}),
    "llama-3": ("llama", {"rope_parameters": _LLAMA_3 | _SHORT, "tie_word_embeddings": True}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 32, "rope_theta": 4.5e10}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 8.0} | _SHORT}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3-moe": ("qwen3_moe", _MOE),
    "gemma-3": ("gemma3_text", _GEMMA | {"rope_parameters": _GEMMA_ROPES}),
    "gemma-3-other": ("gemma3_text", _GEMMA | _OTHER_GEMMA | {"tie_word_embeddings": False}),
}


def tiny_config(name="llama", width=64, **overrides):
    kind, own = MODELS[name]
    sizes = {"vocab_size": VOCABULARY, "hidden_size": width, "intermediate_size": 2 * width}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"max_position_embeddings": 256, "bos_token_id": 1, "eos_token_id": 2}
    sizes |= {"moe_intermediate_size": width} if kind == "qwen3_moe" else {}
    return transformers.AutoConfig.for_model(
        kind, **json.loads(json.dumps(sizes | own | overrides))
    )


def tiny_model(name="llama", width=64, **overrides):
    """Its weights are large enough, and its norms uneven enough, for a mistake to show."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(name, width, **overrides))
    for key, parameter in model.named_parameters():
        if parameter.dim() > 1:
            parameter.data.normal_(std=parameter.shape[-1] ** -0.5)
        else:
            parameter.data += torch.randint(-8, 8, parameter.shape) / (16 if "bias" in key else 32)
    return model.eval()


def gemma_with_vision(width=16):
    vision = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1}
    vision |= {"image_size": 32, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=tiny_config("gemma-3"), vision_config=vision, mm_tokens_per_image=4
    )
    return transformers.Gemma3ForConditionalGeneration(config).eval()


def quantized(model, format):
    kbit.quantize(model, format, method="rtn", head=format, embeddings=format)
    return model


def logits(model, ids=tuple(range(5, 45))):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0]


def _wrapped(backend, **options):
    backend.add_tokens(
        [tokenizers.AddedToken(t, normalized=False) for t in ("<think>", "</think>")]
    )
    options = {"bos_token": "<s>", "eos_token": "<|im_end|>", "chat_template": TEMPLATE} | options
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options)


def _numbered(tokens):
    return {token: index for index, token in enumerate(tokens)}


def byte_level_tokenizer(name="qwen2", **options):
    """Any neighbouring bytes of `TEXTS` may merge, so that each way to split gives other ids."""
    in_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((text, _),) = in_bytes.pre_tokenize_str("".join(TEXTS))
    merges = sorted({*itertools.pairwise(text)}, key=lambda pair: ("Ġ" not in pair, pair))[:370]
    tokens = [*_SPECIAL, *sorted(in_bytes.alphabet()), *map("".join, merges), "Ġworld"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(_numbered(tokens), merges))
    backend.add_special_tokens(_SPECIAL)
    description, way = json.loads(backend.to_str()), PRE_TOKENIZERS[name]
    description["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": way.steps()}
    description["model"]["ignore_merges"] = way.ignores_merges
    description["decoder"] = way.steps()[-1]
    return _wrapped(tokenizers.Tokenizer.from_str(json.dumps(description)), **options)


def sentencepiece_tokenizer(prefix=True):
    """As transformers converts Llama 2's, or without the prefix Gemma's."""
    text = "".join(TEXTS[:4]).replace(" ", "▁")
    pieces = [text[i : i + n] for n in (1, 2, 3) for i in range(len(text))]
    pieces = [piece for piece in dict.fromkeys(pieces) if piece.isprintable()][:370]
    vocabulary = _numbered([*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces])
    model = tokenizers.models.BPE(
        vocabulary, generate_merges(vocabulary), unk_token="<unk>", byte_fallback=True
    )
    backend, normalizers = tokenizers.Tokenizer(model), tokenizers.normalizers
    steps = [normalizers.Prepend("▁")] * prefix + [normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(steps)
    backend.add_special_tokens(_SPECIAL)
    return _wrapped(backend, unk_token="<unk>", add_bos_token=True)


def saved(model, folder, tokenizer=None, name="model.gguf", **options):
    kbit.save(model, folder / name, tokenizer=tokenizer or byte_level_tokenizer(), **options)
    return folder / name


def metadata_in(file):
    fields = gguf.GGUFReader(file).fields
    return {key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")}


def weights_in(file):
    """As the `gguf` package decodes them."""
    tensors = gguf.GGUFReader(file).tensors
    return {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in tensors}


def rewritten(file, target, metadata=None, tensors=None, **options):
    """A copy by the `gguf` package, with other entries. A tensor is its data and its type."""
    values = metadata_in(file) | (metadata or {})
    stored = {t.name: (t.data, t.tensor_type.name) for t in gguf.GGUFReader(file).tensors}
    writer = gguf.GGUFWriter(target, values.pop("general.architecture"), **options)
    for key, value in values.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, entry in (stored | (tensors or {})).items():
        if entry is not None:
            kind = gguf.GGMLQuantizationType[entry[1]]
            writer.add_tensor(name, np.array(entry[0]), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
