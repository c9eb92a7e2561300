"""Finding out how a model rolls back, how its server treats its caches, and which stored snapshots are its own.

It takes about 100 tokens, and runs only where slots can be saved or the model has a sliding window.
"""

import hashlib
from collections.abc import Generator
from dataclasses import replace

import orjson

from policies.cache import memory, references
from policies.cache.model import Query
from policies.cache.slot_cache import Ending, SlotCache, scope_of
from policies.calls import Erase, Erased, Failed, Failure, Prefill, Prefilled, Restore, Save, Transferred
from policies.planning import delays, window
from policies.planning.forecasting import is_expected_first
from policies.planning.probes import ask_for_reference, probe, scratch_file, try_calls
from policies.planning.rules import OVERWRITE, Decision, Procedure, Wait, scrub, wait_for_poll
from policies.prompts.fingerprint import CHECKPOINT_DISTANCE
from policies.prompts.tokens import common_prefix, pack
from policies.records import Logprobs, StoredModel
from policies.state.jobs import Attempt, Job
from policies.state.server import Server
from policies.views import Verdict

# Token positions in the probe's prompts. The first prompt is long enough for a checkpoint on any build.
_FIRST_END, _MARKS, _SECOND_END, _FORK = 72, (74, 77), 84, 82
_SHORT_TOKENS = 8
_COST_TOKENS = 256  # a calibration takes about as long as the prefill of so many tokens
_TOLERANCE = 0.03  # batching alone moves a log-probability by less than this


def calibrate(attempt: Attempt, server: Server) -> Procedure:
    caps = server.caps
    while wait := wait_for_poll(attempt, server):
        yield wait
    own = (yield from _probe(attempt, server)) if caps.namespace is None and caps.restores_may_work else None
    if caps.pins_use_ram_cache is None and (caps.may_keep_whole_window or server.info.has_adapters or caps.can_save):
        yield from _try_the_ram_cache(attempt, server)
    yield from _try_another_slot(attempt, server)
    if own is not None:
        yield from _identify(own, attempt, server)
    if caps.namespace is not None and not caps.is_vetted:
        yield from window.vet(attempt, server)
    if not attempt.cache.is_known:
        yield [probe(Erase() if caps.can_save else OVERWRITE)]


def can_wait_for_a_pause(job: Job, server: Server) -> bool:
    """True if the proxy's short test of a model that a router has just loaded can wait until after this request.

    The request must have nothing to gain from stored cache files, and a later test needs another slot or the server's
    RAM cache. A long prompt does not put the test off: a prompt that may be too long for the RAM cache is also so long
    that the test adds next to nothing to its wait.
    """
    caps, tokens = server.caps, job.tokens or pack()
    if not server.info.is_in_router or server.served_at > server.connected_at or caps.may_keep_whole_window:
        return False
    has_room = server.info.slot_count > 1 or bool(caps.has_ram_cache)
    is_short = delays.allowance_seconds(job.size_tokens, server) < server.costs.prefill_seconds(_COST_TOKENS)
    stored = server.catalog.of_name(server.info.name)
    return has_room and is_short and all(common_prefix(each.tokens, tokens) < _COST_TOKENS for each in stored)


def is_same_model(a: Logprobs, b: Logprobs) -> bool:
    """True if two models' answers to one test prompt list about the same top tokens and log-probabilities.

    This shows changes to a model that its metadata does not.
    """
    common = a.keys() & b.keys()
    return len(common) >= max(1, len(a) - 1) and all(abs(a[token] - b[token]) <= _TOLERANCE for token in common)


def _probe(attempt: Attempt, server: Server) -> Generator[Decision, None, StoredModel | None]:
    """Yields test prompts and saves that show how far the model can roll its cache back, and how its cache files grow.

    It sends a prompt, a second that extends it, and a third that differs from the second just before its end, and saves
    the slot along the way. Returns a record that identifies the model, or None if a step fails.
    """
    caps, text, save = server.caps, server.info.probe_tokens, scratch_file(server)
    fork = text[:_FORK] + pack([text[_FORK] + 1])
    prompts = Prefill(text, _SECOND_END, _FIRST_END, _MARKS, logprobs=5), Prefill(fork, len(fork), logprobs=5)
    results = yield from try_calls(
        attempt, Prefill(text, _FIRST_END, logprobs=5, is_cached=False), save, *prompts, save, Erase(), save
    )
    if isinstance(results[0], Prefilled):
        caps.observe_batches(results[0])
    match results:
        case [_, Transferred() as first, Prefilled() as marked, Prefilled() as forked, Transferred() as last, _, empty]:
            caps.observe_probe(_memory(forked.reused_tokens, server), marked, first, last)
        case [*_, Failed(message=message)] if isinstance(attempt.log[-1].step.call, Save):
            caps.failed_saves.observe(f"saving gave {message}", server.now)
            server.log("warning", "snapshots are off", once="", why=caps.failed_saves.why)
            return None
        case _:
            yield Verdict.FAILED
            return None
    _observe_files(first, last, empty if isinstance(empty, Transferred) else None, server)
    has_window = bool(caps.window_tokens) and not caps.memory.rolls_back_anywhere
    while has_window and not caps.reports_sizes and server.polled_tick <= attempt.log[0].tick:
        yield Wait(for_poll=True)
    # The builds that report the size of their slots are also those that cannot reuse a saved window as it is.
    caps.observe_padding(is_needed=has_window and caps.reports_sizes)
    if caps.pads_window and not server.location.is_visible:
        window.give_up("to reuse a saved sliding window, the proxy must see the folder (--slot-dir)", server)
    # The size of the probe's file stands for the cache layout, which the server does not report.
    identity = hashlib.sha256(orjson.dumps([*server.info.identity, last.size_bytes])).hexdigest()
    settings = server.info.settings.state_settings if server.info.settings else None
    return StoredModel("", identity, forked.finite_logprobs, settings)


def _identify(own: StoredModel, attempt: Attempt, server: Server) -> Procedure:
    """Yields the steps that find which model of an earlier run the server has loaded, and adopts its cache files.

    If no stored model matches, the server's model is recorded as a new one.
    """
    caps, job = server.caps, attempt.job
    # No request may interrupt this and meet a state that is not proved yet.
    was_in_pause, job.is_in_pause = job.is_in_pause, False
    for model in _candidates(own, server):
        if (yield from _still_holds(model, attempt, server)):
            own = replace(model, settings=own.settings if model.settings is None else model.settings)
            break
    job.is_in_pause = was_in_pause
    if own.seconds_per_prompt_token:
        server.costs.assumed_seconds_per_prompt_token = own.seconds_per_prompt_token
    server.costs.drafts = own.drafts
    caps.identify(namespace := own.namespace or server.catalog.new_namespace())
    server.catalog.keep_model(replace(own, namespace=namespace, name=server.info.name))
    for snapshot in server.catalog.in_namespace(namespace):
        caps.observe_snapshot(snapshot)
    _keep_the_reference(attempt, server)


def _keep_the_reference(attempt: Attempt, server: Server) -> None:
    """Records that a slot holds the cache file that was just restored to verify the model, so that it is not erased.

    This is done only if the proxy would otherwise restore the same file again, as its first preload after a start.
    """
    snapshot, call = (
        references.reference_of(server.catalog.in_namespace(server.caps.namespace)),
        attempt.log[-1].step.call,
    )
    if snapshot is None or attempt.slot is None or not isinstance(call, Prefill) or call.start != len(snapshot.tokens):
        return
    if is_expected_first(snapshot, server):
        server.observe_lora(scope_of(snapshot).lora)
        cache = SlotCache(scope=scope_of(snapshot), restored_tokens=call.start)
        server.model.compute(cache, Query(call.tokens, call.end), call.start, Ending.EXACT)
        server.replace(attempt.slot, cache)


def _try_the_ram_cache(attempt: Attempt, server: Server) -> Procedure:
    """Yields test prompts that show whether a request sent with `id_slot` can load from the server's RAM cache.

    The test pushes a short prompt out of the slot, sends it again, and records whether it was still cached.
    """
    caps = server.caps
    if caps.has_ram_cache is False:
        caps.observe_ram_cache(is_used_by_pins=False)
        return
    # The text's end is used, since the RAM cache would not store a prefix of a prompt that it already has.
    short = server.info.probe_tokens[-_SHORT_TOKENS - 1 :]
    calls = Prefill(short, _SHORT_TOKENS, is_cached=False), OVERWRITE, Prefill(short, len(short))
    match (yield from try_calls(attempt, *calls)):
        case [Prefilled() as first, _, Prefilled() as again]:
            caps.observe_batches(first)
            caps.observe_ram_cache(is_used_by_pins=again.reused_tokens > 1)
        case _:
            yield Verdict.FAILED


def _try_another_slot(attempt: Attempt, server: Server) -> Procedure:
    """Yields a test that shows whether the server clears idle slots, and records the outcome.

    The test puts a token into one slot, sends a prompt to another, and sees whether the token is still there.
    """
    caps, other = server.caps, next((slot for slot in server.table.free_slots() if slot.cache.is_empty), None)
    if (
        caps.clears_idle_slots is None
        and caps.can_save
        and other
        and len(server.table.claims) == 1
        and not server.queue
    ):
        yield [probe(OVERWRITE), *scrub(server, other), replace(probe(Erase()), slot=attempt.slot)]
        if not isinstance(erased := attempt.log[-1].result, Erased):
            yield Verdict.FAILED
        else:
            caps.observe_idle_slot(was_cleared=erased.tokens == 0)


def _observe_files(first: Transferred, last: Transferred, empty: Transferred | None, server: Server) -> None:
    caps = server.caps
    server.costs.observe_sizes(*caps.state_bytes)
    server.costs.observe_first_save(last.size_bytes, min(first.seconds, last.seconds), empty.seconds if empty else 0)
    server.location.is_visible = last.is_seen
    if server.catalog.has_folder and not last.is_seen:
        why = "--slot-dir is not this server's --slot-save-path"
        server.log("warning", "snapshots last for this run only", once="", why=why)
    # If only the file's size is known, a recurrent state could be taken for a window.
    if empty and empty.layout and (last.is_seen or caps.memory.rolls_back_anywhere or caps.window_tokens):
        caps.observe_layout(empty.layout)


def _memory(reused_by_fork: int, server: Server) -> memory.Memory:
    if reused_by_fork == _FORK:  # a window that is longer than the probe can also roll back exactly
        return memory.SPACED_CHECKPOINTS if server.caps.keeps_checkpoints else memory.FULL
    if reused_by_fork >= _SECOND_END - CHECKPOINT_DISTANCE - 1:  # a window goes back one token further
        return memory.CHECKPOINTS
    if reused_by_fork >= _FIRST_END:
        return memory.USER_CHECKPOINTS
    return memory.SPACED_CHECKPOINTS if reused_by_fork else memory.NO_CHECKPOINTS


def _candidates(own: StoredModel, server: Server) -> list[StoredModel]:
    """Returns the models recorded in earlier runs that may be the one now loaded, going by metadata and a test answer.

    Those with the most bytes of cache files come first.
    """
    found = [
        model
        for model in server.catalog.models.values()
        if model.identity == own.identity
        and (None in (model.settings, own.settings) or model.settings == own.settings)
        and is_same_model(model.fingerprint, own.fingerprint)
    ]
    return sorted(found, key=lambda m: -sum(s.size_bytes for s in server.catalog.in_namespace(m.namespace)))


def _still_holds(model: StoredModel, attempt: Attempt, server: Server) -> Generator[Decision, None, bool]:
    """Yields the steps that test a model's stored cache files on this server, and returns True if they are valid.

    The test restores one file, and compares the next token's log-probabilities with those noted earlier. Files that are
    too long for this one to vouch for are dropped.
    """
    stored = server.catalog.in_namespace(model.namespace)
    if not stored or server.caps.why_no_restores:
        return True
    if (snapshot := references.reference_of(stored)) is None or (reference := snapshot.reference) is None:
        return False
    spare = (slot for slot in server.table.free_slots() if not slot.cache.is_empty and not slot.cache.is_live)
    used = sorted(spare, key=lambda slot: slot.cache.held_tokens)
    # If the restore is refused, try a used slot, since a restore purges no idle slot from a full pool.
    for room in (None, *used * server.caps.may_mix_slots):
        yield ask_for_reference(snapshot, server, room)
        if attempt.log[-1].failure is not Failure.REFUSED or not isinstance(attempt.log[-1].step.call, Restore):
            break
    answer, knows_settings = attempt.log[-1].result, None not in (model.settings, server.info.settings)
    now = answer.finite_logprobs if isinstance(answer, Prefilled) else {}
    if not references.agree(reference, now, knows_settings=knows_settings):
        why = "the server's answers differ"
        server.log("info", "stored snapshots are not used", once=f"{server.id} {model.namespace}", why=why)
        yield scrub(server, erase_first=True)  # so that the server neither reuses the wrong state nor caches it in RAM
        return False
    for each in (each for each in stored if not references.vouches_for(snapshot, each)):
        server.catalog.drop(each.name)
    return True
