"""lm-evaluation-harness takes a kbit model. `make test-lm-eval` installs it."""

import json

import pytest

import kbit

pytestmark = pytest.mark.thorough
QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome"], 0),
    ("The opposite of hot is", ["blue", "cold"], 1),
    ("A week has seven", ["legs", "days"], 1),
]


def test_a_gguf_file_is_scored_on_a_task(tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.models.huggingface import HFLM

    name, file = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "model.gguf"
    kbit.quantize(model := kbit.load(name), "q4_k_m")
    kbit.save(model, file, tokenizer=kbit.load_tokenizer(name))
    rows = (dict(zip(("text", "choices", "label"), each, strict=True)) for each in QUESTIONS)
    (data := tmp_path / "task.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"task": "facts", "dataset_path": "json", "dataset_kwargs": {"data_files": str(data)}}
    task |= {"test_split": "train", "output_type": "multiple_choice", "doc_to_text": "text"}
    task |= {
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }

    wrapped = HFLM(kbit.load(file), tokenizer=kbit.load_tokenizer(file))
    assert lm_eval.simple_evaluate(wrapped, tasks=[task])["results"]["facts"]["acc,none"] == 1
