"""Other libraries' checkpoints with their tensors and settings damaged at random."""

import copy
import random
import signal
import sys
from pathlib import Path

import foreign_support as made
import pytest
import torch
from damage_support import HUGE, ODD_VALUES, storable_tensors
from safetensors.torch import save_file

import kbit
from kbit.checkpoint import files
from kbit.checkpoint.reader import read_checkpoint

VARIANTS = {
    "gptq": made.gptq(3, desc_act=True),
    "awq": made.awq(),
    "packed": made.packed(3, symmetric=False, scattered=True),
    "w8a8": made.eight_bit("int"),
    "fp8": made.eight_bit(strategy="block"),
    "block fp8": made.block_fp8(),
    "nvfp4": made.fp4("nvfp4"),
    "mxfp4": made.fp4("mxfp4"),
}
_OPTIONAL = "dynamic", "extra_config", "format", "sparsity_config", "block_structure", "group_size"
_SECONDS, _BYTES = 60, 2**30


@pytest.fixture(autouse=True)
def _capped():
    """Beyond the caps, an allocation or the alarm raises an error that is no `CheckpointError`."""
    if sys.platform != "linux":
        pytest.skip("the caps are Linux's")
    import resource

    def stop(*_):
        raise TimeoutError

    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    limits, handler = resource.getrlimit(resource.RLIMIT_DATA), signal.signal(signal.SIGALRM, stop)
    resource.setrlimit(resource.RLIMIT_DATA, (used + _BYTES, limits[1]))
    signal.alarm(_SECONDS)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, handler)
    resource.setrlimit(resource.RLIMIT_DATA, limits)


def one_layer(name, folder):
    """Its entries and settings."""
    if name == "gpt-oss":
        made.gpt_oss(folder)
        entries, settings = made.stored(folder)
        keys = [key for key in entries if ".0." in key and key.endswith(("blocks", "scales"))]
        return {f"layer.{key}": entries[key] for key in keys}, settings
    (settings, layer), _ = VARIANTS[name], files.write_json({}, folder / files.CONFIG)
    return {f"layer.{part}": v.contiguous() for part, v in layer((64, 160))[0].items()}, settings


def stand_ins(tensor, rng):
    noise = [*rng.randbytes(tensor.nbytes)]
    yield torch.tensor(noise, dtype=torch.uint8).view(tensor.dtype).view(tensor.shape)
    yield from (tensor[:1], tensor[..., :1], tensor[..., 1:], tensor.transpose(0, -1), tensor[None])
    if tensor.dtype == torch.int64:
        yield from (torch.tensor(each) for each in ([64, HUGE], [HUGE, 160], [64, -160], [64, 0]))
    if tensor.dtype == made.F8:
        yield from storable_tensors(tensor.view(torch.uint8))
    else:
        yield from storable_tensors(tensor)


def objects_in(value):
    if isinstance(value, dict):
        yield value
        for inner in value.values():
            yield from objects_in(inner)


def read_or_refused(folder, entries, settings):
    """The message, or None if it was read, and then its weights decode and multiply."""
    made.rewrite(folder, entries, settings)
    try:
        packed = read_checkpoint(folder).packed
    except kbit.CheckpointError as error:
        return str(error)
    for weight in packed.values():
        held = weight.tensor.codes.nbytes + weight.tensor.scales.nbytes
        assert held < 2 * sum(each.nbytes for each in entries.values())
        layer = kbit.nn.QuantLinear.from_quantized(weight.tensor)
        assert layer(torch.ones(1, layer.in_features)).shape == (1, len(layer.weight + 0))
    return None


@pytest.mark.parametrize("name", [*VARIANTS, "gpt-oss"])
def test_damaged_tensors(tmp_path, name):
    (entries, settings), rng = one_layer(name, tmp_path), random.Random(0)
    assert read_or_refused(tmp_path, entries, settings) is None
    changes = [{key: other} for key in entries for other in stand_ins(entries[key], rng)]
    changes += [rng.choice(changes) | rng.choice(changes) for _ in range(10)]
    cases = [entries | change for change in changes]
    cases += [{k: v for k, v in entries.items() if k != key} for key in entries]
    messages = [*filter(None, (read_or_refused(tmp_path, case, settings) for case in cases))]
    assert len(messages) > len(cases) / 2
    assert all(each.startswith("layer.") or "but has no *" in each for each in messages)


@pytest.mark.parametrize("name", VARIANTS)
def test_damaged_settings(tmp_path, name):
    (entries, settings), rng = one_layer(name, tmp_path), random.Random(0)
    values, refused = (
        [*ODD_VALUES, *({"a": each} for each in ODD_VALUES), [[]], {"a": {"bits": []}}],
        0,
    )
    for _ in range(50):
        changed = copy.deepcopy(settings)
        target = rng.choice([*objects_in(changed)])
        target[rng.choice([*target, *target, *_OPTIONAL])] = rng.choice(values)
        refused += bool(read_or_refused(tmp_path, entries, changed))
    assert refused > 10


def test_one_tensor_under_many_names_is_not_repacked_for_each(tmp_path):
    entries, settings = one_layer("awq", tmp_path)
    made.rewrite(tmp_path, entries, settings)
    aliases = ", ".join(f'"{n}{key}": "{key}"' for n in range(100) for key in entries)
    save_file(entries, tmp_path / files.WEIGHTS, {"kbit.aliases": f"{{{aliases}}}"})
    with pytest.raises(kbit.CheckpointError, match="several names"):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize("name", ["gptq", "packed"])
def test_limits_on_settings(tmp_path, name):
    entries, settings = one_layer(name, tmp_path)
    sizes = {str(size): {"group_size": size} for size in range(1, 70)}
    groups = {key: {"weights": own} for key, own in sizes.items()}
    changed = settings | {"dynamic": sizes, "config_groups": groups}
    assert "up to 64" in read_or_refused(tmp_path, entries, changed)
