import json

import pytest

from kbit.ptq.text import read_text

TEXT = "A caf\u00e9 \u2013 closed.\n\nSecond  line."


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


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "has no text"),
        ("a.txt", TEXT.encode("utf-16-le"), "is not text"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2"),
    ],
)
def test_says_what_is_wrong(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path / name)
