"""How long the proxy may delay a request, and what each of its own calls adds to that delay."""

import math

from policies.cache.costs import GUESS_S
from policies.state.jobs import Job
from policies.state.server import Server
from policies.views import Activity

# What the proxy's own calls may add to the wait of a lone request, beyond what they gain it.
_ALLOWED_S, _ALLOWED_SHARE = 0.03, 0.012


def allowance_seconds(tokens: int, server: Server) -> float:
    """Returns how many seconds of added delay count as negligible for a request that prefills so many tokens."""
    return _ALLOWED_S + _ALLOWED_SHARE * server.costs.prefill_seconds(tokens)


def spare_seconds(job: Job, reused: int, server: Server) -> float:
    """Returns how many more seconds the proxy may delay a request before it is noticeably slower than with no proxy.

    `reused` is how many of the request's tokens come from a cache. There is no limit with several clients, where only
    their total wait counts, nor on a server that could answer from a wrong cache without the proxy.
    """
    turn = job.bill.turn
    if turn is None or turn.start is None or server.has_company(job) or server.caps.is_guarded:
        return math.inf
    gained_s = server.costs.prefill_seconds(max(0, reused - turn.start.reused))
    own_s = job.seconds_in(Activity.SAVE, Activity.RESTORE)
    own_s += sum(entry.call_s for entry in job.entries_here() if entry.is_own_prefill)
    return allowance_seconds(job.size_tokens - turn.start.reused, server) + gained_s - own_s


def call_seconds(server: Server) -> float:
    """Returns how many seconds are lost by splitting a prefill into one more request to the server.

    A server that keeps rollback checkpoints spends up to two more batches on each such request.
    """
    costs = server.costs
    # Before a long prefill has been timed, a slow machine looks like one with costly calls.
    is_doubtful = costs.seconds_per_prompt_token is None and costs.call_seconds < 2 * GUESS_S
    # With full attention a later file holds any prefix too, so only for other models is a doubtful cost taken as 0.
    is_free = is_doubtful and not server.caps.memory.restores_in_part
    return 0.0 if is_free else costs.call_seconds * (1 + server.caps.memory.checkpoints_near_end)
