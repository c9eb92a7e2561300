"""The record of one request or background job, which the log, the metrics and the status page all read."""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from enum import StrEnum

from cachetools import FIFOCache

from policies.prompts.fingerprint import Json
from policies.views import Activity, Cause, JobView
from proxy import clock
from proxy.telemetry import metrics
from proxy.telemetry.logs import log

WAITED, GAINED, LOST = "waited", "gained", "lost"
_ids = itertools.count(1)


class WaitPart(StrEnum):
    """What the server spent a client's wait on."""

    REPLIES = "replies"
    TOOL_RESULTS = "tool-results"  # and the other new words of a turn, such as the user's message
    FIRST_PROMPTS = "first-prompts"
    AVOIDABLE = "avoidable-prefill"


@dataclass(slots=True, eq=False)
class Trace:
    route: str
    id: int = field(default_factory=lambda: next(_ids))
    started_at: float = field(default_factory=clock.now)
    ended_at: float | None = None
    owner: str = ""
    client: str | None = None
    upstream: str | None = None
    model: str | None = None  # the model's id behind a router
    model_name: str | None = None  # the name under which the model's snapshots are stored
    status: int | None = None
    result: str | None = None
    reply_id: str | None = None  # the server's name for a streamed chat reply, by which a client can control it
    job: JobView = field(default_factory=JobView)  # as the engine last showed it
    is_streamed: bool | None = None
    is_relayed: bool = False  # the request was only relayed, so `job` is measured and not the engine's view
    can_keep_thoughts: bool = False  # the model's chat template can keep earlier thoughts
    merged_system_messages: int = 0  # how many were merged because the chat template refused them
    # These may quote a prompt, so they are never logged.
    error: str | None = None
    first_words: str | None = None
    divergence_text: dict[str, str] | None = None

    @property
    def reused_tokens(self) -> int:
        return max(0, self.job.prompt_tokens - self.job.prefilled_tokens)

    @property
    def queue_seconds(self) -> float:
        return sum((span.end or clock.now()) - span.start for span in self.job.spans if span.phase is Activity.QUEUE)

    def seconds_by_kind(self) -> Iterator[tuple[str, str, float]]:
        """Yields the seconds that this request adds to the daily totals, as tuples of a kind, a name and seconds.

        The kind is "waited", named by what the client waited for, or "gained" or "lost", named by the proxy's feature.
        """
        if self.is_relayed:  # the proxy has done nothing for it, and cannot tell what its prefill was for
            return
        job, miss = self.job, self.job.miss
        generating = (span for span in job.spans if span.phase is Activity.GENERATE)
        yield WAITED, WaitPart.REPLIES, sum((span.end or span.start) - span.start for span in generating)
        if job.prompt_tokens:  # the miss of a cancelled request is counted with its next try
            yield WAITED, WaitPart.TOOL_RESULTS, max(0.0, job.prefill_seconds - (miss.seconds if miss else 0))
        for name, seconds in job.booked:
            yield GAINED if seconds > 0 else LOST, name, abs(seconds)
        if miss is not None:
            is_first = miss.cause is Cause.NEW_CONVERSATION
            yield WAITED, WaitPart.FIRST_PROMPTS if is_first else WaitPart.AVOIDABLE, miss.seconds

    def summary(self) -> Json:
        """Returns a request's outcome, token counts and times as a dict, for the log and the status page.

        Anybody may see these fields, since they hold no prompt text and no API key.
        """
        job = self.job
        return {
            "id": self.id,
            "route": self.route,
            "status": self.status,
            "result": self.result,
            "client": self.client,
            "streamed": self.is_streamed,
            "conversation": job.conversation,
            "role": job.role,
            "upstream": self.upstream,
            "model": self.model,
            "slot": job.slot,
            "reason": job.reason,
            "steps": job.steps,
            "resumed": job.is_resumed,
            "merged_system_messages": self.merged_system_messages or None,
            "prompt_tokens": job.prompt_tokens,
            "reused_tokens": self.reused_tokens,
            "prefilled_tokens": job.prefilled_tokens,
            "ahead_used_tokens": job.ahead_used_tokens,
            "ahead_wasted_tokens": job.ahead_wasted_tokens,
            "reply_tokens": job.reply_tokens,
            "queue_s": round(self.queue_seconds, 3),
            "prefill_s": round(job.prefill_seconds, 3),
            "first_token_s": job.first_token_at and round(job.first_token_at - self.started_at, 3),
            "duration_s": self.ended_at and round(self.ended_at - self.started_at, 3),
            "miss": job.miss and asdict(job.miss) | {"seconds": round(job.miss.seconds, 3)},
        }

    def report(self) -> None:
        """Writes the log line and updates the metrics for a request that has ended."""
        assert self.ended_at is not None
        job, route = self.job, self.route
        log.info("request", **{name: value for name, value in self.summary().items() if value is not None})
        is_own_error = self.result not in ("answered", "relayed", "upstream_error", "client_left")
        metrics.requests.labels(route, "proxy_error" if is_own_error else self.result).inc()
        metrics.request_duration.labels(route).observe(self.ended_at - self.started_at)
        if job.spans and not self.is_relayed:
            metrics.queue_wait.observe(self.queue_seconds)
        if job.first_token_at is not None and self.result in ("answered", "relayed"):
            metrics.time_to_first_token.labels(route).observe(job.first_token_at - self.started_at)
            if job.reply_tokens > 1:
                per_token_s = (self.ended_at - job.first_token_at) / (job.reply_tokens - 1)
                metrics.time_per_output_token.labels(route).observe(per_token_s)
        if job.prompt_tokens:
            metrics.tokens_reused.inc(self.reused_tokens)
            metrics.tokens_prefilled.inc(job.prefilled_tokens * self.is_relayed)
            metrics.prefill_time.observe(job.prefill_seconds)
        if (miss := job.miss) is not None and job.prompt_tokens:
            metrics.misses.labels(miss.cause).inc()
            metrics.miss_tokens.labels(miss.cause).inc(miss.tokens)
            metrics.miss_seconds.labels(miss.cause).inc(miss.seconds)


@dataclass(frozen=True, slots=True)
class Speaker:
    client: str
    owner: str
    first_words: str | None


class Journal:
    """The traces in progress, and the latest finished ones."""

    def __init__(self, length: int = 300) -> None:
        self.running: dict[int, Trace] = {}
        # Background work has a list of its own, so that a long pause does not push out the requests.
        self.requests, self.chores = deque[Trace](maxlen=length), deque[Trace](maxlen=length)
        self.speakers = FIFOCache[int, Speaker](length)  # by conversation

    def start(self, route: str) -> Trace:
        trace = Trace(route)
        self.running[trace.id] = trace
        return trace

    def finish(self, trace: Trace, result: str) -> None:
        trace.ended_at, trace.result = clock.now(), result
        (self.chores if trace.route == "chore" else self.requests).append(self.running.pop(trace.id))
        self.note_speaker(trace)

    def note_speaker(self, trace: Trace) -> None:
        if (conversation := trace.job.conversation) is not None and trace.client is not None:
            self.speakers[conversation] = Speaker(trace.client, trace.owner, trace.first_words)
