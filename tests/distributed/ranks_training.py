"""SwitchBack and quantization-aware training under DDP and FSDP2, against one process."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from distributed_support import FULL, assert_ranks_agree, batch, own_rows, shard, train, whole
from support import assert_close, assert_equal, through_disk
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.nn.parallel import DistributedDataParallel

import kbit
from kbit.qat import Scheme

SCHEMES = {
    "learned": ("ternary", "int4"),
    "statistics": (Scheme("int4", scale="statistics"), Scheme("int8", scale="statistics")),
    "zero points": (Scheme("int3", granularity=32, zero_point=True), None),
    "widths": (Scheme("int4", learn_bits=True), Scheme("int6", learn_bits=True)),
}
engines = pytest.mark.parametrize("engine", ["fsdp", "ddp"])


@pytest.fixture(scope="module")
def alone(mesh):
    """A group for each rank by itself."""
    return dist.new_subgroups(1)[0]


def network(device, kind=nn.Linear, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(kind(96, 67), nn.Tanh(), kind(67, 5)).to(device)


def prepared(device, scheme="learned", group=None, seed=0):
    kbit.qat.prepare(model := network(device, seed=seed), *SCHEMES[scheme])
    kbit.qat.synchronize(model, group)
    return model


def wrap(model, engine, mesh, dtype=None):
    return shard(model, mesh, dtype) if engine == "fsdp" else DistributedDataParallel(model)


def assert_follows(model, engine, mesh, plain, device):
    train(wrap(model, engine, mesh), kbit.optim.SGD(model.parameters(), 0.05, 0.9), 3, device)
    train(plain, kbit.optim.SGD(plain.parameters(), 0.05, 0.9), 3, device, rows=lambda rows: rows)
    assert_ranks_agree(state := whole(model.state_dict()))
    for name, want in plain.state_dict().items():
        assert_close(state[name], want, 1e-4)


@engines
@pytest.mark.parametrize("vectorize", [False, True])
def test_switchback_follows_one_process(mesh, device, engine, vectorize):
    def kind(*sizes):
        return kbit.nn.SwitchBackLinear(*sizes, vectorize=vectorize)

    assert_follows(network(device, kind), engine, mesh, network(device, kind), device)


@pytest.mark.parametrize("kind", [kbit.nn.SwitchBackLinear, kbit.nn.Linear8bitLt])
def test_int8_training_under_mixed_precision(mesh, device, kind):
    model, plain = shard(network(device, kind), mesh, torch.bfloat16), network(device, kind)
    x = batch(0, device).bfloat16()
    for each in model, plain.bfloat16():
        each(x).sum().backward()
    got, want = ([param.grad.float() for param in each.parameters()] for each in (model, plain))
    assert_equal(whole(got), want)
    other = shard(network(device, kind, seed=1), mesh, torch.bfloat16)
    other.load_state_dict(model.state_dict())
    assert_equal(other(x), plain(x))


@engines
@pytest.mark.parametrize("scheme", SCHEMES)
def test_qat_follows_one_process(mesh, device, alone, engine, scheme):
    model, plain = prepared(device, scheme), prepared(device, scheme, alone)
    if (engine, scheme) == ("fsdp", "widths"):
        with pytest.raises(ValueError, match=r"scalar parameters\. Change width"):
            shard(model, mesh)
    else:
        assert_follows(model, engine, mesh, plain, device)


@engines
def test_calibration_covers_all_ranks(mesh, device, alone, engine):
    model, plain = prepared(device), prepared(device, group=alone)
    wrapped = shard(nn.Sequential(model), mesh) if engine == "fsdp" else wrap(model, engine, mesh)
    if engine == "fsdp":  # one group, which stays gathered after a forward pass
        wrapped[0].set_reshard_after_forward(False)
    for each in model, plain:
        for layer in each[0], each[2]:
            nn.init.ones_(layer.input_quantizer.gain)
    kbit.qat.calibrate(wrapped, [own_rows(batch(0, device))])
    kbit.qat.calibrate(plain, [batch(0, device)])
    assert_equal(whole(model.state_dict()), plain.state_dict())


def test_ranks_do_not_fit_scales_apart(mesh, device):
    if mesh.size() == 1:
        pytest.skip("one rank cannot disagree")
    kbit.qat.prepare(fresh := network(device), "int4", "int4")
    for call in lambda x: fresh(x), lambda x: kbit.qat.calibrate(fresh, x):
        with pytest.raises(RuntimeError, match="synchronize"):
            call(batch(0, device))
    (model := prepared(device, "statistics"))(batch(0, device))
    copy.deepcopy(model)(batch(1, device)[: dist.get_rank()])  # rank 0 has no rows
    with pytest.raises(RuntimeError, match="synchronize"):
        through_disk(model, weights_only=False)(batch(0, device))


@engines
def test_qat_resumes_exactly_and_freezes(mesh, device, folder, engine):
    runs = []
    for seed in 0, 1:
        model = wrap(prepared(device, seed=seed), engine, mesh, torch.bfloat16)
        runs.append((model, kbit.optim.AdamW8bit(model.parameters())))
    train(*runs[0], 2, device)
    dcp.save(dict(zip("mo", get_state_dict(*runs[0]), strict=True)), checkpoint_id=folder)
    dcp.load(state := dict(zip("mo", get_state_dict(*runs[1]), strict=True)), checkpoint_id=folder)
    set_state_dict(*runs[1], model_state_dict=state["m"], optim_state_dict=state["o"])
    for run in runs:
        train(*run, [2, 3], device)
    first, second = (get_model_state_dict(model, options=FULL) for model, _ in runs)
    assert_equal(second, first)
    assert_ranks_agree(second)

    (plain := prepared(device, seed=2)).load_state_dict(second)
    want = plain[0].quantized_weight()
    kbit.qat.freeze(plain)
    assert_equal(plain[0].quantized_weight.dequantize(), want)


def test_a_model_prepared_on_the_meta_device(mesh, device, alone):
    with torch.device("meta"):
        model = shard(prepared("meta"), mesh)
    model._apply(lambda tensor: torch.ones_like(tensor, device=device))  # `to_empty`, at its worst
    with torch.no_grad():
        source = shard(network(device), mesh)
        for name, param in source.named_parameters():
            model.get_parameter(name).copy_(param)
    want = prepared(device, group=alone)(batch(0, device))
    for _ in range(2):
        assert_close(model(batch(0, device)), want, 1e-5)


def test_a_sharded_model_is_neither_prepared_nor_frozen(mesh, device):
    with pytest.raises(RuntimeError, match="before fully_shard"):
        kbit.qat.prepare(shard(network(device), mesh))
    model = shard(prepared(device), mesh)
    with pytest.raises(RuntimeError, match="full state dict"):
        kbit.qat.freeze(model)
    with pytest.raises(RuntimeError, match="load float weights before fully_shard"):
        model.load_state_dict(shard(network(device), mesh).state_dict())


@pytest.mark.parametrize("name", ["AdamW8bit", "LAMB8bit", "Muon8bit"])
def test_ddp_replicas_stay_equal(mesh, device, name):
    model = network(device, lambda *sizes: nn.Linear(*sizes, False), dist.get_rank()).bfloat16()
    model.register_forward_pre_hook(lambda _, args: args[0].bfloat16())
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    before = whole([*model.parameters()])
    optimizer = getattr(kbit.optim, name)(model.parameters(), stochastic_rounding=True)
    train(wrapped, optimizer, 3, device)
    assert_ranks_agree(whole([model.state_dict(), optimizer.state_dict()["state"]]))
    assert not any(map(torch.equal, before, model.parameters()))
