import csv
import gzip
import json
import tracemalloc
from types import SimpleNamespace

import pytest

from kbit.ptq.text import MOST_CHARACTERS, as_text, read_passages, read_text

datasets = pytest.importorskip("datasets")

TEXT = "A caf\u00e9 \u2013 closed.\n\nSecond  line."
LINES = ['She said "no", and left.', "NA", "A caf\u00e9;\nit closed.", "007"]
CLEAN = " ".join(" ".join(LINES).split())
PROSE = {
    "cp1251": "Поезд пришёл поздно вечером, и на станции уже никого не было. ",
    "gbk": "火车很晚才到站。车站里已经没有人了。我们只好走路回家。",
    "shift_jis": "電車は夜遅くに着きました。駅にはもう誰もいませんでした。",
    "cp1252": "Le train est arrivé très tard, et il n'y avait déjà plus personne à la gare. ",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("suffix", [".txt", ".jsonl"])
def test_reads_text_as_it_is_saved(tmp_path, encoding, line_end, suffix):
    lines = TEXT.split("\n")
    if suffix == ".jsonl":
        lines = [line and json.dumps({"text": line}, ensure_ascii=False) for line in lines]
    path = tmp_path / f"text{suffix}"
    path.write_bytes(line_end.join(lines).encode(encoding))
    assert read_text(path) == "A caf\u00e9 \u2013 closed. Second line."


@pytest.mark.parametrize("encoding", PROSE)
def test_reads_code_pages(tmp_path, encoding):
    (tmp_path / "a.txt").write_text(text := 5 * PROSE[encoding], encoding)
    assert read_text(tmp_path / "a.txt") == text.strip()


@pytest.mark.parametrize(
    "text", ["\xa320 or \u20ac25, at 20\xb0C", "\xa9 Acme\u2122", "A na\xefve line"]
)
def test_a_few_signs_are_taken_for_windows_1252(tmp_path, text):
    (tmp_path / "a.txt").write_text(text, "cp1252")
    assert read_text(tmp_path / "a.txt") == text


@pytest.mark.parametrize("language", PROSE)
def test_a_stray_byte_is_pointed_out(tmp_path, language):
    (tmp_path / "a.txt").write_bytes(b"\n\x92 ".join([5 * PROSE[language].encode()] * 2))
    with pytest.raises(ValueError, match="line 2 has a byte"):
        read_text(tmp_path / "a.txt")


def test_a_cut_character_is_all_that_is_lost(tmp_path):
    (tmp_path / "a.txt").write_bytes(PROSE["gbk"].encode()[:-1])
    assert read_text(tmp_path / "a.txt") == PROSE["gbk"][:-1]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl.gz", "a.parquet", "a[1].CSV", "a.tsv", "rows"])
def test_records_count_as_their_text(tmp_path, name):
    path, rows = tmp_path / name, [{"id": n, "text": line} for n, line in enumerate(LINES)]
    if name == "a.json":
        path.write_text(json.dumps(rows, indent=2))
    elif name == "a.jsonl.gz":
        path.write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    elif name == "a.parquet":
        datasets.Dataset.from_list(rows).to_parquet(path)
    elif name == "rows":
        datasets.Dataset.from_list(rows).save_to_disk(path)
    else:
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.writer(file, delimiter="\t" if name == "a.tsv" else ";")
            writer.writerows([("ID", "Text "), *(row.values() for row in rows)])
    assert read_text(path) == CLEAN


def test_a_folder_is_read_in_the_order_of_its_names(tmp_path):
    for number, line in enumerate(LINES):
        (tmp_path / f"{number}.txt").write_text(line, "utf-8")
    (tmp_path / ".DS_Store").write_bytes(bytes(9))
    assert read_text(tmp_path) == CLEAN


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]},
    ],
)
def test_a_conversation_goes_through_the_chat_template(tmp_path, record):
    def apply(messages, tokenize):
        return " ".join(f"{turn['role']}: {turn['content']}" for turn in messages)

    (path := tmp_path / "chat.jsonl").write_text(json.dumps(record))
    assert read_text(path) == "Hi Yes"
    tokenizer = SimpleNamespace(chat_template="any", apply_chat_template=apply)
    assert as_text(read_passages(path), tokenizer) == "user: Hi assistant: Yes"


def test_a_dataset_on_the_hub_is_streamed(tmp_path, monkeypatch):
    def load_dataset(name, config, streaming):
        assert (name, config, streaming) == ("org/name", "raw", True)
        return {split: iter([{"text": split}]) for split in ("train", "test")}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read_text(type(tmp_path)("org/name:raw")) == "train"
    assert read_text(type(tmp_path)("org/name:raw:test")) == "test"


def test_only_the_start_of_a_large_file_is_read(tmp_path):
    with (path := tmp_path / "large.txt").open("wb") as file:
        file.write(b"Some words in a line.\n" * 500_000)
        file.truncate(2**30)
    tracemalloc.start()
    (passage,) = read_passages(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(passage) == MOST_CHARACTERS
    assert peak < 2**27


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "has no text"),
        ("a.txt", b"\x89PNG\r\n\x1a\n" + bytes(16) + bytes(range(256)), "is not text"),
        ("a.txt.gz", b"plain", "cannot be read"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "record 2"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "cannot be read"),
        ("a.csv", b"title,body\na,b", "no field named"),
    ],
)
def test_says_what_is_wrong(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path / name)
