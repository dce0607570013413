"""Take a float model along each route to a quantized one, and compare all with one truth."""

import contextlib
import copy
import functools
import io
import operator
import sys
from unittest import mock

import pytest
import torch
import transformers
from architecture_support import TooOdd, outputs, tiny_architecture
from support import all_but, relative_error

import kbit
from kbit.cli import main
from kbit.tree.dense import packed_weight
from kbit.tree.layers import has_packed

# A packed matmul sums in another order. A wrong layer is off by a tenth or more.
TOLERANCE = 1e-3
EVERYTHING = {"head": "int8", "embeddings": "int8", "convolutions": "int8", "threshold": 0.0}


# These differ in how they hold, tie, name and use their weights.
SAMPLE = "bit", "bloom", "diffusion_gemma", "falcon", "gpt2", "hunyuan_vl", "jetmoe", "llama4_text"
SAMPLE += "mamba", "marian", "nomic_bert", "olmo", "t5", "wavlm"


def swept(names):
    return all_but(SAMPLE, names)


def with_decoded_weights(original, quantized):
    """A copy of the original modules that holds the other model's weights."""
    twin = copy.deepcopy(original)
    for name, layer in quantized.named_modules():
        if (weight := packed_weight(layer)) is None:
            continue
        place, values = operator.attrgetter(name)(twin), weight.dequantize(torch.float32)
        if isinstance(layer, kbit.nn.QuantExperts):
            values = values.view(len(place), -1, values.shape[1])
            place.data = (values.mT if layer.transposed else values).contiguous()
        else:
            is_transposed = isinstance(place, transformers.Conv1D)
            place.weight.data = values.T.contiguous() if is_transposed else values
    return twin


def opened(name, folder):
    """The architecture as it comes from `folder`, to which it is saved, and its inputs."""
    built, inputs = tiny_architecture(name)
    try:
        built.save_pretrained(folder)
        model, info = type(built).from_pretrained(folder, output_loading_info=True)
        error = relative_error(outputs(model, inputs), outputs(built, inputs))
    except Exception as error:
        raise TooOdd(f"in float, it does not come back from a save: {error}") from None
    if error > 1e-5 or info["missing_keys"]:
        raise TooOdd("in float, it comes back from a save as another model")
    return model, inputs


@contextlib.contextmanager
def without_bitsandbytes():
    with mock.patch.object(transformers.utils, "is_bitsandbytes_available", return_value=False):
        yield


def by_bitsandbytes(kind, folder):
    model = kind.from_pretrained(folder, device_map={"": "cpu"})
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False  # it would compute in bfloat16
            if layer.in_features % layer.weight.blocksize:
                layer.forward = functools.partial(_decoded_flat, layer)
    return model


def _decoded_flat(layer, x):
    """With AVX-512, bitsandbytes 0.50 misreads a matrix whose blocks cross its rows."""
    state = copy.copy(layer.weight.quant_state)
    state.shape = torch.Size([1, -(-state.shape.numel() // state.blocksize) * state.blocksize])
    codes = torch.nn.functional.pad(layer.weight.data.flatten(), (0, state.blocksize))
    codes = codes[: state.shape[1] // 2, None]
    values = sys.modules["bitsandbytes.functional"].dequantize_4bit(codes, state).flatten()
    weight = values[: layer.out_features * layer.in_features].view(layer.out_features, -1)
    return torch.nn.functional.linear(x, weight, layer.bias)


def routes(original, source, **options):
    """For each route, its name and a function that gives the model. They depend on their order."""
    kind, folder, held = type(original), source.with_name("quantized"), {}

    def in_place():
        kbit.quantize(model := copy.deepcopy(original), "nf4", method="rtn", **options)
        return held.setdefault("model", model)

    def saved():
        kbit.save(held["model"], folder / "saved")
        return kbit.load(folder / "saved")

    def into_a_module():
        return kbit.load(folder / "saved", copy.deepcopy(original))

    def saved_by_itself():
        held["model"].save_pretrained(folder / "own", max_shard_size="200KB")
        return alone("own")

    def while_loading():
        config = kbit.KbitConfig("nf4", method="rtn", **options)
        held["loaded"] = kind.from_pretrained(source, quantization_config=config)
        return held["loaded"]

    def saved_after_loading():
        held["loaded"].save_pretrained(folder / "loaded")
        return kbit.load(folder / "loaded")

    def by_command():
        said = io.StringIO()
        flags = [word for key, value in options.items() for word in (f"--{key}", str(value))]
        arguments = ["quantize", source, "-o", folder / "command", "--method", "rtn", "--no-eval"]
        with pytest.raises(SystemExit) as stopped, contextlib.redirect_stderr(said):
            main([*map(str, arguments), "--device", "cpu", *flags])
        assert not stopped.value.code, said.getvalue()
        return kbit.load(folder / "command")

    def alone(name):
        with without_bitsandbytes():
            return kind.from_pretrained(folder / name)

    yield "kbit.quantize", in_place
    yield "kbit.save, kbit.load", saved
    yield "kbit.save, kbit.load into a module", into_a_module
    yield "kbit.save, from_pretrained", lambda: by_bitsandbytes(kind, folder / "saved")
    yield "save_pretrained, from_pretrained without bitsandbytes", saved_by_itself
    yield "KbitConfig", while_loading
    yield "KbitConfig, save_pretrained, kbit.load", saved_after_loading
    if not has_packed(held["model"]):
        return  # the command refuses to do nothing
    yield "command, kbit.load", by_command
    yield "command, from_pretrained", lambda: by_bitsandbytes(kind, folder / "command")


def aliased_routes(original, source):
    """As `routes`, in a process where kbit answers as bitsandbytes."""
    kind, folder, held = type(original), source.with_name("quantized"), {}

    def while_loading():
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        held["model"] = kind.from_pretrained(source, quantization_config=config)
        return held["model"]

    def saved():
        held["model"].save_pretrained(folder)
        return kind.from_pretrained(folder)

    yield "BitsAndBytesConfig", while_loading
    yield "save_pretrained, from_pretrained", saved
    yield "save_pretrained, kbit.load", lambda: kbit.load(folder)


def mismatches(original, inputs, found):
    """What went wrong on each route, against the first one's weights in the original modules."""
    want, problems = None, {}
    for route, make in found:
        try:
            model = make()
            if want is None:
                want = outputs(with_decoded_weights(original, model), inputs)
            if not (error := relative_error(outputs(model, inputs), want)) <= TOLERANCE:
                problems[route] = f"off by {error:.2%}"
        except Exception as error:
            problems[route] = repr(error)
            if want is None:
                break
    return problems
