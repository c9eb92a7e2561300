"""The one kind of work: a job has a goal, a phase, and attempts, each with a claim on a slot and a log of steps."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from policies.cache.baseline import Turn
from policies.cache.costs import Costs
from policies.cache.slot_cache import Depth, Prompt, Scope, SlotCache
from policies.calls import Answered, Checked, Failed, Failure
from policies.conversations.misses import Before
from policies.conversations.registry import Change, ChangeKind, Conversation
from policies.events import Request
from policies.prompts.fingerprint import CHARS_PER_TOKEN, CutPoints, Fingerprint
from policies.prompts.tokens import Tokens, common_prefix
from policies.state.forecasts import Forecast
from policies.state.slots import Claim, Slot
from policies.state.steps import Entry, Purpose, Step
from policies.views import Activity, Loss, Move, Party, Reason, Role, Span, Verdict

_TITLE_TOKENS, _MAX_DISPLACEMENTS = 32, 8
_MINOR_CHARS = 16_000  # a side request with more new text is a compaction, which its person waits for


class Goal(Enum):
    SERVE = auto()
    PERSIST = auto()  # save an idle slot, or erase it, or both
    WARM = auto()  # work ahead
    CALIBRATE = auto()
    CHECK = auto()  # replay a running stream that looks like NaN
    RECOVER = auto()  # clean the cache after NaN


class Phase(Enum):
    ROUTING = auto()
    RENDERING = auto()
    QUEUED = auto()
    PREPARING = auto()  # it holds a slot, or the right to let the server pick one
    ANSWERING = auto()
    CHECKING = auto()
    DONE = auto()


# Where each phase can lead.
TRANSITIONS = {
    Phase.ROUTING: {Phase.RENDERING, Phase.ROUTING, Phase.DONE},
    Phase.RENDERING: {Phase.QUEUED, Phase.ROUTING, Phase.DONE},
    Phase.QUEUED: {Phase.PREPARING, Phase.ROUTING, Phase.DONE},
    Phase.PREPARING: {Phase.ANSWERING, Phase.QUEUED, Phase.ROUTING, Phase.DONE},
    Phase.ANSWERING: {Phase.CHECKING, Phase.QUEUED, Phase.ROUTING, Phase.DONE},
    Phase.CHECKING: {Phase.QUEUED, Phase.ROUTING, Phase.DONE},
    Phase.DONE: set(),
}


@dataclass(frozen=True, slots=True)
class Saving:
    """What a job that persists does with its slot."""

    depth: Depth = Depth.NONE
    erases: bool = False
    floor_tokens: int = 0  # a request is about to reuse so many, so it does not rewind further
    is_awaited: bool = True  # a request or a stop waits for it, so it does not yield

    @property
    def gives_up(self) -> bool:
        """True if the slot's state is about to be lost anyway."""
        return self.is_awaited or self.depth is Depth.FULLY


@dataclass(slots=True)
class Bill:
    """What the ledger needs in order to judge a request."""

    turn: Turn | None = None  # the same request at the server alone
    came_alone: bool = False
    delayed_by: tuple[Move, Party] | None = None  # the idle work that ran when it came, or a save before it
    ahead_tokens: tuple[int, int] = (0, 0)  # prefilled before it came: those used, and those wasted
    idle_tokens: int = 0  # in a shared pool beside it, which the server alone would have cleared
    swapped_by: Move | None = None  # set if idle work has changed what lies in its slot
    was_held: bool = False
    has_switched: bool = False  # to another mode, which proves no guess wrong
    booked: tuple[tuple[str, float], ...] = ()  # the seconds gained or lost, by move
    lost: tuple[Move, int] | None = None  # the tokens that the server alone would have reused too, and what lost them


@dataclass(slots=True, eq=False)
class Job:
    id: int
    goal: Goal
    phase: Phase
    request: Request = field(default_factory=Request)
    scope: Scope = field(default_factory=Scope)
    party: Party = field(default_factory=Party)
    server: int | None = None
    attempts: list["Attempt"] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    # To serve:
    arrived_at: float = 0.0
    bill: Bill = field(default_factory=Bill)
    conversation: Conversation | None = None
    change: Change = field(default_factory=lambda: Change(ChangeKind.NEW))
    prompt: Prompt | None = None
    before: Before = field(default_factory=Before)
    previous: Prompt | None = None  # its conversation's last, where that is still known
    follows: Fingerprint | None = None  # of its conversation's last request that reached the server
    counted_tokens: int | None = None  # 0 while it is counted, and if it cannot be
    upstream: int | None = None
    candidates: int = 1  # upstreams that could take it
    failed_upstreams: list[int] = field(default_factory=list)
    overtaken: int = 0
    forks: dict[int, int] = field(default_factory=dict)  # tokens shared with other jobs, by their ids
    waits_for: list["Job"] = field(default_factory=list)
    awaited: list[Goal] = field(default_factory=list)  # one for each round of waiting since it was queued
    # To persist:
    saving: Saving = Saving()
    # To calibrate:
    is_in_pause: bool = False
    # To work ahead:
    forecast: Forecast | None = None
    # To check:
    subject: "Attempt | None" = None
    run: int = 0

    def enter(self, phase: Phase) -> None:
        assert phase in TRANSITIONS[self.phase], (self.phase, phase)
        self.phase = phase

    def show(self, activity: Activity | None, now: float) -> None:
        """Notes what it spends its time on from now."""
        if self.spans and self.spans[-1].end is None:
            if self.spans[-1].phase is activity:
                return
            self.spans[-1] = replace(self.spans[-1], end=now)
        if activity is not None:
            self.spans.append(Span(activity, now))

    def fork_from(self, other: "Job") -> int:
        assert self.tokens is not None and other.tokens is not None
        if other.id not in self.forks:
            self.forks[other.id] = other.forks[self.id] = common_prefix(self.tokens, other.tokens)
        return self.forks[other.id]

    def ended(self, verdict: Verdict) -> int:
        return sum(attempt.verdict is verdict for attempt in self.attempts)

    def entries_here(self) -> Iterator[Entry]:
        """Of all its attempts on its present server."""
        return (entry for attempt in self.attempts if attempt.server == self.server for entry in attempt.log)

    def seconds_in(self, *activities: Activity) -> float:
        return sum((span.end or span.start) - span.start for span in self.spans if span.phase in activities)

    def expected_reply_tokens(self, costs: Costs) -> float:
        usual = _TITLE_TOKENS if self.is_minor else costs.reply_tokens or _TITLE_TOKENS
        return min(usual, self.request.max_tokens or usual)

    @property
    def current(self) -> "Attempt | None":
        return self.attempts[-1] if self.phase in (Phase.PREPARING, Phase.ANSWERING, Phase.CHECKING) else None

    @property
    def tokens(self) -> "Tokens | None":
        return self.prompt.tokens if self.prompt else None

    @property
    def cut_points(self) -> CutPoints | None:
        return self.prompt.cut_points if self.prompt else None

    @property
    def extends(self) -> bool:
        return self.change.kind is ChangeKind.EXTENDED

    @property
    def goes_on(self) -> bool:
        """It neither asks again for the last reply, nor edits a message."""
        return self.extends and self.change.new_messages > 0

    @property
    def is_idle_work(self) -> bool:
        """True if nobody waits for it, so that it ends as soon as a request comes."""
        return self.goal is Goal.WARM or self.is_in_pause or not self.saving.is_awaited

    @property
    def is_minor(self) -> bool:
        """Nobody is watching for its answer."""
        is_side = self.conversation is not None and self.conversation.role is Role.SIDE
        is_marked = self.request.hints.is_side and self.request.hints.is_known_client
        return self.goal is Goal.SERVE and (is_side or is_marked) and self.change.new_chars < _MINOR_CHARS

    @property
    def can_be_held(self) -> bool:
        """It is sure to be a title or the like, so it can wait, and its reply may reach its client all at once."""
        hints, fingerprint = self.request.hints, self.request.fingerprint
        is_small = fingerprint is not None and fingerprint.chars < _MINOR_CHARS
        return self.is_minor and is_small and hints.is_side and hints.is_known_client

    @property
    def exact_tokens(self) -> int | None:
        return len(self.tokens) if self.tokens is not None else self.counted_tokens or None

    @property
    def size_tokens(self) -> int:
        """An estimate, unless the prompt has been counted."""
        if self.exact_tokens is not None or self.prompt is None:
            return self.exact_tokens or 0
        if self.conversation is not None and self.conversation.prompt_tokens and self.extends:
            return self.conversation.prompt_tokens + self.change.new_chars // CHARS_PER_TOKEN
        return self.prompt.fingerprint.chars // CHARS_PER_TOKEN

    @property
    def is_unaided(self) -> bool:
        """True if it is only forwarded: the server has refused to prefill or erase for it, or it keeps losing slots."""
        is_restless = self.ended(Verdict.DISPLACED) >= _MAX_DISPLACEMENTS
        return is_restless or any(entry.is_refused_aid for entry in self.entries_here())

    @property
    def has_found_too_little(self) -> bool:
        """True if the server has reused less than a file holds. That stays true when the job gets another slot."""
        return any(entry.failure is Failure.TOO_LITTLE_REUSE for entry in self.entries_here())

    @property
    def must_recompute(self) -> bool:
        """What the server caches for it may hold NaN."""
        return self.ended(Verdict.NON_FINITE) > 0 and not any(
            e.step.purpose is Purpose.RECOMPUTE for e in self.entries_here()
        )

    @property
    def runs_alone(self) -> bool:
        """In a shared pool: it has outgrown that twice, or has given NaN."""
        gave_nan = self.conversation is not None and self.conversation.gave_nan
        return gave_nan or self.ended(Verdict.NON_FINITE) > 0 or self.ended(Verdict.OVERFLOW) > 1


@dataclass(eq=False, kw_only=True)
class Attempt(Claim):
    """It outlasts its verdict while a save or restore runs on, or until a poll shows where its request landed."""

    job: Job
    server: int
    reason: Reason
    granted_at: float
    granted_tick: int
    log: list[Entry] = field(default_factory=list)
    plan: list[Step] = field(default_factory=list)  # the steps that the last rule asked for, not yet sent
    procedure: Generator[Any, None, None] | None = None  # for a goal that has no rules
    ticket: int | None = None  # of its call that is on its way
    has_unread_result: bool = False  # until it is known in which slot the call ran
    verdict: Verdict | None = None
    loss: Loss | None = None
    position: int = 0  # prompt tokens that its slot is believed to hold
    own_slot: Slot | None = None  # where its conversation was, if that was free
    own_slot_was_oldest: bool = False
    had_company: bool = False  # another request ran beside it
    faults_before: int = 0
    was_guarded: bool = False  # its server, when it was placed
    neighbours: list["Attempt"] = field(default_factory=list)  # unjudged when its own reply came under suspicion
    doubtful_prompts: list[Prompt] = field(default_factory=list)  # of neighbours that left before they were judged
    check: Job | None = None

    def find(self, purpose: Purpose, *, succeeded: bool = False) -> Entry | None:
        """Its latest call with this purpose."""
        found = (entry for entry in reversed(self.log) if entry.step.purpose is purpose)
        return next((entry for entry in found if not (succeeded and entry.failure)), None)

    @property
    def reused(self) -> int:
        """Those tokens of its position that it has not had to prefill."""
        return self.position - sum(entry.prefilled_tokens for entry in self.log if entry.is_own_prefill)

    @property
    def cache(self) -> SlotCache:
        assert self.slot is not None
        return self.slot.cache

    @property
    def last(self) -> Entry | None:
        return self.log[-1] if self.log else None

    @property
    def has_prefilled(self) -> bool:
        return any(entry.is_own_prefill for entry in self.log)

    @property
    def forwarded(self) -> Entry | None:
        return self.find(Purpose.FORWARD)

    @property
    def answer(self) -> Answered | None:
        """Also a partial one. None while it runs, and if the server refused."""
        result = entry.result if (entry := self.forwarded) else None
        return result.partial if isinstance(result, Failed) else result if isinstance(result, Answered) else None

    @property
    def has_first_token(self) -> bool:
        return (entry := self.forwarded) is not None and entry.reply_tokens > 0

    @property
    def passed_check(self) -> bool:
        entries = [*self.log, *(self.check.entries_here() if self.check else ())]
        return any(entry.result == Checked(is_finite=True) for entry in entries)
