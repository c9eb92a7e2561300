"""Token sequences."""

from array import array
from collections.abc import Iterable
from typing import TypeAlias, TypeVar

Tokens: TypeAlias = "array[int]"
_Sequence = TypeVar("_Sequence", "array[int]", str)


def pack(ids: Iterable[int] = ()) -> Tokens:
    return array("i", ids)


def common_prefix(a: _Sequence, b: _Sequence) -> int:
    """The length of what both start with. Compares whole blocks, since a Python loop per item is too slow."""
    limit = min(len(a), len(b))
    if a is b:
        return limit
    same, block = 0, 32
    while same < limit:
        end = min(same + block, limit)
        if a[same:end] == b[same:end]:
            same, block = end, block * 2
        elif end - same == 1:
            break
        else:
            limit, block = end, (end - same) // 2
    return same


def occurrences(needle: Tokens, haystack: Tokens) -> int:
    return haystack.tobytes().count(needle.tobytes())
