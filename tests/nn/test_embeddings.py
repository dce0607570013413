import copy

import pytest
import torch
from support import assert_close, assert_equal, through_disk
from torch import nn

import kbit
from kbit.layouts import read_tensor

KINDS = {
    "nested": lambda *sizes: kbit.nn.QuantEmbedding(*sizes, kbit.Format("nf4", 128, True)),
    "int8": lambda *sizes: kbit.nn.QuantEmbedding(*sizes, "int8"),
    "Embedding8bit": kbit.nn.Embedding8bit,
    "Embedding4bit": kbit.nn.Embedding4bit,
    "EmbeddingNF4": kbit.nn.EmbeddingNF4,
    "EmbeddingFP4": kbit.nn.EmbeddingFP4,
}


@pytest.fixture(params=KINDS)
def build(request):
    return KINDS[request.param]


@pytest.mark.parametrize("width", [576, 96, 50, 7])
def test_rows_are_those_of_the_whole_weight(build, device, width):
    layer, values = build(300, width), torch.randn(300, width)
    layer.load_state_dict({"weight": values})
    dense = read_tensor(layer.to(device).state_dict(), "weight").dequantize()
    assert_close(dense, values, 0.15)
    for indices in ([[0, 299], [3, 3]], 5, []):
        indices = torch.tensor(indices, dtype=torch.int32, device=device)
        assert_equal(layer(indices), nn.functional.embedding(indices, dense))


@pytest.mark.parametrize("width", [64, 7])
@pytest.mark.parametrize("index", [-1, 21])
def test_index_out_of_range(build, width, index):
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        build(21, width).cpu()(torch.tensor([index]))


def test_casts_copies_checkpoints_and_compile(build, device):
    layer, indices = build(20, 64).to(device).bfloat16(), torch.tensor([1, 19], device=device)
    rows = layer(indices)
    assert rows.dtype == torch.bfloat16
    fresh = build(20, 64).bfloat16()
    fresh.load_state_dict(through_disk(layer.state_dict()))
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for other in (fresh.to(device), copy.deepcopy(layer), through_disk(layer, False), compiled):
        assert_equal(other(indices), rows)


def test_only_the_rows_asked_for_are_decoded(build):
    layer = build(4096, 256).cpu()
    with torch.profiler.profile(profile_memory=True) as profile:
        layer(torch.tensor([7]))
    assert max(event.cpu_memory_usage for event in profile.events()) < 16 * 256 * 4


def test_max_norm_is_refused():
    with pytest.raises(ValueError, match="max_norm"):
        kbit.nn.QuantEmbedding.from_embedding(nn.Embedding(4, 4, max_norm=1))
