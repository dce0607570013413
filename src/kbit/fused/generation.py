"""Greedy and sampled generation on a stack, in the place of the loop of transformers.

`generate` still prepares everything, and the logits processors and stopping criteria are its own.
"""

import contextlib
import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from kbit._extras import require
from kbit._torch import any_autocast, has_global_hooks
from kbit.fused import cache as caches
from kbit.fused.decoding import Decoding
from kbit.fused.probing import Ends
from kbit.fused.stack import CAPTURING, Blueprint
from kbit.fused.state import findings_of, read_blueprint
from kbit.fused.structure import Decoder, Unfusable, find_decoder
from kbit.ops.modes import is_observed

_RUN = 128
_CACHE_NAMES = "cache", "past_key_values"
_KNOWN_ARGUMENTS = {*_CACHE_NAMES, "attention_mask", "position_ids", "use_cache", "logits_to_keep"}
# These bear on the prompt alone.
_KNOWN_ARGUMENTS |= {"inputs_embeds", "pixel_values", "token_type_ids", "mm_encoder_outputs"}
_KNOWN_ARGUMENTS |= {"tokenizer"}  # for stop strings
# Their own `prepare_inputs_for_generation` does nothing for a new token that is not seen to here.
_KNOWN_PREPARATIONS = "phi3", "gemma3"


def check_preparation(model: Any) -> None:
    prepare = model.prepare_inputs_for_generation
    is_usual = getattr(prepare, "__qualname__", "").startswith("GenerationMixin.")
    takes_positions = "position_ids" in inspect.signature(model.forward).parameters
    is_known = is_usual or model.config.model_type in _KNOWN_PREPARATIONS
    if getattr(prepare, "__self__", None) is not model or not is_known or not takes_positions:
        raise Unfusable("it prepares each token's inputs in a way of its own")


def _check_call(
    model: Any, decoder: Decoder, ids: Tensor, config: Any, arguments: dict[str, Any]
) -> None:
    given = {name for name, value in arguments.items() if value is not None and value is not False}
    cache = next((arguments[name] for name in _CACHE_NAMES if name in given), None)
    positions = arguments.get("position_ids")
    is_covered = (
        given <= _KNOWN_ARGUMENTS
        and "use_cache" in given
        and caches.is_plain(cache)
        and len(getattr(cache, "layers", ())) <= len(decoder.body.layers)
        and getattr(positions, "ndim", 0) == 2
        and not (config.output_attentions or config.output_hidden_states or config.is_assistant)
        and not (any_autocast() or is_observed(ids) or has_global_hooks())
        and not any(_differs_in_training(each) for each in model.modules() if each.training)
    )
    if not is_covered:
        raise Unfusable


def _differs_in_training(module: nn.Module) -> bool:
    names = ["p"] if isinstance(module, nn.Dropout) else [n for n in vars(module) if "dropout" in n]
    return any(vars(module).get(n) for n in (*names, "gradient_checkpointing", "jitter_noise"))


def _check_positions(decoder: Decoder, positions: Tensor, most: int) -> None:
    """Some rotary embeddings change their frequencies as a text passes a certain length."""
    config, kinds = decoder.body.config, str(getattr(decoder.body.rotary_emb, "rope_type", ""))
    is_dynamic, own = "dynamic" in kinds, getattr(config, "original_max_position_embeddings", None)
    if is_dynamic or "longrope" in kinds or config.model_type == "phi3":
        limit = config.max_position_embeddings if is_dynamic else own
        limit = limit or config.rope_parameters["original_max_position_embeddings"]
        last = int(positions.max())
        if max(positions.shape[1], last + 1) + most > limit and (is_dynamic or last < limit):
            raise Unfusable


def sample(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **arguments: Any,
) -> Any:
    """As `GenerationMixin._sample`; or None, with nothing done, if a stack cannot serve it."""
    config = generation_config
    most = (stopping_criteria.max_length or config.max_length) - input_ids.shape[1] - 1
    if synced_gpus or most < 1:
        return None
    try:
        _check_call(model, decoder := find_decoder(model), input_ids, config, arguments)
        check_preparation(model)
        findings = findings_of(model, decoder)
        _check_positions(decoder, arguments["position_ids"], most)
        blueprint = read_blueprint(model, decoder, findings, len(input_ids))
    except Unfusable:
        return None
    assert isinstance(findings.ends, Ends)

    output = model._prefill(input_ids, config, arguments)
    name = next(name for name in _CACHE_NAMES if arguments.get(name) is not None)
    logits, arguments[name] = output.logits[:, -1], output[name]  # Phi-3 may start a new cache
    positions = arguments["position_ids"][:, -1:].to(logits.device) + 1
    mask = arguments.get("attention_mask")
    decoding = Decoding(decoder, findings.ends, arguments[name], mask, positions, most)
    loop = _Loop(input_ids, logits_processor, stopping_criteria, config, streamer)
    loop.run(model, blueprint, decoding, logits, most)
    if not config.return_dict_in_generate:
        return loop.ids
    results = {"scores": loop.scores, "logits": loop.logits, name: arguments[name]}
    return require("transformers.generation").GenerateDecoderOnlyOutput(loop.ids, **results)


def _quicker(processor: Any) -> Any:
    """Those for a least length search the whole vocabulary for the stop tokens, for each token."""
    kinds = require("transformers.generation")
    if type(processor) is kinds.MinLengthLogitsProcessor:
        least = processor.min_length
    elif type(processor) is kinds.MinNewTokensLengthLogitsProcessor:
        least = processor.prompt_length_to_skip + processor.min_new_tokens
    else:
        return processor
    added: list[Tensor] = []

    def process(ids: Tensor, scores: Tensor) -> Tensor:
        if ids.shape[1] >= least:
            return scores
        if not added:
            added.append(processor(ids, torch.zeros_like(scores[:1])))
        return scores + added[0]

    return process


def _argmax(scores: Tensor) -> Tensor:
    """Below 2^17 columns, PyTorch leaves a row to a single one of a GPU's processors."""
    is_slow = scores.is_cuda and 2**16 < scores.shape[1] < 2**17
    return _argmax_by_runs(scores) if is_slow and not scores.shape[1] % _RUN else scores.argmax(-1)


def _argmax_by_runs(scores: Tensor) -> Tensor:
    tops, within = scores.reshape(len(scores), -1, _RUN).max(2)
    run = tops.argmax(1, keepdim=True)
    return within.gather(1, run).add_(run, alpha=_RUN)[:, 0]


@functools.cache
def _stream_beside(main: torch.cuda.Stream) -> torch.cuda.Stream:
    """With its priority, it is none of those on which a stack is captured."""
    return torch.cuda.Stream(main.device, priority=-1)


class _Loop:
    def __init__(
        self, ids: Tensor, process: Any, criteria: Any, config: Any, streamer: Any
    ) -> None:
        self.ids, self._criteria, self._streamer = ids, criteria, streamer
        self._processors = [*map(_quicker, process)]
        self._samples, self._pad = config.do_sample, None
        if len(ids) > 1 and any(hasattr(each, "eos_token_id") for each in criteria):
            self._pad = config._pad_token_tensor.to(ids.device)
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        self._done = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)

    def run(
        self, model: Any, blueprint: Blueprint, decoding: Decoding, logits: Tensor, most: int
    ) -> None:
        main = torch.cuda.current_stream(self.ids.device) if self.ids.is_cuda else None
        aside = None if main is None else _stream_beside(main)
        with decoding.running(model, blueprint):
            while True:
                tokens, ahead = self._choose(logits), None
                if main is not None and aside is not None:
                    # The GPU starts on the next token while it finds out whether one is wanted.
                    aside.wait_stream(main)
                    ahead = decoding.logits(tokens) if decoding.kept < most else None
                with contextlib.nullcontext() if aside is None else torch.cuda.stream(aside):
                    self.ids = torch.cat([self.ids, tokens[:, None]], 1)
                    self._done |= self._criteria(self.ids, self.scores)
                    news = None if self._streamer is None else tokens.cpu()
                    is_over = self._done.cpu().all()
                if news is not None:
                    self._streamer.put(news)
                if is_over:
                    break
                logits = decoding.logits(tokens) if ahead is None else ahead
                decoding.kept += 1
        if main is not None:
            self.ids.record_stream(main)
        if self._streamer is not None:
            self._streamer.end()

    def _choose(self, logits: Tensor) -> Tensor:
        scores = logits = logits.to(self.ids.device, torch.float32)
        for process in self._processors:
            scores = process(self.ids, scores)
        self.scores = None if self.scores is None else (*self.scores, scores)
        self.logits = None if self.logits is None else (*self.logits, logits)
        if self._samples:
            with CAPTURING if scores.is_cuda else contextlib.nullcontext():
                tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0]
        else:
            tokens = _argmax(scores)
        return tokens if self._pad is None else torch.where(self._done, self._pad, tokens)
