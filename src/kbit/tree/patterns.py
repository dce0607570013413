"""Name modules by patterns."""

from fnmatch import fnmatchcase


def matches(name: str, pattern: str, anchored: bool = False) -> bool:
    """Whether `pattern` matches a run of the name's dotted components; if `anchored`, the first."""
    return fnmatchcase(f"..{name}.", f"{'.' if anchored else '*'}.{pattern}.*")
