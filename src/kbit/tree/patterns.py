"""Name modules by patterns."""

from fnmatch import fnmatchcase


def matches(name: str, pattern: str, anchored: bool = False) -> bool:
    """Whether `pattern` matches a run of the name's dotted components; if `anchored`, the first."""
    return fnmatchcase(f"..{name}.", f"{'.' if anchored else '*'}.{pattern}.*")


def names_itself(name: str, pattern: str) -> bool:
    """Whether `pattern` matches the end of the name, and not just a module around it."""
    return fnmatchcase(f".{name}", f"*.{pattern}")
