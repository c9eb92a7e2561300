"""The work that a command is judged on: the sizes of requests, and text for what depends on the words."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from proxy.commands.tune import ngrams
from proxy.commands.tune.ngrams import Drafted, Ngrams


class Request(NamedTuple):
    depth: int  # the tokens that were reused
    new_tokens: int
    reply_tokens: int


@dataclass(frozen=True, eq=False)
class Conversation:
    tokens: Sequence[int]
    replies: Sequence[range]  # where the model spoke
    _replays: dict[Ngrams, list[Drafted]] = field(default_factory=dict)

    def drafted(self, drafter: Ngrams) -> list[Drafted]:
        if drafter not in self._replays:
            self._replays[drafter] = list(ngrams.replay(drafter, "".join(map(chr, self.tokens)), self.replies))
        return self._replays[drafter]


@dataclass(frozen=True, eq=False)
class Work:
    requests: Sequence[Request]
    replies: Sequence[tuple[Conversation, int]]  # each with its number in its conversation
    source: str  # in words, for the report
    enders: frozenset[int]  # the tokens with which the model ends a reply
    text_share: float = 1.0  # of the tokens of replies; the rest are thoughts that the text no longer holds

    def half(self, which: int) -> "Work":
        return replace(self, requests=self.requests[which::2], replies=self.replies[which::2])

    def without_text(self, part: int, parts: int) -> "Work":
        """Returns a copy of the workload that lacks one of `parts` equal shares of its replies, the share `part`."""
        return replace(self, replies=[each for index, each in enumerate(self.replies) if index % parts != part])

    @cached_property
    def prefill_sizes(self) -> Counter[int]:
        return Counter(each.new_tokens for each in self.requests)

    @cached_property
    def prefill_cells(self) -> float:
        """The attention cost of a workload: the number of earlier tokens, summed over every prefilled token."""
        return sum(each.new_tokens * (each.depth + each.new_tokens / 2) for each in self.requests)

    @cached_property
    def reply_tokens(self) -> int:
        return sum(each.reply_tokens for each in self.requests)

    @cached_property
    def reply_depth(self) -> float:
        """The mean number of tokens in the context before a generated token, over all replies of the workload."""
        cells = sum(r.reply_tokens * (r.depth + r.new_tokens + r.reply_tokens / 2) for r in self.requests)
        return cells / max(1, self.reply_tokens)

    def drafted(self, drafter: Ngrams) -> Drafted:
        """Simulates n-gram speculation over a workload's replies, and returns the counts of drafts and drafted tokens.

        The model's thoughts that are missing from the saved text count as tokens that cannot be drafted.
        """
        counts = ngrams.total(conversation.drafted(drafter)[number] for conversation, number in self.replies)
        missing = round(counts.tokens * (1 / self.text_share - 1))
        return counts._replace(tokens=counts.tokens + missing, undrafted=counts.undrafted + missing)


class Prompts:
    """Hands out conversation text for the prompts of timed runs.

    Each piece leads up to a different reply, since n-gram speculation remembers the text that it has seen.
    """

    def __init__(self, work: Work) -> None:
        self._replies: Iterator[tuple[Conversation, int]] = itertools.cycle(work.replies)
        self._enders = work.enders

    def passage(self, count: int) -> list[int]:
        """Returns `count` tokens of the workload's text that a grammar can force the model to generate.

        Tokens that end a reply are left out, since a grammar allows none of them.
        """
        tokens: list[int] = []
        while len(tokens) < count:
            tokens += (token for token in self.take(count) if token not in self._enders)
        return tokens[:count]

    def take(self, count: int) -> list[int]:
        """Returns the next `count` tokens of conversation text for a test prompt, ending where a reply starts."""
        tokens: list[int] = []
        while len(tokens) < count:
            conversation, number = next(self._replies)
            end = conversation.replies[number].start
            tokens[:0] = conversation.tokens[max(0, end - count + len(tokens)) : end]
        return tokens
