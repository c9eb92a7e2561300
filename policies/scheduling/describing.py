"""Builds the views of jobs and servers."""

import itertools
from dataclasses import replace

from policies.cache.advice import advice
from policies.calls import Answered, Failure, Forward, Prefilled, Restore
from policies.conversations.misses import Circumstances, explain, is_resumed
from policies.conversations.registry import ChangeKind
from policies.planning import check
from policies.prompts.tokens import common_prefix
from policies.state.jobs import Attempt, Goal, Job, Phase
from policies.state.server import Server
from policies.state.slots import Slot
from policies.state.steps import Entry
from policies.views import Activity, Cause, Excerpt, JobView, Miss, Reason, ServerView, SlotState, SlotView, Traits

_MAX_STEPS = 64
_EXCERPT_TOKENS = 16
_UNTESTED = "the model has not been tested yet, which needs a slot that nobody uses"


def describe_job(job: Job, server: Server | None, *, is_answered: bool = False) -> JobView:
    entries = _entries(job)
    attempt = job.attempts[-1] if job.attempts else None
    answer = (attempt and attempt.answer) or Answered()
    is_unassigned = attempt is not None and server is not None and server.table.is_unassigned(attempt)
    prefilled = sum(entry.prefilled_tokens for entry in entries)
    seconds = sum(entry.result.seconds for entry in entries if isinstance(entry.result, Prefilled))
    first_token_at = next((span.start for span in reversed(job.spans) if span.phase is Activity.GENERATE), None)
    if attempt is not None and attempt.forwarded is not None:
        prefilled_at = first_token_at or job.spans[-1].end or 0.0  # with no first token, it ran until the cancel
        seconds += answer.prefill_seconds or max(0.0, prefilled_at - attempt.forwarded.at)
    size = answer.prompt_tokens or 0 if is_answered and answer.reused_tokens is not None else 0
    is_reported = size or any(isinstance(entry.result, Prefilled) for entry in entries if entry.is_own_prefill)
    circumstances = _circumstances(job, entries, size, prefilled, seconds, server) if is_reported else None
    miss = explain(circumstances) if circumstances else None
    return JobView(
        conversation=job.conversation.id if job.conversation else None,
        role=job.conversation.role if job.conversation and job.goal is Goal.SERVE else None,
        slot=attempt.slot.id if attempt and attempt.slot and not is_unassigned else None,
        reason=attempt.reason if attempt and job.goal is Goal.SERVE else None,
        is_queued=job.phase is Phase.QUEUED,
        is_resumed=circumstances is not None and is_resumed(circumstances),
        is_unassigned=is_unassigned,
        is_exposed=attempt is not None and server is not None and check.is_exposed(attempt, server),
        steps=_steps(entries),
        spans=tuple(job.spans),
        first_token_at=first_token_at,
        prompt_tokens=size,
        prefilled_tokens=prefilled,
        ahead_used_tokens=job.bill.ahead_tokens[0],
        ahead_wasted_tokens=job.bill.ahead_tokens[1],
        reply_tokens=answer.reply_tokens if is_answered else 0,
        prefill_seconds=seconds,
        miss=miss,
        divergence=(_excerpt(job) or job.before.open_excerpt) if miss and miss.cause is not Cause.PROXY else None,
        rewind=server.caps.memory.name if server else None,
        booked=job.bill.booked,
    )


def open_miss(job: Job, view: JobView, server: Server | None) -> tuple[Miss, Excerpt | None] | None:
    """Returns the cache miss expected for a request that ended before its reply began, for its next try to report.

    The miss comes with an excerpt of where the prompt changed, if that is known. The result is None if there is no
    miss.
    """
    entries = _entries(job)
    circumstances = _circumstances(job, entries, 0, view.prefilled_tokens, view.prefill_seconds, server)
    if circumstances is None or (miss := explain(circumstances)) is None:
        return None
    unshown = miss if view.miss is None else replace(miss, tokens=0, seconds=0.0)
    return unshown, _excerpt(job) or job.before.open_excerpt


def describe_server(server: Server) -> ServerView:
    caps, is_in_use = server.caps, bool(server.jobs or server.table.claims)
    has_ram_cache = caps.pins_use_ram_cache or caps.has_ram_cache
    return ServerView(
        queued=len(server.queue),
        is_in_use=is_in_use,
        progress_at=server.progress_at,
        traits=Traits(
            caps.uses_snapshots,
            caps.memory.name,
            caps.clears_idle_slots,
            has_ram_cache,
            caps.shares_pool,
            server.info.ubatch,
            caps.why_no_snapshots or (None if caps.is_vetted else _UNTESTED),
        ),
        advice=advice(caps, has_queued=server.has_queued),
        slots=tuple(
            SlotView(slot.id, _state(slot), owner.id if (owner := server.occupant(slot)) else None, _tokens(slot))
            for slot in server.table.slots
        ),
        ledger=server.ledger.lines(server.info.label, server.now),
    )


def _tokens(slot: Slot) -> int:
    """Returns a slot's token count for display: the running request's prompt and reply, or else the cached tokens."""
    attempt = slot.holder
    if not isinstance(attempt, Attempt) or attempt.job.goal is not Goal.SERVE:
        return slot.cache.held_tokens
    return attempt.job.size_tokens + (attempt.forwarded.reply_tokens if attempt.forwarded else 0)


def _state(slot: Slot) -> SlotState:
    if isinstance(slot.holder, Attempt):
        return SlotState.BUSY if slot.holder.job.goal in (Goal.SERVE, Goal.CHECK, Goal.WARM) else SlotState.SAVING
    if slot.unsure_from is not None:
        return SlotState.UNSURE
    return SlotState.EMPTY if slot.cache.is_empty else SlotState.WARM if slot.cache.is_live else SlotState.SPARE


def _entries(job: Job) -> list[Entry]:
    """Returns the calls that all of a job's tries have made to a server, with those of their checks for NaN."""
    return [entry for each in job.attempts for entry in (*each.log, *(each.check.entries_here() if each.check else ()))]


def _steps(entries: list[Entry]) -> tuple[str, ...]:
    """Returns display labels for the calls that a job made to the server, with the middle of a long list cut out.

    Consecutive calls with the same label, such as those that together empty a slot, show as one.
    """
    labels = [label for label, _ in itertools.groupby(entry.step.label for entry in entries)]
    half = _MAX_STEPS // 2
    return tuple(labels if len(labels) <= _MAX_STEPS else [*labels[:half], "...", *labels[1 - half :]])


def _divergence(job: Job) -> int | None:
    if job.previous is None or job.previous.tokens is None or job.tokens is None:
        return None
    return common_prefix(job.previous.tokens, job.tokens)


def _circumstances(
    job: Job, entries: list[Entry], size: int, prefilled: int, seconds: float, server: Server | None
) -> Circumstances | None:
    """Returns the facts needed to explain why a request missed the prompt cache, or None if too little is known.

    If the answer reported no token counts, they come from the first call to the server that computed the prompt.
    """
    computing = (e for e in entries if isinstance(e.step.call, Forward) or e.is_own_prefill)
    if job.goal is not Goal.SERVE or job.conversation is None or (first := next(computing, None)) is None:
        return None
    if not size and (job.tokens is None or first.slot is None or first.failure is Failure.REFUSED):
        return None
    done = (each.result.reused_tokens for each in (first, *computing) if isinstance(each.result, Prefilled))
    restores = (entry for entry in entries if isinstance(entry.step.call, Restore))
    attempt, has_history = job.attempts[-1], job.prompt is not None and job.prompt.fingerprint.has_history
    return Circumstances(
        change=job.change,
        before=job.before,
        prompt_tokens=size or job.size_tokens,
        reused_tokens=max(0, size - prefilled) if size else next(done, first.position),
        prefill_seconds=seconds,
        divergence=_divergence(job),
        kept_slot=attempt.own_slot is not None and attempt.reason in (Reason.WARM, Reason.SERVER, Reason.CLIENT),
        restore_failed=any(entry.failure or entry.was_useless for entry in restores),
        history_tokens=job.cut_points.last_reply if job.cut_points and has_history else 0,
        is_caching_off=job.request.refuses_cache or (server is not None and server.caps.ignores_cache),
        rewinds_anywhere=server is not None and server.caps.memory.name == "anywhere",
        lost_by_proxy=job.bill.lost,
    )


def _excerpt(job: Job) -> Excerpt | None:
    is_changed = job.change.kind is not ChangeKind.EXTENDED or job.change.may_drop_thoughts
    if not is_changed or (at := _divergence(job)) is None:
        return None
    assert job.tokens is not None and job.previous is not None and job.previous.tokens is not None
    after = slice(at, at + _EXCERPT_TOKENS)
    return job.tokens[max(0, at - _EXCERPT_TOKENS) : at], job.previous.tokens[after], job.tokens[after]
