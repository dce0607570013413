import pytest
import torch
from support import assert_close, assert_equal, assert_same_tensor, relative_error

import kbit
from kbit.formats.tensor import block_scales


@pytest.mark.parametrize(("name", "expected"), [("nf4", "0f7c47"), ("fp4", "b305f0")])
def test_known_bytes(device, name, expected):
    q = kbit.quantize_tensor(torch.tensor([-1, 1, 0, 0.5, -0.25], device=device), name)
    assert (bytes(q.codes.tolist()).hex(), q.scales.tolist()) == (expected, [1.0])


@pytest.mark.parametrize("shape", [(), (0,), (4, 0), (1, 2), (8, 4, 3, 3)], ids=str)
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_any_shape_comes_back(device, shape, nested, dtype):
    values = torch.randn(shape, dtype=dtype, device=device)
    dense = kbit.quantize_tensor(values, nested=nested).dequantize()
    assert (dense.dtype, dense.device) == (dtype, values.device)
    assert_close(dense, values, 0.15)


def test_strided_input_is_read_and_left_alone(device):
    values = torch.randn(64, 128, device=device, requires_grad=True)
    before = values.clone()
    for view in (values.t(), values[::2, ::2], values[:1].expand(8, 128)):
        q = kbit.quantize_tensor(view)
        assert_same_tensor(q, kbit.quantize_tensor(view.contiguous()))
        assert not q.scales.requires_grad
    assert_equal(values, before)


@pytest.mark.parametrize(
    "values", [torch.ones(4, dtype=torch.int8), torch.ones(4) * 1j, torch.eye(4).to_sparse(), [1.0]]
)
def test_other_inputs_are_refused(values):
    with pytest.raises(TypeError, match="expected"):
        kbit.quantize_tensor(values)


def test_unknown_method():
    with pytest.raises(ValueError, match="'best'"):
        kbit.quantize_tensor(torch.ones(4), method="best")


def test_default_dtype_and_device_do_not_matter():
    values = torch.randn(8, 64)
    expected = kbit.quantize_tensor(values, nested=True)
    kbit.formats.codebooks.dynamic.cache_clear()
    kbit.formats.levels.levels_for.cache_clear()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            got = kbit.quantize_tensor(values, nested=True)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_tensor(got, expected)


@pytest.mark.parametrize("outlier", [0.5, 5, 500, 1e30])
def test_nested_scales_survive_an_outlier(device, outlier):
    values = torch.randn(1024, 64, device=device) * 0.02
    values[200:256] *= 1e-3
    values[3], values[0, 0] = 0, outlier
    q = kbit.quantize_tensor(values, nested=True)
    dense = q.dequantize()
    assert (block_scales(q)[values.any(1)] > 0).all()
    assert (dense * values >= 0).all()
    assert not dense[3].any()
    assert (
        relative_error(dense[1:256], values[1:256]) < 0.5
    )  # these share the outlier's outer scale
    assert relative_error(dense[256:], values[256:]) < 0.11


def test_nested_scales_stay_inside_float16(device):
    for top in range(8, 64, 8):
        values = torch.randn(64, 64, device=device).half()
        values[:top, 0] = 65504
        assert_close(kbit.quantize_tensor(values, nested=True).dequantize(), values, 0.01)


def test_nested_scales_refuse_what_they_cannot_confine(device):
    with pytest.raises(ValueError, match="NaN"):
        kbit.quantize_tensor(torch.tensor([1, float("inf")], device=device), nested=True)


@pytest.mark.parametrize("nested", [False, True])
def test_operators_are_well_formed(device, nested):
    values, layout = torch.randn(8, 64, device=device), ("nf4", 64, nested)
    torch.library.opcheck(torch.ops.kbit.quantize.default, (values, *layout))
    parts = torch.ops.kbit.quantize(values, *layout)
    torch.library.opcheck(torch.ops.kbit.dequantize.default, (parts, *layout, [8, 64], torch.half))
    torch.library.opcheck(
        torch.ops.kbit.linear_forward.default, (values, parts, None, *layout, [8, 64])
    )


def test_round_trip_compiles(device):
    def round_trip(values):
        return kbit.quantize_tensor(values, "fp4", nested=True).dequantize()

    values = torch.randn(8, 64, device=device)
    compiled = torch.compile(round_trip, fullgraph=True, backend="aot_eager")
    assert_equal(compiled(values), round_trip(values))
