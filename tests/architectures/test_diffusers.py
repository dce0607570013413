"""The denoisers of diffusers, alone and in a pipeline."""

import copy

import pytest
import torch
from route_support import TOLERANCE, with_decoded_weights
from support import assert_close, assert_equal

import kbit
from kbit.tree.layers import has_packed

diffusers = pytest.importorskip("diffusers")
pytestmark = pytest.mark.filterwarnings("ignore")

HEADS = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 2}
UNET = {"block_out_channels": (32, 64), "layers_per_block": 1, "sample_size": 8}
TEXT, STEP = {"encoder_hidden_states": (1, 6, 32)}, {"timestep": torch.tensor([0.5])}
IMAGE, VIDEO = {"hidden_states": (1, 4, 8, 8)} | STEP, {"hidden_states": (1, 4, 2, 8, 8)} | STEP
POOLED = {"pooled_projections": (1, 32)}
# The settings, and the inputs or their shapes.
DENOISERS = {
    "UNet2DModel": (
        UNET
        | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D")}
        | {"up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
        {"sample": (1, 3, 8, 8)} | STEP,
    ),
    "UNet2DConditionModel": (
        UNET
        | {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"), "cross_attention_dim": 32}
        | {"up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D")},
        {"sample": (1, 4, 8, 8)} | STEP | TEXT,
    ),
    "DiTTransformer2DModel": (
        HEADS | {"sample_size": 8, "num_embeds_ada_norm": 10},
        IMAGE | {"class_labels": torch.tensor([1])},
    ),
    "PixArtTransformer2DModel": (
        HEADS | {"sample_size": 8, "cross_attention_dim": 64, "caption_channels": 32},
        IMAGE | TEXT,
    ),
    "SD3Transformer2DModel": (
        HEADS
        | {"in_channels": 4, "joint_attention_dim": 32, "caption_projection_dim": 64}
        | {"pooled_projection_dim": 32, "sample_size": 8},
        IMAGE | TEXT | POOLED,
    ),
    "FluxTransformer2DModel": (
        HEADS
        | {"num_single_layers": 1, "joint_attention_dim": 32, "pooled_projection_dim": 32}
        | {"axes_dims_rope": (8, 12, 12)},
        {"hidden_states": (1, 16, 64), "img_ids": (16, 3), "txt_ids": (6, 3)}
        | STEP
        | TEXT
        | POOLED,
    ),
    "QwenImageTransformer2DModel": (
        HEADS | {"joint_attention_dim": 32, "axes_dims_rope": (8, 12, 12)},
        {"hidden_states": (1, 16, 64), "img_shapes": [(1, 4, 4)]} | STEP | TEXT,
    ),
    "SanaTransformer2DModel": (
        HEADS
        | {"in_channels": 4, "num_cross_attention_heads": 2, "cross_attention_head_dim": 32}
        | {"cross_attention_dim": 64, "caption_channels": 32, "sample_size": 8},
        IMAGE | TEXT,
    ),
    "AuraFlowTransformer2DModel": (
        {"num_attention_heads": 2, "attention_head_dim": 32, "joint_attention_dim": 32}
        | {"num_mmdit_layers": 1, "num_single_dit_layers": 1, "caption_projection_dim": 64},
        IMAGE | TEXT,
    ),
    "WanTransformer3DModel": (
        HEADS | {"in_channels": 4, "text_dim": 32, "ffn_dim": 64},
        VIDEO | TEXT,
    ),
    "HunyuanVideoTransformer3DModel": (
        HEADS
        | {"in_channels": 4, "num_single_layers": 1, "text_embed_dim": 32}
        | {"pooled_projection_dim": 32, "rope_axes_dim": (8, 12, 12), "guidance_embeds": False},
        VIDEO | TEXT | POOLED | {"encoder_attention_mask": torch.ones(1, 6)},
    ),
    "CogVideoXTransformer3DModel": (
        HEADS
        | {"in_channels": 4, "text_embed_dim": 32, "max_text_seq_length": 6}
        | {"sample_width": 8, "sample_height": 8, "sample_frames": 5},
        {"hidden_states": (1, 2, 4, 8, 8)} | STEP | TEXT,
    ),
    "LTXVideoTransformer3DModel": (
        HEADS | {"cross_attention_dim": 64, "caption_channels": 32},
        {"hidden_states": (1, 32, 128), "encoder_attention_mask": torch.ones(1, 6)}
        | {"num_frames": 2, "height": 4, "width": 4}
        | STEP
        | TEXT,
    ),
}


@torch.no_grad()
def output(model, shapes, dtype=torch.float32):
    torch.manual_seed(0)
    given = {k: torch.randn(v).to(dtype) if type(v) is tuple else v for k, v in shapes.items()}
    return model(**given)[0]


@pytest.mark.parametrize("name", DENOISERS)
@pytest.mark.parametrize("options", [{}, {"convolutions": "int8", "embeddings": "int8"}], ids=len)
def test_a_denoiser_on_every_route(name, options, tmp_path):
    kind, (settings, inputs) = getattr(diffusers, name), DENOISERS[name]
    original = kind(**settings).eval()
    kbit.quantize(model := copy.deepcopy(original), "nf4", **options)
    assert model.num_parameters() == original.num_parameters()
    want = output(with_decoded_weights(original, model), inputs)
    kbit.save(model, tmp_path / "saved")
    model.save_pretrained(tmp_path / "own", max_shard_size="50KB")
    into = kbit.load(tmp_path / "saved", copy.deepcopy(original))
    for each in model, kbit.load(tmp_path / "saved"), kind.from_pretrained(tmp_path / "own"), into:
        assert has_packed(each)
        assert_close(output(each, inputs), want, TOLERANCE)
    narrow = kind.from_pretrained(tmp_path / "own", torch_dtype=torch.bfloat16)
    assert_close(output(narrow, inputs, torch.bfloat16).float(), want, 0.05)


def test_a_pipeline_saves_and_loads_its_quantized_parts(tmp_path):
    def image(pipeline):
        return pipeline(num_inference_steps=2, generator=torch.manual_seed(0), output_type="np")[0]

    unet = diffusers.UNet2DModel(**DENOISERS["UNet2DModel"][0])
    pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
    kbit.quantize(pipeline.unet, "nf4", convolutions="int8")
    pipeline.save_pretrained(tmp_path)
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path).to("cpu")
    assert has_packed(loaded.unet)
    assert_equal(image(loaded), image(pipeline))
    assert_equal(kbit.load(tmp_path, subfolder="unet").state_dict(), unet.state_dict())
