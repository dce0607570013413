"""Find a checkpoint on disk or on the Hugging Face Hub, and read what transformers keeps in it."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

from kbit._extras import require
from kbit.checkpoint import gguf
from kbit.checkpoint.files import check_in_folder, read_json
from kbit.checkpoint.gguf.choice import choose
from kbit.layouts.untrusted import CheckpointError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_WITH_CHOICE = re.compile(r"(.+):(\w[\w./-]*)")
_SETTINGS = ["*.json", "*.txt", "*.model", "*.jinja"]
_WEIGHTS = [
    "model*.safetensors",
    "adapter_model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model-*.safetensors",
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
    tokenizer_only: bool = False,
) -> Path:
    """The local path of a file, a folder or a model on the Hub, which is downloaded.

    That is what it takes to run the model; or if `whole`, all that `carry_files` would copy.
    Where a model is there only as GGUF, or is chosen as in `name:Q4_K_M`, it is that file.
    """
    inner = PurePath(subfolder or "")
    if inner.anchor or ".." in inner.parts:
        raise ValueError(f"a subfolder lies within the model's folder, and {subfolder} does not")
    path, choice = Path(source).expanduser(), None
    if isinstance(source, str) and not path.exists() and (match := _WITH_CHOICE.fullmatch(source)):
        source, choice, path = match[1], match[2], Path(match[1]).expanduser()
    is_remote, prefix = not path.exists(), f"{inner.as_posix()}/" if inner.parts else ""
    if is_remote:
        looks_local = path.parent.exists() if path.parent != Path() else path.suffix == ".gguf"
        if not isinstance(source, str) or not _HUB_NAME.fullmatch(source) or looks_local:
            raise FileNotFoundError(f"{source} does not exist")
        if choice is None:
            wanted = ["*"] if whole else _SETTINGS + _WEIGHTS * (not tokenizer_only)
            path = _download(source, revision, prefix, wanted, whole)
    elif revision is not None:
        raise ValueError(f"a revision is for a model on the Hub, and {source} is on this disk")
    if choice or not (_has_tokenizer if tokenizer_only else _has_weights)(path / inner):
        if not is_remote:
            chosen = choose(_gguf_in(path / inner), choice, str(source))
        elif chosen := _choose_on_hub(str(source), revision, prefix, choice):
            path = _download(str(source), revision, prefix, [*map(glob.escape, chosen)], False)
        if chosen:
            return path / inner / chosen[0]
    if not (path / inner).exists():
        raise FileNotFoundError(f"{source} has no subfolder {subfolder}")
    return path / inner


def _has_weights(folder: Path) -> bool:
    return any(folder.glob("*.safetensors"))


def _has_tokenizer(folder: Path) -> bool:
    return any([*folder.glob("tokenizer*"), *folder.glob("vocab.*"), *folder.glob("*.model")])


def _gguf_in(folder: Path) -> list[str]:
    """The parts of a large model are often in a folder of their own."""
    files = [*folder.glob("*.gguf"), *folder.glob("*/*.gguf")]
    return [file.relative_to(folder).as_posix() for file in files if file.is_file()]


def _choose_on_hub(name: str, revision: str | None, prefix: str, choice: str | None) -> list[str]:
    """Among the files below `prefix`; or if the Hub does not list them, among the cached ones."""
    hub = require("huggingface_hub")
    try:
        with _explained(name, revision):
            listed = hub.list_repo_files(name, revision=revision)
    except FileNotFoundError:
        with contextlib.suppress(OSError):
            options = {"allow_patterns": [], "local_files_only": True}
            cached = Path(hub.snapshot_download(name, revision=revision, **options), prefix)
            return choose(_gguf_in(cached), choice, name)
        if choice:
            raise
        return []
    names = [each.removeprefix(prefix) for each in listed if each.startswith(prefix)]
    return choose(names, choice, name)


def root_of(folder: Path, subfolder: str | None) -> Path:
    """The model's own folder, of which `locate` gave this subfolder."""
    return [folder, *folder.parents][len(PurePath(subfolder or "").parts)]


def _download(name: str, revision: str | None, prefix: str, wanted: list[str], whole: bool) -> Path:
    hub, prefix = require("huggingface_hub"), glob.escape(prefix)
    # A pattern's star also matches the files of subfolders.
    unwanted = OTHER_COPIES if whole else ["*/*"] * all("/" not in each for each in wanted)
    allowed = [prefix + pattern for pattern in wanted] + [*NOTICES] * whole
    patterns = {"allow_patterns": allowed, "ignore_patterns": [prefix + each for each in unwanted]}
    with _explained(name, revision):
        return Path(hub.snapshot_download(name, revision=revision, **patterns))


@contextlib.contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    errors = require("huggingface_hub.errors")
    try:
        yield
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
    """The tokenizer of a folder or a GGUF file, or None if it has none."""
    if gguf.is_gguf(folder):
        return gguf.read_tokenizer(gguf.open_gguf(folder))
    if not _has_tokenizer(folder):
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
