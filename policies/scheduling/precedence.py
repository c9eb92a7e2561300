"""Makes a request for a chat title or a suggestion give way to the turn that the user waits for."""

import math

from policies.state.jobs import Attempt, Job, Phase
from policies.state.server import Server
from policies.views import Verdict

_PATIENCE_S = 30.0  # after so long, a title is a request like any other
_TOOL_S = 1.0  # a tool that has run for longer is taken to leave time for a title
_SLOW_TO_CANCEL_S = 2.0  # about how long the server takes to cancel a request that is not streamed
_MAX_RESTARTS = 2


def held_until(job: Job, server: Server) -> float:
    """Returns the time until which a side request, as for a chat title, should wait for its client's main request.

    A time in the past means that it need not wait. The wait can end sooner if something changes.
    """
    if not job.is_minor or server.now >= (limit := job.arrived_at + _PATIENCE_S):
        return -math.inf
    is_last_slot = len(server.table.free_slots()) <= 1
    for other in _related(job, server):
        is_prefilling = other.request.is_stream and other.current is not None and not other.current.has_first_token
        if (is_last_slot and other.current is None) or (
            job.can_be_held and (is_last_slot or is_prefilling or not other.current)
        ):
            return limit
    if not job.can_be_held:
        return -math.inf
    hint = job.request.hints.conversation
    seated = [(slot.cache.conversation, slot.used_at) for slot in server.table.slots if slot.cache.is_live]
    own = [(c, at) for c, at in seated if c is not None and c is not job.conversation and c.hint == hint]
    return min(limit, max((at + _TOOL_S * (c.awaits_tool_result and is_last_slot) for c, at in own), default=0))


def must_give_way(attempt: Attempt, server: Server) -> bool:
    """True if a running side request, as for a chat title, should be stopped to free a slot for the user's own turn.

    The side request is sent again later, and its client notices nothing.
    """
    job, is_running = attempt.job, attempt.ticket is not None and attempt.verdict is None
    if not job.is_minor or not is_running or (entry := attempt.forwarded) is None:
        return False
    if server.now >= job.arrived_at + _PATIENCE_S or job.ended(Verdict.DISPLACED) >= _MAX_RESTARTS:
        return False
    can_restart = job.can_be_held and (job.request.is_stream or server.now > entry.at + _SLOW_TO_CANCEL_S)
    is_in_the_way = not server.table.free_slots() and any(o.phase is Phase.QUEUED for o in _related(job, server))
    return can_restart and is_in_the_way


def _related(job: Job, server: Server) -> list[Job]:
    own = job.request
    return [
        other
        for other in server.jobs
        if other.request.fingerprint is not None
        and not other.is_minor
        and (other.party, other.request.hints.conversation) == (own.party, own.hints.conversation)
    ]
