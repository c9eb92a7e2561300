"""What a slot, or an entry of the server's RAM cache, is believed to hold."""

from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto

from policies.cache.costs import MIN_GAIN_TOKENS
from policies.conversations.registry import Conversation
from policies.prompts.fingerprint import CutPoints, Fingerprint
from policies.prompts.tokens import Tokens, pack
from policies.records import Snapshot


class Ending(Enum):
    EXACT = auto()  # the slot holds `tokens` and nothing more
    CUT_SHORT = auto()  # a prefill of `tokens` was cancelled somewhere
    REPLY = auto()  # the slot holds `tokens` and then more tokens, which the proxy has not seen


class Depth(IntEnum):
    """How thoroughly a slot is saved."""

    NONE = 0
    TAIL = 1  # saved for its next turn; the slot is still usable in place afterwards
    FULLY = 2  # saved also for dropped thoughts and an edited message, which rewinds the slot


@dataclass(frozen=True, slots=True)
class Scope:
    owner: str = ""
    lora: str = ""


def scope_of(snapshot: Snapshot) -> Scope:
    return Scope(*snapshot.scope.split("/", 2)[1:])


@dataclass(slots=True, eq=False)
class Prompt:
    """A request's prompt. It always has a fingerprint, and gets tokens and cut points only where they are needed."""

    fingerprint: Fingerprint
    source: object  # what `Render` needs; None if the prompt cannot be rendered
    tokens: "Tokens | None" = None
    cut_points: CutPoints | None = None
    # The reply comes back token for token in the next prompt. Until that prompt has come, this is the last turn's
    # value.
    reply_returns: bool = True

    @property
    def user_starts(self) -> tuple[int, ...]:
        """Returns the token positions at which the prompt's first and last user message start, as far as known."""
        cuts = self.cut_points
        return tuple(sorted({min(cuts.preamble, cuts.last_user), cuts.last_user})) if cuts else ()

    def lacks(self, *, cut_points: bool) -> bool:
        return self.source is not None and (self.cut_points if cut_points else self.tokens) is None


@dataclass(slots=True, eq=False)
class SlotCache:
    is_known: bool = True  # False for a state that the proxy did not put there
    conversation: Conversation | None = None  # set only on that conversation's latest state
    scope: Scope | None = None
    prompt: Prompt | None = None
    tokens: Tokens = field(default_factory=pack)
    ending: Ending = Ending.EXACT
    held_tokens: int = 0
    reply_tokens: int = 0  # how many of the held tokens, at their end, are a reply
    checkpoints: tuple[int, ...] = ()
    save_tried: Depth = Depth.NONE  # the deepest save that was tried; only the catalog knows what was saved
    may_be_continued: bool = False  # its reply did not end by itself
    restored_tokens: int = 0  # how many of its first tokens came from a file, so that a draft model has not seen them
    window_floor: int = 0  # it came from a file that lacks what a rollback below this position would need
    is_sound: bool = False  # its last logits are known to be finite
    is_approximate: bool = False  # `--cache-reuse` shifted it, so no other conversation may start from it
    was_crowded: bool = False  # another slot has held tokens in the pool beside it
    had_company: bool = False  # it was computed beside another request
    idle_during_launch: bool = False  # a server that clears idle slots would have cleared it

    @property
    def is_empty(self) -> bool:
        return self.is_known and self.held_tokens == 0

    @property
    def is_restored(self) -> bool:
        return self.restored_tokens > MIN_GAIN_TOKENS

    @property
    def is_live(self) -> bool:
        return self.conversation is not None and not self.conversation.is_finished

    @property
    def known_tokens(self) -> Tokens:
        """Returns the tokens that this cached state, in a slot or in the server's RAM cache, is known to start with.

        They can be an earlier turn's prompt, since the proxy does not tokenize a request whose slot already holds the
        conversation's previous turn.
        """
        if self.ending is Ending.REPLY and self.prompt is not None and self.prompt.tokens is not None:
            return self.prompt.tokens
        return self.tokens

    def is_of(self, fingerprint: Fingerprint | None) -> bool:
        """True if this cached state was left by the request with this fingerprint (hashes of its messages and tools).

        That stays true after the proxy has prefilled the prompt that it expects to follow that request.
        """
        return self.prompt is not None and self.prompt.fingerprint == fingerprint

    def checkpoint_before(self, position: int) -> int:
        return max((checkpoint for checkpoint in self.checkpoints if checkpoint < position), default=0)


@dataclass(slots=True, eq=False, kw_only=True)
class Seat:
    """The facts about a slot that the server chooses a slot by: what it holds, and when it was last used."""

    cache: SlotCache = field(default_factory=SlotCache)
    used_at: float = 0.0
