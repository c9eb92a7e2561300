"""What each call does to its slot and to the RAM cache. `inference` draws the conclusions about the server."""

from dataclasses import replace

from policies.cache.costs import MIN_GAIN_TOKENS
from policies.cache.model import Query
from policies.cache.slot_cache import Depth, Ending, SlotCache
from policies.calls import Answered, Checked, CheckLogits, Erase, Failed, Failure, Forward, Prefill, Prefilled
from policies.planning import check, files, inference
from policies.planning.rules import OVERWRITE
from policies.state.jobs import Attempt, Goal
from policies.state.server import Server
from policies.state.slots import Slot
from policies.state.steps import Entry, Purpose
from policies.views import Reason


def observe_sent(entry: Entry, attempt: Attempt, slot: Slot, server: Server) -> None:
    """Updates the proxy's picture of the server's caches for a prompt that has just been sent to a slot.

    This does not wait for the result, since the server assigns the slot at once, and may swap it with its RAM cache.
    """
    job, call = attempt.job, entry.step.call
    if not isinstance(call, Prefill | Forward) or not job.request.generates:
        return
    if (slot.cache.is_live and slot.cache.conversation not in (None, job.conversation)) or job.saving.erases:
        _count_eviction(slot.cache, entry, server)
    entry.start = server.model.launch(_query(entry, attempt, server), slot, is_pinned=entry.slot is not None)
    if not entry.step.is_experiment:
        for cache in server.caches():
            cache.conversation = None if cache.conversation is job.conversation else cache.conversation
        slot.cache.conversation = job.conversation


def observe(entry: Entry, attempt: Attempt, server: Server) -> None:
    """Updates the proxy's picture of the server with the result of a prefill, save, forwarded request or other step.

    Call it once it is known in which slot the step ran, if in any.
    """
    call, slot = entry.step.call, attempt.slot
    inference.observe_swap(entry, attempt, server)
    if isinstance(call, Forward):
        _observe_forward(entry, attempt, server)
    elif not isinstance(call, Prefill | Erase | CheckLogits):
        files.observe(call, entry, attempt, server)
    elif slot is None:
        pass
    elif isinstance(call, Prefill):
        _observe_prefill(call, entry, attempt, slot, server)
    elif isinstance(call, Erase) and not entry.failure:
        if slot.cache.conversation is not attempt.job.conversation or attempt.job.saving.erases:
            _count_eviction(slot.cache, entry, server)
        server.replace(slot, SlotCache())
    elif entry.step.purpose is not Purpose.REPLAY or attempt.job.subject or server.caps.is_guarded:
        server.forget(slot, attempt.job.size_tokens)  # only a replay of the job's own reply leaves a slot as it was
    if entry.result == Checked(is_finite=True) and entry.step.purpose is Purpose.REPLAY:
        server.tally("non_finite", "finite")


def observe_launch(slot: Slot | None, entry: Entry, server: Server) -> None:
    """Updates the proxy's picture of the other, idle slots once the server has started on a prompt in one slot.

    On a server that clears idle slots, they are recorded as emptied into its RAM cache. The news can come late, so only
    the slots that were idle before the prompt was sent count.
    """
    for other in server.table.free_slots() if server.caps.clears_idle_slots is not False else ():
        if other is not slot and other.cache.held_tokens and other.used_at <= entry.at:
            other.cache.idle_during_launch = True
            if server.caps.clears_idle_slots:
                server.model.store(other.cache)
                server.replace(other, SlotCache())


def observe_assignment(attempt: Attempt, server: Server) -> None:
    """Updates the proxy's picture of the slots once `/slots` has shown where a prompt sent without `id_slot` landed."""
    entry, slot, caps = attempt.log[-1], attempt.slot, server.caps
    if slot is None or entry.failure is Failure.REFUSED:
        return
    if caps.is_guarded:
        is_safe = server.may_answer_from(slot.cache, attempt.job)
        entry.is_trusted = is_safe and not (slot.cache.is_empty and caps.distrusts_ram_cache)
    if entry.start is None:
        observe_sent(entry, attempt, slot, server)
    observe_launch(slot, entry, server)


def observe_end(attempt: Attempt, slot: Slot, server: Server) -> None:
    """Notes on a slot that saving it to a file was tried, once the background task for that has ended.

    A failed save counts too, since it would otherwise be retried for ever.
    """
    if attempt.job.goal is Goal.PERSIST and not slot.cache.is_empty:
        slot.cache.save_tried = max(slot.cache.save_tried, attempt.job.saving.depth)


def _count_eviction(cache: SlotCache, entry: Entry, server: Server) -> None:
    if cache.conversation is not None and cache.is_live and entry.step.purpose is not Purpose.REWIND:
        server.tally("evictions", cache.conversation.role)


def _query(entry: Entry, attempt: Attempt, server: Server) -> Query:
    call = entry.step.call
    return Query(call.tokens, call.end, call.checkpoints_at) if isinstance(call, Prefill) else server.query(attempt.job)


def _observe_prefill(call: Prefill, entry: Entry, attempt: Attempt, slot: Slot, server: Server) -> None:
    job, result, cache, query = attempt.job, entry.result, slot.cache, _query(entry, attempt, server)
    if call is OVERWRITE and not entry.failure:
        server.replace(slot, SlotCache(scope=job.scope, tokens=call.tokens, held_tokens=1))
    elif entry.step.is_experiment:
        server.forget(slot, call.end)
        if isinstance(result, Prefilled):
            files.observe_reference(entry.step, result, server)
    elif isinstance(result, Prefilled) and result.slot == slot.id:
        _observe_reuse(entry, attempt, result.reused_tokens, server)
        server.model.compute(
            cache, replace(query, user_starts=result.checkpoints_at), result.reused_tokens, Ending.EXACT
        )
        cache.scope, cache.prompt = job.scope, job.prompt
        cache.is_sound = bool(result.logprobs) and not result.has_nan
        inference.judge_restore(attempt, result.reused_tokens, server)
        files.observe_reference(entry.step, result, server)
        if job.forecast is not None:
            job.forecast.end, job.forecast.parked_from, cache.save_tried = call.end, None, Depth.NONE
    elif entry.failure in (Failure.CANCELLED, Failure.TOO_LITTLE_REUSE) and entry.is_trusted and entry.slot is slot:
        # After a cancel, a retry goes on from where the prefill stopped.
        is_as_expected = entry.failure is Failure.CANCELLED
        server.model.compute(cache, query, entry.position * is_as_expected, Ending.CUT_SHORT)
        cache.held_tokens = call.end if is_as_expected else 1  # a guess, until a poll reports the size
        cache.scope, cache.prompt = job.scope, job.prompt if job.forecast else None
    else:
        server.forget(slot, call.end)


def _observe_forward(entry: Entry, attempt: Attempt, server: Server) -> None:
    job, slot, answer = attempt.job, attempt.slot, attempt.answer
    is_trusted = entry.is_trusted or not server.caps.is_guarded or (answer is not None and answer.reused_tokens == 0)
    if answer is not None and job.conversation is not None:
        inference.observe_answer(answer, attempt, server)
    if slot is None:
        # Even for a request that it refused, the server may have swapped any slot.
        for other in server.table.free_slots() if answer is None and not is_trusted else ():
            server.forget(other, other.cache.held_tokens)
    elif answer is None:
        assert isinstance(entry.result, Failed)
        if entry.result.kind is not Failure.REFUSED or entry.result.status >= 500 or not is_trusted:
            server.forget(slot)
    elif job.prompt is None or not attempt.landed_as_expected or not is_trusted:
        server.forget(slot)
        slot.cache.conversation = None
    else:
        _observe_answer(answer, entry, attempt, server)


def _observe_answer(answer: Answered, entry: Entry, attempt: Attempt, server: Server) -> None:
    job, cache, reused = attempt.job, attempt.cache, entry.start.reused if entry.start else 0
    if answer.reused_tokens is not None:
        reused = answer.reused_tokens
        if job.tokens is not None and job.change.keeps_later_messages and entry.start and not attempt.has_prefilled:
            is_shifted = reused > entry.start.shared + MIN_GAIN_TOKENS
            cache.is_approximate |= is_shifted
            server.has_shifted |= (
                is_shifted and attempt.reason is Reason.WARM and server.caps.memory.rolls_back_anywhere
            )
        _observe_reuse(entry, attempt, reused, server)
        inference.observe_drafts(answer, cache, server)
    ending = Ending.REPLY if answer.prompt_tokens is not None or answer.reply_tokens else Ending.CUT_SHORT
    server.model.compute(cache, server.query(job), reused, ending, max(0, answer.reply_tokens - 1))
    cache.prompt, cache.scope, cache.save_tried = job.prompt, job.scope, Depth.NONE
    cache.is_sound = answer.is_varied and not check.is_suspicious(attempt, server)
    cache.had_company, cache.may_be_continued = attempt.had_company, not answer.ended_itself


def _observe_reuse(entry: Entry, attempt: Attempt, reused: int, server: Server) -> None:
    """Corrects the proxy's picture of a slot's cache by the number of cached tokens that the server says it reused.

    Never pass a guessed count, which could wrongly mark a doubtful cache as trustworthy.
    """
    cache = attempt.cache
    expected, prompt_tokens = entry.start.shared if entry.start else 0, cache.held_tokens - cache.reply_tokens
    goes_on = reused + entry.prefilled_tokens > prompt_tokens  # False if the same request was sent again
    if cache.prompt is not None and cache.reply_tokens > 1 and expected >= prompt_tokens and goes_on:
        cache.prompt.reply_returns = reused > prompt_tokens
    if (prompt := attempt.job.prompt) is not None and cache.prompt is not None and attempt.job.extends:
        prompt.reply_returns = cache.prompt.reply_returns
    cache.is_approximate |= reused > expected and server.has_shifted  # the extra tokens came from the RAM cache
    cache.restored_tokens = min(cache.restored_tokens, reused)
    if not reused:
        cache.is_approximate, cache.window_floor = False, 0
