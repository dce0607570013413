"""Read the start of a text: from a file, a folder or a dataset on the Hub."""

import codecs
import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from importlib import resources
from pathlib import Path
from typing import Any

from kbit._extras import require
from kbit.ptq.records import Passage, passages_of, render

MOST_CHARACTERS = 2**21
_MOST_BYTES, _MOST_JSON_BYTES = 2**23, 2**26  # a JSON list cannot be read in part
_COMPRESSED = ".gz", ".bz2", ".xz", ".zst", ".zip"
_BINARY, _TABLES = (".parquet", ".arrow"), (".csv", ".tsv")
_RECORDS = ".jsonl", ".ndjson", ".json", *_TABLES, *_BINARY
_BOOKKEEPING = re.compile(r"(\..*|state\.json|dataset_(infos?|dict)\.json|Thumbs\.db|desktop\.ini)")
_DATASET = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([^:]*))?(?::([^:]+))?")
# Ordinary ASCII can look like these, and control characters like binary data.
_UNLIKELY = "utf-7", "hz", "iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext", "iso2022_kr"
_NO_CONTROLS = bytes.maketrans(bytes(range(1, 32)), b" " * 31)


def read_text(source: Path | None = None) -> str:
    """By default, the built-in sample."""
    return as_text(read_passages(source), None)


def as_text(passages: Iterable[Passage], tokenizer: Any) -> str:
    """With whitespace collapsed, so that it does not matter how lines end or are wrapped."""
    return " ".join(word for each in passages for word in render(each, tokenizer).split())


def read_passages(source: Path | None, split: str = "train") -> list[Passage]:
    """Until they have `MOST_CHARACTERS`. `split` is the default one of a dataset."""
    if source is None:
        return [resources.files("kbit.ptq").joinpath("sample.txt").read_text("utf-8")]
    found, room = [], MOST_CHARACTERS
    for passage in _all_passages(source.expanduser(), split):
        found.append(passage[:room] if isinstance(passage, str) else passage)
        if (room := room - len(render(passage, None).strip())) <= 0:
            break
    if room == MOST_CHARACTERS:
        raise ValueError(f"{source} has no text")
    return found


def files_in(path: Path) -> list[Path]:
    """The file itself, or those of a folder in the order of their names."""
    if not path.is_dir():
        return [path]
    inside = (file for file in sorted(path.rglob("*")) if file.is_file())
    return [f for f in inside if not any(map(_BOOKKEEPING.fullmatch, f.relative_to(path).parts))]


def _all_passages(source: Path, split: str) -> Iterator[Passage]:
    named = _DATASET.fullmatch(source.as_posix())
    if named and not (
        source.exists() or source.parent.exists() or _kind(source) in (".txt", *_RECORDS)
    ):
        yield from passages_of(_hub_records(named[1], named[2], named[3], split), source)
        return
    files = files_in(source)
    # Beside data files, a folder's other files are its documentation.
    for file in [file for file in files if _kind(file) in _RECORDS] or files:
        if _kind(file) in _RECORDS:
            yield from passages_of(_file_records(file), file)
        else:
            yield decode(_head(file, _MOST_BYTES)[0], file)


def _kind(file: Path) -> str:
    return (file.with_suffix("") if file.suffix.lower() in _COMPRESSED else file).suffix.lower()


def _head(file: Path, limit: int) -> tuple[bytes, bool]:
    """The first bytes, decompressed, and whether they are all."""
    compression = require("fsspec.utils").infer_compression(file.name.lower())
    with file.open("rb") as raw, _naming(file):
        data = require("fsspec.compression").compr[compression](raw, mode="rb").read(limit + 1)
    return data[:limit], len(data) <= limit


def decode(data: bytes, file: Path) -> str:
    """A character that the end cuts through is dropped."""
    sample = data.translate(_NO_CONTROLS)
    options = {"max_bytes": len(data) + 1, "prefer_superset": True, "exclude_encodings": _UNLIKELY}
    guesses = require("chardet").detect_all(sample, ignore_threshold=True, **options)
    # A few accents or quotation marks say little, and Windows-1252 is by far the most common.
    best = max(guesses, key=lambda g: g["confidence"] + 0.03 * (g["encoding"] == "Windows-1252"))
    encoding: str | None = best["encoding"]
    if not encoding:
        raise ValueError(f"{file} is not text")
    if not encoding.lower().startswith("utf"):
        as_utf8 = data.decode("utf-8", "replace")
        if len(re.findall("[^\0-\x7f\ufffd]", as_utf8)) > as_utf8.count("\ufffd"):
            line = as_utf8.count("\n", 0, as_utf8.find("\ufffd")) + 1
            raise ValueError(f"{file} is UTF-8, but line {line} has a byte that is not")
    with _naming(file):
        return codecs.getincrementaldecoder(encoding)().decode(data).removesuffix("\x1a")


def _file_records(file: Path) -> Iterator[dict[str, Any]]:
    kind, datasets = _kind(file), require("datasets")
    # Windows cannot delete the file while a reader that was left early has it open.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # Under a plain name, since datasets takes one for a pattern or a URL.
        plain, options = Path(folder, "data" + kind), {"cache_dir": folder}
        if kind in _BINARY:
            original = file.resolve(strict=True)
            try:
                plain.symlink_to(original)
            except OSError:  # on Windows, a link takes a privilege
                shutil.copyfile(original, plain)
        else:
            text = _whole_records(file, kind)
            plain.write_text(text, "utf-8", newline="\n")
            if not text.strip():
                return
        with _naming(file):
            if kind == ".arrow":
                yield from datasets.IterableDataset.from_file(str(plain))
            elif kind == ".parquet":
                yield from datasets.IterableDataset.from_parquet(str(plain), **options)
            elif kind in _TABLES:
                header = text.lstrip().partition("\n")[0]
                table = {
                    "sep": max(",;\t|", key=header.count),
                    "na_filter": False,
                    "index_col": False,
                }
                yield from datasets.IterableDataset.from_csv(str(plain), **options, **table)
            else:
                yield from datasets.IterableDataset.from_json(str(plain), **options)


def _whole_records(file: Path, kind: str) -> str:
    """The start of a file, up to the end of a record."""
    data, is_whole = _head(file, _MOST_JSON_BYTES if kind == ".json" else _MOST_BYTES)
    text = re.sub("\r\n?", "\n", decode(data, file))
    if is_whole:
        return text
    if kind == ".json" and not re.match(r"\s*\{.*\}\s*\n", text):
        raise ValueError(
            f"{file} is one JSON value of over {_MOST_JSON_BYTES >> 20} MiB; save it as JSON Lines"
        )
    text = text[: text.rfind("\n", 0, _MOST_BYTES) + 1]
    return text + '"' * (kind in _TABLES and text.count('"') % 2)


def _hub_records(
    name: str, config: str | None, split: str | None, usual: str
) -> Iterator[dict[str, Any]]:
    with _naming(f"{name} is no file here, and the dataset"):
        splits = require("datasets").load_dataset(name, config or None, streaming=True)
        chosen = split or next(
            (s for s in (usual, "validation") if s in splits), next(iter(splits))
        )
        if chosen not in splits:
            raise ValueError(f"it has no split {chosen}, but {', '.join(splits)}")
        yield from splits[chosen]


@contextlib.contextmanager
def _naming(source: object) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise
    except Exception as error:  # each decompressor and parser has errors of its own
        raise ValueError(f"{source} cannot be read: {error}") from None
