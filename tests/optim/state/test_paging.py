import copy
import gc

import pytest
import torch
from optim_support import params_of, start
from support import assert_equal

from kbit.optim import AdamW8bit, AdamW32bit, PagedAdamW8bit, PagedAdamW32bit

pytestmark = pytest.mark.gpu
MIB = 2**20
SHAPES = [(2048, 4096)] * 4  # 128 MiB of weights, and as much of gradients


@pytest.fixture
def cap():
    """Limits PyTorch to so many MiB more than it had when the test began."""

    def limit(room):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_per_process_memory_fraction((base + room * MIB) / total)

    gc.collect()
    torch.cuda.empty_cache()
    base, total = torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[1]
    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)


def train(optimizer, steps, activations=64):
    for step in steps:
        scratch = torch.empty(activations * MIB, dtype=torch.uint8, device="cuda")
        torch.manual_seed(step)
        for param in params_of(optimizer):
            param.grad = None
            param.grad = torch.randn_like(param)
        del scratch
        optimizer.step()
    return [param.detach().cpu() for param in params_of(optimizer)]


def places(optimizer):
    tensors = [entry[key] for entry in optimizer.state.values() for key in ("state1", "state2")]
    assert all(tensor.is_cuda or tensor.is_pinned() for tensor in tensors)
    return {tensor.device.type for tensor in tensors}


def test_paging_finishes_where_plain_state_does_not_fit(cap):
    want = train(AdamW32bit(start("cuda", shapes=SHAPES)), range(5))
    cap(480)
    with pytest.raises(torch.OutOfMemoryError):
        train(AdamW32bit(start("cuda", shapes=SHAPES)), range(5))
    cap(480)
    paged = PagedAdamW32bit(start("cuda", shapes=SHAPES))
    halfway = train(paged, range(2))
    assert "cpu" in places(paged)
    saved = paged.state_dict()
    saved["state"] = {
        index: {
            key: value.cpu().clone() if torch.is_tensor(value) else value
            for key, value in entry.items()
        }
        for index, entry in saved["state"].items()
    }
    assert_equal(train(paged, range(2, 5)), want)

    del paged
    cap(480)
    resumed = PagedAdamW32bit([torch.nn.Parameter(weight.cuda()) for weight in halfway])
    resumed.load_state_dict(saved)
    assert "cpu" in places(resumed)
    assert_equal(train(resumed, range(2, 5)), want)


def test_state_leaves_and_returns_with_the_room(cap):
    cap(4096)
    paged = PagedAdamW8bit(start("cuda", shapes=SHAPES))
    train(paged, [0], 0)
    paged.load_state_dict(paged.state_dict())
    assert places(paged) == {"cuda"}
    cap(64)
    paged.step()  # the same gradients again, with no room for new ones
    assert places(paged) == {"cpu"}
    cap(4096)
    clone = copy.deepcopy(paged)
    train(clone, [1], 0), train(paged, [1], 0)
    assert places(paged) == places(clone) == {"cuda"}

    plain = AdamW8bit(start("cuda", shapes=SHAPES))
    train(plain, [0, 0, 1], 0)
    assert_equal([params_of(paged), params_of(clone)], [params_of(plain)] * 2)
