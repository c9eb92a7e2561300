"""The record of one request or chore, which the log, the metrics and the status page all read."""

import itertools
from dataclasses import dataclass, field
from enum import StrEnum

from policies.misses import Miss
from policies.prompts import Json
from proxy import clock

_ids = itertools.count(1)
_MAX_STEPS = 64


class Phase(StrEnum):
    QUEUE = "queue"
    RESTORE = "restore"
    PREFILL = "prefill"
    SAVE = "save"
    GENERATE = "generate"


@dataclass(slots=True)
class Span:
    phase: Phase
    start: float
    end: float | None = None


@dataclass(slots=True, eq=False)
class Trace:
    route: str
    id: int = field(default_factory=lambda: next(_ids))
    started_at: float = field(default_factory=clock.now)
    ended_at: float | None = None
    first_token_at: float | None = None
    owner: str = ""
    client: str | None = None
    upstream: str | None = None
    model: str | None = None
    conversation: int | None = None
    role: str | None = None
    slot: int | None = None
    reason: str | None = None
    status: int | None = None
    result: str | None = None
    steps: list[str] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    prompt_tokens: int = 0
    prefilled_tokens: int = 0
    reply_tokens: int = 0
    prefill_seconds: float = 0.0
    restore_failed: bool = False
    miss: Miss | None = None
    divergence_text: dict[str, str] | None = None

    @property
    def reused_tokens(self) -> int:
        return max(0, self.prompt_tokens - self.prefilled_tokens)

    @property
    def queue_seconds(self) -> float:
        return sum((span.end or clock.now()) - span.start for span in self.spans if span.phase is Phase.QUEUE)

    @property
    def forward_seconds(self) -> float:
        """The last prefill by the proxy's clock, for the routes on which the server reports no timings."""
        span = next(span for span in reversed(self.spans) if span.phase is Phase.PREFILL)
        return (span.end or clock.now()) - span.start

    def enter(self, phase: Phase | None) -> None:
        now = clock.now()
        if self.spans and self.spans[-1].end is None:
            if self.spans[-1].phase is phase:
                return
            self.spans[-1].end = now
        if phase is not None:
            self.spans.append(Span(phase, now))

    def split(self, at: float, phase: Phase) -> None:
        """The current phase turns out to have ended earlier."""
        self.spans[-1].end = at
        self.spans.append(Span(phase, at))

    def step(self, description: str) -> None:
        if len(self.steps) >= _MAX_STEPS:
            self.steps[_MAX_STEPS // 2 : _MAX_STEPS // 2 + 2] = ["..."]
        self.steps.append(description)

    def end(self, result: str) -> None:
        self.enter(None)
        self.ended_at, self.result = clock.now(), result

    def summary(self) -> Json:
        """No prompt text, and no key."""
        miss = self.miss
        return {
            "id": self.id,
            "route": self.route,
            "status": self.status,
            "result": self.result,
            "client": self.client,
            "conversation": self.conversation,
            "role": self.role,
            "upstream": self.upstream,
            "model": self.model,
            "slot": self.slot,
            "reason": self.reason,
            "steps": self.steps,
            "prompt_tokens": self.prompt_tokens,
            "reused_tokens": self.reused_tokens,
            "prefilled_tokens": self.prefilled_tokens,
            "reply_tokens": self.reply_tokens,
            "queue_s": round(self.queue_seconds, 3),
            "prefill_s": round(self.prefill_seconds, 3),
            "first_token_s": self.first_token_at and round(self.first_token_at - self.started_at, 3),
            "duration_s": self.ended_at and round(self.ended_at - self.started_at, 3),
            "miss": miss
            and {
                "cause": miss.cause,
                "message": miss.message,
                "at_token": miss.at_token,
                "tokens": miss.tokens,
                "seconds": round(miss.seconds, 3),
            },
        }


class Journal:
    """The traces in progress, and the latest finished ones."""

    def __init__(self, length: int = 300) -> None:
        self._length = length
        self.running: dict[int, Trace] = {}
        self.finished: list[Trace] = []

    def start(self, route: str) -> Trace:
        trace = Trace(route)
        self.running[trace.id] = trace
        return trace

    def finish(self, trace: Trace, result: str) -> None:
        trace.end(result)
        self.finished.append(self.running.pop(trace.id))
        del self.finished[: -self._length]
