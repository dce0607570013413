"""Find a checkpoint on disk or on the Hugging Face Hub, and read what transformers keeps in it."""

import glob
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

from kbit._extras import require
from kbit.checkpoint.files import check_in_folder, read_json
from kbit.layouts.untrusted import CheckpointError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FETCH = [
    "*.json",
    "model*.safetensors",
    "adapter_model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model-*.safetensors",
    "*.txt",
    "*.model",
    "*.jinja",
]
NOTICES = "LICEN[CS]E*", "licen[cs]e*", "NOTICE*", "README.md", "USE_POLICY*"
# The float weights in other forms, and what training and tools leave behind.
OTHER_COPIES = (
    *("pytorch_model*.bin*", "tf_model*", "flax_model*", "rust_model*", "model.ckpt*"),
    *("consolidated*", "model.*.safetensors", "*.gguf", "*.onnx*", "*.tflite", "*.nemo"),
    *("onnx/*", "openvino/*", "coreml/*", "metal/*", "original/*", ".*/*"),
    *("checkpoint-*/*", "runs/*", "optimizer.pt", "scheduler.pt", "rng_state*", "training_args.*"),
)


def locate(
    source: str | os.PathLike[str],
    revision: str | None = None,
    subfolder: str | None = None,
    whole: bool = False,
) -> Path:
    """The local path of a file, a folder or a model on the Hub, which is downloaded.

    That is what it takes to run the model; or if `whole`, all that `carry_files` would copy.
    """
    inner = PurePosixPath(subfolder or "")
    if inner.is_absolute() or ".." in inner.parts:
        raise ValueError(f"a subfolder lies within the model's folder, and {subfolder} does not")
    path = Path(source).expanduser()
    if not path.exists():
        looks_local = path.parent != Path() and path.parent.exists()
        if not isinstance(source, str) or not _HUB_NAME.fullmatch(source) or looks_local:
            raise FileNotFoundError(f"{source} does not exist")
        path = _download(source, revision, f"{inner}/" if inner.parts else "", whole)
    elif revision is not None:
        raise ValueError(f"a revision is for a model on the Hub, and {source} is on this disk")
    if not (path / inner).exists():
        raise FileNotFoundError(f"{source} has no subfolder {subfolder}")
    return path / inner


def root_of(folder: Path, subfolder: str | None) -> Path:
    """The model's own folder, of which `locate` gave this subfolder."""
    return [folder, *folder.parents][len(PurePosixPath(subfolder or "").parts)]


def _download(name: str, revision: str | None, prefix: str, whole: bool) -> Path:
    hub, errors = require("huggingface_hub"), require("huggingface_hub.errors")
    prefix = glob.escape(prefix)
    wanted, unwanted = (["*"], OTHER_COPIES) if whole else (_FETCH, ["*/*"])
    allowed = [prefix + pattern for pattern in wanted] + [*NOTICES] * whole
    patterns = {"allow_patterns": allowed, "ignore_patterns": [prefix + each for each in unwanted]}
    try:
        return Path(hub.snapshot_download(name, revision=revision, **patterns))
    except Exception as error:  # the client's and its HTTP library's errors share no other base
        cause = str(error).strip().partition("\n")[0]
        reasons = error, error.__cause__  # the client may wrap what the server said
        if any(isinstance(each, errors.GatedRepoError) for each in reasons):
            raise _Gated(
                f"{name} is gated: accept its terms at https://huggingface.co/{name}, "
                "and log in with `hf auth login` or HF_TOKEN"
            ) from None
        if any(isinstance(each, errors.RevisionNotFoundError) for each in reasons):
            raise FileNotFoundError(f"{name} has no revision {revision}") from None
        if isinstance(error, errors.LocalEntryNotFoundError):
            why = "is not in the cache, and the Hugging Face Hub did not give it"
        elif isinstance(error, errors.RepositoryNotFoundError):
            why = "was not found on the Hugging Face Hub, or is private"
        else:
            why = "could not be downloaded from the Hugging Face Hub"
        raise FileNotFoundError(f"{name} is not a folder, and {why}: {cause}") from None


class _Gated(PermissionError, FileNotFoundError):  # callers catch the second for any failure
    pass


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
