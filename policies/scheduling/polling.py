"""When to ask a server what its slots are doing, and what the answer shows."""

import math

from policies.commands import Poll
from policies.events import Reading
from policies.planning import learning
from policies.state import pool
from policies.state.server import Server

# The server looks for a hang-up only after a second without any result, and each poll is a result.
_AWAITED_DELAYS_S = (0.003, 0.02, 0.1, 1.3)
_STREAM_ENDS_S = 30  # a stream that was hung up on ends within a batch or two, however often it is polled
_TIDY_DELAY_S = 0.2
_WATCH_DELAY_S = 2.0


def plan(server: Server, stall_timeout_s: float, *, is_urgent: bool) -> float:
    """Sends a poll of `/slots` if one is due. Returns when to call this function again."""
    table = server.table
    if is_urgent:
        delay_s = 0.0 if server.poll is None else math.inf
    elif table.awaits_poll:
        delay_s = _AWAITED_DELAYS_S[min(server.vain_polls, len(_AWAITED_DELAYS_S) - 1)]
        unsure = [slot for slot in table.slots if slot.unsure_from is not None]
        if unsure and all(slot.left_stream and server.now < slot.left_at + _STREAM_ENDS_S for slot in unsure):
            delay_s = min(delay_s, _AWAITED_DELAYS_S[1])
    elif table.has_unpolled_work:
        delay_s = _TIDY_DELAY_S
    else:  # an idle proxy does not poll, so that the model can sleep
        delay_s = min(_WATCH_DELAY_S, stall_timeout_s / 3) if table.claims else math.inf
    if server.poll is not None:
        return math.inf
    server.poll_due_at = min(server.poll_due_at, server.now + delay_s)
    if server.poll_due_at <= server.now:
        server.poll, server.poll_due_at = table.begin_poll(server.now), math.inf
        server.out.append(Poll(server.id))
    return server.poll_due_at


def absorb(readings: tuple[Reading, ...], server: Server) -> bool:
    """Updates what the proxy knows of a server and its slots from an answer to `/slots`.

    Returns False if the answer shows that the server has restarted.
    """
    poll, server.poll = server.poll, None
    assert poll is not None
    if (findings := server.table.end_poll(poll, readings)).restarted:
        return False
    server.polled_tick = poll.tick
    server.vain_polls = server.vain_polls + 1 if server.table.awaits_poll else 0
    sizes = [reading.held_tokens for reading in readings if reading.held_tokens is not None]
    server.caps.observe_sizes(readings)
    if not any(reading.is_busy for reading in readings) and sum(sizes) > server.info.context_tokens:
        server.caps.observe_pool(is_shared=False)  # one shared pool could not hold so many tokens
    if findings.foreign_work:
        server.foreign_at = server.now
        server.caps.observe_other_adapters()
        server.tally("foreign_work")
        why = "it runs requests that this proxy did not send; two proxies must never share one server"
        server.log("warning", "server is used by others", once="", why=why)
    for slot in findings.overwritten:
        server.forget(slot)
    for attempt in findings.assigned:
        learning.observe_assignment(attempt, server)
    for slot, held_tokens in findings.idle_sizes:
        pool.observe_size(slot, held_tokens, server)
    return True
