"""Names for a pytree's leaves, as variables of a dataset and as folders of a store."""

import re
import unicodedata
from collections.abc import Callable, Iterable

from .leaves import LeafType
from .structure import Path, Structure, paths

MEMBER = "member"
FAILED = "member_failed"
RAN = "member_ran"
# Separators, what Windows forbids, and the starts and ends that file systems or Zarr
# treat specially: ".", "..", hidden files and the reserved "__".
_UNSAFE = re.compile(r'[\x00-\x1f\x7f\ud800-\udfff%/\\:*?"<>|]|^[. ]|^_(?=_)|[. ]$')
_LONGEST = 200
_DIMENSION = re.compile(r"_dim_\d+$")


def label(path: Path) -> str:
    """`("fit", "rate")` is `fit.rate`. Outputs with no name of their own get one."""
    parts = [str(key) for key in path]
    if not path or not isinstance(path[0], str):
        parts.insert(0, "output")
    return ".".join(parts) or "output"


def dimensions(name: str, leaf: LeafType) -> list[str]:
    """The names of a variable's axes, in the style of ArviZ."""
    return [MEMBER, *(f"{name}_dim_{i}" for i in range(len(leaf.data_shape)))]


def variables(tree: Structure) -> list[str]:
    """A distinct name for each leaf."""
    return apart_from(map(label, paths(tree)))


def apart_from(names: Iterable[str], *dimensions: str) -> list[str]:
    """Variables' names, changed where a dataset has a dimension of that name."""
    return _distinct(names, (MEMBER, *dimensions), str)


def folders(names: Iterable[str], reserved: Iterable[str], fold: bool) -> list[str]:
    """Distinct, harmless file names. With `fold`, "A" and "a" count as the same."""
    return _distinct(map(_escape, names), reserved, _folded if fold else str)


def _escape(name: str) -> str:
    def percent(match: re.Match[str]) -> str:
        return "".join(f"%{b:02X}" for b in match[0].encode(errors="surrogatepass"))

    start = name.encode(errors="surrogatepass")[:_LONGEST]
    if len(start) == _LONGEST:
        name = start.decode(errors="ignore")
    escaped = _UNSAFE.sub(percent, name)
    return escaped if len(escaped.encode()) <= _LONGEST else _escape(name[:-1])


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _distinct(
    names: Iterable[str], reserved: Iterable[str], same: Callable[[str], str]
) -> list[str]:
    names = list(names)
    wanted = set(names)
    taken = {same(name) for name in (FAILED, *reserved)}
    chosen = []
    for name in names:
        # A variable may not be named like an axis of another.
        is_axis = _DIMENSION.search(name) and _DIMENSION.sub("", name) in wanted
        copy = 2 if is_axis else 1
        while same(candidate := name if copy == 1 else f"{name}~{copy}") in taken:
            copy += 1
        taken.add(same(candidate))
        chosen.append(candidate)
    return chosen
