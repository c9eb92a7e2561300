"""Spots replies that repeat one token, as non-finite logits make them do. Only a logit check can confirm the cause."""

from enum import Enum, auto
from string import ascii_uppercase, punctuation

LEADING_RUN = 64
LATER_RUN = 200
REPLAYED_TOKENS = 32  # so many tokens around a run's start are replayed, to check a stream that goes on
_SHORT_RUN = 4
_LONGEST_TOKEN_CHARS = 32


class Hold(Enum):
    """Whether to hold a token back from the client."""

    NO = auto()
    FOR_NOW = auto()
    FOR_CHECK = auto()


class RunWatch:
    """Watches a stream, token by token, for runs of one repeated token."""

    def __init__(self, *, holds_start: bool) -> None:
        self._holds_start = holds_start
        self.is_exposed = False  # NaN from another request can begin anywhere in this reply
        self._piece = ""
        self.length = 0
        self.pieces = 0
        self._is_cleared = False

    @property
    def run(self) -> int:
        """Returns the index in the stream at which the latest token began to repeat; it identifies that repetition."""
        return self.pieces - self.length

    @property
    def is_leading(self) -> bool:
        return self.length == self.pieces

    @property
    def ends_suspiciously(self) -> bool:
        return not self._is_cleared and self.length >= (_SHORT_RUN if self.is_leading else LEADING_RUN // 4)

    @property
    def is_varied(self) -> bool:
        return self.length == 1 and (self.pieces > 1 or len(self._piece) > 1)

    def see(self, piece: str) -> Hold:
        self.pieces += 1
        if piece == self._piece:
            self.length += 1
        else:
            self._piece, self.length, self._is_cleared = piece, 1, False
        if self._is_cleared:
            return Hold.NO
        # Sampling from NaN picks one of the first ids, which are single characters. Holding such a first token
        # until the second keeps a retry possible.
        if self._holds_start and self.is_leading and len(piece) == 1:
            return Hold.FOR_CHECK if self.length >= LEADING_RUN else Hold.FOR_NOW
        if self.length >= LATER_RUN:
            return Hold.FOR_CHECK
        return Hold.FOR_NOW if self.is_exposed and self.length > 1 else Hold.NO

    def clear(self) -> None:
        """Marks a stream's present repetition of one token as legitimate, so that its tokens are no longer held back.

        Call it once a check has found that the logits are not NaN.
        """
        self._is_cleared = True


def ends_in_run(text: str) -> bool:
    """True if a whole reply's text ends in many repeats of one short string, which could be a single repeated token.

    This is for a reply that was not streamed, whose tokens the proxy has not seen.
    """
    for width in range(1, _LONGEST_TOKEN_CHARS + 1):
        unit = text[-width:]
        is_all_run = len(text) >= width * _SHORT_RUN and text == unit * (len(text) // width)
        if unit and (is_all_run or text.endswith(unit * (LEADING_RUN // 4))):
            return True
    return False


def may_end_in_nan(text: str) -> bool:
    """True if a reply ends in punctuation or a doubled capital letter, as it may when NaN logits have just begun.

    This matters for a reply that was cut off at its token limit, before a long repetition could show.
    """
    return bool(text) and (text[-1] in punctuation or (text[-2:] == text[-1] * 2 and text[-1] in ascii_uppercase))
