"""`generate` on an optimized model, with its options, and as the model changes."""

import concurrent.futures
import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
import transformers
from fused_support import assert_generates_like, decoder, expecting, generated, optimized, prompts
from support import assert_close, assert_equal, logits, save_tiny_model, through_disk

import kbit
from kbit.fused import decoding, generation, prefill


@pytest.fixture
def plain(device):
    return decoder("qwen2", device=device)


@pytest.fixture
def fast(plain):
    return optimized(plain)


def cache_of(output):
    return next(output[name] for name in ("cache", "past_key_values") if name in output)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9},
        {"do_sample": True, "num_return_sequences": 3, "min_p": 0.1},
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "bad_words_ids": [[5], [6, 7]]},
        {"eos_token_id": [*range(100, 120)], "min_new_tokens": 3},
        {"prefill_chunk_size": 4},
    ],
    ids=lambda options: [*options][-1],
)
def test_options_give_the_same_tokens(plain, fast, options):
    torch.manual_seed(1)
    want = generated(plain, 30, output_scores=True, **options)
    torch.manual_seed(1)
    with expecting():
        got = generated(fast, 30, output_scores=True, **options)
    assert_equal(got.sequences, want.sequences)
    torch.testing.assert_close(got.scores, want.scores, atol=2e-3, rtol=0)
    for own, other in zip(cache_of(got).layers, cache_of(want).layers, strict=True):
        assert own.get_seq_length() == other.get_seq_length()
        assert_close(own.values[0], other.values[0], 2e-4)


def test_a_streamer_and_stop_strings(tmp_path, device, capsys):
    plain = kbit.load(save_tiny_model(tmp_path), device=device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    given = {"input_ids": torch.tensor([[40, 41]], device=device), "tokenizer": tokenizer}
    given |= {"suppress_tokens": [0, *range(90, 300)], "no_repeat_ngram_size": 1}
    stop, texts = tokenizer.decode(generated(plain, 20, **given).sequences[0, 8:10]), []
    for model in plain, optimized(plain):
        with expecting(model is not plain):
            streamer = transformers.TextStreamer(tokenizer)
            generated(model, 20, stop_strings=[stop], streamer=streamer, **given)
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1]
    assert texts[0].endswith(stop + "\n")


@pytest.mark.parametrize("own_cache", [False, True])
def test_a_cache_is_continued_by_either_model(plain, fast, own_cache):
    def conversation(*models):
        given = (
            prompts(plain) | {"past_key_values": transformers.DynamicCache()}
            if own_cache
            else prompts(plain)
        )
        for model in models:
            output = generated(model, 15, **given)
            ids = torch.cat([output.sequences, prompts(plain, 2, 3)["input_ids"] + 1], 1)
            mask = torch.ones_like(ids)
            mask[:, :9] = prompts(plain)["attention_mask"]
            given = {"input_ids": ids, "attention_mask": mask, "past_key_values": cache_of(output)}
        return torch.stack(output.logits)

    assert_close(conversation(fast, fast, plain, fast), conversation(*[plain] * 4), 2e-4)


@pytest.mark.parametrize("long", [2048, 320])
def test_the_cache_grows_with_use(plain, fast, monkeypatch, long):
    monkeypatch.setattr(decoding, "_LONG", long)
    monkeypatch.setattr(decoding, "_LEAST_ROOM", 7)
    got = assert_generates_like(fast, plain, 40, **prompts(plain, 2, 300))
    sliding, full = (layer.keys.untyped_storage().nbytes() for layer in cache_of(got).layers)
    assert (sliding, full) <= (2 * 64 * 4 * (20 + 42), 2 * 64 * 4 * (340 + 42))


def test_a_prompt_of_embeddings(plain, fast):
    embedded = torch.randn(1, 6, 128, device=plain.device)
    assert_generates_like(fast, plain, inputs_embeds=embedded)


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 2}, {"output_hidden_states": True}, {"use_cache": False}],
    ids=lambda options: [*options][-1],
)
def test_other_calls_take_the_ordinary_loop(plain, fast, options):
    with expecting(False):
        assert_equal(*(generated(model, **options).sequences for model in (fast, plain)))
    assert_generates_like(fast, plain)


@pytest.mark.parametrize(("count", "is_fast"), [(10, True), (30, False)])
def test_frequencies_that_change_with_the_length(count, is_fast):
    dynamic = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    plain = decoder(rope_parameters=dynamic, max_position_embeddings=24)
    assert_generates_like(optimized(plain), plain, count, is_fast)
    late = {"position_ids": torch.arange(12, 21)[None]}
    assert_generates_like(optimized(plain), plain, 10, is_fast=False, **late)


@pytest.mark.parametrize(("length", "is_fast"), [(9, True), (30, False), (40, True)])
def test_phi_3_around_its_original_length(length, is_fast):
    factors = {"short_factor": [1.0] * 12, "long_factor": [3.0] * 12, "rope_theta": 1e4}
    rope = {"rope_parameters": {"rope_type": "longrope", **factors}}
    plain = decoder("phi3", original_max_position_embeddings=32, **rope)
    assert_generates_like(optimized(plain), plain, 12, is_fast, **prompts(plain, 2, length))


@pytest.mark.parametrize("name", ["", "model.layers.1", "model.layers.0.mlp.act_fn"])
def test_hooks_run(fast, name):
    calls = []
    with fast.get_submodule(name).register_forward_hook(lambda *_: calls.append(1)):
        generated(fast, 5)
    assert len(calls) == 5


CHANGES = {
    "in place": lambda model: model.model.layers[0].input_layernorm.weight.data.mul_(2),
    "setting": lambda model: setattr(model.model.layers[1].self_attn, "scaling", 0.5),
    "state": lambda model: model.load_state_dict(decoder("qwen2", "int3").state_dict()),
    "dtype": lambda model: model.half(),
    "device": lambda model: model.cpu(),
    "float": kbit.dequantize,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen(plain, fast, change):
    generated(fast)
    for model in plain, fast:
        CHANGES[change](model)
    assert_generates_like(fast, plain)


def test_adapters_come_change_and_go(plain, fast):
    peft = pytest.importorskip("peft")
    generated(fast)
    models = []
    for model in fast, plain:
        torch.manual_seed(0)
        options = {"target_modules": "all-linear", "init_lora_weights": False, "r": 5}
        models.append(peft.get_peft_model(model, peft.LoraConfig(**options)).eval())
        models[-1].add_adapter("dora", peft.LoraConfig(use_dora=True, **options))
    assert_generates_like(*models)
    with models[0].disable_adapter(), models[1].disable_adapter():
        assert_generates_like(*models)
    for model in models:
        model.base_model.model.model.layers[0].mlp.up_proj.scale_layer(3)
    assert_generates_like(*models)
    for model in models:
        model.set_adapter("dora")
    assert_generates_like(*models, is_fast=False)


def test_it_is_stored_copied_and_undone(plain, fast, tmp_path):
    generated(fast)
    assert_equal(fast.state_dict(), plain.state_dict())
    kbit.save(fast, tmp_path)
    assert_equal(logits(kbit.load(tmp_path, device=plain.device)), logits(plain))
    twins = copy.deepcopy(fast), through_disk(fast, weights_only=False)
    fast.model.norm.weight.data.zero_()
    for twin in twins:
        assert_generates_like(twin, plain)
        kbit.optimize(twin, enabled=False)
        assert_generates_like(twin, plain, is_fast=False)
        assert_equal(logits(twin), logits(plain))


def test_gradients_are_those_of_the_plain_model(plain, fast):
    for model in plain, fast:
        model.train()(**prompts(model), labels=prompts(model)["input_ids"]).loss.backward()
    assert_close(*(model.model.embed_tokens.weight.grad for model in (fast, plain)))


def test_no_weight_is_kept_alive(fast):
    with torch.inference_mode():
        generated(fast)
    generated(fast)
    codes = weakref.ref(fast.model.layers[0].mlp.up_proj.codes)
    kbit.dequantize(fast)
    gc.collect()
    assert codes() is None


def test_threads_share_a_model(plain, fast):
    def tokens(model, rows):
        return generated(model, 20, **prompts(model, rows)).sequences

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        got = [*pool.map(tokens, [fast] * 6, sizes := [1, 2, 2, 1, 2, 2])]
    assert_equal(got, [tokens(plain, rows) for rows in sizes])


def test_it_is_usable_after_running_out_of_memory(plain, fast, monkeypatch):
    def lend(*arguments):
        real(*arguments)
        if cache.get_seq_length() > 12:
            raise torch.OutOfMemoryError

    real, cache = decoding.caches.lend, transformers.DynamicCache()
    with monkeypatch.context() as patch:
        patch.setattr(decoding, "_LEAST_ROOM", 4)
        patch.setattr(decoding.caches, "lend", lend)
        with pytest.raises(torch.OutOfMemoryError):
            generated(fast, past_key_values=cache)
    assert [layer.get_seq_length() for layer in cache.layers] == [13, 13]
    assert_generates_like(fast, plain)


def test_int8_activations_are_opt_in():
    fast = optimized(plain := decoder())
    exact = torch.stack(generated(fast, 3).logits)
    with kbit.int8_activations(), expecting():
        rounded = torch.stack(generated(fast, 3).logits)
        want = torch.stack(generated(plain, 3).logits)
    assert (rounded - want).norm() < 0.5 * (exact - want).norm()


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
@pytest.mark.parametrize("rows", [1, 2])
def test_a_long_prompt_gets_fused_attention_unless_it_has_a_mask(name, rows):
    fast, given = optimized(plain := decoder(name)), prompts(plain, rows, 45)
    with (
        mock.patch.object(prefill, "Prefill", wraps=prefill.Prefill) as spy,
        torch.inference_mode(),
    ):
        assert_close(fast(**given).logits, plain(**given).logits, 1e-4)
    assert spy.call_count == {"llama": 2, "gemma3_text": 1}[name] * (rows == 1)


def test_an_argmax_by_runs_takes_the_first_of_equal_scores(device):
    scores = torch.randn(3, 128256, device=device)
    scores[1, [700, 701, 90000]], scores[2, 128255] = 9, torch.nan
    assert_equal(generation._argmax_by_runs(scores), scores.argmax(-1))
