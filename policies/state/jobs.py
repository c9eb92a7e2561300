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
_MINOR_CHARS = 16_000  # a side request with more new text is a compaction, which the user waits for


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
    PREPARING = auto()  # the job holds a slot, or the right to let the server pick one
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
    """What a `Goal.PERSIST` job does with its slot: how deeply it saves, and whether it erases."""

    depth: Depth = Depth.NONE
    erases: bool = False
    floor_tokens: int = 0  # a request is about to reuse so many tokens, so the save does not rewind further
    is_awaited: bool = True  # a request or the shutdown waits for the job, so it gives way to no request

    @property
    def gives_up(self) -> bool:
        """True if the slot that is to be saved is about to lose its cached state anyway.

        The save then need not leave the slot usable.
        """
        return self.is_awaited or self.depth is Depth.FULLY


@dataclass(slots=True)
class Bill:
    """The facts needed to work out how much time the proxy gained or lost for a request, and by which optimisation."""

    turn: Turn | None = None  # the same request at the server alone
    came_alone: bool = False
    delayed_by: tuple[Move, Party] | None = None  # the idle work that ran when it came, or a save that it waited for
    ahead_tokens: tuple[int, int] = (0, 0)  # the tokens prefilled before it came: those used, and those wasted
    idle_tokens: int = 0  # idle slots' tokens beside it in a shared pool, which the server alone would have cleared
    swapped_by: Move | None = None  # the move of the idle work that changed what lies in its slot, if any
    was_held: bool = False
    has_switched: bool = False  # its client switched to another mode, which proves no guess wrong
    booked: tuple[tuple[str, float], ...] = ()  # the seconds gained or lost, by move
    # The move to blame, and how many more tokens the server alone would have reused.
    lost: tuple[Move, int] | None = None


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
    # For `Goal.SERVE`:
    arrived_at: float = 0.0
    bill: Bill = field(default_factory=Bill)
    conversation: Conversation | None = None
    change: Change = field(default_factory=lambda: Change(ChangeKind.NEW))
    prompt: Prompt | None = None
    before: Before = field(default_factory=Before)
    previous: Prompt | None = None  # its conversation's previous prompt, if that is still known
    follows: Fingerprint | None = None  # the fingerprint of its conversation's last request that reached the server
    counted_tokens: int | None = None  # the prompt's size; 0 while it is being counted, or if it cannot be counted
    upstream: int | None = None
    candidates: int = 1  # the number of upstreams that could take it
    failed_upstreams: list[int] = field(default_factory=list)
    overtaken: int = 0
    forks: dict[int, int] = field(default_factory=dict)  # tokens shared with other jobs, by their ids
    waits_for: list["Job"] = field(default_factory=list)
    awaited: list[Goal] = field(default_factory=list)  # the goal awaited in each round of waiting since it was queued
    # For `Goal.PERSIST`:
    saving: Saving = Saving()
    # For `Goal.CALIBRATE`:
    is_in_pause: bool = False
    # For `Goal.WARM`:
    forecast: Forecast | None = None
    # For `Goal.CHECK`:
    subject: "Attempt | None" = None
    run: int = 0

    def enter(self, phase: Phase) -> None:
        assert phase in TRANSITIONS[self.phase], (self.phase, phase)
        self.phase = phase

    def show(self, activity: Activity | None, now: float) -> None:
        """Starts a new span in a job's timeline, for what it does from now on, such as queueing or prefilling.

        The present span ends, unless it has the same activity. With None, no new span starts.
        """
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
        """Yields the records of the calls that this job has sent to its present server, over all of its tries."""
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
        """True if the request only appends messages to its conversation, and is neither a repeat nor an edit."""
        return self.extends and self.change.new_messages > 0

    @property
    def is_idle_work(self) -> bool:
        """True for a background job that nobody waits for, which therefore ends as soon as a client's request comes."""
        return self.goal is Goal.WARM or self.is_in_pause or not self.saving.is_awaited

    @property
    def is_minor(self) -> bool:
        """True for a client's side request with little new text, as for a chat title, which no user is waiting for."""
        is_side = self.conversation is not None and self.conversation.role is Role.SIDE
        is_marked = self.request.hints.is_side and self.request.hints.is_known_client
        return self.goal is Goal.SERVE and (is_side or is_marked) and self.change.new_chars < _MINOR_CHARS

    @property
    def is_company(self) -> bool:
        """True if this request shows that a client is at work, when it runs beside another request.

        An agent's own side request is no second client, however long it is. Codex's title request has 6,000 tokens.
        """
        return not self.is_minor and not self.request.hints.is_side

    @property
    def can_be_held(self) -> bool:
        """True if a known client has marked this small request as a side request, such as one for a chat title.

        Such a request can safely be delayed, and its reply can be held back until it is complete.
        """
        hints, fingerprint = self.request.hints, self.request.fingerprint
        is_small = fingerprint is not None and fingerprint.chars < _MINOR_CHARS
        return self.is_minor and is_small and hints.is_side and hints.is_known_client

    @property
    def exact_tokens(self) -> int | None:
        return len(self.tokens) if self.tokens is not None else self.counted_tokens or None

    @property
    def size_tokens(self) -> int:
        """Returns the prompt's size in tokens. It is an estimate, unless the prompt has been rendered or counted."""
        if self.exact_tokens is not None or self.prompt is None:
            return self.exact_tokens or 0
        if self.conversation is not None and self.conversation.prompt_tokens and self.extends:
            return self.conversation.prompt_tokens + self.change.new_chars // CHARS_PER_TOKEN
        return self.prompt.fingerprint.chars // CHARS_PER_TOKEN

    @property
    def is_unaided(self) -> bool:
        """True if the request is only forwarded, with no help from the proxy.

        That is so once the server has refused to prefill or erase for it, or once it has lost its slot too often.
        """
        is_restless = self.ended(Verdict.DISPLACED) >= _MAX_DISPLACEMENTS
        return is_restless or any(entry.is_refused_aid for entry in self.entries_here())

    @property
    def has_found_too_little(self) -> bool:
        """True if a prefill for this request was stopped because the server reused fewer tokens than a file holds.

        A prefill in any slot that the request has had on its present server counts.
        """
        return any(entry.failure is Failure.TOO_LITTLE_REUSE for entry in self.entries_here())

    @property
    def must_recompute(self) -> bool:
        """True if the prompt must still be computed without the cache, since its cached state may hold NaN."""
        return self.ended(Verdict.NON_FINITE) > 0 and not any(
            e.step.purpose is Purpose.RECOMPUTE for e in self.entries_here()
        )

    @property
    def runs_alone(self) -> bool:
        """True if no other request may run beside this one on a server whose slots share one KV cache.

        That is so once it has overflowed that cache twice, or once it or its conversation's last request has given NaN.
        """
        gave_nan = self.conversation is not None and self.conversation.gave_nan
        return gave_nan or self.ended(Verdict.NON_FINITE) > 0 or self.ended(Verdict.OVERFLOW) > 1


@dataclass(eq=False, kw_only=True)
class Attempt(Claim):
    """One try at a job, with its claim on a slot and its log of steps.

    An attempt outlasts its verdict while a save or restore runs on, or until a poll shows where its request landed.
    """

    job: Job
    server: int
    reason: Reason
    granted_at: float
    granted_tick: int
    log: list[Entry] = field(default_factory=list)
    plan: list[Step] = field(default_factory=list)  # the steps that the last rule asked for, not yet sent
    procedure: Generator[Any, None, None] | None = None  # the running sequence, for a goal that has no rules
    ticket: int | None = None  # the ticket of its call that is under way
    has_unread_result: bool = False  # a result stays unread until it is known in which slot the call ran
    verdict: Verdict | None = None
    loss: Loss | None = None
    position: int = 0  # prompt tokens that its slot is believed to hold
    own_slot: Slot | None = None  # the slot that held its conversation, if that slot was free
    own_slot_was_oldest: bool = False
    had_company: bool = False  # another request ran beside it
    faults_before: int = 0
    was_guarded: bool = False  # when it was placed, its server was one that may reuse wrong cached state
    # The attempts beside it that were not yet judged for NaN when its own reply came under suspicion.
    neighbours: list["Attempt"] = field(default_factory=list)
    # The prompts of neighbours that left before they were judged for NaN.
    doubtful_prompts: list[Prompt] = field(default_factory=list)
    check: Job | None = None

    def find(self, purpose: Purpose, *, succeeded: bool = False) -> Entry | None:
        """Returns the record of the latest call to the server that this try made for the given purpose, or None.

        With `succeeded`, it skips the calls that failed.
        """
        for entry in reversed(self.log):
            if entry.step.purpose is purpose and not (succeeded and entry.failure):
                return entry
        return None

    @property
    def reused(self) -> int:
        """Returns how many of the prompt tokens in a job's slot came from a cache, and not from its own prefills."""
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
        """Returns the server's reply to the client's request, even a partial one.

        The result is None until the forwarded request has ended, or if the server refused it.
        """
        result = entry.result if (entry := self.forwarded) else None
        return result.partial if isinstance(result, Failed) else result if isinstance(result, Answered) else None

    @property
    def has_first_token(self) -> bool:
        return (entry := self.forwarded) is not None and entry.reply_tokens > 0

    @property
    def passed_check(self) -> bool:
        entries = [*self.log, *(self.check.entries_here() if self.check else ())]
        return any(entry.result == Checked(is_finite=True) for entry in entries)
