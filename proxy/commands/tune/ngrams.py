"""Replays llama-server's n-gram drafters over a text. What they accept depends on the text alone."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

SIMPLE, MOD = "ngram-simple", "ngram-mod"


@dataclass(frozen=True, slots=True)
class Ngrams:
    """A drafter that looks for the last `match` tokens earlier in the text, and proposes what followed them there."""

    kind: str
    match: int
    length: int
    shortest: int  # a shorter draft is not made


class Drafted(NamedTuple):
    """How the tokens of replies were made."""

    tokens: int = 0
    undrafted: int = 0  # made by steps without an n-gram draft
    drafts: int = 0
    in_accepted: int = 0  # the tokens of the drafts that were accepted whole
    in_rejected: int = 0  # the tokens of the other drafts, which on some models take a second pass


def total(counts: Iterable[Drafted]) -> Drafted:
    return Drafted(*map(sum, zip(*counts, strict=True)))


def replay(drafter: Ngrams, text: str, replies: Iterable[range]) -> Iterator[Drafted]:
    """Simulates n-gram speculation over a conversation, and yields each reply's counts of drafts and drafted tokens.

    The counts tell the drafts that were accepted whole from the others. `text` has one character for each token.
    """
    ends: dict[str, int] = {}  # where each n-gram last ended
    indexed = drafter.match
    for reply in replies:
        at, undrafted, drafts, accepted, rejected = reply.start + 1, 0, 0, 0, 0  # the prefill gives the first token
        while at < reply.stop:
            ends.update((text[end - drafter.match : end], end) for end in range(indexed, at - 1))
            indexed = max(indexed, at - 1)
            draft = _draft(drafter, text, at, ends)
            right = 0
            while right < len(draft) and at + right < reply.stop - 1 and draft[right] == text[at + right]:
                right += 1
            undrafted, drafts, at = undrafted + (not draft), drafts + bool(draft), at + right + 1
            if right == len(draft):
                accepted += len(draft)
            else:
                rejected += len(draft)
        yield Drafted(len(reply) - 1, undrafted, drafts, accepted, rejected)


def _draft(drafter: Ngrams, text: str, at: int, ends: dict[str, int]) -> str:
    """Returns the tokens that n-gram speculation would propose at position `at` of the text, or "" if too few.

    `ngram-simple` copies what followed the last match. `ngram-mod` looks each drafted token up by the ones before it.
    """
    last, draft = text[max(0, at - drafter.match) : at], ""
    while len(draft) < drafter.length and (end := ends.get((last + draft)[-drafter.match :])) is not None:
        if drafter.kind == SIMPLE:
            draft = text[end : min(end + drafter.length, at - 1)]
            break
        draft += text[end]
    return draft if len(draft) >= drafter.shortest else ""
