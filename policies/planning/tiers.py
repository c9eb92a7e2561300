"""Bringing a prompt's state into its slot, from the server's RAM cache or from a file."""

from policies.cache import trust
from policies.cache.catalog import Match
from policies.cache.costs import BATCH_TOKENS, MIN_GAIN_TOKENS
from policies.cache.slot_cache import Ending, Persisted, SlotCache
from policies.calls import Erase, Failure, Prefill, Restore
from policies.planning import stops
from policies.planning.rules import OVERWRITE, Decision, Plan, scrub, was_refused
from policies.prompts.tokens import after_picture, common_prefix
from policies.state import pool
from policies.state.jobs import Attempt, Goal, Job, Step
from policies.state.server import Server
from policies.views import Reason, Verdict

_RESTORE_RETRIES = 2


def may_land_anywhere(job: Job, has_slot: bool) -> bool:
    return not has_slot or not job.request.can_be_pinned or job.request.width != 1


def load_an_earlier_state(attempt: Attempt, server: Server) -> Decision | None:
    """The RAM cache may hold the conversation as it was before a guess or an edit."""
    job, slot, conversation = attempt.job, attempt.slot, attempt.job.conversation
    if slot is None or conversation is None or attempt.log or not server.caps.has_ram_tier:
        return None
    copies = (each for each in server.ram.copies_of(conversation) if not each.may_be_gone)
    entry = max(copies, key=lambda each: server.reusable(job, each), default=None)
    if entry is None or (reusable := server.reusable(job, entry)) * 4 < entry.held_tokens:
        return None
    latest, costs = server.ram.entries.get(conversation), server.costs
    have = server.reusable(job, latest) if latest else attempt.position
    covered = server.covered(job.scope, job.tokens)
    is_anothers = entry.conversation is not None and entry.conversation.id != conversation.id  # loading takes it away
    if is_anothers or covered > reusable + MIN_GAIN_TOKENS:
        have = max(have, covered)
    gain = reusable - have - MIN_GAIN_TOKENS
    if costs.prefill_seconds(gain) <= costs.swap_seconds(entry.held_tokens, server.now):
        return None
    if not server.swap_pays(entry.held_tokens):
        return None
    # A state that has answered a request is kept, as the server alone would keep it. A guess is dropped.
    left = slot.cache
    is_answered = left.prompt is not None and left.ending is Ending.REPLY
    is_kept = is_answered and server.would_swap(left, job) and server.fits_ram(left, entry.conversation)

    def expect_it(_: object) -> None:
        assert entry.conversation is not None
        server.ram.take(entry.conversation)
        if is_kept:
            server.ram.put_copy(left)
        _expect(entry, attempt, server)

    erase = [Step("scrub", Erase(), "scrub")] * (not is_kept and not attempt.swapped_tokens and server.caps.can_save)
    return [*erase, Step("swap", OVERWRITE, "scrub", is_experiment=True, learn=expect_it)]


def load_from_ram(attempt: Attempt, server: Server) -> Decision | None:
    """The server looks there only if the slot holds something, and the prompt would keep under half of it."""
    job, slot, conversation = attempt.job, attempt.slot, attempt.job.conversation
    if slot is None or conversation is None or attempt.log or not server.caps.has_ram_tier:
        return None
    if (entry := server.ram.entries.get(conversation)) is None or not _is_worth_a_look(entry, job, server):
        return None
    shared = common_prefix(entry.tokens, job.tokens or entry.tokens)
    follows_reply = job.forecast is not None and entry.prompt is job.forecast.base and shared == len(entry.tokens)
    if job.extends and (job.goal is Goal.SERVE or entry.prompt is job.prompt or follows_reply):
        shared = entry.held_tokens
    if shared * 4 < entry.held_tokens or shared < attempt.position + MIN_GAIN_TOKENS:
        return None
    if not _may_load(entry, shared, job, server):
        return None
    server.ram.take(conversation)
    # What is in a file is kept out of the RAM cache, where it could push out the very entry that is wanted.
    erases = server.is_parting or (slot.cache.persisted is Persisted.FULLY and not attempt.swapped_tokens)
    if erases or not server.would_swap(slot.cache, job):
        swap = Step("swap", OVERWRITE, "scrub", is_experiment=True, learn=lambda _: _expect(entry, attempt, server))
        return [*[Step("scrub", Erase(), "scrub")] * erases, swap]
    _expect(entry, attempt, server)
    return None


def _may_load(entry: SlotCache, reusable: int, job: Job, server: Server) -> bool:
    """A slow swap still beats a slower prefill of what no file holds, if it stalls nobody else."""
    costs, unsaved = server.costs, reusable - server.covered(job.scope, job.tokens)
    beats_prefill = costs.swap.seconds(entry.held_tokens, server.now) < costs.prefill_seconds(unsaved)
    return server.swap_pays(entry.held_tokens) or (beats_prefill and len(server.table.claims) == 1)


def _is_worth_a_look(entry: SlotCache, job: Job, server: Server) -> bool:
    """Finding out that it is gone costs a batch, unless there is no file to turn to."""
    covered = server.covered(job.scope, job.tokens) if entry.may_be_gone else 0
    return not covered or common_prefix(entry.tokens, job.tokens or entry.tokens) > covered + BATCH_TOKENS // 2


def _expect(entry: SlotCache, attempt: Attempt, server: Server) -> None:
    """The next prompt makes the server load this entry."""
    assert attempt.slot is not None
    server.replace(attempt.slot, entry)
    attempt.position = server.reusable(attempt.job, entry)
    attempt.swapped_tokens += entry.held_tokens


def avoid_a_needless_swap(attempt: Attempt, server: Server) -> Decision | None:
    """A pin to an empty slot skips the RAM cache."""
    job, slot, caps = attempt.job, attempt.slot, server.caps
    if slot is None or attempt.log or attempt.swapped_tokens or not caps.has_ram_tier or not caps.can_save:
        return None
    if attempt.reason is Reason.WARM and (job.tokens is None or may_keep_reply(attempt)):
        return None
    cache, costs = slot.cache, server.costs
    is_needless = cache.persisted is Persisted.FULLY or not server.swap_pays(cache.held_tokens)
    pays = costs.swap.seconds(cache.held_tokens, server.now) >= costs.prefill_seconds(
        attempt.position - MIN_GAIN_TOKENS
    )
    return [Step("scrub", Erase(), "scrub")] if is_needless and pays and server.would_swap(cache, job) else None


def recover_from_a_failed_restore(attempt: Attempt, server: Server) -> Decision | None:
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


def restore(attempt: Attempt, server: Server) -> Decision | None:
    job = attempt.job
    assert job.tokens is not None and job.conversation is not None
    failures = [entry.failure for entry in attempt.log if isinstance(entry.step.call, Restore)]
    has_lost_padding = attempt.last is not None and attempt.last.step.tag == "secure" and attempt.last.failure
    if (None in failures and not has_lost_padding) or len(failures) > _RESTORE_RETRIES:
        return None
    is_doubted = attempt.cache.may_be_gone
    if may_keep_reply(attempt) and job.conversation.reply_was_reused and not is_doubted:
        return None
    match = server.best_snapshot(job.scope, job.tokens, len(job.tokens) - 1)
    if match is None or not _allows_restore(match, server):
        return None
    # In a shared pool, a window's checkpoint can lose a position each time that a slot goes back to it.
    is_worn = server.caps.shares_window_cells and attempt.cache.conversation not in (None, job.conversation)
    position = 0 if is_worn and not attempt.log and match.reusable_tokens >= attempt.position else attempt.position
    gain = match.reusable_tokens - (0 if is_doubted else position)
    if not server.costs.restore_pays(match.snapshot.held_tokens, gain, server.now):
        return None
    return _ask_the_slot(match, attempt, server) or _load_file(match, attempt, server)


def _ask_the_slot(match: Match, attempt: Attempt, server: Server) -> Plan | None:
    """Whether it holds as much as the file. That costs a batch at most, while a restore destroys its checkpoints."""
    job, is_doubted = attempt.job, attempt.cache.may_be_gone
    assert job.cut_points is not None
    loss = server.costs.restore.seconds(match.snapshot.held_tokens, server.now) / server.costs.prefill_seconds(1)
    least = match.reusable_tokens - int(loss) - MIN_GAIN_TOKENS
    if job.goal is Goal.WARM:  # nobody waits, so the checkpoints are worth more
        least = min(least, match.reusable_tokens // 2)
    if not is_doubted and not _may_hold_more(match, least, attempt, server):
        return None
    start = max(match.reusable_tokens, attempt.position * is_doubted)
    end = min(stops.other_stops(attempt, start, server), default=job.cut_points.tail)
    return stops.prefill_to(max(end, start), attempt, server, min_reuse=least)


def _load_file(match: Match, attempt: Attempt, server: Server) -> Plan:
    job = attempt.job
    assert job.tokens is not None
    expected_tokens = attempt.cache.held_tokens if attempt.cache.prompt is not None else 0  # from the RAM cache
    is_wanted_in_ram, size = attempt.swapped_tokens > expected_tokens, match.reusable_tokens
    is_fragile = server.caps.shares_window_cells and size + 1 < len(job.tokens)
    load = Step(f"restore {size}", Restore(match.snapshot.name), match, is_exclusive=is_fragile)
    # One more token leaves a checkpoint, which needs no padding.
    call = Prefill(job.tokens, after_picture(job.tokens, size + 1), size, min_reuse=size, is_for_client=True)
    secure = Step(f"prefill {call.end}", call, "secure", is_exclusive=True)
    return [*scrub(server, erase_first=not is_wanted_in_ram), load, *[secure] * is_fragile]


def may_keep_reply(attempt: Attempt) -> bool:
    """If the new prompt repeats the previous reply, the slot is good up to that reply's end."""
    job, cache = attempt.job, attempt.cache
    assert job.tokens is not None
    has_previous_turn = cache.ending is Ending.REPLY and cache.conversation is job.conversation and job.extends
    return has_previous_turn and common_prefix(cache.known_tokens, job.tokens) == len(cache.known_tokens)


def _may_hold_more(match: Match, least: int, attempt: Attempt, server: Server) -> bool:
    """Its own slot may have checkpoints that the proxy does not know of, and enough to gain for a look."""
    job, cache, costs = attempt.job, attempt.cache, server.costs
    assert job.tokens is not None
    if attempt.has_prefilled or server.caps.is_guarded or (attempt.reason is not Reason.WARM and cache.prompt is None):
        return False
    if not cache.is_known:  # as after an error, which may have left the whole prompt there
        return all(entry.failure is not Failure.TOO_LITTLE_REUSE for entry in job.entries_here())
    known = common_prefix(cache.known_tokens, job.tokens)
    most = len(job.tokens) if known == len(cache.known_tokens) and cache.ending is not Ending.EXACT else known
    if most < max(least, cache.restored_tokens):
        return False
    gain = most - match.reusable_tokens
    gain_s = costs.prefill_seconds(gain) + costs.restore.seconds(match.snapshot.held_tokens, server.now)
    is_unsure = server.caps.memory.uses_checkpoints or cache.ending is not Ending.EXACT
    pays = job.goal is Goal.WARM or 2 * gain_s > costs.prefill_seconds(min(BATCH_TOKENS, len(job.tokens)))
    return is_unsure and not cache.is_empty and pays


def _allows_restore(match: Match, server: Server) -> bool:
    caps, snapshot = server.caps, match.snapshot
    if caps.distrusts_ram_cache and snapshot.held_tokens > trust.longest_without_swap(match.reusable_tokens):
        return False
    if not caps.may_lose_window or not trust.is_cut_to_window(snapshot, caps):
        return True
    # A file with only the last window must not meet a request that the server places by itself.
    running = (attempt for attempt in server.serving() if attempt.verdict is None)
    return not any(may_land_anywhere(attempt.job, attempt.slot is not None) for attempt in running)
