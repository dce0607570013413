"""`BitsAndBytesConfig` on each architecture. It runs in a process where kbit is bitsandbytes."""

import pytest
from architecture_support import TooOdd, architectures
from route_support import aliased_routes, mismatches, opened, swept

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", swept(architectures()))
def test_all_routes_agree(name, tmp_path):
    try:
        model, inputs = opened(name, tmp_path / "float")
    except TooOdd as error:
        pytest.skip(str(error))
    assert not mismatches(model, inputs, aliased_routes(model, tmp_path / "float"))
