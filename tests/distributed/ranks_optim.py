"""The optimizers on shards, against the same optimizer on whole tensors."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from distributed_support import assert_ranks_agree, held_bytes, spread, whole
from optim_support import NAMES, build, drive, moved, params_of, set_gradients, start
from support import assert_close, assert_equal, relative_error
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import kbit

# In two, these split at the ends of blocks: evenly; unevenly; into one shard and an empty one;
# into shards too small for 8-bit state on their own. The last has 32-bit state.
ALIGNED = [(64, 128), (17, 256), (1, 4100), (16, 256), (5, 7)]
RAGGED = [(67, 130), (4099,), (3, 7, 300), (2, 4100)]


def sharded(params, mesh, placements=None):
    return [nn.Parameter(spread(param.detach().clone(), mesh, placements)) for param in params]


def drive_shards(optimizer, steps, growth=1.0):
    params = params_of(optimizer)
    plain = start(params[0].device, params[0].dtype, [param.shape for param in params])
    for step in range(steps) if isinstance(steps, int) else steps:
        set_gradients(plain, step, growth**step)
        for param, source in zip(params, plain, strict=True):
            param.grad = spread(source.grad, param.device_mesh, param.placements)
        optimizer.step()
    return whole(params)


def both(name, mesh, shapes=ALIGNED, dtype=torch.float32, placements=None, growth=1.0, **options):
    """The parameters after some steps on shards, and after the same on whole tensors."""
    params = start(mesh.device_type, dtype, shapes)
    got = drive_shards(build(name, sharded(params, mesh, placements), **options), 4, growth)
    optimizer = build(name, params, **options)
    for step in range(4):
        drive(optimizer, [step], growth**step)
    return got, whole(params)


def assert_same_moves(got, want, tolerance=1e-4):
    """A norm that is summed in another order differs in its last bits."""
    for a, b, origin in zip(got, want, start(shapes=[each.shape for each in want]), strict=True):
        assert_close(moved([a], [origin]), moved([b], [origin]), tolerance)


@pytest.mark.parametrize("name", NAMES)
def test_every_optimizer_steps_as_on_whole_tensors(mesh, name):
    compare = assert_same_moves if "LAMB" in name or "LARS" in name else assert_equal
    compare(*both(name, mesh))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LAMB", {"trust_clip": False}),
        ("LARS", {"trust_clip": False, "lr": 1.0}),
        ("SGD", {"percentile_clipping": 5, "growth": 3.0}),
        ("Adam", {"amsgrad": True}),
    ],
)
@pytest.mark.parametrize("layout", ["rows", "columns", "replicas", "rows in replicas"])
def test_norms_are_those_of_the_whole(mesh, name, options, layout):
    if layout == "rows in replicas":
        mesh = init_device_mesh(mesh.device_type, (1, mesh.size()))
        placements = [Replicate(), Shard(0)]
    else:
        placements = [{"rows": Shard(0), "columns": Shard(1), "replicas": Replicate()}[layout]]
    shapes = [(67, 130), (1, 9), (9, 1)]
    assert_same_moves(*both(name, mesh, shapes, placements=placements, **options))


def test_one_scale_for_a_tensor_is_that_of_the_whole(mesh):
    assert_equal(*both("AdEMAMix8bit", mesh, RAGGED + ALIGNED, block_wise=False))


@pytest.mark.parametrize("name", ["AdamW8bit", "Muon8bit"])
def test_stochastic_rounding_does_not_depend_on_the_shards(mesh, name):
    assert_equal(*both(name, mesh, dtype=torch.bfloat16, stochastic_rounding=True))


def test_other_blocks_are_as_accurate(mesh):
    exact = moved(both("Adam32bit", mesh, RAGGED)[1])
    got, want = (relative_error(moved(params), exact) for params in both("Adam8bit", mesh, RAGGED))
    assert got == pytest.approx(want, rel=0.05)


def test_a_rank_holds_its_share_of_8_bit_state(mesh, device):
    params = start(device, shapes=[(1024, 256), (16, 256)])
    optimizers = [build("AdamW8bit", each) for each in (sharded(params, mesh), params)]
    drive_shards(optimizers[0], 1)
    drive(optimizers[1], 1)
    own, total = (
        held_bytes(value for entry in each.state.values() for value in entry.values())
        for each in optimizers
    )
    assert own / total == pytest.approx(1 / mesh.size(), abs=0.003)
    assert {entry["state1"].dtype for entry in optimizers[0].state.values()} == {torch.uint8}


def test_strides_that_differ_by_rank_and_partial_gradients(mesh, device):
    plain = start(device, shapes=[(3, 8), (4, 8)])
    params = sharded(plain, mesh)
    set_gradients(plain, 0)
    by_columns = spread(plain[0].grad, mesh).to_local().T.contiguous().T
    params[0].grad = DTensor.from_local(by_columns, mesh, [Shard(0)], shape=(3, 8), stride=(8, 1))
    params[1].grad = DTensor.from_local(plain[1].grad / mesh.size(), mesh, [Partial()])
    for each in params, plain:
        build("LARS", each, lr=1.0).step()
    assert_same_moves(whole(params), whole(plain))


def test_plain_and_sharded_parameters_in_one_group(mesh, device):
    plain, mixed = (start(device, shapes=ALIGNED[:2]) for _ in range(2))
    set_gradients(plain, 0)
    mixed[0] = sharded(mixed, mesh)[0]
    mixed[0].grad, mixed[1].grad = spread(plain[0].grad, mesh), plain[1].grad
    version = mixed[0]._version
    for each in mixed, plain:
        build("Lion8bit", each).step()
    assert_equal(whole(mixed), whole(plain))
    assert mixed[0]._version > version


def test_other_placements_are_refused_before_any_change(mesh, device):
    good, bad = sharded(start(device), mesh)[0], torch.ones(4, device=device)
    bad = nn.Parameter(DTensor.from_local(bad, mesh, [Partial()]))
    good.grad, bad.grad, before = good.detach().clone(), bad.detach().clone(), whole(good)
    with pytest.raises(TypeError, match="only Shard and Replicate"):
        build("Adam8bit", [good, bad]).step()
    assert_equal(whole(good), before)


@pytest.mark.parametrize("name", ["AdEMAMix8bit", "PagedAdam8bit", "RMSprop32bit", "SGD8bit"])
@pytest.mark.parametrize("placement", [Shard(0), Shard(1), Replicate()])
@pytest.mark.parametrize("gathered", [False, True])
def test_a_state_dict_resumes_exactly(mesh, device, name, placement, gathered):
    shapes = [(67, 130), (3, 7, 300), *ALIGNED]
    first = build(name, sharded(start(device, shapes=shapes), mesh, [placement]))
    second = build(name, sharded(drive_shards(first, 2), mesh, [placement]))
    saved = first.state_dict()
    second.load_state_dict(whole(saved) if gathered else saved)
    third = copy.deepcopy(second)
    want = drive_shards(first, [2, 3])
    assert_equal(drive_shards(second, [2, 3]), want)
    assert_equal(drive_shards(third, [2, 3]), want)


@pytest.mark.parametrize("name", ["AdEMAMix8bit", "Adam32bit"])
def test_state_moves_between_whole_tensors_and_shards(mesh, device, name):
    plain = build(name, start(device, shapes=ALIGNED))
    on_shards = build(name, sharded(drive(plain, 2), mesh))
    on_shards.load_state_dict(plain.state_dict())
    back = build(name, [nn.Parameter(param) for param in drive_shards(on_shards, [2])])
    back.load_state_dict(whole(on_shards.state_dict()))
    assert_equal(drive(back, [3]), drive(plain, [2, 3]))


def test_the_sharded_state_of_pytorch_loads(mesh, device):
    theirs = torch.optim.AdamW(sharded(start(device), mesh), lr=1e-2)
    ours = build("AdamW32bit", sharded(drive_shards(theirs, 2), mesh))
    ours.load_state_dict(theirs.state_dict())
    assert_same_moves(drive_shards(ours, [2]), drive_shards(theirs, [2]))


def test_state_that_does_not_fit_is_refused(mesh, device):
    optimizer = build("Adam8bit", sharded(start(device, shapes=RAGGED[:1]), mesh))
    drive_shards(optimizer, 1)
    before = whole(optimizer.state_dict())
    entry = before["state"][0]
    for change, message in [
        ({"state1": entry["state1"][1:]}, "state1 has shape"),
        ({"absmax1": entry["absmax1"][:, 1:]}, "absmax1 has shape"),
        ({"absmax2": entry["absmax2"] + 1}, "absmax2 has an offset"),
        ({"state2": spread(entry["state2"], mesh, [Shard(1)])}, "state2 is placed as"),
    ]:
        with pytest.raises(kbit.CheckpointError, match=message):
            optimizer.load_state_dict(before | {"state": {0: entry | change}})
    assert_equal(whole(optimizer.state_dict())["state"], before["state"])


@pytest.mark.parametrize("on_shards", [False, True])
def test_a_checkpoint_takes_the_optimizer_itself(mesh, device, folder, on_shards):
    place, go = (sharded, drive_shards) if on_shards else (lambda params, _: params, drive)
    first, second = (build("AdamW8bit", place(start(device), mesh)) for _ in range(2))
    go(first, 3)
    go(second, 1)
    dcp.save({"optimizer": first}, checkpoint_id=folder)
    dcp.load({"optimizer": second}, checkpoint_id=folder)
    assert_equal(*(whole(each.state_dict()["state"]) for each in (second, first)))


def test_codes_that_a_checkpoint_casts_to_floats_are_refused(mesh, device, folder):
    narrow, wide = (build(n, sharded(start(device), mesh)) for n in ("Adam8bit", "Adam32bit"))
    for each in narrow, wide:
        drive_shards(each, 1)
    dcp.save(narrow.state_dict(), checkpoint_id=folder)
    dcp.load(state := wide.state_dict(), checkpoint_id=folder)
    with pytest.raises(kbit.CheckpointError, match="was cast from 8-bit codes"):
        wide.load_state_dict(state)


def test_replicas_of_a_shard_agree(mesh, device):
    mesh = init_device_mesh(mesh.device_type, (mesh.size(), 1))
    got, want = both("LAMB8bit", mesh, placements=[Replicate(), Shard(0)], percentile_clipping=50)
    assert_ranks_agree(got)
    assert_same_moves(got, want)
