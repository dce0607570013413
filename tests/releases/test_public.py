import importlib
import inspect

import pytest
from public_support import MODULES, PINNED, describe, promises


@pytest.mark.parametrize(
    "file", sorted(PINNED.parent.glob("golden/*/promises.txt")), ids=lambda file: file.parent.name
)
def test_programs_for_a_release_keep_working(file):
    released, now = {*file.read_text().splitlines()}, {*promises()}
    assert not sorted(released - now)
    known = {" ".join(line.split()[: 2 if line.startswith("kbit ") else 1]) for line in released}
    demands = [line for line in now - released if line.endswith("required")]
    assert not [line for line in demands if line.startswith(tuple(f"{k} " for k in known))]


def test_nothing_public_is_removed_or_changed():
    gone = sorted({*PINNED.read_text().splitlines()} - {*describe()})
    assert not gone, "callers rely on these; at most, add optional arguments and pin them again"


def test_nothing_becomes_public_unnoticed():
    new = sorted({*describe()} - {*PINNED.read_text().splitlines()})
    assert not new, "to support these from now on, run: python tests/public_support.py"


@pytest.mark.parametrize("path", [path for path in MODULES if path != ".nn.parametrize"])
def test_a_package_offers_only_what_it_lists(path):
    package = importlib.import_module(f"kbit{path}")
    offered = {
        name
        for name, value in vars(package).items()
        if not name.startswith("_") and not inspect.ismodule(value)
    }
    assert offered - {"TYPE_CHECKING", "Any"} <= {*package.__all__}
