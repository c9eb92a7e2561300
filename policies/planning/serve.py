"""How to warm a request's slot. Only the next step is chosen, since a sibling or a stream may arrive during any."""

from policies.cache import trust
from policies.cache.catalog import Match
from policies.cache.costs import BATCH_TOKENS, GUESS_S, MIN_GAIN_TOKENS
from policies.cache.slot_cache import Ending, Persisted, SlotCache
from policies.calls import Erase, Failure, Forward, Prefill, Restore, Save
from policies.conversations.registry import ChangeKind
from policies.planning import stops
from policies.planning.rendering import needs_rendering
from policies.planning.rules import (
    OVERWRITE,
    Decision,
    Plan,
    RenderFirst,
    Rule,
    Wait,
    make_reference,
    prefill,
    scrub,
    wait_for_poll,
    was_refused,
)
from policies.planning.save_points import save_points
from policies.prompts.tokens import common_prefix
from policies.state import pool
from policies.state.jobs import Attempt, Job, Step
from policies.state.server import Server
from policies.views import Reason, Verdict

_SIBLING_WAIT_S = 0.25
_RESTORE_RETRIES = 2


def may_land_anywhere(job: Job, has_slot: bool) -> bool:
    return not has_slot or not job.request.can_be_pinned or job.request.width != 1


def _stop_at_nan_or_overflow(attempt: Attempt, server: Server) -> Decision | None:
    if (last := attempt.last) is not None and last.found_nan:
        return Verdict.NON_FINITE
    return Verdict.OVERFLOW if last is not None and last.failure is Failure.OVERFLOW else None


def _place_again_under_a_new_guard(attempt: Attempt, server: Server) -> Decision | None:
    return Verdict.DISPLACED if attempt.slot is None and server.caps.is_guarded and not attempt.was_guarded else None


def _render(attempt: Attempt, server: Server) -> Decision | None:
    prompt = attempt.job.prompt
    is_needed = prompt is not None and prompt.lacks(cut_points=True) and needs_rendering(attempt.job, server)
    return RenderFirst(prompt, with_cut_points=True) if prompt is not None and is_needed else None


def _wait_for_siblings(attempt: Attempt, server: Server) -> Decision | None:
    """They arrive milliseconds apart, and a prefill must know them to stop at their fork."""
    tokens, until = attempt.job.tokens, attempt.granted_at + _SIBLING_WAIT_S
    is_cold = tokens is not None and attempt.position * 2 < len(tokens) and server.caps.uses_snapshots
    is_arriving = any(job.change.kind is ChangeKind.NEW for job in server.rendering)
    return Wait(until) if is_cold and is_arriving and not attempt.log and server.now < until else None


def _empty_all_for_new_adapters(attempt: Attempt, server: Server) -> Decision | None:
    """The server would go on using what it cached under the old scales."""
    if not attempt.job.request.changes_adapters or not server.info.has_adapters or attempt.log:
        return None
    used = (slot for slot in server.table.slots if not slot.cache.is_empty)
    return [step for slot in used for step in scrub(server, slot, erase_first=True)]


def _erase_unsafe_state(attempt: Attempt, server: Server) -> Decision | None:
    """Where the server cannot erase, the next call goes uncached instead."""
    job, slot = attempt.job, attempt.slot
    if slot is None or job.prompt is None or attempt.log or job.is_unaided or not server.caps.can_save:
        return None
    return None if server.may_build_on(slot.cache, job) else [Step("scrub", Erase(), "scrub")]


def _forward_what_cannot_be_warmed(attempt: Attempt, server: Server) -> Decision | None:
    job = attempt.job
    if job.cut_points is None or job.is_unaided or job.request.width != 1 or server.caps.ignores_cache:
        return _forward(attempt, server)
    return _forward(attempt, server) if pool.is_oversized(job, server) else None


def _recompute_after_nan(attempt: Attempt, server: Server) -> Decision | None:
    job = attempt.job
    assert job.tokens is not None and job.cut_points is not None
    call = Prefill(job.tokens, job.cut_points.tail, logprobs=1, is_cached=False, is_for_client=True)
    return prefill(call, "recompute", may_be_held=False) if job.must_recompute else None


def _coalesce_without_a_pin(attempt: Attempt, server: Server) -> Decision | None:
    """At most one prefill. The server may hold most of this prompt already, so it must not stop short of that."""
    job, caps = attempt.job, server.caps
    if attempt.slot is not None and not caps.picks_slots:
        return None
    assert job.prompt is not None and job.cut_points is not None
    if attempt.has_prefilled or job.change.keeps_later_messages or not caps.can_be_steered:
        return _forward(attempt, server)
    if caps.uses_snapshots and not job.prompt.fingerprint.has_history and job.cut_points.preamble >= MIN_GAIN_TOKENS:
        return stops.prefill_to(job.cut_points.preamble, attempt, server, is_saved=True)  # this finds the slot
    end = stops.coalescing_end(job, 0, server) if job.change.new_messages >= stops.MANY_MESSAGES else 0
    is_alone = len(server.table.claims) == 1 and not server.queue
    return stops.prefill_to(end, attempt, server) if is_alone and end >= MIN_GAIN_TOKENS else _forward(attempt, server)


def _steer_on_a_server_that_clears(attempt: Attempt, server: Server) -> Decision | None:
    """Any other request would undo a prefill there. One that cannot be pinned needs it, and so runs alone."""
    job = attempt.job
    if not server.caps.clears_idle_slots:
        return None
    assert job.cut_points is not None
    if job.request.can_be_pinned or attempt.has_prefilled or job.cut_points.tail < MIN_GAIN_TOKENS:
        return _forward(attempt, server)
    return stops.prefill_to(job.cut_points.tail, attempt, server)


def _leave_it_to_the_server(attempt: Attempt, server: Server) -> Decision | None:
    """The client has named a slot that only it knows, or `--cache-reuse` may shift what a prefix would discard."""
    cache, memory = _cache(attempt), server.caps.memory
    is_clients = attempt.reason is Reason.CLIENT and not cache.is_known
    is_untouched = attempt.reason is Reason.WARM and cache.ending is Ending.REPLY
    may_shift = is_untouched and attempt.job.change.keeps_later_messages and memory.name in ("anywhere", None)
    return _forward(attempt, server) if (is_clients or may_shift) and not server.caps.is_guarded else None


def _load_from_ram(attempt: Attempt, server: Server) -> Decision | None:
    """The server looks there only if the slot holds something, and the prompt would keep under half of it."""
    job, slot, conversation = attempt.job, attempt.slot, attempt.job.conversation
    if slot is None or conversation is None or attempt.log or not server.caps.has_ram_tier:
        return None
    if (entry := server.ram.take(conversation)) is None or not server.swap_pays(entry.held_tokens):
        return None
    shared = entry.held_tokens if job.extends else common_prefix(entry.tokens, job.tokens or entry.tokens)
    if shared * 4 < entry.held_tokens or shared < attempt.position + MIN_GAIN_TOKENS:
        return None

    def expect_it(_: object = None) -> None:
        assert entry is not None
        server.replace(slot, entry)
        attempt.position = server.reusable(job, entry)
        attempt.swapped_tokens += entry.held_tokens

    if not server.would_swap(slot.cache, job):
        return [Step("swap", OVERWRITE, "scrub", is_experiment=True, learn=expect_it)]
    expect_it()
    return None


def _avoid_a_needless_swap(attempt: Attempt, server: Server) -> Decision | None:
    """A pin to an empty slot skips the RAM cache."""
    job, slot, caps = attempt.job, attempt.slot, server.caps
    if slot is None or attempt.log or attempt.swapped_tokens or not caps.has_ram_tier or not caps.can_save:
        return None
    cache, costs = slot.cache, server.costs
    is_needless = cache.persisted is Persisted.FULLY or not server.swap_pays(cache.held_tokens)
    pays = costs.swap.seconds(cache.held_tokens, server.now) >= costs.prefill_seconds(
        attempt.position - MIN_GAIN_TOKENS
    )
    return [Step("scrub", Erase(), "scrub")] if is_needless and pays and server.would_swap(cache, job) else None


def _recover_from_a_failed_restore(attempt: Attempt, server: Server) -> Decision | None:
    """A restore does not purge idle slots as a prefill would, so after a refusal the file may be fine."""
    last = attempt.last
    if last is None or not isinstance(last.step.call, Restore) or not last.failure:
        return None
    refusals = sum(isinstance(e.step.call, Restore) and bool(e.failure) for e in attempt.job.entries_here())
    if was_refused(attempt, Restore) and pool.may_be_overfull(server) and refusals <= _RESTORE_RETRIES:
        server.caps.shares_pool = True
        return Verdict.DISPLACED
    server.tally("transfers", "restore", "failed")
    server.catalog.drop(last.step.call.name)
    return scrub(server)


def _restore(attempt: Attempt, server: Server) -> Decision | None:
    job = attempt.job
    assert job.tokens is not None and job.cut_points is not None and job.conversation is not None
    failures = [entry.failure for entry in attempt.log if isinstance(entry.step.call, Restore)]
    if (
        None in failures
        or len(failures) > _RESTORE_RETRIES
        or (_may_keep_reply(attempt) and job.conversation.reply_was_reused)
    ):
        return None
    match = server.best_snapshot(job.scope, job.tokens, len(job.tokens) - 1)
    if match is None or not _allows_restore(match, server):
        return None
    if not server.costs.restore_pays(match.snapshot.held_tokens, match.reusable_tokens - attempt.position, server.now):
        return None
    if _may_hold_more(match, attempt, server):
        # Asking costs a batch at most, while a restore would destroy the slot's checkpoints.
        end = min(stops.other_stops(attempt, match.reusable_tokens, server), default=job.cut_points.tail)
        loss = server.costs.restore.seconds(match.snapshot.held_tokens, server.now) / server.costs.prefill_seconds(1)
        least = match.reusable_tokens - int(loss) - MIN_GAIN_TOKENS
        return stops.prefill_to(max(end, match.reusable_tokens), attempt, server, min_reuse=least)
    is_wanted_in_ram, size = attempt.swapped_tokens and _cache(attempt).prompt is None, match.reusable_tokens
    plan = [
        *scrub(server, erase_first=not is_wanted_in_ram),
        Step(f"restore {size}", Restore(match.snapshot.name), match),
    ]
    if not (server.caps.pads_window and server.caps.may_mix_slots) or size + 1 >= len(job.tokens):
        return plan
    # In a shared pool any batch may take the padding cell. One more token leaves a checkpoint, which does not need it.
    until = max((_prefills_until(other, server) for other in server.serving() if other is not attempt), default=0.0)
    call = Prefill(job.tokens, size + 1, size, is_for_client=True)
    return Wait(until) if until > server.now else [*plan, Step(f"prefill {size + 1}", call, "secure")]


def _wait_for_a_restored_window(attempt: Attempt, server: Server) -> Decision | None:
    others = (other for other in server.serving() if other is not attempt and other.verdict is None)
    steps = (step for other in others for step in (*other.plan, *(e.step for e in other.log[-1:] if not e.result)))
    return Wait() if any(step.tag == "secure" for step in steps) else None


def _prefills_until(attempt: Attempt, server: Server) -> float:
    """An estimate, since a reply that is not streamed does not show when it begins."""
    last = attempt.last
    if last is None or last.result is not None or attempt.has_first_token:
        return 0.0
    start = last.step.call.start if isinstance(last.step.call, Prefill) else attempt.position
    end = last.step.call.end if isinstance(last.step.call, Prefill) else attempt.job.size_tokens
    return last.at + GUESS_S + 2 * (server.costs.call_seconds + server.costs.prefill_seconds(end - start))


def _save_or_prefill(attempt: Attempt, server: Server) -> Decision | None:
    cache, position = _cache(attempt), attempt.position
    saves = {} if cache.is_approximate else save_points(attempt, server)
    saves = {end: kind for end, kind in saves.items() if all(e.step.label != f"save {end}" for e in attempt.log)}
    if position in saves and cache.ending is Ending.EXACT and len(cache.tokens) == position and cache.is_sound:
        return [Step(f"save {position}", Save(), saves[position])]
    start = max(position, cache.held_tokens) if _may_keep_reply(attempt) else position
    end = min([*(end for end in saves if end > start), *stops.other_stops(attempt, start, server)], default=None)
    return None if end is None else stops.prefill_to(end, attempt, server, is_saved=end in saves)


def _forward(attempt: Attempt, server: Server) -> Plan:
    return [Step("forward", Forward(holds_start=not attempt.job.ended(Verdict.FALSE_ALARM)))]


RULES: tuple[Rule, ...] = (
    _stop_at_nan_or_overflow,
    wait_for_poll,
    _place_again_under_a_new_guard,
    _render,
    _wait_for_siblings,
    _wait_for_a_restored_window,
    _empty_all_for_new_adapters,
    _erase_unsafe_state,
    _load_from_ram,
    _avoid_a_needless_swap,
    _forward_what_cannot_be_warmed,
    _recompute_after_nan,
    _coalesce_without_a_pin,
    _steer_on_a_server_that_clears,
    _leave_it_to_the_server,
    _recover_from_a_failed_restore,
    make_reference,
    _restore,
    _save_or_prefill,
    _forward,
)


def _cache(attempt: Attempt) -> SlotCache:
    assert attempt.slot is not None
    return attempt.slot.cache


def _may_keep_reply(attempt: Attempt) -> bool:
    """If the new prompt repeats the previous reply, the slot is good up to that reply's end."""
    job, cache = attempt.job, _cache(attempt)
    assert job.tokens is not None
    has_previous_turn = cache.ending is Ending.REPLY and cache.conversation is job.conversation and job.extends
    return has_previous_turn and common_prefix(cache.known_tokens, job.tokens) == len(cache.known_tokens)


def _may_hold_more(match: Match, attempt: Attempt, server: Server) -> bool:
    """Its own slot may have checkpoints that the proxy does not know of, and enough to gain for a look."""
    job, cache, costs = attempt.job, _cache(attempt), server.costs
    assert job.tokens is not None
    if attempt.has_prefilled or server.caps.is_guarded or (attempt.reason is not Reason.WARM and cache.prompt is None):
        return False
    known, rest = common_prefix(cache.known_tokens, job.tokens), len(job.tokens) - match.reusable_tokens
    gain = rest if known == len(cache.known_tokens) else known - match.reusable_tokens
    gain_s = costs.prefill_seconds(gain) + costs.restore.seconds(match.snapshot.held_tokens, server.now)
    is_unsure = server.caps.memory.uses_checkpoints or cache.ending is not Ending.EXACT or not cache.is_known
    return is_unsure and not cache.is_empty and 2 * gain_s > costs.prefill_seconds(min(BATCH_TOKENS, len(job.tokens)))


def _allows_restore(match: Match, server: Server) -> bool:
    caps, snapshot = server.caps, match.snapshot
    if caps.distrusts_ram_cache and snapshot.held_tokens > trust.longest_without_swap(match.reusable_tokens):
        return False
    if not caps.may_lose_window or not trust.is_cut_to_window(snapshot, caps):
        return True
    # A file with only the last window must not meet a request that the server places by itself.
    running = (attempt for attempt in server.serving() if attempt.verdict is None)
    return not any(may_land_anywhere(attempt.job, attempt.slot is not None) for attempt in running)
