"""Quantize a model in place."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.types import Device

from kbit._extras import require
from kbit.checkpoint.hub import read_tokenizer
from kbit.formats import Format
from kbit.methods import END_TO_END
from kbit.nn.lazy_weight import decoded
from kbit.ptq.allocation import allocate_bits, check_calibratable
from kbit.ptq.data import calibration_batches
from kbit.ptq.distillation import Distiller
from kbit.ptq.driver import quantized_weights
from kbit.ptq.job import Job
from kbit.ptq.plan import make_plan
from kbit.ptq.recipe import Recipe, make_recipe
from kbit.ptq.report import Report, backend_of, describe_layer
from kbit.ptq.sensitivity import Sensitivity
from kbit.tree.checks import check_model
from kbit.tree.dense import mark
from kbit.tree.experts import as_stored
from kbit.tree.layers import is_linear, weight_of
from kbit.tree.memory import model_bytes
from kbit.tree.replacing import replace
from kbit.tree.running import evaluating
from kbit.tree.selection import SkippedLayer

Progress = Callable[[str, int, int], None]


def quantize(
    model: nn.Module,
    format: Format | str | None = None,
    *,
    block_size: int | None = None,
    nested: bool | None = None,
    method: str = "search",
    bits: float | None = None,
    calibration: Iterable[Any] | None = None,
    threshold: float | None = None,
    skip: str | Sequence[str] = (),
    head: Format | str | None = None,
    embeddings: Format | str | None = None,
    convolutions: Format | str | None = None,
    overrides: Mapping[str, Format | str | None] | None = None,
    activations: str | None = None,
    size: float | None = None,
    among: str | Sequence[Format | str] | None = None,
    calibration_tokens: int | None = None,
    compute_device: Device = None,
    progress: Progress | None = None,
) -> Report:
    """Quantize a model's weights in place: post-training quantization (PTQ).

    Linear layers and the experts of a mixture of experts (MoE) are replaced by quantized layers,
    one at a time. Embeddings, convolutions and the output head of a transformers model stay in
    floating point unless they are given a format. Tied weights stay tied.

    Most formats are weight-only, as in W4A16: activations stay in floating point. `"int8"`
    (LLM.int8) and `activations="fp8"` quantize them too (W8A8).

    Args:
        model: Any module that contains `nn.Linear` or GPT-2's `Conv1D` layers.
        format: How the weights are stored: a `Format` or its name, by default `"nf4"`. A GGUF mix
            such as `"q4_k_m"` also covers the head and the embeddings.
        block_size: The group size, in place of the format's own.
        nested: Whether to use double quantization, in place of the format's own setting.
        method: How the stored values are chosen. `"rtn"` and `"search"` need no data; see
            `quantize_tensor`. `"gptq"` rounds a column at a time and spreads its error over the
            rest, using the Hessian of the calibration inputs. `"distill"` rounds for the whole
            model's output and then trains the scales; it is the most accurate and the slowest.
        bits: Mixed precision, in place of `format`: the most bits per weight on average, scales
            included. Layers whose errors matter more on the calibration data get more bits.
        calibration: Batches of data for `"gptq"`, `"distill"`, `bits` and `size`. Each is an input,
            a mapping of keyword arguments, or a sequence with the input first. A causal language
            model needs none, because it can generate its own text.
        threshold: For int8, the outlier threshold of `kbit.nn.QuantLinear`. The default is 6.
        skip: Patterns for modules to leave in floating point, with all inside them. A pattern
            matches consecutive parts of a dotted name and may have wildcards: `"mlp"`,
            `"layers.0"`, `"*_proj"`.
        head: A format for the output head, and for an embedding that is tied to it.
        embeddings: A format for the embeddings, and for a head that is tied to one.
        convolutions: A format for the convolutions. `"int8"` has per-channel scales.
        overrides: Maps patterns, as in `skip`, to a format, or to None for floating point. Later
            entries win. A pattern reaches a head, an embedding or a convolution only if it names
            that layer itself.
        activations: `"fp8"`, with the format `"fp8"`, for W8A8: weights get per-channel scales, and
            each layer rounds its input to E4M3 with per-token scales.
        size: Like `bits`, but the most bytes that the saved weights may take. The head and the
            embeddings get a format too, unless `among` is `"vllm"`.
        among: The formats that `bits` or `size` chooses from: a list, or `"llama.cpp"` or `"vllm"`
            for those that the runtime supports.
        calibration_tokens: How many tokens a language model generates as its own calibration data.
            The default is 9,216, and for `"distill"` 36,864.
        compute_device: Where to do the work, such as `"cuda"` for a model that is on the CPU. Each
            result goes back to where its weight was.
        progress: Called after each layer with its name, the steps done and their total.

    Returns:
        A report of the layers that were quantized, those that were skipped and why, and the model's
            size before and after. Print it for a summary.

    Raises:
        ValueError: A format or method is unknown, options contradict each other, a pattern matches
            nothing, or calibration data are missing or would not be used.
        TypeError: `model` is not a module, or is a single linear layer. For that, use
            `kbit.nn.QuantLinear.from_linear`.
        RuntimeError: FSDP has sharded the model already.

    Examples:
        >>> import kbit
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        >>> report = kbit.quantize(model, "int4", block_size=32, overrides={"2": "int8"})
        >>> [(layer.name, layer.format.name) for layer in report.quantized]
        [('0', 'int4'), ('2', 'int8')]

    References:
        - Frantar et al., "GPTQ: Accurate Post-Training Quantization for Generative Pre-trained
          Transformers", 2023.
        - Tseng et al., "Model-Preserving Adaptive Rounding" (YAQA), 2025, for `"distill"`.
    """
    usual = format, block_size, nested, method, bits, threshold, skip
    parts = head, embeddings, convolutions, overrides
    recipe = make_recipe(*usual, *parts, activations, size, among, calibration_tokens)
    if calibration is not None and not recipe.needs_data:
        raise ValueError(
            f"calibration data are for gptq, distill, bits and size; {method} uses none"
        )
    if calibration is not None and calibration_tokens:
        raise ValueError("calibration_tokens is for a model's own text; give fewer batches instead")
    check_model(model)
    if isinstance(model, nn.Linear) or is_linear(model):
        raise TypeError("a single layer cannot be replaced in place; use QuantLinear.from_linear")
    job = Job(None if compute_device is None else torch.device(compute_device))
    return follow_recipe(model, recipe, calibration, job, progress)


def _tokenizer_of(model: Any) -> Any:
    if (source := Path(model.name_or_path)).is_file():
        return read_tokenizer(source)
    tokenizers = require("transformers").AutoTokenizer
    return tokenizers.from_pretrained(
        model.name_or_path, local_files_only=True, trust_remote_code=False
    )


def follow_recipe(
    model: nn.Module,
    recipe: Recipe,
    calibration: Iterable[Any] | None,
    job: Job,
    progress: Progress | None,
) -> Report:
    # Select.
    plan, bytes_before = make_plan(model, recipe), model_bytes(model)
    sharers, formats, skipped = plan.sharers, plan.formats, plan.skipped
    # A layer whose format is still open takes two steps: it is weighed, and then quantized.
    count, total = 0, len(sharers) + len(plan.undecided)

    def advance(name: str) -> None:
        nonlocal count
        count += 1
        if progress:
            progress(name, count, total)

    with evaluating(model):
        # Calibrate, if the method or the choice of formats needs it.
        data: list[Any] = []
        distiller = None
        if recipe.needs_data and sharers:
            check_calibratable(model, plan, recipe, job)
            job = job.placed(weight_of(model, next(iter(sharers))))
            job = job._replace(tokenizer=lambda: _tokenizer_of(model))
            data = calibration_batches(model, calibration, sharers, recipe, job)
            if plan.choices:
                formats = formats | allocate_bits(model, plan, recipe, data, job, advance)
                count = len(plan.undecided)  # also if their weights were remembered
            if recipe.method in END_TO_END:
                data = (distiller := Distiller(model, sharers, data, job)).data

        # Quantize and install, a layer at a time.
        done, backends = {}, set()
        formats = {name: formats[name] for name in sharers}
        sensitivity = distiller.sensitivity if distiller else Sensitivity()
        results = quantized_weights(model, formats, recipe.method, data, sensitivity, job)
        for name, weight, used, tokens in results:
            dense = decoded(weight_of(model, name)).detach()
            if weight is None:
                skipped.append(SkippedLayer(name, "it has a NaN or an infinity", dense.nbytes))
            else:
                done[name] = describe_layer(name, weight, dense, used, tokens)
                backends.add(backend_of(weight, used))
                weight = as_stored(model, name, weight)
                replace(model, sharers[name], weight.to(dense.device), recipe.activations)
            del dense
            advance(name)
        mark(model)
        held_out = distiller.tune_scales() if distiller else None

    # Report.
    quantized = tuple(done[name] for name in sharers if name in done)
    backend, sizes = " and ".join(sorted(backends)) or "no", (bytes_before, model_bytes(model))
    format = None if recipe.mix else recipe.format
    return Report(format, recipe.method, backend, quantized, tuple(skipped), *sizes, held_out)
