"""Packed layers under FSDP2, against the same layers unsharded."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from distributed_support import (
    FULL,
    Adapted,
    assert_ranks_agree,
    batch,
    held_bytes,
    shard,
    train,
    trainable,
    whole,
)
from support import assert_close, assert_equal
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.nn.parallel import DistributedDataParallel

import kbit
from kbit.distributed import disguise
from kbit.formats.activations import Activations
from kbit.formats.grid import Grid

SIZES = 96, 67  # an odd number of rows, and a last block that is not full


def frozen_by_training():
    layer = kbit.qat.Linear(*SIZES, weights=kbit.qat.Scheme("int3", zero_point=True))
    kbit.qat.freeze(layer)
    layer._activations = Activations(Grid(-8, 7, "integers", 0.25))
    return layer


LAYERS = {
    "nf4": lambda: kbit.nn.QuantLinear(*SIZES),
    "nested": lambda: kbit.nn.QuantLinear(*SIZES, format=kbit.Format("nf4", nested=True)),
    "int8": lambda: kbit.nn.QuantLinear(*SIZES, format="int8"),
    "frozen": frozen_by_training,
    "Linear4bit": lambda: kbit.nn.LinearFP4(
        *SIZES, compress_statistics=False, quant_storage=torch.bfloat16
    ),
    "nested Linear4bit": lambda: kbit.nn.LinearNF4(*SIZES, compute_dtype=torch.bfloat16),
    "Linear8bitLt": lambda: kbit.nn.Linear8bitLt(*SIZES, has_fp16_weights=False, threshold=2.0),
}


def adapted(kind, device, seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(96, 96), Adapted(LAYERS[kind]()), nn.Linear(67, 3)
    return nn.Sequential(*layers).to(device)


def shard_packed(model, mesh, dtype=None):
    kbit.make_shardable(model)
    return shard(model, mesh, dtype)


@pytest.mark.usefixtures("_both_ways")
@pytest.mark.parametrize(
    ("kind", "dtype"), [*((kind, torch.bfloat16) for kind in LAYERS), ("Linear4bit", torch.float16)]
)
def test_no_policy_changes_a_packed_weight(mesh, device, kind, dtype):
    model, plain = shard_packed(adapted(kind, device), mesh, dtype), adapted(kind, device).to(dtype)
    for x in (
        batch(0, device),
        batch(1, device).repeat(22, 1),
    ):  # int8 has another path for many rows
        got, want = (x.to(dtype).clone().requires_grad_() for _ in range(2))
        outputs = model(got), plain(want)
        for y in outputs:
            y.sum().backward()
        assert_equal((outputs[0], got.grad), (outputs[1], want.grad))


@pytest.mark.parametrize("kind", ["nested", "nested Linear4bit", "Linear8bitLt"])
@pytest.mark.parametrize("engine", ["fsdp", "ddp"])
def test_qlora_follows_one_process(mesh, device, kind, engine):
    model, plain = adapted(kind, device), adapted(kind, device)
    wrapped = shard_packed(model, mesh) if engine == "fsdp" else DistributedDataParallel(model)
    train(wrapped, kbit.optim.SGD(trainable(model), 0.1, 0.9), 4, device)
    train(plain, kbit.optim.SGD(trainable(plain), 0.1, 0.9), 4, device, rows=lambda rows: rows)
    # That layer computes in bfloat16, where a last bit of its input can change a rounding.
    tolerance = 2**-9 if kind == "nested Linear4bit" else 1e-5
    for got, want in zip(whole(trainable(model)), trainable(plain), strict=True):
        assert_close(got, want, tolerance)


@pytest.mark.parametrize("kind", ["nested", "nested Linear4bit", "Linear8bitLt"])
def test_ddp_never_mixes_the_weights_of_two_ranks(mesh, device, kind):
    model = DistributedDataParallel(adapted(kind, device, seed=dist.get_rank()))
    x, first = batch(0, device), adapted(kind, device)
    if dist.get_rank() and kind != "nested":  # whose scales are parameters, and so are broadcast
        with pytest.raises(RuntimeError, match=r"1\.base the codes of rank 0"):
            model(x)
        model.module.load_state_dict(first.state_dict())
    assert_equal(model(x), first(x))
    assert not model._forward_pre_hooks


@pytest.mark.usefixtures("_both_ways")
@pytest.mark.parametrize("nested", [False, True])
def test_a_rank_holds_its_share_of_codes_and_scales(mesh, device, nested):
    layer = kbit.nn.LinearNF4(512, 512, False, compress_statistics=nested).to(device)
    total = layer._packed_weight().nbytes
    model = shard_packed(nn.Sequential(layer), mesh, torch.bfloat16)
    model(batch(0, device, 512).requires_grad_()).sum().backward()
    assert held_bytes(model.parameters()) / total == pytest.approx(1 / mesh.size(), abs=1e-4)
    assert not [name for name, value in vars(layer).items() if hasattr(value, "absmax")]


@pytest.mark.usefixtures("_both_ways")
@pytest.mark.parametrize("kind", LAYERS)
def test_checkpoints_go_to_shards_and_back(mesh, device, folder, kind):
    x, source = batch(0, device), shard_packed(adapted(kind, device), mesh)
    want = source(x)
    dcp.save(get_model_state_dict(source), checkpoint_id=folder)
    target = shard_packed(adapted(kind, device, seed=1), mesh).to_empty(device=device)
    dcp.load(state := get_model_state_dict(target), checkpoint_id=folder)
    set_model_state_dict(target, state)
    assert_equal(target(x), want)

    full, plain = get_model_state_dict(target, options=FULL), adapted(kind, device, seed=2)
    plain.load_state_dict(full)
    assert_equal(plain(x), want)
    assert plain.state_dict().keys() == adapted(kind, device).state_dict().keys()

    target = shard_packed(adapted(kind, device, seed=3), mesh)
    broadcast = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(target, {} if dist.get_rank() else full, options=broadcast)
    assert_equal(target(x), want)


@pytest.mark.usefixtures("_both_ways")
def test_a_model_on_the_meta_device_is_sharded_and_then_loaded(mesh, device):
    source = shard_packed(adapted("nested", device), mesh)
    for assign in False, True:
        with torch.device("meta"):
            target = shard_packed(adapted("nested", "meta"), mesh)
        if not assign:
            target.to_empty(device=device)
        target.load_state_dict(copy.deepcopy(source.state_dict()), assign=assign)
        assert_equal(target(batch(0, device)), source(batch(0, device)))


@pytest.mark.usefixtures("_both_ways")
def test_fully_shard_moves_a_model_and_casts_spare_it(mesh, device):
    model = shard_packed(adapted("nested Linear4bit", "cpu"), mesh).bfloat16()
    plain, x = adapted("nested Linear4bit", "cpu").to(device).bfloat16(), batch(0, device)
    assert_equal(model(x.bfloat16()), plain(x.bfloat16()))
    base = model[1].base
    assert (base.weight.dtype, base.weight.shape) == (torch.bfloat16, (67, 96))
    assert "nf4" in repr(model)


@pytest.mark.usefixtures("_both_ways")
def test_adapters_are_saved_without_the_frozen_weights(mesh, device):
    source, target = (shard_packed(adapted("nested", device, seed), mesh) for seed in (0, 1))
    options = StateDictOptions(ignore_frozen_params=True, strict=False)
    before = whole(target[1].base.state_dict())
    set_model_state_dict(target, get_model_state_dict(source, options=options), options=options)
    assert_equal(whole(trainable(target)), whole(trainable(source)))
    assert_equal(whole(target[1].base.state_dict()), before)


@pytest.mark.usefixtures("_both_ways")
@pytest.mark.parametrize("kind", [kbit.nn.EmbeddingNF4, kbit.nn.Embedding8bit])
def test_an_embedding_stays_tied_to_its_head(mesh, device, kind):
    embedding = kind(67, 96).to(device)
    head = LAYERS["Linear8bitLt" if kind is kbit.nn.Embedding8bit else "Linear4bit"]().to(device)
    head.weight = embedding.weight
    model, ids = nn.Sequential(nn.Sequential(embedding, head)), torch.arange(67, device=device)
    want = model(ids)
    assert_equal(shard_packed(model, mesh)(ids), want)
    assert head.codes is embedding.codes


@pytest.mark.usefixtures("_both_ways")
def test_state_that_does_not_fit_the_shards_is_refused(mesh, device):
    model = shard_packed(adapted("nf4", device), mesh)
    state, other = model.state_dict(), shard_packed(adapted("Linear4bit", device, 1), mesh)
    before = whole(model[1].base.state_dict())
    for wrong, message in [
        (other.state_dict(), "_layout is .*fp4.* but the layer has"),
        (state | {"1.base.scales": state["1.base.scales"].float()}, "scales is torch.float32"),
        (state | {"1.base.weight": torch.ones(67, 96)}, "load it before fully_shard"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            model.load_state_dict(wrong)
    assert_equal(whole(model[1].base.state_dict()), before)


@pytest.mark.usefixtures("_both_ways")
@pytest.mark.parametrize("rows", [1, 264])
@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_call_that_bypasses_fsdp_raises(mesh, device, kind, rows):
    model, x = shard_packed(adapted(kind, device), mesh), torch.ones(rows, 96, device=device)
    model(x).sum().backward()
    model[1].base.bias = None
    with pytest.raises(ValueError, match="codes is sharded"):
        model[1].base(x)


@pytest.mark.usefixtures("_both_ways")
def test_other_packed_layers(mesh, device):
    def build():
        torch.manual_seed(0)
        layers = kbit.nn.QuantEmbedding(67, 96, "int8"), kbit.nn.QuantConv1d(4, 3, 3, format="int2")
        return nn.Sequential(nn.Sequential(*layers)).to(device)

    model, ids = shard_packed(build(), mesh), torch.arange(4, device=device)
    assert_equal(model(ids), build()(ids))
    with pytest.raises((RuntimeError, ValueError), match=r"DTensor|device mesh"):
        model[0][0](ids)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_disguised_layer_raises_until_it_is_sharded(device, monkeypatch, kind):
    monkeypatch.setattr(disguise, "NEEDED", True)
    kbit.make_shardable(layer := LAYERS[kind]().to(device))
    with pytest.raises(RuntimeError, match="call fully_shard"):
        layer(batch(0, device).repeat(22, 1))
    layer.codes.data = layer.codes.clone().copy_(torch.zeros_like(layer.quantized_weight.codes))
    assert not layer.quantized_weight.codes.any()


def test_linear4bit_as_it_is_works_or_raises(mesh, device):
    """Scripts for bitsandbytes shard codes that are stored as the policy's dtype."""
    model, plain = (adapted("Linear4bit", device) for _ in range(2))
    shard(model, mesh, torch.bfloat16)
    assert_equal(model(batch(0, device)), plain.bfloat16()(batch(0, device).bfloat16()))
    with pytest.raises(RuntimeError, match="make_shardable"):
        model.load_state_dict(model.state_dict())
    with pytest.raises(RuntimeError, match=r"was cast from torch\.bfloat16 to torch\.float16"):
        shard(adapted("Linear4bit", device), mesh, torch.float16)(batch(0, device))


def test_a_bias_in_another_dtype_keeps_training(mesh, device):
    layer = kbit.nn.LinearNF4(*SIZES, compute_dtype=torch.bfloat16, quant_storage=torch.float32)
    model, x = shard(nn.Sequential(layer.to(device)), mesh), torch.zeros(1, 96, device=device)
    train(model, kbit.optim.SGD(trainable(model), 1.0), 2, device)
    bias = whole(layer.bias)
    assert_equal(model(x)[0], bias.bfloat16().float())
    assert_ranks_agree(bias)


@pytest.mark.skipif(disguise.NEEDED, reason="this FSDP2 refuses all integers")
def test_integers_that_were_not_made_shardable(mesh, device):
    x = batch(0, device).bfloat16()
    model = shard(adapted("nested", device), mesh, torch.bfloat16)
    assert_equal(model(x), adapted("nested", device).bfloat16()(x))
    with pytest.raises(RuntimeError, match="make_shardable"):
        shard(adapted("Linear8bitLt", device), mesh)


def test_what_cannot_be_made_shardable_is_left_as_it_was(mesh, device, folder):
    switchback = kbit.nn.SwitchBackLinear(4, 4)
    switchback.prepare_for_eval()
    for other, message in (switchback, "its own forward"), (kbit.nn.LinearNF4(4, 4), "move it"):
        model = nn.Sequential(LAYERS["Linear4bit"]().to(device), other)
        with pytest.raises((TypeError, RuntimeError), match=message):
            kbit.make_shardable(model)
        assert isinstance(model[0], kbit.nn.Linear4bit)
    model = shard_packed(adapted("nf4", device), mesh)
    calls = kbit.make_shardable, kbit.quantize, kbit.dequantize, kbit.merge_lora
    for call in *calls, lambda model: kbit.save(model, folder):
        with pytest.raises(RuntimeError, match="before fully_shard"):
            call(model)
