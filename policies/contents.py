"""What a slot is believed to hold."""

from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Self

import msgspec

from policies.conversations import Conversation
from policies.prompts import Json, Prompt
from policies.snapshots import Snapshot
from policies.tokens import Tokens, common_prefix, pack
from policies.traits import Rewind

_TRUSTED_CHECKPOINTS = 10  # a slot keeps 32, and a request adds up to three


class Ending(Enum):
    EXACT = auto()  # the slot holds `tokens` and nothing more
    CUT_SHORT = auto()  # a prefill of `tokens` was cancelled somewhere
    REPLY = auto()  # `tokens` is followed by more, which the proxy has not seen


class Parked(IntEnum):
    NO = 0
    TAIL = 1  # saved for its next turn, and still usable in place
    FULLY = 2  # also for dropped thoughts and an edited message, which rewinds the slot


@dataclass(frozen=True, slots=True)
class Scope:
    owner: str = ""
    lora: str = ""

    def within(self, namespace: str | None) -> str:
        return f"{namespace}/{self.owner}/{self.lora}"

    @classmethod
    def of(cls, snapshot: Snapshot) -> Self:
        return cls(*snapshot.scope.split("/", 2)[1:])

    @property
    def options(self) -> Json:
        """The request fields that a call in this scope needs."""
        return {"lora": msgspec.json.decode(self.lora)} if self.lora else {}


@dataclass(slots=True, eq=False)
class Content:
    is_known: bool = True  # False for what the proxy did not put there
    conversation: Conversation | None = None
    scope: Scope | None = None
    prompt: Prompt | None = None
    tokens: Tokens = field(default_factory=pack)
    ending: Ending = Ending.EXACT
    held_tokens: int = 0
    checkpoints: list[int] = field(default_factory=list)
    parked: Parked = Parked.NO
    is_sound: bool = False  # its last logits are known to be finite
    window_floor: int = 0  # restored from a file that lacks what a rollback below this would need
    is_approximate: bool = False  # `--cache-reuse` shifted it, so no other conversation may start from it
    was_restored: bool = False
    was_crowded: bool = False  # another slot has held tokens in the pool beside it
    had_company: bool = False  # it was computed beside another request
    idle_during_launch: bool = False  # a server that clears idle slots would have cleared it

    @property
    def is_empty(self) -> bool:
        return self.is_known and self.held_tokens == 0

    @property
    def known_tokens(self) -> Tokens:
        """A warm turn is not rendered, so this can be the prompt of an earlier turn."""
        if self.ending is Ending.REPLY and self.prompt is not None and self.prompt.tokens is not None:
            return self.prompt.tokens
        return self.tokens

    def reusable(self, tokens: Tokens, rewind: Rewind | None) -> int:
        shared = common_prefix(self.known_tokens, tokens)
        if rewind in (Rewind.ANYWHERE, None) or (shared == len(self.tokens) and self.ending is not Ending.REPLY):
            return shared
        return self.checkpoint_before(shared + 1)

    def checkpoint_before(self, position: int) -> int:
        return max((checkpoint for checkpoint in self.checkpoints if checkpoint < position), default=0)

    def advance(self, tokens: Tokens, ending: Ending, held: int, reused: int, new_checkpoints: list[int]) -> None:
        """The slot went back to `reused` tokens, and from there on to `held`."""
        kept = [checkpoint for checkpoint in self.checkpoints if checkpoint <= reused]
        self.checkpoints = sorted({*kept, *(c for c in new_checkpoints if c >= reused)})[-_TRUSTED_CHECKPOINTS:]
        self.tokens, self.ending, self.held_tokens = tokens, ending, held
        self.is_known = True
        self.is_sound = self.idle_during_launch = False

    def observe_reuse(self, reused: int) -> None:
        """Only for a count that the server reported: a guess must never lift a restriction."""
        if not reused:
            self.is_approximate = self.was_restored = False
            self.window_floor = 0
