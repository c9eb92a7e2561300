"""What a slot is believed to hold."""

from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto

from policies.conversations.registry import Conversation
from policies.prompts.fingerprint import CutPoints, Fingerprint
from policies.prompts.tokens import Tokens, pack

MAX_CHECKPOINTS, CHECKPOINTS_A_CALL = 32, 3  # that a slot keeps, and the most that one call adds
_TRUSTED_CHECKPOINTS = MAX_CHECKPOINTS // CHECKPOINTS_A_CALL


class Ending(Enum):
    EXACT = auto()  # the slot holds `tokens` and nothing more
    CUT_SHORT = auto()  # a prefill of `tokens` was cancelled somewhere
    REPLY = auto()  # `tokens` is followed by more, which the proxy has not seen


class Persisted(IntEnum):
    NO = 0
    TAIL = 1  # saved for its next turn, and still usable in place
    FULLY = 2  # also for dropped thoughts and an edited message, which rewinds the slot


@dataclass(frozen=True, slots=True)
class Scope:
    owner: str = ""
    lora: str = ""


@dataclass(slots=True, eq=False)
class Prompt:
    """Every request has a fingerprint. Tokens and cut points are rendered only where they are needed."""

    fingerprint: Fingerprint
    source: object  # None if it cannot be rendered
    tokens: "Tokens | None" = None
    cut_points: CutPoints | None = None

    def lacks(self, *, cut_points: bool) -> bool:
        return self.source is not None and (self.cut_points if cut_points else self.tokens) is None


@dataclass(slots=True, eq=False)
class SlotCache:
    is_known: bool = True  # False for what the proxy did not put there
    conversation: Conversation | None = None
    scope: Scope | None = None
    prompt: Prompt | None = None
    tokens: Tokens = field(default_factory=pack)
    ending: Ending = Ending.EXACT
    held_tokens: int = 0
    checkpoints: list[int] = field(default_factory=list)
    call_starts: tuple[int, ...] = ()  # of those that have built it, each of which may have left checkpoints
    has_unlisted_checkpoints: bool = False  # unless the server has dropped them
    persisted: Persisted = Persisted.NO
    window_floor: int = 0  # restored from a file that lacks what a rollback below this would need
    is_sound: bool = False  # its last logits are known to be finite
    is_approximate: bool = False  # `--cache-reuse` shifted it, so no other conversation may start from it
    may_be_gone: bool = False  # from the RAM cache, where it is expected to be found
    restored_tokens: int = 0  # that came from a file, and so have no checkpoint among them
    was_crowded: bool = False  # another slot has held tokens in the pool beside it
    had_company: bool = False  # it was computed beside another request
    idle_during_launch: bool = False  # a server that clears idle slots would have cleared it

    @property
    def is_empty(self) -> bool:
        return self.is_known and self.held_tokens == 0

    @property
    def is_live(self) -> bool:
        return self.conversation is not None and not self.conversation.is_finished

    @property
    def known_tokens(self) -> Tokens:
        """A warm turn is not rendered, so this can be the prompt of an earlier turn."""
        if self.ending is Ending.REPLY and self.prompt is not None and self.prompt.tokens is not None:
            return self.prompt.tokens
        return self.tokens

    def checkpoint_before(self, position: int) -> int:
        return max((checkpoint for checkpoint in self.checkpoints if checkpoint < position), default=0)

    def advance(self, tokens: Tokens, ending: Ending, held: int, reused: int, new_checkpoints: list[int]) -> None:
        """The slot went back to `reused` tokens, and from there on to `held`."""
        kept = [checkpoint for checkpoint in self.checkpoints if checkpoint <= reused]
        known = sorted({*kept, *(c for c in new_checkpoints if c >= reused)})
        self.checkpoints = known[-_TRUSTED_CHECKPOINTS:]
        self.has_unlisted_checkpoints = reused > 0 and (self.has_unlisted_checkpoints or known != self.checkpoints)
        self.tokens, self.ending, self.held_tokens = tokens, ending, held
        self.call_starts = (*(start for start in self.call_starts if start < reused), reused)[-MAX_CHECKPOINTS:]
        self.is_known = True
        self.is_sound = self.idle_during_launch = self.may_be_gone = False
