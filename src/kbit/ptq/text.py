"""Read the text that a model is evaluated on, however it was saved."""

import codecs
import json
from importlib import resources
from pathlib import Path

_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def read_text(path: Path | None = None) -> str:
    """A text or JSON Lines file, or else the built-in sample, with its whitespace collapsed."""
    if path is None:
        text = resources.files("kbit.ptq").joinpath("sample.txt").read_text("utf-8")
    else:
        text = _decode(path.read_bytes(), path)
        if path.suffix.lower() in (".jsonl", ".ndjson"):
            text = _text_fields(text, path)
    if not text.strip():
        raise ValueError(f"{path} has no text")
    return " ".join(text.split())


def _decode(data: bytes, path: Path) -> str:
    marked = [encoding for mark, encoding in _MARKS if data.startswith(mark)]
    for encoding in marked[:1] or ["utf-8", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.removesuffix("\x1a")  # the end-of-file mark of DOS
    raise ValueError(f"{path} is not text in UTF-8, Windows-1252 or UTF-16 with a byte-order mark")


def _text_fields(text: str, path: Path) -> str:
    fields = []
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if line.strip():
            try:
                fields.append(json.loads(line)["text"] + " ")
            except (ValueError, KeyError, TypeError):
                message = f'{path}, line {number}: expected a JSON object with a "text" string'
                raise ValueError(message) from None
    return "".join(fields)
