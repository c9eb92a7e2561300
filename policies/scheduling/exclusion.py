"""Keeps other slots' prefills out from between the two steps that save or restore a sliding window in a shared pool."""

from policies.cache.costs import GUESS_S
from policies.calls import Erase, Prefill, Save
from policies.planning.rules import Wait
from policies.state.jobs import Attempt
from policies.state.server import Server


def wait_for_turn(attempt: Attempt, server: Server) -> Wait | None:
    """Returns a `Wait` if a job's next call to the server would clash with another slot's work, or else None.

    The calls that save or restore a sliding window are exclusive: no other slot may prefill between them. So every
    prefill waits for another job's exclusive calls, and an exclusive call waits for running prefills.
    """
    step = attempt.plan[0]
    if not server.caps.shares_window_cells or isinstance(step.call, Erase | Save) or _is_halfway(attempt):
        return None
    others = [other for other in server.table.claims if other is not attempt and other.verdict is None]
    if any(map(_is_halfway, others)):
        return Wait()
    if not step.is_exclusive:
        return Wait() if any(other.plan and other.plan[0].is_exclusive for other in others) else None
    # Another call has been asked for, and is about to be sent.
    if any(other.call is not None and other.ticket is None for other in others):
        return Wait(server.now + GUESS_S / 10)
    until = max((_prefills_until(other, server) for other in others), default=0.0)
    return Wait(until) if until > server.now else None


def _is_halfway(attempt: Attempt) -> bool:
    last, goes_on = attempt.last, bool(attempt.plan) and attempt.plan[0].is_exclusive
    if attempt.call is not None and attempt.ticket is None:
        return goes_on
    return last is not None and last.step.is_exclusive and (last.result is None or goes_on)


def _prefills_until(attempt: Attempt, server: Server) -> float:
    """Returns a generous estimate of the time at which a job's running prefill ends, or 0 if it is not prefilling.

    It must be estimated, since a reply that is not streamed does not show when it begins.
    """
    last = attempt.last
    if last is None or last.result is not None or attempt.has_first_token:
        return 0.0
    call, costs = last.step.call, server.costs
    tokens = (call.end if isinstance(call, Prefill) else attempt.job.size_tokens) - last.position
    return last.at + GUESS_S + 2 * (costs.call_seconds + costs.prefill_seconds(tokens))
