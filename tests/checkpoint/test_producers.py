"""Files of the real quantizers load with the weights that the real readers give."""

import os
from pathlib import Path

import producers
import pytest
import torch
from support import assert_equal, logits, run_python

import kbit
from kbit.checkpoint.reader import read_checkpoint

PACKAGES = os.environ.get("KBIT_PRODUCERS")

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.skipif(not PACKAGES, reason="KBIT_PRODUCERS names no folder of tests/producers.py"),
]


@pytest.mark.parametrize("tool", producers.TOOLS)
def test_same_weights(tmp_path, tool):
    run_python(producers.__file__, Path(PACKAGES).resolve(), tool, tmp_path)
    records = sorted(tmp_path.glob(f"*/{producers.EXPECTED}"))
    assert len(records) >= 3
    for record in records:
        expected, packed = torch.load(record), read_checkpoint(record.parent).packed
        assert expected.keys() == packed.keys()
        for key, want in expected.items():
            assert_equal(packed[key].tensor.dequantize(want.dtype), want)
        assert logits(kbit.load(record.parent)).isfinite().all()
