"""Which slot a request gets: hard constraints first, then what costs the fewest tokens."""

from collections.abc import Callable
from dataclasses import dataclass

from policies.cache.costs import MIN_GAIN_TOKENS
from policies.cache.slot_cache import Persisted, SlotCache
from policies.prompts.fingerprint import CHARS_PER_TOKEN
from policies.prompts.tokens import common_prefix
from policies.state import pool
from policies.state.jobs import Goal, Job
from policies.state.server import Server
from policies.state.slots import Slot
from policies.views import Reason


@dataclass(frozen=True, slots=True)
class Placement:
    slot: Slot | None  # None leaves the choice to the server
    reason: Reason


_SERVERS_CHOICE = Placement(None, Reason.SERVER)


def place(job: Job, free: list[Slot], server: Server) -> Placement:
    """`free` holds only the client's slot if it asked for one."""
    return next(placement for rule in _RULES if (placement := rule(job, free, server)))


def _as_asked(job: Job, free: list[Slot], server: Server) -> Placement | None:
    if job.goal is Goal.CHECK:
        return _cheapest(job, free, server)
    return Placement(free[0], Reason.CLIENT) if job.request.client_slot is not None else None


def _what_cannot_be_steered(job: Job, free: list[Slot], server: Server) -> Placement | None:
    if job.prompt is None or job.request.width != 1 or server.caps.picks_slots:
        return _SERVERS_CHOICE
    is_steerable = server.caps.can_be_steered or server.caps.is_guarded or server.info.slot_count == 1
    can_be_warmed = job.prompt.source is not None and not job.is_unaided and is_steerable
    return None if job.request.can_be_pinned or can_be_warmed else _SERVERS_CHOICE


def _its_own(job: Job, free: list[Slot], server: Server) -> Placement | None:
    caps, own = server.caps, server.slot_of(job.conversation)
    if own not in free or own is None:
        return None
    may_be_cleared = caps.clears_idle_slots is None and own.cache.idle_during_launch and own.cache.scope == job.scope
    return _SERVERS_CHOICE if may_be_cleared and not caps.is_guarded else Placement(own, Reason.WARM)


def _where_the_server_knows_better(job: Job, free: list[Slot], server: Server) -> Placement | None:
    caps = server.caps
    if caps.is_guarded:
        return _cheapest(job, free, server)
    if pool.is_oversized(job, server):
        return _SERVERS_CHOICE  # it will be refused, and must evict nobody
    if any(not slot.cache.is_known for slot in free) and _may_be_in_unknown_slot(job, free, server):
        return _SERVERS_CHOICE
    is_beyond_a_pin = job.conversation in server.ram.entries and not caps.has_ram_tier
    if not caps.snapshots_may_work and (caps.clears_idle_slots is None or is_beyond_a_pin):
        return _SERVERS_CHOICE
    return None


def _without_snapshots(job: Job, free: list[Slot], server: Server) -> Placement | None:
    """A prefix cannot be copied here, and the RAM cache is all that remembers an evicted conversation."""
    if server.caps.snapshots_may_work or job.conversation in server.ram.entries:
        return None
    assert job.conversation is not None
    parent_id = job.conversation.parent_id

    def net_gain(slot: Slot) -> int:
        holder = slot.cache.conversation
        if holder is not None and (holder.is_sure_to_return(server.now) or holder.id == parent_id):
            return 0
        shared = _shared_tokens(job, slot.cache)
        return shared - (slot.cache.held_tokens - shared if slot.cache.is_live else 0)

    if net_gain(similar := max(free, key=net_gain)) >= MIN_GAIN_TOKENS:
        return Placement(similar, Reason.PREFIX)
    evicts = _cheapest(job, free, server).reason is Reason.EVICT
    return (
        _SERVERS_CHOICE if evicts and server.caps.has_ram_cache is not False and not server.caps.has_ram_tier else None
    )


def _cheapest(job: Job, free: list[Slot], server: Server) -> Placement:
    def rank(slot: Slot) -> tuple[int, float, bool, float]:
        cache = slot.cache
        if cache.is_live:
            loss = pool.expected_loss_tokens(slot, server.now)
            return 2 if cache.persisted is Persisted.FULLY else 3, loss, True, slot.used_at
        if not cache.is_known:
            return 1, cache.held_tokens, True, slot.used_at
        gain = server.reusable(job, cache)
        return 0, -gain if gain >= MIN_GAIN_TOKENS else 0, not cache.is_empty, slot.used_at

    slot = min(free, key=rank)
    if slot.cache.is_live or not slot.cache.is_known:
        return Placement(slot, Reason.EVICT)
    return Placement(slot, Reason.EMPTY if slot.cache.is_empty else Reason.SPARE)


_RULES: tuple[Callable[[Job, list[Slot], Server], Placement | None], ...] = (
    _as_asked,
    _what_cannot_be_steered,
    _its_own,
    _where_the_server_knows_better,
    _without_snapshots,
    _cheapest,
)


def _shared_tokens(job: Job, cache: SlotCache) -> int:
    if job.tokens is not None:
        return common_prefix(cache.known_tokens, job.tokens)
    assert job.prompt is not None
    ours, theirs = job.prompt.fingerprint, cache.conversation.fingerprint if cache.conversation else None
    return ours.preamble_chars // CHARS_PER_TOKEN if theirs and theirs.preamble == ours.preamble else 0


def _may_be_in_unknown_slot(job: Job, free: list[Slot], server: Server) -> bool:
    """After a restart of the proxy only the server knows what its slots hold, and it picks the best match."""
    tokens, cuts = job.tokens, job.cut_points
    if job.prompt is None or tokens is None or cuts is None:
        return True
    known = server.covered(job.scope, tokens)
    if server.caps.needs_calibration:  # stored snapshots wait for it, and it needs a slot
        known = max((common_prefix(each.tokens, tokens) for each in server.catalog.snapshots.values()), default=0)
    if job.prompt.fingerprint.has_history:
        return known + MIN_GAIN_TOKENS < cuts.last_reply
    if server.caps.snapshots_may_work and any(slot.cache.is_known and not slot.cache.is_live for slot in free):
        return False  # a first turn could gain a system prompt there, and would wipe a whole conversation
    in_slots = max(common_prefix(slot.cache.known_tokens, tokens) for slot in server.table.slots)
    return max(known, in_slots) + MIN_GAIN_TOKENS < cuts.preamble
