import pytest
from torch import nn

import kbit


def network():
    inner = nn.ModuleDict({"0": nn.Linear(8, 8), "up_proj": nn.Linear(8, 8)})
    return nn.Sequential(nn.Linear(8, 8), inner)


@pytest.mark.parametrize(
    ("pattern", "skipped", "overridden"),
    [
        ("0", ["0", "1.0"], ["0"]),  # an override that fits from the root on means only that
        ("1", ["1.0", "1.up_proj"], ["1.0", "1.up_proj"]),
        ("*_proj", ["1.up_proj"], ["1.up_proj"]),
        ("*.0", ["0", "1.0"], ["1.0"]),
        ("up_proj", ["1.up_proj"], ["1.up_proj"]),
    ],
)
def test_what_a_pattern_selects(pattern, skipped, overridden):
    assert [each.name for each in kbit.quantize(network(), skip=pattern).skipped] == skipped
    report = kbit.qat.prepare(network(), overrides={pattern: None})
    assert [each.name for each in report.skipped] == overridden
