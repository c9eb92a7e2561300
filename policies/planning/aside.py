"""Building a conversation's second prompt in a file: its request for a summary, say, or its history in another mode.

The work needs a slot. Where none is spare, the conversation waits in the server's RAM cache for a short stint, and its
own forecast then brings it back.
"""

from collections.abc import Iterator

from policies.cache.catalog import Match
from policies.cache.slot_cache import SlotCache
from policies.calls import Prefill, Save
from policies.conversations.registry import Conversation
from policies.planning import ahead, gate, tiers
from policies.planning.rules import ERASE, SWAP, Decision, Procedure, stop_after_failure, wait_for_poll
from policies.prompts.tokens import after_picture, before_picture
from policies.records import Kind
from policies.state.forecasts import Forecast
from policies.state.jobs import Attempt, Job
from policies.state.server import Server
from policies.state.slots import Slot
from policies.state.steps import Purpose, Step

_LEAST_PAUSE_S, _ALONE_S = 1.0, 900
_QUIET_STINTS = 2  # a round of work waits for a pause this many times as long as its swaps, save and restore
_JITTER = 0.1  # pauses with one cause, such as a test run, differ by about this share


def slot_for(forecast: Forecast, server: Server) -> Slot | None:
    """Returns a slot in which to prefill a conversation's alternative prompt, such as its request for a summary.

    The slot is one that nobody needs, or else the conversation's own, if the conversation's cache is sure to be brought
    back afterwards. Returns None if there is no such slot, or if this work is not allowed now.
    """
    caps, own, back = server.caps, server.slot_of(forecast.conversation), server.forecasts.of(forecast.conversation)
    if not caps.uses_snapshots or caps.is_guarded or caps.shares_window_cells or own is None or not own.is_free:
        return None
    if server.now < server.crowded_at + _ALONE_S:  # one client's pauses tell nothing of when another's request comes
        return None
    spare = (slot for slot in server.table.free_slots() if gate.is_spare(slot.cache, server) and not caps.may_mix_slots)
    is_ready = back is not None and back.prompt.cut_points and ahead.delay_seconds(back, own.cache, server) > 0
    return next(spare, own if is_ready and gate.may_park(own.cache, forecast.party, server) else None)


def next_stint(conversation: Conversation, cache: SlotCache, idle_since: float, server: Server) -> tuple[float, float]:
    """Returns when the next round of idle-time prefill into a cache file may begin, and how many seconds it may take.

    The round is timed so that the client is unlikely to return during it, going by the lengths of the client's earlier
    pauses. It is never longer than the present pause has been so far.
    """
    costs, size = server.costs, conversation.prompt_tokens
    moving_s = 2 * (costs.swap_seconds(size * cache.is_live, server.now) + costs.save.seconds(size, server.now))
    moving_s += costs.call_seconds
    start = max(server.now, idle_since + max(_LEAST_PAUSE_S, _QUIET_STINTS * moving_s))
    for pause_s in server.habits.pauses(conversation):
        if (free_s := server.served_at + pause_s * (1 - _JITTER) - start - moving_s) > moving_s:
            return start, min(start - server.served_at, free_s)
        start = max(start, server.served_at + pause_s * (1 + _JITTER))
    return start, start - server.served_at


def stint_end(job: Job, cache: SlotCache, seconds: float, server: Server) -> int | None:
    """Returns the token position at which a background prefill of so many seconds should stop and be saved to a file.

    Returns None if the file would not save enough time, or if there is too little room for it.
    """
    assert job.tokens is not None and job.cut_points is not None
    costs, end = server.costs, job.cut_points.last_message
    saved = last.reusable_tokens if (last := _last_file(job, server)) else 0
    also_s = 2 * costs.swap_seconds(cache.held_tokens * cache.is_live, server.now) + costs.lost_draft_seconds
    if not server.save_pays(end, end - server.covered(job.scope, job.tokens), also_s=also_s):
        return None
    end = before_picture(job.tokens, min(end, saved + int(seconds / costs.prefill_seconds(1))))
    fixed, per_token = server.caps.state_bytes
    has_room = server.catalog.has_plenty_for(fixed + per_token * end, server.now)
    return end if has_room and server.save_pays(end, end - saved) else None


def build(attempt: Attempt, server: Server) -> Procedure:
    """Yields the steps that extend the cache file of a prompt that may come later: restore, prefill further, and save.

    The steps leave the slot empty, since the server would otherwise copy the work to its RAM cache.
    """
    while wait := wait_for_poll(attempt, server):
        yield wait
    for plan in _plans(attempt, server):
        yield plan
        if verdict := stop_after_failure(attempt, server):
            yield verdict


def _last_file(job: Job, server: Server) -> Match | None:
    """Returns the longest cache file whose tokens are all a prefix of the prompt that is being built, or None.

    After a restore of any other file, the server would first swap the slot with its RAM cache.
    """
    assert job.tokens is not None
    return server.catalog.best(server.key(job.scope), job.tokens, in_part=False)


def _plans(attempt: Attempt, server: Server) -> Iterator[Decision]:
    job = attempt.job
    assert job.tokens is not None and job.forecast is not None
    if attempt.cache.is_live:
        yield [SWAP]
    yield [ERASE]  # for a prompt in an empty slot, the server loads nothing from its RAM cache
    if (last := _last_file(job, server)) is not None:
        yield tiers.restoring(last, attempt, server)
    end, stop = attempt.cache.held_tokens, job.forecast.stops_at
    while end < stop:
        # Each call at most doubles the state, so that the server finds the slot too useful to swap.
        start, end = end, after_picture(job.tokens, min(stop, 2 * end or stop))
        yield [Step(Purpose.AHEAD, Prefill(job.tokens, end, start, logprobs=1))]
    yield [Step(Purpose.SAVE, Save(), end, Kind.SPARE)]
    yield [ERASE]
