"""Which slot a request gets: hard constraints first, then what costs the least time."""

from collections.abc import Callable
from dataclasses import dataclass

from policies.cache.costs import MIN_GAIN_TOKENS
from policies.cache.model import Start
from policies.planning import delays, gate, tiers
from policies.prompts.tokens import common_prefix
from policies.state import pool
from policies.state.jobs import Goal, Job
from policies.state.server import Server
from policies.state.slots import Slot
from policies.views import Move, Reason


@dataclass(frozen=True, slots=True)
class Placement:
    slot: Slot | None  # None leaves the choice to the server
    reason: Reason


@dataclass(frozen=True, slots=True)
class _Offer:
    """What a request would get in one slot: the tokens reused, its wait, and the harm to others."""

    slot: Slot
    is_pinned: bool
    reused: int
    wait_s: float
    harm_s: float  # the time that the slot's present conversation is expected to lose


_SERVERS_CHOICE = Placement(None, Reason.SERVER)


def place(job: Job, free: list[Slot], server: Server) -> Placement:
    """Returns which of the `free` slots a request should run in and why, or that the server should choose.

    If the client asked for a slot, `free` holds only that slot.
    """
    return next(placement for rule in _RULES if (placement := rule(job, free, server)))


def _as_asked(job: Job, free: list[Slot], server: Server) -> Placement | None:
    if job.goal is Goal.CHECK:
        slot = min(free, key=lambda slot: (slot.cache.is_live, pool.expected_loss_tokens(slot, server.now)))
        return Placement(slot, Reason.SPARE)
    return Placement(free[0], Reason.CLIENT) if job.request.client_slot is not None else None


def _what_cannot_be_steered(job: Job, free: list[Slot], server: Server) -> Placement | None:
    caps = server.caps
    if job.prompt is None or job.request.width != 1 or caps.picks_slots:
        return _SERVERS_CHOICE
    is_steerable = caps.similarity and gate.is_open(Move.EXTEND, job, server)
    can_be_warmed = job.prompt.source is not None and not job.is_unaided
    is_placed = job.request.can_be_pinned or (can_be_warmed and (is_steerable or caps.is_guarded or len(free) == 1))
    return None if is_placed else _SERVERS_CHOICE


def _past_the_ram_cache(job: Job, free: list[Slot], server: Server) -> Placement | None:
    """Returns an empty slot as the place for a request that is retried after NaN output, or else None.

    A request that names an empty slot loads nothing from the server's RAM cache, whose NaN would stay in the freed
    cells of the KV cache.
    """
    empty = next((slot for slot in free if slot.cache.is_empty), None)
    return Placement(empty, Reason.EMPTY) if empty is not None and job.must_recompute else None


def _its_own(job: Job, free: list[Slot], server: Server) -> Placement | None:
    """Returns the slot that already holds a request's conversation as the place for that request, or else None.

    The result is None if that slot cannot be used, or if the prompt no longer extends the last turn, since another slot
    may then serve it better. If the server may have cleared the slot, the choice may be left to the server.
    """
    caps, own = server.caps, server.slot_of(job.conversation)
    if own is None or own not in free or not gate.may_pin(job, own, server):
        return None
    if caps.clears_idle_slots is None and own.cache.idle_during_launch and own.cache.scope == job.scope:
        # The server may have cleared the slot.
        return Placement(own, Reason.WARM) if caps.is_guarded else _SERVERS_CHOICE
    if server.could_shift(job) and server.model.pick(server.query(job), free) is own:
        return Placement(own, Reason.WARM)  # `--cache-reuse` finds the recurring messages only in this slot
    is_changed = job.tokens is not None and own.cache.is_known and not job.extends
    return None if is_changed else Placement(own, Reason.WARM)


def _where_the_server_knows_better(job: Job, free: list[Slot], server: Server) -> Placement | None:
    caps = server.caps
    if caps.is_guarded:
        return None
    if job.tokens is None or pool.is_oversized(job, server):
        return _SERVERS_CHOICE  # its tokens are not known, or it will be refused and must evict nobody
    if any(not slot.cache.is_known for slot in free) and _may_be_in_unknown_slot(job, free, server):
        return _SERVERS_CHOICE
    return _SERVERS_CHOICE if not caps.snapshots_may_work and caps.clears_idle_slots is None else None


def _best_offer(job: Job, free: list[Slot], server: Server) -> Placement:
    """Returns the placement in a slot where a request's wait plus the time that other conversations lose is least.

    If no other client is at work, the request's own wait comes first. The result may leave the choice to the server.
    """
    offers = [_offer(job, slot, server) for slot in free if gate.may_pin(job, slot, server)]
    if not offers:
        return _SERVERS_CHOICE
    if not server.caps.is_guarded:
        theirs = _offer(job, server.model.pick(server.query(job), server.table.free_slots()), server, is_pinned=False)
        if not server.has_company(job):
            offers = _as_good_as(theirs, offers, job, server)
        elif not server.caps.has_ram_tier:
            # With a RAM tier a pin does the same, and it is known at once where the request lands.
            offers.append(theirs)
    chosen = min(
        offers, key=lambda o: (o.wait_s + o.harm_s, not o.is_pinned, not o.slot.cache.is_empty, o.slot.used_at)
    )
    return Placement(chosen.slot, _reason(job, chosen, server)) if chosen.is_pinned else _SERVERS_CHOICE


_RULES: tuple[Callable[[Job, list[Slot], Server], Placement | None], ...] = (
    _as_asked,
    _what_cannot_be_steered,
    _past_the_ram_cache,
    _its_own,
    _where_the_server_knows_better,
    _best_offer,
)


def _as_good_as(theirs: _Offer, offers: list[_Offer], job: Job, server: Server) -> list[_Offer]:
    """Narrows the candidate slots for a request to those that are no worse for it than the server's own choice.

    Each must reuse about as much of the prompt as that choice could, and have nearly the shortest wait of all. The
    server's own choice is a candidate too.
    """
    cache, alone = theirs.slot.cache, job.bill.turn and job.bill.turn.start
    most = theirs.reused if cache.is_empty or not cache.is_known else server.most_shared(job, cache)
    offers = [o for o in (*offers, theirs) if o.slot is theirs.slot or o.reused + MIN_GAIN_TOKENS >= most]
    least = min(alone.reused if alone else 0, max(offer.reused for offer in offers)) - MIN_GAIN_TOKENS
    offers = [offer for offer in offers if offer.reused >= least]
    most_s = min(offer.wait_s for offer in offers) + delays.allowance_seconds(job.size_tokens - least, server)
    return [offer for offer in offers if offer.wait_s <= most_s]


def _offer(job: Job, slot: Slot, server: Server, is_pinned: bool = True) -> _Offer:
    costs, cache, extra_s = server.costs, slot.cache, 0.0
    start = server.start(job, cache) if is_pinned else server.model.start(server.query(job), cache, is_pinned=False)
    if is_pinned and (loaded := tiers.start_after_swap(job, cache, server)) is not None:
        start = Start(loaded.source, loaded.shared, loaded.reused, True, loaded.moved_tokens + cache.held_tokens)
        extra_s = delays.allowance_seconds(0, server)  # for the call that makes the server look into its RAM cache
    reused, moved = start.reused, start.moved_tokens
    if (match := tiers.file_for(job, reused, server) if is_pinned else None) is not None:
        reused, moved = match.reusable_tokens, cache.held_tokens * start.swaps
        extra_s = costs.restore_seconds(match.snapshot.held_tokens, server.now)
    if match is not None or (start.source.is_restored and reused > MIN_GAIN_TOKENS):
        extra_s += tiers.lost_draft_seconds(job, server)
    prefills = job.size_tokens - reused
    cleared = [s for s in server.table.free_slots() if not gate.may_keep_idle(s, job, prefills, server)]
    idle_tokens = sum(other.cache.held_tokens for other in cleared if other is not slot)
    moved += idle_tokens
    if start.source is not cache:  # the entry is loaded above the idle slots' cells, which then stay as a hole
        extra_s += costs.attention_seconds(idle_tokens, prefills, job.expected_reply_tokens(costs))
    extra_s += delays.allowance_seconds(0, server) / 2 * sum(other is not slot for other in cleared)
    wait_s = extra_s + costs.swap_seconds(moved, server.now) + costs.prefill_seconds(prefills)
    harm_s = _harm_seconds(job, slot, start, slot in cleared, server)
    if start.source is not cache and start.source.is_live and start.source.conversation is not job.conversation:
        harm_s += costs.prefill_seconds(start.source.held_tokens - start.shared)  # loading an entry uses it up
    return _Offer(slot, is_pinned, reused, wait_s, harm_s)


def _harm_seconds(job: Job, slot: Slot, start: Start, must_go: bool, server: Server) -> float:
    """Returns the seconds that another conversation is expected to lose if a request takes over its slot.

    That is the time needed to get the slot's cached state back, times the chance that somebody wants that state.
    """
    cache, costs = slot.cache, server.costs
    if cache.is_known and (not cache.is_live or (cache.conversation is job.conversation and not start.swaps)):
        return 0.0
    held = cache.held_tokens or server.info.context_tokens
    saved = server.covered(cache.scope or job.scope, cache.known_tokens)
    stays = start.reused * (start.source is cache)  # the prefix that both prompts share is still there afterwards
    seconds = costs.prefill_seconds(held - max(saved, stays) + MIN_GAIN_TOKENS)
    seconds += costs.restore_seconds(saved, server.now) * (saved > stays)
    if start.swaps and cache.is_known and cache not in server.model.would_drop(cache):
        swap_s = costs.swap_seconds(held, server.now) + costs.prefill_seconds(MIN_GAIN_TOKENS)
        seconds = 0.0 if must_go else min(seconds, swap_s)
    return seconds * (pool.expected_loss_tokens(slot, server.now) / held if cache.is_known else 1)


def _reason(job: Job, offer: _Offer, server: Server) -> Reason:
    cache = offer.slot.cache
    if cache.conversation is job.conversation:
        return Reason.WARM
    if (
        not server.caps.snapshots_may_work
        and server.start(job, cache).source is cache
        and offer.reused >= MIN_GAIN_TOKENS
    ):
        return Reason.PREFIX
    return Reason.EVICT if cache.is_live or not cache.is_known else Reason.EMPTY if cache.is_empty else Reason.SPARE


def _may_be_in_unknown_slot(job: Job, free: list[Slot], server: Server) -> bool:
    """True if a slot whose contents the proxy does not know may hold more of a request's prompt than any known cache.

    Such a slot was filled before the proxy started, for example, so only the server can tell.
    """
    tokens, cuts = job.tokens, job.cut_points
    if job.prompt is None or tokens is None or cuts is None:
        return True
    known = server.covered(job.scope, tokens)
    if (
        server.caps.needs_calibration and server.caps.restores_may_work
    ):  # stored snapshots can be used only after the calibration, which needs a slot
        known = max((common_prefix(each.tokens, tokens) for each in server.catalog.snapshots.values()), default=0)
    known = max(known, *(common_prefix(cache.known_tokens, tokens) for cache in server.caches()))
    if job.prompt.fingerprint.has_history:
        return known + MIN_GAIN_TOKENS < cuts.last_reply
    if server.caps.snapshots_may_work and any(slot.cache.is_known and not slot.cache.is_live for slot in free):
        return False  # in an unknown slot a first turn could gain a system prompt, but would wipe a conversation
    return known + MIN_GAIN_TOKENS < cuts.preamble
