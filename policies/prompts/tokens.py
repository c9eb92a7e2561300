"""Token sequences. A picture is a run of one negative number, as long as the tokens that it takes."""

import itertools
from array import array
from collections.abc import Iterable
from typing import TypeAlias, TypeVar

Tokens: TypeAlias = "array[int]"
_Sequence = TypeVar("_Sequence", "array[int]", str)


def pack(ids: Iterable[int] = ()) -> Tokens:
    return array("i", ids)


def common_prefix(a: _Sequence, b: _Sequence) -> int:
    """Returns the length of the common prefix. Compares whole blocks, since a Python loop per item is too slow."""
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


def has_picture(tokens: Tokens) -> bool:
    return min(tokens, default=0) < 0


def leading_text(tokens: Tokens) -> Tokens:
    """Returns the tokens before the first picture."""
    return pack(itertools.takewhile(lambda token: token >= 0, tokens))


def before_picture(tokens: Tokens, end: int) -> int:
    """Returns the last position up to `end` that follows a text token, or 0, since a prompt must end in text."""
    while end > 0 and tokens[end - 1] < 0:
        end -= 1
    return end


def after_picture(tokens: Tokens, end: int) -> int:
    while end < len(tokens) and tokens[end - 1] < 0:
        end += 1
    return end


def occurrences(needle: Tokens, haystack: Tokens) -> int:
    return haystack.tobytes().count(needle.tobytes())
