import copy
import gc
import weakref

import pytest
import torch
from optim_support import assert_same_run, copies, drive, params_of, start
from support import assert_close, assert_equal, through_disk

import kbit
from kbit.optim import Adam8bit, GlobalOptimManager

MANAGER = GlobalOptimManager.get_instance()
LARGE = [(64, 128)] * 2


def widths(optimizer):
    return [8 * optimizer.state[p]["state1"].itemsize for p in drive(optimizer, 1)]


def test_an_override_after_construction_and_after_a_step(device):
    params = start(device, shapes=LARGE)
    optimizer = Adam8bit(params)
    MANAGER.register_parameters(params)
    MANAGER.override_config(params[0], "optim_bits", 32)
    assert widths(optimizer) == [32, 8]
    MANAGER.override_config(params[1:], key_value_dict={"optim_bits": 32, "lr": 0})
    before = copies(params)
    assert widths(optimizer) == [32, 32]
    assert_equal(params[1], before[1])
    assert widths(Adam8bit(start(device, shapes=LARGE))) == [8, 8]


def test_a_module_override_follows_its_parameter():
    layer = torch.nn.Linear(128, 64, bias=False)
    MANAGER.register_module_override(layer, "weight", {"optim_bits": 32})
    old, layer.weight = layer.weight, start()[0]
    assert widths(Adam8bit([old, layer.weight])) == [8, 32]


def test_overrides_come_along_with_the_state():
    first = Adam8bit(start(shapes=LARGE))
    MANAGER.override_config(params_of(first)[0], "optim_bits", 32)
    loaded = Adam8bit(copies(drive(first, 2)))
    loaded.load_state_dict(through_disk(first.state_dict()))
    copied = copy.deepcopy(first)
    for optimizer in (first, loaded, copied):
        drive(optimizer, [2])
    assert_same_run(loaded, first)
    assert_same_run(copied, first)


def test_nothing_is_kept_alive():
    module, (param, _) = kbit.nn.StableEmbedding(8, 8), start()
    MANAGER.override_config(param, "lr", 1)
    references = weakref.ref(module), weakref.ref(module.weight), weakref.ref(param)
    del module, param
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_mistakes_are_refused():
    params = start()
    with pytest.raises(ValueError, match="either"):
        MANAGER.override_config(params)
    with pytest.raises(ValueError, match="wieght"):
        MANAGER.register_module_override(torch.nn.Linear(2, 2), "wieght", {})
    with pytest.raises(RuntimeError, match="get_instance"):
        GlobalOptimManager()
    MANAGER.override_config(params[1], "optim_bit", 32)
    with pytest.raises(ValueError, match="optim_bit"):
        drive(Adam8bit(params), 1)
    assert_equal(params, start())


@pytest.mark.parametrize("kind", [kbit.nn.Embedding, kbit.nn.StableEmbedding])
def test_embeddings_start_xavier_and_keep_wide_state(device, kind):
    layer = kind(200, 100, padding_idx=3).to(device)
    assert layer.weight.abs().max().item() == pytest.approx((6 / 300) ** 0.5, rel=0.01)
    assert not layer.weight[3].any()
    for each in (layer, copy.deepcopy(layer), kind.from_pretrained(layer.weight.detach(), False)):
        assert widths(Adam8bit([each.weight])) == [32]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_stable_embedding_normalises(device, dtype):
    layer = kbit.nn.StableEmbedding(20, 64, device=device, dtype=dtype)
    indices = torch.tensor([[0, 19], [3, 3]], device=device)
    assert layer(indices).dtype == dtype
    assert_close(
        layer(indices), torch.nn.functional.layer_norm(layer.weight[indices].double(), [64])
    )


@pytest.fixture
def _forgetting():
    yield
    MANAGER.initialize()


@pytest.mark.usefixtures("_forgetting")
def test_registered_overrides_pass_to_the_tensors_that_take_their_places(device):
    params = start(shapes=LARGE)
    MANAGER.override_config(params[1], "optim_bits", 32)
    MANAGER.register_parameters(groups := [{"params": iter(params)}])
    assert MANAGER.index2config == {(0, 1): {"optim_bits": 32}}
    assert MANAGER.pid2config[id(params[1])] == {"optim_bits": 32}
    assert widths(Adam8bit(start(device, shapes=LARGE))) == widths(Adam8bit(groups)) == [8, 32]
    assert widths(Adam8bit(params[::-1])) == [32, 8]
    assert widths(Adam8bit(start(shapes=[(128, 64)] * 2))) == [8, 8]
    MANAGER.initialize()
    assert widths(Adam8bit(start(shapes=LARGE))) == [8, 8]
