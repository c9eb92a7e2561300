"""What each result says about its slot. `inference` draws the conclusions about the server."""

from dataclasses import replace

from policies.cache import trust
from policies.cache.catalog import Match
from policies.cache.costs import MIN_GAIN_TOKENS
from policies.cache.slot_cache import Ending, Persisted, SlotCache
from policies.calls import (
    COPY_TO_RAM,
    Answered,
    Checked,
    CheckLogits,
    Erase,
    Failed,
    Failure,
    Forward,
    Prefill,
    Prefilled,
    Restore,
    Save,
    Transferred,
)
from policies.commands import Log
from policies.planning import check, inference
from policies.planning.persist import cuts_to_keep
from policies.planning.rules import OVERWRITE
from policies.prompts.tokens import Tokens, common_prefix
from policies.records import Kind, Snapshot
from policies.state import pool
from policies.state.forecasts import Forecast
from policies.state.jobs import Attempt, Entry, Goal
from policies.state.server import Server
from policies.state.slots import Slot
from policies.views import Reason


def observe(entry: Entry, attempt: Attempt, server: Server) -> None:
    """Call once it is known in which slot the call ran, if in any."""
    call, result, slot = entry.step.call, entry.result, attempt.slot
    if isinstance(call, Forward):
        _observe_forward(entry, attempt, server)
    elif isinstance(call, Save):
        _observe_save(call, entry, attempt, server)
    elif slot is None:
        pass
    elif isinstance(call, Prefill):
        _observe_prefill(call, entry, attempt, slot, server)
    elif isinstance(call, Erase) and not entry.failure:
        attempt.swapped_tokens = 0
        server.replace(slot, SlotCache())
    elif isinstance(call, Restore):
        _observe_restore(call, entry, attempt, slot, server)
    elif not isinstance(call, CheckLogits) or call.prompt is not None or attempt.job.subject or server.caps.is_guarded:
        server.forget(slot, attempt.job.size_tokens)  # only a replay of its own reply leaves a slot as it was
    if result == Checked(is_finite=True) and entry.step.tag == "replay":
        server.tally("non_finite", "finite")
    if entry.step.learn is not None and not entry.failure:
        entry.step.learn(result)


def observe_launch(slot: Slot | None, entry: Entry, server: Server) -> None:
    """A call has started in this slot. The news can come late, so only slots that were idle before it count."""
    for other in server.table.free_slots() if server.caps.clears_idle_slots is not False else ():
        if other is not slot and other.cache.held_tokens and other.used_at <= entry.at:
            other.cache.idle_during_launch = True
            if server.caps.clears_idle_slots:
                server.replace(other, SlotCache())


def observe_assignment(attempt: Attempt, server: Server) -> None:
    """A poll has shown where its call without a pin landed."""
    entry, slot, caps = attempt.log[-1], attempt.slot, server.caps
    if slot is None or entry.failure is Failure.REFUSED:
        return
    if caps.is_guarded:
        is_safe = server.may_answer_from(slot.cache, attempt.job)
        entry.is_trusted = is_safe and not (slot.cache.is_empty and caps.distrusts_ram_cache)
    server.seat(attempt, slot)
    observe_launch(slot, entry, server)


def _observe_prefill(call: Prefill, entry: Entry, attempt: Attempt, slot: Slot, server: Server) -> None:
    job, result, cache, caps = attempt.job, entry.result, slot.cache, server.caps
    if call is COPY_TO_RAM and entry.failure is Failure.REFUSED:
        server.ram.put_copy(cache)
        server.costs.swap.observe(cache.held_tokens, server.now - entry.at, server.now)
    elif entry.step.is_experiment:
        server.forget(slot, call.end)
        if call is OVERWRITE and not entry.failure:
            server.replace(slot, SlotCache(scope=job.scope, held_tokens=1, ending=Ending.REPLY))
    elif isinstance(result, Prefilled) and result.slot == slot.id:
        checkpoints = caps.memory.checkpoints_left(
            cache.checkpoints, result.reused_tokens, call.end, server.info.ubatch
        )
        checkpoints += result.checkpoints_at[-1:] * caps.memory.marks_user_messages
        _observe_reuse(cache, call.tokens, result.reused_tokens, server)
        if job.forecast is not None:
            _observe_work_ahead(job.forecast, result, cache)
        cache.advance(call.tokens[: call.end], Ending.EXACT, call.end, result.reused_tokens, checkpoints)
        cache.scope, cache.prompt = job.scope, job.prompt
        cache.is_sound = bool(result.logprobs) and not result.has_nan
        inference.judge_restore(attempt, result.reused_tokens, server)
    elif entry.failure is Failure.CANCELLED and entry.is_trusted and entry.slot is slot:
        cache.advance(call.tokens[: call.end], Ending.CUT_SHORT, call.end, call.start, [])  # a retry goes on from there
        cache.scope, cache.prompt = job.scope, None
    elif entry.failure is Failure.TOO_LITTLE_REUSE and entry.is_trusted and job.goal is Goal.PERSIST:
        cache.advance(call.tokens[: call.end], Ending.CUT_SHORT, call.end, 0, [])  # a rewind that went further back
        cache.prompt = None
    else:
        server.forget(slot, call.end)


def _observe_work_ahead(forecast: Forecast, result: Prefilled, cache: SlotCache) -> None:
    if cache.ending is Ending.REPLY and cache.prompt is forecast.base:
        forecast.observe_echo(is_reused := result.reused_tokens >= cache.held_tokens)
        forecast.conversation.reply_was_reused = is_reused
    forecast.end, cache.persisted = result.reused_tokens + result.prefilled_tokens, Persisted.NO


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
        server.unseat(slot)
        server.forget(slot)
    else:
        _observe_answer(answer, attempt, slot.cache, server)


def _observe_answer(answer: Answered, attempt: Attempt, cache: SlotCache, server: Server) -> None:
    job, memory, size = attempt.job, server.caps.memory, attempt.job.size_tokens
    reused = attempt.position if answer.reused_tokens is None else answer.reused_tokens
    if job.tokens is not None and job.change.keeps_later_messages and not attempt.has_prefilled:
        is_shifted = reused > common_prefix(cache.known_tokens, job.tokens) + MIN_GAIN_TOKENS
        cache.is_approximate |= is_shifted
        server.has_shifted |= is_shifted and attempt.reason is Reason.WARM and not memory.uses_checkpoints
    checkpoints = []
    if answer.reused_tokens is not None:
        _observe_reuse(cache, job.tokens, reused, server)
    if answer.reused_tokens is not None or (answer.reply_tokens and job.exact_tokens):
        checkpoints = memory.checkpoints_left(cache.checkpoints, reused, size, server.info.ubatch)
        if job.cut_points is not None and memory.marks_user_messages:
            checkpoints.append(job.cut_points.last_user)
    known = job.tokens if job.tokens is not None else cache.known_tokens[:reused]
    ending = Ending.REPLY if answer.prompt_tokens is not None or answer.reply_tokens else Ending.CUT_SHORT
    cache.advance(known, ending, size + max(0, answer.reply_tokens - 1), reused, checkpoints)
    cache.has_unlisted_checkpoints |= answer.reply_tokens > 0 and not job.exact_tokens  # stopped before any count came
    cache.prompt, cache.scope, cache.persisted = job.prompt, job.scope, Persisted.NO
    cache.is_sound = answer.is_varied and not check.is_suspicious(attempt, server)
    cache.had_company = attempt.had_company


def _observe_reuse(cache: SlotCache, tokens: "Tokens | None", reused: int, server: Server) -> None:
    """Only for a count that the server reported: a guess must never lift a restriction."""
    known = cache.known_tokens
    shared = common_prefix(known, tokens) if tokens is not None else len(known)
    own = cache.held_tokens if shared == len(known) and cache.is_known else shared
    if server.caps.has_ram_tier and cache.prompt is not None and own * 2 < cache.held_tokens:
        server.ram.put_copy(cache)  # the server did, before so deep an edit
    cache.is_approximate |= reused > own and server.has_shifted  # the rest came from the RAM cache
    if not reused:
        cache.is_approximate = False
        cache.window_floor = cache.restored_tokens = 0


def _observe_save(call: Save, entry: Entry, attempt: Attempt, server: Server) -> None:
    result, slot = entry.result, attempt.slot
    if isinstance(result, Transferred):
        server.catalog.count_write(result.size_bytes, server.now)
    if call.is_scratch or not call.name:
        return
    if isinstance(result, Transferred) and slot is not None:
        server.costs.save.observe(result.tokens, _seconds("save", result, server), server.now)
        entry.result = result = _keep(call, result, entry, attempt, server)
    server.catalog.abandon(call.name, call.is_indexed)
    server.tally("transfers", "save", "failed" if entry.failure else "done")
    if isinstance(result, Failed) and result.message and result.kind is not Failure.LOST:
        server.out.append(Log("warning", "save failed", {"why": result.message}, once=server.info.label))
        server.costs.save.observe_failure(server.now)
    elif not entry.failure and entry.step.tag is Kind.CONVERSATION:
        job = attempt.job
        assert job.tokens is not None and job.cut_points is not None and job.conversation is not None
        job.conversation.saved_tokens = min(len(job.tokens), job.conversation.prompt_tokens or len(job.tokens))
        needed = [job.tokens[:cut] for cut in cuts_to_keep(job, server)]
        in_part = server.caps.memory.restores_in_part
        server.catalog.drop_superseded(server.key(job.scope), job.conversation.id, needed, in_part)


def _keep(call: Save, saved: Transferred, entry: Entry, attempt: Attempt, server: Server) -> Transferred | Failed:
    slot = attempt.slot
    assert slot is not None
    cache, tokens = slot.cache, slot.cache.known_tokens
    if not tokens or saved.tokens < len(tokens) or (cache.ending is Ending.EXACT and saved.tokens != len(tokens)):
        pool.observe_size(slot, saved.tokens, server)  # the server has purged the slot
        return Failed(Failure.BAD_FILE)
    kind = entry.step.tag
    assert isinstance(kind, Kind)
    owner = cache.conversation.id if cache.conversation else None
    key, size = server.key(attempt.job.scope), saved.size_bytes
    snapshot = Snapshot(call.name, key, tokens, kind, saved.tokens, size, server.now, None, owner, call.is_indexed)
    trust.observe_snapshot(snapshot, server.caps)
    if saved.is_seen != call.is_indexed or not server.catalog.commit(snapshot):
        return Failed(Failure.BAD_FILE, "the file was cut short, or is above --slot-dir-size")
    if rate := server.costs.seconds_per_prompt_token:  # a run that starts from snapshots may never time a long prefill
        server.catalog.keep_model(replace(server.catalog.models[snapshot.namespace], seconds_per_prompt_token=rate))
    return saved


def _observe_restore(call: Restore, entry: Entry, attempt: Attempt, slot: Slot, server: Server) -> None:
    job, result, snapshot = attempt.job, entry.result, server.catalog.snapshots.get(call.name)
    saved = snapshot and (snapshot.held_tokens, snapshot.size_bytes)
    if snapshot is not None and isinstance(result, Transferred) and (result.tokens, result.size_bytes) != saved:
        result = entry.result = Failed(Failure.BAD_FILE)
    if entry.step.is_experiment or snapshot is None or not isinstance(result, Transferred):
        server.forget(slot, result.tokens if isinstance(result, Transferred) else 0)
        return
    server.costs.restore.observe(result.tokens, seconds := _seconds("restore", result, server), server.now)
    if seconds > max(1.0, server.costs.prefill_seconds(result.tokens)):
        why = f"one of {result.tokens} tokens took {seconds:.1f} s, longer than their prefill"
        server.log("warning", "restores are slow", once="", why=why)
    cache = SlotCache(scope=job.scope, tokens=snapshot.tokens, held_tokens=snapshot.held_tokens)
    cache.restored_tokens = len(snapshot.tokens)
    cache.ending = Ending.EXACT if snapshot.held_tokens == len(snapshot.tokens) else Ending.REPLY
    if server.caps.may_lose_window and trust.is_cut_to_window(snapshot, server.caps):
        cache.window_floor = snapshot.held_tokens
    if job.goal is Goal.PERSIST:
        cache.prompt, cache.is_sound = job.prompt, True
    server.replace(slot, cache)
    if isinstance(entry.step.tag, Match) and job.conversation is not None:
        is_unclaimed = snapshot.kind is Kind.CONVERSATION and snapshot.conversation_id is None  # of an earlier run
        owner = job.conversation.id if is_unclaimed else snapshot.conversation_id
        kind = snapshot.kind if owner == job.conversation.id else Kind.SHARED
        server.catalog.update(snapshot, used_at=server.now, conversation_id=owner, kind=kind)


def _seconds(action: str, result: Transferred, server: Server) -> float:
    """Beside other work, the wall clock would also count the batch that the transfer waited for."""
    attempts = list(server.table.claims)
    seconds = result.wall_seconds if len(attempts) == 1 and not attempts[0].had_company else result.seconds
    server.tally("transfer_time", action, amount=seconds)
    return seconds
