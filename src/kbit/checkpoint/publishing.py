"""Write a folder that is another one with some weights quantized, and nothing else changed."""

import contextlib
import shutil
import warnings
from collections.abc import Container, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from kbit._extras import require
from kbit.checkpoint import atomic, compressed_tensors, files, hub
from kbit.checkpoint.description import describe
from kbit.checkpoint.files import CONFIG
from kbit.checkpoint.foreign import GPTQ_SETTINGS
from kbit.checkpoint.reader import SOURCE_DTYPE
from kbit.checkpoint.writer import check_layout
from kbit.layouts.header import dtype_name

# They describe the source's weights, and would be wrong about any others.
_DESCRIPTIONS = GPTQ_SETTINGS, "quantization_config.json", "quant_config.json", "recipe.yaml"
_BYTES_PER_NAME = 200  # in the header of a file


@contextlib.contextmanager
def publishing(
    model: Any, source: Path, root: Path, target: Path, layout: str | None = None
) -> Iterator[Path]:
    """Yield a staged copy of `source` that has `model`'s packed weights. It then becomes `target`.

    `root` is the repository that `source` is a subfolder of, or `source` itself.
    """
    check_layout(layout)
    config, dtype = files.read_json(source / CONFIG), dtype_name(model.dtype)
    entries = require("kbit.checkpoint.renaming").like_source(model, files.read_tensors(source))
    description: dict[str, Any] | None
    if layout:
        entries, description = compressed_tensors.convert(model, entries)
        # The scales are exact in this dtype, and readers take theirs from here.
        config |= dict.fromkeys({"dtype", "torch_dtype"} & config.keys() or ["dtype"], dtype)
    else:
        description = describe(model, model.state_dict())
    description = description and description | {SOURCE_DTYPE: dtype}
    with atomic.replacing_folder(target, outdated=None) as folder:
        files.write_json(config | {"quantization_config": description}, folder / CONFIG)
        files.write_shards(entries, folder)
        carry_files(source, root, folder)
        yield folder


def spare_bytes(model: Any, source: Path, packed: Container[str]) -> int:
    """What `publishing` will write beyond the model's tensors, once the `packed` layers are so."""
    renaming = require("kbit.checkpoint.renaming")
    spare = renaming.spare_tensors(model, files.read_tensors(source), packed)
    return sum(tensor.nbytes + _BYTES_PER_NAME for tensor in spare)


def carry_files(source: Path, root: Path, folder: Path) -> None:
    """Copy all that goes with a model's weights, unless `folder` has it already."""
    weights = {file.name for file in files.weight_files(source)[0]}
    found = {file.relative_to(source): file for file in _files_in(source)}
    notices = (file for pattern in hub.NOTICES for file in root.glob(pattern) if file.is_file())
    unlinked = []
    for name, file in ({Path(file.name): file for file in notices} | found).items():
        is_weights = str(name) in weights or files.WEIGHT_FILES.fullmatch(str(name))
        is_copy = any(fnmatchcase(name.as_posix(), pattern) for pattern in hub.OTHER_COPIES)
        if is_weights or is_copy or str(name) in _DESCRIPTIONS or (folder / name).exists():
            continue
        if not _is_within(file, root):  # a link must not have just any file published
            if not name.name.endswith("config.json"):
                unlinked.append(name)
                continue
            files.read_json(file)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / name)
    if unlinked and (tokenizer := hub.read_tokenizer(source)):
        tokenizer.save_pretrained(folder)
    for name in unlinked:
        if not (folder / name).exists():
            warnings.warn(f"{name} is a link to another folder, and is not copied", stacklevel=2)


def _files_in(folder: Path) -> Iterator[Path]:
    """Not those of hidden folders, nor of other models that lie within this one's."""
    for path in sorted(folder.iterdir()):
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink() and not path.name.startswith("."):
            config = path / CONFIG
            if not (config.is_file() and b'"architectures"' in config.read_bytes()):
                yield from _files_in(path)


def _is_within(file: Path, root: Path) -> bool:
    """In the Hub's cache, a snapshot consists of links into the cache."""
    root = root.resolve()
    is_snapshot = root.parent.name == "snapshots" and root.parent.parent.name.startswith("models--")
    return file.resolve().is_relative_to(root.parents[2] if is_snapshot else root)
