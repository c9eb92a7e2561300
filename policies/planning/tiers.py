"""Bringing a prompt's state into its slot, from the server's RAM cache or from a file."""

from policies.cache.catalog import Match
from policies.cache.costs import BATCH_TOKENS, MIN_GAIN_TOKENS
from policies.cache.model import Start, longest_without_swap
from policies.cache.slot_cache import Ending, SlotCache
from policies.calls import Failure, Prefill, Restore
from policies.planning import stops
from policies.planning.rules import ERASE, SWAP, Decision, Plan, scrub
from policies.prompts.tokens import after_picture, pack
from policies.records import Kind
from policies.state import pool
from policies.state.jobs import Attempt, Job
from policies.state.server import Server
from policies.state.steps import Purpose, Step
from policies.views import Verdict

_RESTORE_RETRIES = 2


def may_land_anywhere(job: Job, has_slot: bool) -> bool:
    return not has_slot or not job.request.can_be_pinned or job.request.width != 1


def start_after_swap(job: Job, cache: SlotCache, server: Server) -> Start | None:
    """Returns what a prompt could reuse from the server's RAM cache if its slot were swapped out first, or None.

    This is for a prompt of which the RAM cache holds more than the slot, but for which the server would prefer the
    slot. The result is None unless forcing that swap saves time.
    """
    if not server.caps.has_ram_tier or (start := server.start(job, cache)).source is not cache:
        return None
    alone = job.bill.turn.start if job.bill.turn else None
    is_as_alone = alone is not None and MIN_GAIN_TOKENS < alone.reused <= start.reused and not server.has_company(job)
    if is_as_alone and server.caps.has_draft_state:
        # Beside a draft an entry's size is not known. The entry may be gone, and the swap would lose the slot's prefix.
        return None
    loaded = server.start(job, SlotCache(scope=job.scope, tokens=pack([0]), held_tokens=1))
    pays = _load_pays(job, loaded, start.reused, server.costs.swap_seconds(cache.held_tokens, server.now), server)
    is_erased = server.caps.can_save and server.is_worthless(cache)
    return loaded if pays and (is_erased or loaded.source not in server.model.would_drop(cache)) else None


def _load_pays(job: Job, loaded: Start, reused: int, also_s: float, server: Server) -> bool:
    """True if loading an entry of the server's RAM cache is a quicker way to a request's prompt than the alternative.

    The alternative is to restore a cache file if one pays, or else to prefill on from the `reused` tokens in the slot.
    """
    costs, match = server.costs, file_for(job, reused, server)
    other_s = costs.prefill_seconds(loaded.reused - (match.reusable_tokens if match else reused) - MIN_GAIN_TOKENS)
    # An entry keeps its checkpoints, so it is allowed to take longer than a file.
    if match is not None:
        other_s += 4 * costs.restore_seconds(match.snapshot.held_tokens, server.now) + costs.lost_draft_seconds
    return also_s + costs.swap_seconds(loaded.source.held_tokens, server.now) < other_s


def load_from_ram(attempt: Attempt, server: Server) -> Decision | None:
    """Returns the steps that make the server load a prompt's cache from its RAM cache, or None if that would not pay.

    The steps leave only one token in the slot, since the server looks into its RAM cache only when the slot is of
    little use.
    """
    has_begun = any(entry.step.purpose is not Purpose.ERASE for entry in attempt.log)
    if attempt.slot is None or has_begun or start_after_swap(attempt.job, attempt.cache, server) is None:
        return None
    return [
        *[ERASE] * (server.caps.can_save and attempt.cache.held_tokens > 0 and _is_not_for_ram(attempt, server)),
        SWAP,
    ]


def avoid_a_needless_swap(attempt: Attempt, server: Server) -> Decision | None:
    """Returns the steps that erase a slot whose contents the server would copy to its RAM cache in vain or too slowly.

    Returns None if there is no such copy to avoid.
    """
    if attempt.slot is None or attempt.log or not server.caps.has_ram_tier or not server.caps.can_save:
        return None
    cache, start = attempt.cache, server.start(attempt.job, attempt.cache)
    if not start.swaps or not _is_not_for_ram(attempt, server):
        return None
    if start.source is not cache:
        is_slow = not server.swap_pays(start.source.held_tokens) and not _load_pays(attempt.job, start, 0, 0, server)
        is_spared = is_slow or file_for(attempt.job, start.reused, server) is not None
        return [ERASE] if is_spared else [ERASE, SWAP] if cache.held_tokens > MIN_GAIN_TOKENS else None
    pays = server.costs.swap_seconds(cache.held_tokens, server.now) >= server.costs.prefill_seconds(start.reused)
    return [ERASE] if start.reused < MIN_GAIN_TOKENS or pays else None


def recover_from_a_failed_restore(attempt: Attempt, server: Server) -> Decision | None:
    """Returns what to do after a cache file has failed to load, or None if the last step was no such failure.

    If the KV cache that the slots share may have been full, the request is scheduled again with more room. Otherwise
    its slot is emptied. The proxy must make that room, since a restore evicts no idle slot as a prefill would.
    """
    last = attempt.last
    if last is None or not isinstance(last.step.call, Restore) or not last.failure:
        return None
    return Verdict.DISPLACED if lacked_room(attempt, server) else scrub(server)


def lacked_room(attempt: Attempt, server: Server) -> bool:
    """True if the server may have refused to load a cache file only because the KV cache that its slots share is full.

    It is false once the request has used up its retries.
    """
    refusals = sum(isinstance(e.step.call, Restore) and bool(e.failure) for e in attempt.job.entries_here())
    is_refused = attempt.log[-1].failure is Failure.REFUSED
    return is_refused and pool.may_be_overfull(server) and refusals <= _RESTORE_RETRIES


def file_for(job: Job, reused: int, server: Server) -> Match | None:
    """Returns the cache file to restore for a prompt of which the slot already has `reused` tokens, or None.

    A file is returned only if restoring it saves time and cannot lead to a wrong answer.
    """
    if job.tokens is None or (match := server.best_snapshot(job.scope, job.tokens, len(job.tokens) - 1)) is None:
        return None
    caps, snapshot = server.caps, match.snapshot
    # A restore discards the slot's checkpoints, so a later request may have to prefill those tokens again. That risk is
    # taken where the server alone would reuse more, and for a second prompt, where the replaced state stays in the RAM
    # cache.
    alone = job.bill.turn.start if job.bill.turn else None
    is_worth_it = snapshot.kind is Kind.SPARE or (alone is not None and alone.reused > reused + MIN_GAIN_TOKENS)
    at_risk = reused * (caps.memory.has_checkpoints and not server.has_company(job) and not is_worth_it)
    gain, drafts_s = match.reusable_tokens - reused - at_risk, lost_draft_seconds(job, server)
    if not server.costs.restore_pays(snapshot.held_tokens, gain, server.now, drafts_s):
        return None
    if caps.distrusts_ram_cache and snapshot.held_tokens > longest_without_swap(match.reusable_tokens):
        return None
    # A file with only the last window must not meet a request that the server places by itself.
    running = (attempt for attempt in server.serving() if attempt.verdict is None)
    is_exposed = any(may_land_anywhere(attempt.job, attempt.slot is not None) for attempt in running)
    return None if is_exposed and caps.may_lose_window and caps.is_cut_to_window(snapshot) else match


def lost_draft_seconds(job: Job, server: Server) -> float:
    """Returns the seconds that a request is expected to lose to worse speculative decoding after a restore from a file.

    It is 0 if the request has interrupted the recomputing of a restored cache, since it only gets back what it had.
    """
    forecast = server.forecasts.of(job.conversation)
    return 0.0 if forecast is not None and forecast.starts_afresh else server.costs.lost_draft_seconds


def restore(attempt: Attempt, server: Server) -> Decision | None:
    return None if (match := _wanted_file(attempt, server)) is None else restoring(match, attempt, server)


def restoring(match: Match, attempt: Attempt, server: Server) -> Plan:
    job, cache = attempt.job, attempt.cache
    assert job.tokens is not None
    is_kept = server.start(job, cache).swaps and not _is_not_for_ram(attempt, server) and not attempt.log
    size = match.reusable_tokens
    is_fragile = server.caps.shares_window_cells and size + 1 < len(job.tokens)
    load = Step(Purpose.RESTORE, Restore(match.snapshot.name), size, snapshot=match.snapshot, is_exclusive=is_fragile)
    call = Prefill(job.tokens, after_picture(job.tokens, size + 1), size, min_reuse=size, is_for_client=True)
    secure = Step(Purpose.SECURE, call, is_exclusive=True)
    return [*scrub(server, erase_first=not is_kept), load, *[secure] * is_fragile]


def ask_the_slot(attempt: Attempt, server: Server) -> Decision | None:
    """Returns a prefill that tries the server's own cache before a file is restored, or None if that would not pay.

    This is for a server that may hold as much of the prompt as the file. The prefill is aborted if the server reuses so
    much less that the restore would be quicker.
    """
    job, costs = attempt.job, server.costs
    assert job.cut_points is not None
    if attempt.has_prefilled or (match := _wanted_file(attempt, server)) is None:
        return None
    # A stopped prefill still costs a batch or two.
    if file_for(job, attempt.position + min(2 * BATCH_TOKENS, job.size_tokens - attempt.position) // 2, server) is None:
        return None
    restore_s = costs.restore.seconds(match.snapshot.held_tokens, server.now) + lost_draft_seconds(job, server)
    least = match.reusable_tokens - int(restore_s / costs.prefill_seconds(1)) - MIN_GAIN_TOKENS
    return stops.prefill_to(job.cut_points.tail, attempt, server, Purpose.ASK, min_reuse=least)


def _wanted_file(attempt: Attempt, server: Server) -> Match | None:
    failures = [entry.failure for entry in attempt.log if isinstance(entry.step.call, Restore)]
    has_lost_padding = attempt.last is not None and attempt.last.step.purpose is Purpose.SECURE and attempt.last.failure
    if (None in failures and not has_lost_padding) or len(failures) > _RESTORE_RETRIES:
        return None
    return file_for(attempt.job, attempt.position, server)


def _is_not_for_ram(attempt: Attempt, server: Server) -> bool:
    """True if a slot's contents are not worth copying to the server's RAM cache.

    That is so if they are of use to nobody, or if a file holds them and the RAM cache is slow, is too full, or is about
    to be lost in a shutdown.
    """
    cache = attempt.cache
    is_displaced = server.is_shutting_down or (server.has_company(attempt.job) and not server.fits_ram(cache))
    is_in_file = cache.ending is not Ending.CUT_SHORT and server.is_saved(cache)
    return server.is_worthless(cache) or (is_in_file and (is_displaced or not server.swap_pays(cache.held_tokens)))
