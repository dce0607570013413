"""`kbit chat`, and `kbit bench` on a model."""

import io
import json
import shutil

import pytest
import transformers
from fused_support import expecting

from kbit.ptq import evaluation

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"


@pytest.fixture
def chat(run, source, tmp_path, monkeypatch, device):
    """Gives what was printed, and each turn's prompt with the length of its cache."""
    folder, turns, real = shutil.copytree(source, tmp_path / "model"), [], evaluation.generate
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    letters = {"suppress_tokens": [*range(65), *range(91, 300)], "no_repeat_ngram_size": 2}
    transformers.GenerationConfig(**letters).save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def generate(model, ids, *arguments, **options):
        cached = options[evaluation.cache_keyword(model)].get_seq_length()
        turns.append((tokenizer.decode(ids), cached))
        new = real(model, ids, *arguments, **options)
        assert new == real(model, ids, *arguments)
        return new

    def chat(lines, *options):
        monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
        with expecting():
            return run("chat", folder, "--max-tokens", 4, "--device", device, *options), turns

    monkeypatch.setattr(evaluation, "generate", generate)
    return chat


def test_a_chat_has_a_history_and_reuses_its_cache(chat):
    printed, turns = chat(["Hi", "", "More", "/clear", "Hi", "/exit", "Unread"], "--system", "S")
    first, _, again = printed.splitlines()
    assert (len(first), again) == (4, first)
    opening = "s:S;u:Hi;a:"
    assert turns == [(opening, 0), (f"{opening}{first};u:More;a:", len(opening) + 3), (opening, 0)]


def test_a_request_for_help_does_not_go_to_the_model(chat):
    printed, turns = chat(["/help", "Hi"])
    assert "/clear starts again" in printed
    assert turns == [("u:Hi;a:", 0)]


def test_a_chat_in_a_terminal_says_how_to_leave(chat, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(io, "StringIO", Terminal)
    assert "/exit" in chat(["Hi"])[0]


@pytest.mark.filterwarnings("ignore")
def test_a_long_chat_drops_its_oldest_turns(chat):
    turns = chat(["1" * 50, "2" * 50, "x" * 200, "3" * 50])[1]
    assert [text[2] for text, _ in turns] == ["1", "1", "2"]


def test_a_model_without_a_template_cannot_chat(run, source):
    assert "no chat template" in run("chat", source, status=1)


def test_bench_times_a_model(run, source, device):
    result = json.loads(
        run("bench", source, "--rows", 1, "--rows", 2, "--device", device, "--json")
    )
    assert result["optimized"]["obstacle"] is None
    assert [each["rows"] for each in result["rates"]] == [1, 2]
    assert all(value > 0 for each in result["rates"] for value in each.values())
    assert "as it is stored" in run("bench", source, "--train", status=1)
