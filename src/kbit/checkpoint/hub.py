"""Find a checkpoint on disk or on the Hugging Face Hub, and read what transformers keeps in it."""

import os
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from kbit._extras import require
from kbit.checkpoint.files import check_in_folder, read_json
from kbit.layouts.untrusted import CheckpointError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FETCH = ["*.json", "model*.safetensors", "*.txt", "*.model", "*.jinja"]


def locate(source: str | os.PathLike[str]) -> Path:
    """The local path of a file, a folder or a model on the Hub, which is downloaded."""
    path = Path(source).expanduser()
    if path.exists():
        return path
    looks_local = path.parent != Path() and path.parent.exists()
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(source) or looks_local:
        raise FileNotFoundError(f"{source} does not exist")
    download = require("huggingface_hub").snapshot_download
    try:
        return Path(download(source, allow_patterns=_FETCH, ignore_patterns="*/*"))
    except Exception as error:  # the client's and its HTTP library's errors share no other base
        cause = str(error).strip().partition("\n")[0]
        message = f"{source} is not a folder, and was not found on the Hugging Face Hub: {cause}"
        raise FileNotFoundError(message) from None


class Preprocessors(NamedTuple):
    """Saves all that prepares a model's input: its tokenizer, and settings for images or audio."""

    source: Path
    tokenizer: Any

    def save_pretrained(self, folder: Path) -> None:
        for settings in self.source.glob("*processor_config.json"):
            read_json(settings)  # so that a link cannot have just any file copied
            shutil.copyfile(settings, folder / settings.name)
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)


def read_tokenizer(folder: Path) -> Any:
    """The tokenizer, or None if the folder has none."""
    if not any([*folder.glob("tokenizer*"), *folder.glob("vocab.*"), *folder.glob("*.model")]):
        return None
    if (file := folder / "tokenizer_config.json").is_file():
        settings = read_json(file)  # transformers would open what these name, wherever it is
        names = [name for key in ("vocab", "merges") if isinstance(name := settings.get(key), str)]
        versions = settings.get("fast_tokenizer_files", [])
        for name in names + (versions if isinstance(versions, list) else [versions]):
            check_in_folder(name, file)
    try:
        return require("transformers").AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False
        )
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise CheckpointError(f"the tokenizer in {folder} cannot be read: {error}") from error
