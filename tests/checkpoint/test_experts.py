"""Stacks of experts in files: under their published names, and as other tools store them."""

import json
import re

import pytest
import torch
from expert_support import MIXTURES, dequantized, mixture, stack_names, token_ids, twins
from safetensors.torch import load_file, save_file
from support import assert_close, assert_equal, assert_same_tensor, logits

import kbit
from kbit.checkpoint.pretrained import open_float_model
from kbit.cli import main
from kbit.layouts import write_tensor
from kbit.nn.lazy_weight import LazyWeight

FILE = "model.safetensors"


def loaded_in_each_way(folder, name, **settings):
    yield kbit.load(folder)
    yield kbit.load(folder, blank := mixture(name, **settings))
    yield kbit.load(folder, blank)  # which is quantized by now
    yield type(blank).from_pretrained(folder)


@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.parametrize("format", ["nf4", "int8"])
def test_published_names_and_back(tmp_path, name, format):
    mixture(name).save_pretrained(tmp_path / "float")
    kbit.save(model := twins(name, format)[0], folder := tmp_path / "packed")
    assert load_file(tmp_path / "float" / FILE).keys() <= load_file(folder / FILE).keys()
    for loaded in loaded_in_each_way(folder, name):
        assert_equal(logits(loaded), logits(model))
    loaded.save_pretrained(tmp_path / "again")
    assert_equal(load_file(tmp_path / "again" / FILE), load_file(folder / FILE))
    with pytest.raises(kbit.CheckpointError, match="shape"):
        kbit.load(folder, mixture(name, intermediate_size=128, moe_intermediate_size=128))


@pytest.mark.parametrize(
    ("format", "size"),
    [
        (kbit.Format("nf4", 32, True), 128),
        (kbit.Format("nf4", nested=True), 96),
        (kbit.Format("nvfp4"), 96),
        (kbit.Format("affine3"), 96),
        (kbit.Format("int4", 1000), 96),
    ],
    ids=str,
)
def test_no_value_changes_in_pieces(tmp_path, format, size):
    kbit.quantize(model := mixture(intermediate_size=size), format)
    kbit.save(model, tmp_path)
    loaded = kbit.load(tmp_path)
    for key in stack_names(model):
        got, want = (each.get_submodule(key).quantized_weight for each in (loaded, model))
        assert_equal(got.dequantize(), want.dequantize())
        assert_same_tensor(got, want)


def test_float_and_packed_layers_side_by_side(tmp_path):
    model = twins(skip="layers.0.mlp", overrides={"layers.1.mlp.experts.down_proj": None})[0]
    kbit.save(model, tmp_path)
    assert not [key for key in load_file(tmp_path / FILE) if "gate_up" in key or "down_proj" in key]
    for loaded in loaded_in_each_way(tmp_path, "mixtral"):
        assert_equal(logits(loaded), logits(model))


def as_bitsandbytes(folder, name, store):
    """A layer for each expert, as transformers 4 had them. Returns what it decodes to."""
    (model := mixture(name)).save_pretrained(folder)
    entries, rounded = load_file(folder / FILE), {}
    for key in [key for key in entries if name == "llama4_text" and ".experts." in key]:
        for index, matrix in enumerate(entries.pop(key).mT):
            parts = ("gate", "up") if "gate" in key else ("down",)
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                entries[f"{key.rpartition('.')[0]}.{index}.{part}_proj.weight"] = rows.contiguous()
    for key in [key for key in entries if re.search(r"experts\.\d", key)]:
        own, rounded[key] = store(entries[key], key)
        entries |= {name: tensor.clone() for name, tensor in own.items()}
    save_file(entries, folder / FILE)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    (folder / "config.json").write_text(json.dumps(config))
    for key, stack in model.named_parameters():
        if ".experts." in key:
            layer, (_, kind) = key.split(".")[2], key.rsplit(".", 1)
            parts = (
                ("down_proj", "w2") if kind == "down_proj" else ("gate_proj", "w1", "up_proj", "w3")
            )
            rows = [
                value
                for index in range(len(stack))
                for part in parts
                for own, value in rounded.items()
                if f"layers.{layer}." in own and f".{index}.{part}." in own
            ]
            values = torch.cat(rows).unflatten(0, (len(stack), -1))
            stack.data = values.mT.contiguous() if name == "llama4_text" else values
    return model


def by_kbit(weight, key):
    packed = kbit.quantize_tensor(weight, "nf4")
    return write_tensor(packed, key), packed.dequantize()


@pytest.mark.parametrize("name", ["mixtral", "qwen2_moe", "deepseek_v3", "llama4_text"])
@pytest.mark.parametrize("nested", [False, True])
def test_layers_that_bitsandbytes_wrote(tmp_path, bnb, name, nested):
    def store(weight, key):
        codes, state = bnb.functional.quantize_4bit(
            weight, quant_type="nf4", compress_statistics=nested
        )
        own = {f"{key}.{part}": value for part, value in state.as_dict(packed=True).items()}
        state.shape = torch.Size([weight.numel()])  # with AVX-512 it misreads blocks that span rows
        return {key: codes} | own, bnb.functional.dequantize_4bit(codes, state).view(weight.shape)

    want = as_bitsandbytes(tmp_path, name, store)
    for model in kbit.load(tmp_path), kbit.load(tmp_path, mixture(name)):
        assert len(stack_names(model)) == 4
        assert_close(logits(model), logits(want), 1e-4)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("float", "11 of those are quantized"),
        ("number", "numbered"),
        ("format", "differ in format"),
    ],
)
def test_experts_that_do_not_make_a_stack(tmp_path, fault, message):
    def store(weight, key):
        if not key.endswith("layers.1.block_sparse_moe.experts.4.w3.weight"):
            return by_kbit(weight, key)
        if fault == "format":
            return write_tensor(kbit.quantize_tensor(weight, "fp4"), key), weight
        return (
            ({key: weight}, weight)
            if fault == "float"
            else by_kbit(weight, key.replace(".4.", ".9."))
        )

    as_bitsandbytes(tmp_path, "mixtral", store)
    with pytest.raises(kbit.CheckpointError, match=f"^model.layers.1.*{message}"):
        kbit.load(tmp_path)


def test_llama4_as_the_first_release_stored_it(tmp_path):
    """Its stacks were not transposed. A square one has the same shape either way."""
    model, want = twins("llama4_text")[0], mixture("llama4_text")
    state = {k: v for k, v in want.state_dict().items() if ".experts." not in k}
    for key in stack_names(model):
        stack = want.get_parameter(key)
        entries, rounded = by_kbit(stack.detach().flatten(0, 1), f"{key}.weight")
        state, stack.data = state | entries, rounded.view(stack.shape)
    kbit.save(model, tmp_path)
    save_file({key: value.clone() for key, value in state.items()}, tmp_path / FILE)
    kbit.quantize(packed := mixture("llama4_text"), skip=["self_attn", "shared_expert"])
    packed.load_state_dict(state)
    for loaded in packed, *loaded_in_each_way(tmp_path, "llama4_text"):
        assert_close(logits(loaded), logits(want), 1e-4)
        assert_equal(logits(dequantized(loaded)), logits(want))


def test_a_float_stack_is_put_together_only_for_its_use(tmp_path):
    (model := mixture()).save_pretrained(tmp_path)
    opened = open_float_model(tmp_path)
    stacks = [p for p in opened.parameters() if p.dim() == 3]
    assert [*map(type, stacks)] == [LazyWeight] * 4
    assert_equal(stacks[0] + 0, model.model.layers[0].mlp.experts.gate_up_proj)


@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3", "granitemoe", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize(
    "options", [{}, {"skip": "layers.0"}, {"method": "gptq"}, {"bits": 4.5}], ids=str
)
def test_the_command_gives_what_quantize_does(tmp_path, name, options, monkeypatch):
    monkeypatch.setattr("kbit.ptq.data._LENGTH", 8)
    model = mixture(name, intermediate_size=128, moe_intermediate_size=128)
    model.save_pretrained(source := tmp_path / "float")
    flags = [word for key, value in options.items() for word in (f"--{key}", str(value))]
    arguments = ["quantize", str(source), "--output", str(output := tmp_path / "packed"), *flags]
    with pytest.raises(SystemExit, match="0"):
        main([*arguments, "--device", "cpu"])
    assert load_file(source / FILE).keys() <= load_file(output / FILE).keys()
    kbit.quantize(model, **options)
    assert_close(kbit.load(output)(token_ids(model)).logits, model(token_ids(model)).logits, 1e-5)
