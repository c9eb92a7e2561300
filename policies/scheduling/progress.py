"""Records how far a call to the server has come: its start, its tokens and its cost."""

import math

from policies.calls import Answered, Prefilled
from policies.events import CallProgressed
from policies.planning import learning
from policies.state.jobs import Attempt
from policies.state.server import Server
from policies.state.steps import Purpose
from policies.views import Activity


def note(attempt: Attempt, event: CallProgressed, server: Server, busy_s: float = 0.0) -> bool:
    """Records how many tokens a running call to the server has prefilled and generated so far.

    Returns True if the scheduler should run again, as when the call has just started or given its first token. `busy_s`
    is how long the server has been working on the call.
    """
    entry, call = attempt.log[-1], attempt.call
    assert call is not None
    is_first_token = event.reply_tokens > 0 and not entry.reply_tokens
    is_news = not call.has_started or event.is_varied != entry.is_varied or is_first_token
    server.progress_at = server.now
    if not call.has_started:
        server.vain_polls = 0
    server.table.call_started(attempt)
    if (new := event.prefilled_tokens - entry.prefilled_tokens) > 0:
        server.tally("tokens_prefilled", amount=new)
        entry.prefilled_tokens = event.prefilled_tokens
        if (forecast := attempt.job.forecast) is not None and entry.step.purpose is Purpose.AHEAD:
            server.tally("ahead_tokens", "saved" if forecast.aside else "prefilled", amount=new)
            forecast.prefilled_tokens, forecast.end = (
                forecast.prefilled_tokens + new,
                entry.position + entry.prefilled_tokens,
            )
    if is_first_token:
        attempt.job.show(Activity.GENERATE, server.now)
    entry.reply_tokens, entry.is_varied = event.reply_tokens, event.is_varied
    entry.was_varied |= event.is_varied
    if entry.launched_at is None:
        entry.launched_at = max(entry.at, server.now - busy_s)
        if entry.slot is not None:
            learning.observe_launch(entry.slot, entry, server)
    return is_news


def note_computed(attempt: Attempt, result: Prefilled | Answered, server: Server) -> None:
    """Records the final token counts and timing of a prefill or a reply that the server has finished.

    It may not have reported any progress before.
    """
    entry = attempt.log[-1]
    if isinstance(result, Prefilled):
        server.costs.observe_prefill(result.prefilled_tokens, result.seconds, had_company=attempt.had_company)
        if not entry.step.is_experiment:
            server.tally("chunks")
        note(attempt, CallProgressed(0, result.prefilled_tokens), server, result.seconds)
        return
    if not entry.reply_tokens and attempt.job.request.generates:  # the reply came whole, not as a stream
        attempt.job.show(Activity.GENERATE, max(entry.at, server.now - (result.reply_seconds or 0)))
    prefilled = max(0, (result.prompt_tokens or 0) - (result.reused_tokens or 0))
    busy_s = (result.prefill_seconds or math.inf) + (result.reply_seconds or 0)
    note(attempt, CallProgressed(0, prefilled, result.reply_tokens, result.is_varied), server, busy_s)
