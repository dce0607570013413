"""The modules that exist only under the alias. `test_alias.py` runs this with the flows."""

import importlib.util
import shlex
import sys

import bitsandbytes as bnb
import pytest
import torch
from bitsandbytes import cextension, cuda_specs, utils
from bitsandbytes.autograd import _functions
from support import assert_close, assert_equal
from torch import nn

import kbit


def test_the_top_module():
    assert (bnb.__version__, bnb.__name__) == ("0.50.2", "bitsandbytes")
    assert kbit.__version__ != bnb.__version__
    assert importlib.util.find_spec("bitsandbytes").origin == bnb.__file__
    assert all(
        getattr(bnb, name) is getattr(kbit, name) for name in {*kbit.__all__} - {"__version__"}
    )
    assert bnb.modules.Linear4bit is kbit.nn.Linear4bit
    assert bnb.optim.lars.PytorchLARS is kbit.optim.PytorchLARS
    assert not hasattr(bnb, "research")
    assert not hasattr(kbit, "utils")


def test_the_native_library_is_described_but_not_called():
    has_gpu = torch.cuda.is_available()
    assert cextension.lib.compiled_with_cuda == has_gpu == (cextension.BNB_BACKEND != "CPU")
    assert (cuda_specs.get_cuda_specs() is not None) == has_gpu
    function = cextension.lib.cquantize_blockwise_fp32
    with pytest.raises(RuntimeError, match="no C function"):
        function(None)


def test_dicts_pack_as_in_a_state_dict():
    state = bnb.functional.quantize_nf4(torch.ones(2, 64))[1]
    fields = utils.unpack_tensor_to_dict(state.bitsandbytes__nf4)
    assert fields == {"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": [2, 64]}
    assert_equal(utils.pack_dict_to_tensor(fields), state.bitsandbytes__nf4)


def test_replace_linear():
    model = nn.Sequential(nn.Sequential(nn.Linear(64, 64, bias=False)))
    model.lm_head = nn.Linear(64, 8)
    want = model(x := torch.randn(4, 64))
    assert utils.replace_linear(model, bnb.nn.LinearNF4, copy_weights=True) is model
    assert (type(model[0][0]), type(model.lm_head)) == (kbit.nn.LinearNF4, nn.Linear)
    assert_close(model.to("cpu")(x), want, 0.15)  # NF4's error is about 0.09


def test_find_outlier_dims():
    weight = torch.randn(64, 128)
    weight[:, 5] *= 10
    weight[:, 11] *= 3
    weight[:, 9] += 10
    assert utils.find_outlier_dims(weight).tolist() == [5]
    assert utils.find_outlier_dims(weight.T, 1, topk=2).tolist() == [5, 11]


def test_execute_and_return():
    command = shlex.join([sys.executable, "-S", "-c", "print('a  b')"])
    assert utils.execute_and_return(command) == ("a  b", "")


def test_the_matmuls_as_functions():
    x, weight, bias = torch.randn(3, 64), torch.randn(8, 64), torch.randn(8)
    codes, state = bnb.functional.quantize_nf4(weight)
    got = _functions.MatMul4Bit.apply(x, codes.t(), None, bias, state)
    assert_equal(got, kbit.matmul_4bit(x, codes, state, bias=bias))
    got = _functions.MatMul8bitLt.apply(x, weight, None, bias, bnb.MatmulLtState())
    assert_equal(got, kbit.matmul(x, weight, bias=bias))


def test_outliers_are_pooled_for_one_width():
    for columns, width in ([3, 1], 8), ([5], 9), ([1, 2], 8):
        pool = _functions.GlobalOutlierPooler.get_instance()
        pool.add_outliers(torch.tensor(columns), width)
    assert pool.get_current_outlier_idx().tolist() == [1, 2, 3]
