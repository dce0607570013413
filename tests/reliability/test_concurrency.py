"""Threads, DataLoader workers, and processes that share the cache of compiled kernels."""

import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from optim_support import build, drive, start
from support import assert_equal, logits, tiny_model
from torch import nn
from torch.utils.data import DataLoader

import kbit
from kbit.kernels import backends


@pytest.fixture
def _eager_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def at_once(work, count=4):
    barrier = threading.Barrier(count)

    def run(index):
        barrier.wait(60)
        return work(index)

    with ThreadPoolExecutor(count) as pool:
        return [*pool.map(run, range(count))]


@pytest.mark.usefixtures("_eager_switching", "_several_threads")
def test_threads_share_layers_from_their_first_call(device):
    model = nn.Sequential(
        kbit.nn.LinearNF4(256, 256),
        kbit.nn.Linear8bitLt(256, 256, has_fp16_weights=False, threshold=2.0),
        kbit.nn.QuantLinear(256, 64, format="int3"),
    ).to(device)
    batches = [torch.randn(4, rows, 256, device=device) for rows in (1, 5, 70)]
    threads = torch.get_num_threads()

    def work(index):
        torch.set_num_threads(threads)  # MKL's count is per thread, and orders its sums
        with kbit.int8_activations(index == 0):
            inputs = [batch[index].clone().requires_grad_() for batch in batches * 2]
            return [(y := model(x), torch.autograd.grad(y.sum(), x)) for x in inputs]

    expected = [*map(work, range(4))]
    backends.plans.clear()
    assert_equal(at_once(work), expected)


@pytest.mark.usefixtures("_eager_switching")
def test_threads_load_checkpoints(tmp_path):
    for index, dtype in enumerate([torch.float32, torch.bfloat16] * 2):
        model = tiny_model(tie_word_embeddings=True).to(dtype)
        kbit.quantize(model, "nf4", method="rtn")
        kbit.save(model, tmp_path / str(index))
    loaded = at_once(lambda index: kbit.load(tmp_path / str(index)))
    for index, model in enumerate(loaded):
        assert_equal(logits(model), logits(kbit.load(tmp_path / str(index))))
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.usefixtures("_eager_switching")
def test_threads_quantize_and_step_their_own_tensors(device):
    values = torch.randn(4, 64, 256, device=device)

    def work(index):
        optimizer = build(("AdamW8bit", "Lion8bit")[index % 2], start(device), lr=index + 1e-2)
        weight = kbit.quantize_tensor(values[index], nested=True, method="search")
        return weight.dequantize(), drive(optimizer, 5)

    assert_equal(at_once(work), [*map(work, range(4))])


class Products:
    """Items that are large enough for the CPU kernels to want threads."""

    def __init__(self):
        self.layer, self.x = kbit.nn.LinearNF4(1024, 512).to("cpu"), torch.randn(4, 1024)

    def __len__(self):
        return len(self.x)

    @torch.no_grad()
    def __getitem__(self, index):
        again = kbit.quantize_tensor(self.x[index].expand(256, -1), "int8").dequantize()
        return self.layer(self.x[index]), copy.deepcopy(self.layer)(self.x), again[0]


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.usefixtures("_several_threads")
def test_dataloader_workers_after_the_parent_has_used_threads():
    items = Products()
    expected = [[*items[index]] for index in range(4)]
    loader = DataLoader(items, None, num_workers=2, multiprocessing_context="fork", timeout=60)
    assert_equal([*loader], expected)
