"""What the result of a save or a restore means for its slot and for the catalog of snapshots."""

from dataclasses import replace

from policies.cache.slot_cache import Ending, SlotCache
from policies.calls import Failed, Failure, Prefill, Prefilled, Restore, Save, Transferred
from policies.commands import Log
from policies.planning import tiers
from policies.planning.persist import cuts_to_keep
from policies.records import Kind, Reference, Snapshot
from policies.state import pool
from policies.state.jobs import Attempt
from policies.state.server import Server
from policies.state.steps import Entry, Step


def observe(call: Save | Restore, entry: Entry, attempt: Attempt, server: Server) -> None:
    if isinstance(call, Save):
        _observe_save(call, entry, attempt, server)
    elif attempt.slot is not None:
        _observe_restore(call, entry, attempt, server)


def observe_reference(step: Step, result: Prefilled, server: Server) -> None:
    """Stores the log-probabilities that a prefill gave right after a cache file's tokens, if it was sent for that.

    That file becomes the model's only reference: the file with which a later start tests that the server still computes
    the same. The prefill may have run on the slot as it was saved, or after a restore.
    """
    catalog, call = server.catalog, step.call
    current = catalog.snapshots.get(step.snapshot.name) if step.snapshot else None
    if current is None or result.has_nan:
        return
    assert isinstance(call, Prefill)
    earlier = [other for other in catalog.in_namespace(current.namespace) if other.reference]
    is_in_order = step.is_experiment or not (server.caps.window_tokens or server.caps.may_mix_slots)
    is_alike = is_in_order and server.has_pool_to_itself
    catalog.update(current, reference=Reference(call.tokens[call.start], result.finite_logprobs, is_alike))
    for other in (other for other in earlier if other is not current):
        catalog.update(other, reference=None)


def _observe_save(call: Save, entry: Entry, attempt: Attempt, server: Server) -> None:
    result, job = entry.result, attempt.job
    if isinstance(result, Transferred):
        server.catalog.count_write(result.size_bytes + result.extra_bytes, server.now)
    if call.is_scratch or not call.name:
        return
    if isinstance(result, Transferred) and attempt.slot is not None:
        server.costs.save.observe(result.tokens, _seconds("save", result, server), server.now)
        entry.result = result = _keep(call, result, entry.step.kind, attempt, server)
    server.catalog.abandon(call.name, call.is_indexed)
    server.tally("transfers", "save", "failed" if entry.failure else "done")
    if isinstance(result, Failed) and result.message and result.kind is not Failure.LOST:
        server.out.append(Log("warning", "save failed", {"why": result.message}, once=server.info.label))
        server.costs.observe_failed_save(server.now)
    elif not entry.failure and job.forecast is not None:
        job.forecast.tried_at = 0.0  # another stint may follow in this pause
        server.catalog.drop_outgrown(server.catalog.snapshots[call.name])
    elif not entry.failure and entry.step.kind is Kind.CONVERSATION:
        assert job.tokens is not None and job.conversation is not None
        needed, in_part = [job.tokens[:cut] for cut in cuts_to_keep(job, server)], server.caps.memory.restores_in_part
        server.catalog.drop_superseded(server.key(job.scope), job.conversation.id, needed, in_part)


def _keep(call: Save, saved: Transferred, kind: Kind, attempt: Attempt, server: Server) -> Transferred | Failed:
    assert attempt.slot is not None
    cache, tokens = attempt.cache, attempt.cache.known_tokens
    if not tokens or saved.tokens < len(tokens) or (cache.ending is Ending.EXACT and saved.tokens != len(tokens)):
        pool.observe_size(attempt.slot, saved.tokens, server)  # the server has purged the slot
        return Failed(Failure.BAD_FILE)
    owner = cache.conversation.id if cache.conversation else None
    key, size = server.key(attempt.job.scope), saved.size_bytes
    snapshot = Snapshot(call.name, key, tokens, kind, saved.tokens, size, server.now, None, owner, call.is_indexed)
    server.caps.observe_snapshot(snapshot := replace(snapshot, extra_bytes=saved.extra_bytes))
    if saved.is_seen != call.is_indexed or not server.catalog.commit(snapshot):
        return Failed(Failure.BAD_FILE, "the file was cut short, or is above --slot-dir-size or the disk's room")
    # The prefill speed is stored, since a run that starts from snapshots may never time a long prefill.
    if rate := server.costs.seconds_per_prompt_token:
        server.catalog.keep_model(replace(server.catalog.models[snapshot.namespace], seconds_per_prompt_token=rate))
    return saved


def _observe_restore(call: Restore, entry: Entry, attempt: Attempt, server: Server) -> None:
    job, slot, result, snapshot = attempt.job, attempt.slot, entry.result, server.catalog.snapshots.get(call.name)
    assert slot is not None
    saved = snapshot and (snapshot.held_tokens, snapshot.size_bytes)
    if snapshot is not None and isinstance(result, Transferred) and (result.tokens, result.size_bytes) != saved:
        result = entry.result = Failed(Failure.BAD_FILE)
    if entry.step.is_experiment or snapshot is None or not isinstance(result, Transferred):
        if entry.failure and not entry.step.is_experiment:
            _observe_failed_restore(call, attempt, server)
        server.forget(slot, result.tokens if isinstance(result, Transferred) else 0)
        return
    server.costs.restore.observe(result.tokens, seconds := _seconds("restore", result, server), server.now)
    if seconds > max(1.0, server.costs.prefill_seconds(result.tokens)):
        why = f"one of {result.tokens} tokens took {seconds:.1f} s, longer than their prefill"
        server.log("warning", "restores are slow", once="", why=why)
    cache = SlotCache(scope=job.scope, tokens=snapshot.tokens, held_tokens=snapshot.held_tokens)
    cache.restored_tokens = snapshot.held_tokens
    cache.reply_tokens = snapshot.held_tokens - len(snapshot.tokens)
    cache.ending = Ending.REPLY if cache.reply_tokens else Ending.EXACT
    if server.caps.may_lose_window and server.caps.is_cut_to_window(snapshot):
        cache.window_floor = snapshot.held_tokens
    server.replace(slot, cache)
    if job.conversation is not None:
        # A conversation's file without an owner was saved by an earlier run.
        is_unclaimed = snapshot.kind is Kind.CONVERSATION and snapshot.conversation_id is None
        owner = job.conversation.id if is_unclaimed else snapshot.conversation_id
        kind = snapshot.kind if owner == job.conversation.id or snapshot.kind is Kind.SPARE else Kind.SHARED
        server.catalog.update(snapshot, used_at=server.now, conversation_id=owner, kind=kind)


def _observe_failed_restore(call: Restore, attempt: Attempt, server: Server) -> None:
    if tiers.lacked_room(attempt, server):
        server.caps.observe_pool(is_shared=True)
    elif attempt.log[-1].failure is not Failure.LOST:
        server.tally("transfers", "restore", "failed")
        server.catalog.drop(call.name)


def _seconds(action: str, result: Transferred, server: Server) -> float:
    """Returns how many seconds the save or restore of a cache file took, and adds that time to the metrics.

    If other work ran meanwhile it uses the server's own timing, since the wall clock would also count the batch that
    the save or restore waited for.
    """
    attempts = list(server.table.claims)
    seconds = result.wall_seconds if len(attempts) == 1 and not attempts[0].had_company else result.seconds
    server.tally("transfer_time", action, amount=seconds)
    return seconds
