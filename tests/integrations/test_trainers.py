"""Trainers take an optimized model, and learn what they would without."""

import contextlib
from unittest import mock

import pytest
import torch
import transformers
from fused_support import decoder, expecting
from support import assert_close, save_tiny_model
from training_support import adapted, pair

import kbit
from kbit.fused import projection

datasets, trl = map(pytest.importorskip, ("datasets", "trl"))
TEXTS = [f"{word} is a word of {len(word)} letters" for word in ("a", "quantization", "bit", "row")]


@pytest.fixture
def tokenizer(tmp_path):
    tokenizer = kbit.load_tokenizer(save_tiny_model(tmp_path / "tiny"))
    tokenizer.eos_token = tokenizer.pad_token = "<end>"
    return tokenizer


@pytest.fixture
def settings(tmp_path):
    steps = {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    quiet = {"report_to": [], "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True}
    learning = {"optim": "sgd", "learning_rate": 0.1, "gradient_checkpointing": True, "bf16": False}
    return steps | quiet | learning | {"output_dir": tmp_path, "use_cpu": True}


def assert_learns_alike(make_trainer, tolerance=1e-3, head=None, around=contextlib.nullcontext):
    kbit.quantize(base := decoder(format=None, vocab_size=260), method="rtn", head=head)
    moves = []
    for model, is_fast in zip(pair(adapted(base)), (True, False), strict=True):
        trained = [p for p in model.parameters() if p.requires_grad]
        spying = mock.patch.object(projection, "_project", wraps=projection._project)
        with spying as spy, around(is_fast):
            trainer = make_trainer(model)
            for parameter in trained:  # older versions of TRL cast adapters to bfloat16
                parameter.data = parameter.data.float()
            before = torch.nn.utils.parameters_to_vector(trained).detach()
            trainer.train()
        assert spy.called == is_fast
        moves.append(torch.nn.utils.parameters_to_vector(trained).detach() - before)
    assert moves[1].any()
    assert_close(*moves, tolerance)


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-3), (True, 6e-2)])
def test_trainer(tokenizer, settings, bf16, tolerance):
    data = datasets.Dataset.from_dict(tokenizer(TEXTS) | {"unused": TEXTS})
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    outcomes = []

    def make(model):
        arguments = transformers.TrainingArguments(**settings | {"bf16": bf16})
        trainer = transformers.Trainer(model, arguments, collate, data)
        outcomes.append(trainer.predict(data))
        return trainer

    assert_learns_alike(make, tolerance)
    assert_close(*(torch.tensor(each.predictions) for each in outcomes), tolerance)


@pytest.mark.parametrize(("packing", "head"), [(False, None), (False, "int8"), (True, None)])
def test_supervised_fine_tuning(tokenizer, settings, packing, head):
    def make(model):
        arguments = trl.SFTConfig(**settings, packing=packing, max_length=64)
        data = datasets.Dataset.from_dict({"text": TEXTS})
        return trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer)

    assert_learns_alike(make, head=head)


def test_direct_preference_optimization(tokenizer, settings):
    def make(model):
        data = datasets.Dataset.from_dict(
            {"prompt": TEXTS, "chosen": [" yes"] * 4, "rejected": [" not at all"] * 4}
        )
        given = {"train_dataset": data, "processing_class": tokenizer}
        return trl.DPOTrainer(model, args=trl.DPOConfig(**settings), **given)

    assert_learns_alike(make)


def test_grpo_generates_by_the_fast_loop(tokenizer, settings):
    def reward(completion_ids, **_):
        return [float(ids[0]) for ids in completion_ids]

    def make(model):
        arguments = trl.GRPOConfig(**settings, num_generations=2, max_completion_length=6)
        given = {"train_dataset": datasets.Dataset.from_dict({"prompt": TEXTS})}
        return trl.GRPOTrainer(model, reward, arguments, **given, processing_class=tokenizer)

    assert_learns_alike(make, around=expecting)
