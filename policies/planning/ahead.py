"""Working ahead: prefilling a predicted next prompt in a slot, while nobody waits."""

import math

from policies.cache import drafts, memory
from policies.cache.costs import BATCH_TOKENS
from policies.cache.slot_cache import Ending, SlotCache
from policies.calls import Prefill
from policies.planning import tiers
from policies.planning.persist import long_pause, quiet_delay
from policies.planning.rules import ERASE, FILLER, OVERWRITE, Decision, Rule, stop_after_failure, wait_for_poll
from policies.prompts.fingerprint import CHECKPOINT_DISTANCE
from policies.prompts.tokens import after_picture, common_prefix, pack
from policies.state.forecasts import Forecast
from policies.state.jobs import Attempt
from policies.state.server import Server
from policies.state.steps import Purpose, Step
from policies.views import Verdict

_CHUNK_S, _SLOW_BATCH_S = 1.0, 3.0
_MIN_CHUNK_TOKENS = 32


def delay_seconds(forecast: Forecast, cache: SlotCache, server: Server) -> float:
    """Returns how many seconds the server must be idle before the proxy prefills a predicted next prompt.

    The delay is infinite if the prompt has not been tokenized yet, or if no prefill is needed.
    """
    is_unread = forecast.prompt.tokens is None or (forecast.base is not None and forecast.base.tokens is None)
    if is_unread or _is_ready(forecast, cache, server):
        return math.inf
    # A reply that will come back unchanged needs a prefill only for a save, since a file needs its tokens known.
    return (quiet_delay(cache, server) or math.inf) if _is_right(forecast, cache) else 0.0


def afresh_delay(cache: SlotCache, server: Server) -> float:
    """Returns how many seconds the server must be idle before a cache that came from a file is computed anew.

    That is done only where speculative decoding has proved slower after a restore. The delay is infinite for any other
    cache, and until a file holds this one.
    """
    is_due = server.has_worse_drafts(cache) and server.is_saved(cache)
    return long_pause(cache, server) if is_due else math.inf


def _is_right(forecast: Forecast, cache: SlotCache) -> bool:
    """True if a slot already caches the last reply exactly as the client is expected to send it back."""
    base, guess = forecast.base, forecast.prompt
    assert guess.tokens is not None and guess.cut_points is not None
    if base is None or base.tokens is None or cache.prompt is not base or cache.ending is not Ending.REPLY:
        return False
    is_repeated = guess.cut_points.repeats_reply and base.reply_returns
    return is_repeated and common_prefix(base.tokens, guess.tokens) == len(base.tokens)


def _is_ready(forecast: Forecast, cache: SlotCache, server: Server) -> bool:
    """True if a slot is known to cache all that is worth prefilling of a predicted next prompt."""
    tokens = forecast.prompt.tokens
    assert tokens is not None
    shared = min(common_prefix(cache.known_tokens, tokens), cache.held_tokens)
    return server.model.reusable(cache, shared, len(tokens)) >= _end(forecast, server)


def must_hang_up(attempt: Attempt, server: Server) -> bool:
    """True if a running background prefill should be cancelled, because a client's request is waiting.

    A prefill that has only its last batches left is allowed to finish.
    """
    last = attempt.last
    if last is None or attempt.ticket is None or attempt.verdict or not isinstance(last.step.call, Prefill):
        return False
    if last.step.call is OVERWRITE:  # the server would finish its swap even after a cancel
        return False
    left = last.step.call.end - last.position - last.prefilled_tokens  # below 0 if the server went further back
    return abs(left) > server.info.ubatch + CHECKPOINT_DISTANCE and any(server.requests())


def _start_afresh(attempt: Attempt, server: Server) -> Decision | None:
    """Returns the next step in erasing a cache that came from a file and prefilling its prompt from the start.

    Returns None unless the predicted prompt is marked `starts_afresh`, and `DONE` at the end. The later rules, which
    load a cache, are thus skipped, since the server's RAM cache may hold the same restored state.
    """
    if attempt.job.forecast is None or not attempt.job.forecast.starts_afresh:
        return None
    if attempt.cache.is_restored:
        return [ERASE]
    return _prefill_a_chunk(attempt, server) or _prefill_the_rest(attempt, server) or Verdict.DONE


def _restore_unless_drafts_suffer(attempt: Attempt, server: Server) -> Decision | None:
    """Returns the steps that load a cache file for a predicted next prompt, or None if no file should be loaded.

    No file is loaded where restores are known to slow down speculative decoding. A prefill is better then, since nobody
    is waiting. A request that interrupts the prefill can still get the file.
    """
    return None if drafts.are_worse(server.costs.drafts) else tiers.restore(attempt, server)


def _prefill_a_chunk(attempt: Attempt, server: Server) -> Decision | None:
    """Returns the step that prefills the next short chunk of a predicted prompt, or None if no chunk is due.

    Chunks are short so that a request that arrives does not wait long. Where each chunk would add a checkpoint (a point
    to which the server can roll back), chunks are used only if a whole batch is slow.
    """
    costs = server.costs
    if server.caps.memory.has_checkpoints and costs.prefill_seconds(BATCH_TOKENS) < _SLOW_BATCH_S:
        return None
    tokens = max(_CHUNK_S, 4 * costs.call_seconds) / costs.prefill_seconds(1)
    least = server.info.ubatch if server.caps.memory.has_checkpoints else _MIN_CHUNK_TOKENS
    return _prefill(max(least, int(tokens)), attempt, server)


def _prefill_the_rest(attempt: Attempt, server: Server) -> Decision | None:
    return _prefill(server.info.context_tokens, attempt, server)


def _prefill(most: int, attempt: Attempt, server: Server) -> Decision | None:
    job, forecast, cache = attempt.job, attempt.job.forecast, attempt.cache
    assert job.tokens is not None and forecast is not None
    if _is_ready(forecast, cache, server):
        return None
    end = after_picture(job.tokens, min(server.start(job, cache).shared + most, _end(forecast, server)))
    if not server.may_reuse(cache, job.scope, job.tokens, end):
        return None
    # The server keeps a checkpoint four tokens before a prompt's end. Filler moves that checkpoint to where the next
    # call starts, which makes one there anyway, so the slot gets no more checkpoints than without the guess.
    is_exact = server.caps.memory is not memory.CHECKPOINTS or (forecast.is_saved and end == _end(forecast, server))
    filler = pack([FILLER]) * CHECKPOINT_DISTANCE * (not is_exact)
    tokens = job.tokens[:end] + filler if filler else job.tokens
    # If the last user message is prefilled again, it gets its checkpoint, as it would in a request.
    users = forecast.base.user_starts if forecast.base and server.caps.memory.checkpoints_at_users else ()
    marks = tuple(at for at in users if attempt.position < at < end)
    return [Step(Purpose.AHEAD, Prefill(tokens, end + len(filler), attempt.position, marks, logprobs=1))]


def _end(forecast: Forecast, server: Server) -> int:
    """Returns the token position up to which a predicted next prompt is prefilled while the server is idle.

    Where the server makes rollback checkpoints at user messages, the next message's header is left to the real request,
    so that the message gets its checkpoint.
    """
    cuts = forecast.prompt.cut_points
    assert cuts is not None
    return cuts.last_message if server.caps.memory.checkpoints_at_users else cuts.tail


RULES: tuple[Rule, ...] = (
    stop_after_failure,
    wait_for_poll,
    _start_afresh,
    tiers.load_from_ram,
    tiers.avoid_a_needless_swap,
    _restore_unless_drafts_suffer,
    _prefill_a_chunk,
    _prefill_the_rest,
)
