"""Choose one model among the GGUF files of a folder or a repository."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath

from kbit.checkpoint.gguf.container import PART, SUFFIX

_NOT_A_MODEL = re.compile(r".*mmproj.*|(.*[-_.])?imatrix")  # an image encoder, and statistics


def choose(names: Iterable[str], choice: str | None, source: str) -> list[str]:
    """The files of the one model that `choice` names, in order; or none, if there are no models.

    `choice` is a type such as `Q4_K_M`, or a file's name. Case does not count.
    """
    models = defaultdict(list)
    for name in sorted(names):
        stem = _stem(name)
        if name.endswith(SUFFIX) and not _NOT_A_MODEL.fullmatch(PurePosixPath(stem).name.lower()):
            models[stem].append(name)
    found = [*models] if choice is None else _matching([*models], _stem(choice))
    if len(found) == 1:
        return models[found[0]]
    listed = ", ".join(models[stem][0] for stem in found or models)
    if found:
        several = f"{source} has several GGUF files" + (f" for {choice}" if choice else "")
        example = _shortest_choice(found[0], [*models])
        raise ValueError(f"{several}; choose one, as in {source}:{example}, from {listed}")
    if choice is not None:
        others = f"; it has {listed}" if models else ""
        raise FileNotFoundError(f"{source} has no GGUF file for {choice}{others}")
    return []


def _stem(name: str) -> str:
    return PART.sub("", name).removesuffix(SUFFIX)


def _matching(stems: list[str], choice: str) -> list[str]:
    """The closest matches. `Q6_K` is not `Q6_K_L`, and `F16` is not `BF16`."""
    wanted = re.escape(choice)
    for pattern in wanted, rf".*[-_./]{wanted}", rf"(.*[-_./])?{wanted}[-./].*":
        if found := [stem for stem in stems if re.fullmatch(pattern, stem, re.IGNORECASE)]:
            return found
    return []


def _shortest_choice(stem: str, stems: list[str]) -> str:
    ending = re.split(r"[-./]", stem)[-1]
    return ending if _matching(stems, ending) == [stem] else stem + SUFFIX
