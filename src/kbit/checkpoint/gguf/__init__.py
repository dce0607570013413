"""GGUF, the single-file checkpoint of llama.cpp: a model, its settings and its tokenizer."""

from kbit.checkpoint.gguf.container import is_gguf, open_gguf
from kbit.checkpoint.gguf.reader import load, read_checkpoint
from kbit.checkpoint.gguf.tokenizer_in import read_tokenizer
from kbit.checkpoint.gguf.writer import (
    check_exportable,
    check_types,
    drop_vision,
    metadata_bytes,
    save,
)

__all__ = [
    "check_exportable",
    "check_types",
    "drop_vision",
    "is_gguf",
    "load",
    "metadata_bytes",
    "open_gguf",
    "read_checkpoint",
    "read_tokenizer",
    "save",
]
