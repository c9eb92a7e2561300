"""What is saved, swapped out or erased so that a request can have its slot, and its part of a shared pool."""

from policies.cache.costs import GUESS_S
from policies.cache.slot_cache import Depth, Ending, SlotCache
from policies.planning import delays, gate, tiers
from policies.planning.persist import is_worth_saving
from policies.state import pool
from policies.state.jobs import Job, Saving
from policies.state.server import Server
from policies.state.slots import Slot
from policies.views import Role


def savings_before(job: Job, target: Slot | None, server: Server) -> dict[Slot, Saving]:
    """Returns which slots must be saved to a file or cleared before a request starts, each with how to do that.

    `target` is the slot that the request will take, or None if the server will choose.
    """
    caps, seat = server.caps, target or server.model.pick(server.query(job), server.table.free_slots())
    if (not caps.can_save and not caps.has_ram_tier) or job.size_tokens >= server.info.context_tokens:
        return {}
    start = server.model.start(server.query(job), seat.cache, is_pinned=target is not None)
    if target is not None and target is not server.slot_of(job.conversation):
        is_swapped = start.swaps or tiers.start_after_swap(job, target.cache, server) is not None
        if depth := _depth(target.cache, job, start.reused, server, may_swap=is_swapped):
            return {target: Saving(depth, floor_tokens=start.reused * (start.source is seat.cache))}
    wanted, is_shared = {}, bool(caps.shares_pool)
    for slot in pool.slots_at_risk(job, target, server):
        depth = _depth(slot.cache, job, start.reused, server, may_swap=is_shared)
        if depth or is_shared or slot.holder is not None:
            wanted[slot] = Saving(depth if is_shared else min(depth, Depth.TAIL), erases=is_shared)
    # The server loads an entry before it stores the idle slots, which could push that entry out. The proxy keeps the
    # same order.
    for slot in server.table.free_slots() if start.source is seat.cache else ():
        if slot is not seat and not gate.may_keep_idle(slot, job, job.size_tokens - start.reused, server):
            wanted.setdefault(slot, Saving(_depth(slot.cache, job, start.reused, server), erases=True))
    return wanted


def slots_in_the_way(server: Server) -> dict[Slot, Saving]:
    """Returns the idle slots to clear because they slow a running request down, each with how to save it first.

    They were left in place until the request had loaded its own state from the server's RAM cache.
    """
    if not server.caps.shares_pool:
        return {}
    started = ((attempt.job, attempt.forwarded) for attempt in server.serving() if attempt.ticket is not None)
    loaded = [(job, entry.at) for job, entry in started if entry and entry.start and entry.start.moved_tokens]
    return {
        slot: Saving(_depth(slot.cache, job, 0, server), erases=True)
        for slot in server.table.free_slots()
        for job, since in loaded
        if slot.used_at < since and not gate.may_keep_idle(slot, job, 0, server)
    }


def _depth(cache: SlotCache, job: Job, reused: int, server: Server, *, may_swap: bool = True) -> Depth:
    """Returns whether a slot's state should be saved to a file before a request displaces it: fully, or not at all.

    It is saved if it may be wanted again, the server's RAM cache will not keep it, and the request can afford to wait
    for the save.
    """
    conversation, costs = cache.conversation, server.costs
    if conversation is None or conversation.role is Role.SIDE or cache.ending is Ending.CUT_SHORT:
        return Depth.NONE
    if may_swap and server.fits_ram(cache) and not server.is_worthless(cache):
        return Depth.NONE
    seconds = costs.save.seconds(cache.held_tokens, server.now)
    # A sub-agent that seems finished can be resumed, or be one whose turns are all the user's.
    may_return = cache.is_live or seconds < GUESS_S
    # Where swaps are slow, the server alone would have spent that time on a swap.
    spared_s = 0 if server.swap_pays(cache.held_tokens) else costs.swap_seconds(cache.held_tokens, server.now)
    match = tiers.file_for(job, reused, server)
    spare_s = delays.spare_seconds(job, match.reusable_tokens if match else reused, server) + spared_s
    spare_s -= costs.restore_seconds(match.snapshot.held_tokens, server.now) if match else 0
    is_affordable = 2 * seconds + delays.call_seconds(server) <= spare_s
    # A file whose restore would lose more in drafts than it spares is never read, so nobody should wait for it.
    will_be_read = may_return and server.save_pays(
        cache.held_tokens, cache.held_tokens, also_s=costs.lost_draft_seconds
    )
    return Depth.FULLY if will_be_read and is_affordable and is_worth_saving(cache, Depth.FULLY, server) else Depth.NONE
