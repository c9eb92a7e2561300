"""A request as the scheduler sees it, and the claims on a slot that it leads to."""

from dataclasses import dataclass, field
from enum import StrEnum

from policies.contents import Parked, Scope
from policies.conversations import Change, ChangeKind, Conversation
from policies.prompts import CHARS_PER_TOKEN, Prompt
from policies.slots import Claim
from policies.tokens import Tokens

MANY_MESSAGES = 8  # from here on, a batch per user message is worth avoiding


class Reason(StrEnum):
    """Why a request got its slot."""

    WARM = "warm"
    EMPTY = "empty"
    SPARE = "spare"
    PREFIX = "prefix"
    EVICT = "evict"
    CLIENT = "client"
    SERVER = "server"


@dataclass(slots=True, eq=False)
class Turn:
    """Without a conversation and a prompt, it is any other request that takes slots."""

    conversation: Conversation | None = None
    prompt: Prompt | None = None
    change: Change = field(default_factory=lambda: Change(ChangeKind.NEW))
    scope: Scope = field(default_factory=Scope)
    client_slot: int | None = None
    can_be_pinned: bool = True
    width: int = 1  # slots that it takes; 0 if unknown
    max_tokens: int | None = None
    needs_whole_server: bool = False
    must_recompute: bool = False  # what the server caches for it may be corrupt
    is_unaided: bool = False  # a helper step failed, so it is only forwarded
    probe_tokens: int = 0  # set for a probe of the proxy's own, which needs a slot that it may overwrite
    runs_alone: bool = False  # in a shared pool: it has outgrown that twice, or has given NaN
    counted_tokens: int | None = None  # of a prompt that the proxy cannot render
    bound_tokens: int = 0  # its prompt has no more, going by its bytes
    refused_restores: int = 0
    overtaken: int = 0
    chores: int = 0
    waits_for: list["Chore"] = field(default_factory=list)

    @property
    def tokens(self) -> "Tokens | None":
        return self.prompt.tokens if self.prompt else None

    @property
    def exact_tokens(self) -> int | None:
        return len(self.tokens) if self.tokens is not None else self.probe_tokens or self.counted_tokens

    @property
    def size_tokens(self) -> int:
        """An estimate, unless the prompt has been counted."""
        if self.exact_tokens is not None or self.prompt is None:
            return self.exact_tokens or 0
        if self.conversation is not None and self.conversation.prompt_tokens and self.extends:
            return self.conversation.prompt_tokens + self.change.new_chars // CHARS_PER_TOKEN
        return self.prompt.outline.chars // CHARS_PER_TOKEN

    @property
    def is_probe(self) -> bool:
        return self.probe_tokens > 0

    @property
    def extends(self) -> bool:
        return self.change.kind is ChangeKind.EXTENDED


@dataclass(slots=True)
class Outcome:
    """What the server reported about a request that it answered."""

    prompt_tokens: int | None = None
    reused_tokens: int | None = None
    reply_tokens: int = 0
    prefill_seconds: float | None = None
    reply_seconds: float | None = None
    accepted_drafts: int | None = None
    called_tool: bool = False
    is_sound: bool = False


@dataclass(eq=False, kw_only=True)
class Lease(Claim):
    turn: Turn
    reason: Reason
    position: int = 0  # prompt tokens that its slot is believed to hold
    is_preparing: bool = True
    has_just_scrubbed: bool = False
    may_restore: bool = True
    may_save: bool = True
    may_probe: bool = True
    prefills: int = 0
    restored_tokens: int | None = None  # what the next call should reuse
    restore_was_whole: bool = False
    own_slot_id: int | None = None
    own_slot_was_oldest: bool = False
    outcome: Outcome | None = None  # set when the client's own request is sent
    has_first_token: bool = False
    was_forwarded: bool = False
    is_vouched_for: bool = False  # its request could reuse only state that is known to be right
    had_company: bool = False  # another request ran beside it
    doubtful_prompts: list[Prompt] = field(default_factory=list)  # of neighbours that never showed sound logits
    faults_before: int = 0
    has_varied_reply: bool = False  # as of its latest token
    has_sound_prompt: bool = False
    has_ended_itself: bool = False
    passed_logit_check: bool = False
    has_failed: bool = False  # the server gave up on its request, perhaps halfway
    is_over: bool = False

    @property
    def has_computed(self) -> bool:
        return self.was_forwarded or self.prefills > 0

    @property
    def seems_sound(self) -> bool:
        return self.has_varied_reply or self.passed_logit_check


@dataclass(eq=False, kw_only=True)
class Chore(Claim):
    """Work on an idle slot that no client waits for directly."""

    park: Parked = Parked.NO
    erase: bool = False
    measure: bool = False  # find out whether the server has purged it
    recover: bool = False  # clean up after non-finite logits
    is_over: bool = False
