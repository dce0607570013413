import functools
import gc
import os

import pytest
import torch

collect_ignore_glob = ["aliased_*.py"]  # they need a process of their own

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # before any kernel is defined
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # the workers share the cores, also with their children
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--core", help="another build of the C++ core, to test in place of kbit's")


def pytest_configure(config):
    if path := config.getoption("--core"):
        from kbit.kernels.cpu import library

        library._path = functools.partial(str, os.path.abspath(path))
        library._library.cache_clear()  # the kernels' own conftest.py may have loaded kbit's


def pytest_report_header():
    from kbit.kernels.cpu import library

    return f"kbit's core: {library._library()._name}"


def pytest_collection_modifyitems(items):
    """The longest start first, and the short ones then even out the workers."""
    items[:] = [item for item in items if HAS_GPU or not item.get_closest_marker("gpu")]
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


@pytest.fixture(autouse=True, scope="module")
def _imports_are_not_rescanned():
    """A full collection would go through all that is imported, for a tenth of the suite's time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_kernel_stays_retired():
    """Or it would fail one test, and leave the later ones to another backend."""
    from kbit.kernels import backends, failures

    yield
    if failures.causes:
        failures.causes.clear()
        backends.plans.clear()


@pytest.fixture(params=["cpu", *[pytest.param("cuda", marks=pytest.mark.gpu)] * HAS_GPU])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def bnb():
    return pytest.importorskip("bitsandbytes")


@pytest.fixture
def _several_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)
