"""Token sequences. A picture is a run of one negative number, as long as the tokens that it takes."""

import itertools
from array import array
from collections.abc import Iterable
from typing import TypeAlias, TypeVar

Tokens: TypeAlias = "array[int]"
_Sequence = TypeVar("_Sequence", "array[int]", str)
_SHORT_BLOCK = 16  # so few items are compared faster one by one than by halving


def pack(ids: Iterable[int] = ()) -> Tokens:
    return array("i", ids)


def common_prefix(a: _Sequence, b: _Sequence) -> int:
    """Returns the length of the common prefix of two token arrays or two strings.

    It compares whole blocks, since a Python loop per item is too slow.
    """
    limit = min(len(a), len(b))
    if a is b:
        return limit
    same, block = 0, _SHORT_BLOCK
    while limit - same > _SHORT_BLOCK:
        end = min(same + block, limit)
        if a[same:end] == b[same:end]:
            same, block = end, block * 2
        else:
            limit, block = end, (end - same) // 2
    while same < limit and a[same] == b[same]:
        same += 1
    return same


def has_picture(tokens: Tokens) -> bool:
    return min(tokens, default=0) < 0


def leading_text(tokens: Tokens) -> Tokens:
    """Returns a prompt's tokens before its first image, or all of them if it has no image."""
    return pack(itertools.takewhile(lambda token: token >= 0, tokens))


def before_picture(tokens: Tokens, end: int) -> int:
    """Returns the token position `end`, moved back if need be so that the prompt up to it does not end in an image.

    A prompt must end in text. The result is 0 if no text comes before `end`.
    """
    while end > 0 and tokens[end - 1] < 0:
        end -= 1
    return end


def after_picture(tokens: Tokens, end: int) -> int:
    while end < len(tokens) and tokens[end - 1] < 0:
        end += 1
    return end


def occurrences(needle: Tokens, haystack: Tokens) -> int:
    return haystack.tobytes().count(needle.tobytes())
