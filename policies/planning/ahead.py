"""Working ahead: bringing a slot to the prompt that is expected next, while nobody waits."""

from dataclasses import replace

from policies.cache.catalog import Match
from policies.cache.costs import MIN_GAIN_TOKENS
from policies.cache.slot_cache import Ending, Persisted
from policies.calls import COPY_TO_RAM, Failure, Prefill, Prefilled, Restore
from policies.planning import stops, tiers
from policies.planning.rules import FILLER, Decision, Rule, Wait, scrub, stop_after_failure, wait_for_poll
from policies.prompts.tokens import common_prefix, pack
from policies.state.forecasts import Forecast
from policies.state.jobs import Attempt, Entry, Step
from policies.state.server import Server
from policies.state.slots import Slot
from policies.views import Verdict

_CHUNK_S = 1.0
_MIN_CHUNK_TOKENS = 32


def is_right(forecast: Forecast, slot: Slot) -> bool:
    """The slot holds the reply just as it will come back."""
    base, guess = forecast.base.tokens, forecast.prompt
    assert base is not None and guess.tokens is not None and guess.cut_points is not None
    is_untouched = slot.cache.ending is Ending.REPLY and slot.cache.prompt is forecast.base
    repeats = guess.cut_points.repeats_reply and forecast.echoes_exactly
    return is_untouched and repeats and common_prefix(base, guess.tokens) == len(base)


def keeping_seconds(forecast: Forecast, slot: Slot, server: Server) -> float | None:
    """What it takes to keep the slot's state for a retry or an edit. 0 if there is no need, None if there is no way."""
    base, tokens, cache = forecast.base.tokens, forecast.prompt.tokens, slot.cache
    assert base is not None and tokens is not None
    lost = len(base) - common_prefix(base, tokens)
    if cache.prompt is not forecast.base or server.ram.has_copy_of(cache) or lost <= MIN_GAIN_TOKENS:
        return 0.0
    if (seconds := server.costs.swap_seconds(cache.held_tokens, server.now)) >= server.costs.prefill_seconds(lost):
        return 0.0
    return max(seconds, 1e-3) if server.caps.copies_to_ram and server.fits_ram(cache) else None


def count(entry: Entry, attempt: Attempt, tokens: int, server: Server) -> None:
    forecast, call = attempt.job.forecast, entry.step.call
    if forecast is not None and isinstance(call, Prefill) and not entry.step.is_experiment:
        server.tally("ahead_tokens", "prefilled", amount=tokens)
        forecast.prefilled_tokens += tokens
        forecast.end = min(call.end, call.start + entry.prefilled_tokens)


def note_progress(attempt: Attempt, server: Server) -> None:
    """Once the job has ended."""
    forecast, tokens = attempt.job.forecast, sum(entry.prefilled_tokens for entry in attempt.log)
    if forecast is None:
        return
    is_whole = attempt.verdict is not Verdict.LEFT
    forecast.left = attempt.slot.cache.tokens if is_whole and attempt.slot else None
    if tokens:
        server.log("info", "worked ahead", conversation=forecast.conversation.id, tokens=tokens, whole=is_whole)


def stop_long_call(attempt: Attempt, server: Server) -> Wait | bool:
    """Whether to hang up. A chunk is long only if the server had to go back further than expected."""
    last, job = attempt.last, attempt.job
    if last is None or attempt.ticket is None or attempt.verdict or not isinstance(last.step.call, Prefill):
        return False
    if last.step.call is COPY_TO_RAM:  # the server would finish it all the same
        return False
    if server.now < (until := last.at + 2 * _CHUNK_S + 3 * server.costs.call_seconds):
        return Wait(until)
    waiting = (other for other in server.requests() if other.conversation is not job.conversation or not other.goes_on)
    return any(waiting) or Wait(server.now + _CHUNK_S / 2)


def _stop_after_failure(attempt: Attempt, server: Server) -> Decision | None:
    last = attempt.last
    is_expected = last is not None and (last.failure is Failure.TOO_LITTLE_REUSE or last.step.call is COPY_TO_RAM)
    return None if is_expected else stop_after_failure(attempt, server)


def _yield_to_a_request(attempt: Attempt, server: Server) -> Decision | None:
    return Verdict.LEFT if any(server.requests()) or server.is_parting else None


def _load_a_snapshot(attempt: Attempt, server: Server) -> Decision | None:
    """After a start, when nothing is known of the next prompt."""
    if (snapshot := attempt.job.snapshot) is None:
        return None
    if attempt.log:
        attempt.cache.persisted = Persisted.FULLY
        return Verdict.DONE
    size = len(snapshot.tokens)
    plan = [*scrub(server), Step(f"restore {size}", Restore(snapshot.name), Match(snapshot, size))]
    # One more token leaves a checkpoint, which needs no padding.
    secure = Step(f"prefill {size + 1}", Prefill(snapshot.tokens + pack([FILLER]), size + 1, size, min_reuse=size))
    return [*plan, *[secure] * server.caps.shares_window_cells]


def _keep_the_old_state(attempt: Attempt, server: Server) -> Decision | None:
    forecast, slot, cache = attempt.job.forecast, attempt.slot, attempt.cache
    assert forecast is not None and slot is not None
    if not keeping_seconds(forecast, slot, server):
        return None
    if not attempt.swapped_tokens:
        return [Step("keep", COPY_TO_RAM, is_experiment=True)]
    # It is still in the RAM cache, and whichever prompt loads it takes it out of there.
    base = forecast.base.tokens
    assert base is not None

    def loaded(result: Prefilled) -> None:
        cache.advance(base, Ending.EXACT, len(base), result.reused_tokens, [])
        server.replace(slot, cache)

    return [Step("swap", Prefill(base, len(base), min_reuse=len(base) // 2), is_experiment=True, learn=loaded)]


def _restore(attempt: Attempt, server: Server) -> Decision | None:
    """Only a file that reaches beyond what the slot may hold of the last reply."""
    return None if attempt.find("prefill") and not attempt.log[-1].failure else tiers.restore(attempt, server)


def _prefill_a_chunk(attempt: Attempt, server: Server) -> Decision | None:
    job, cache, costs = attempt.job, attempt.cache, server.costs
    assert job.tokens is not None and job.cut_points is not None
    # From where the two part, since a shorter prompt would discard checkpoints that the proxy does not know of.
    start = cache.held_tokens if tiers.may_keep_reply(attempt) else common_prefix(cache.known_tokens, job.tokens)
    if cache.ending is Ending.CUT_SHORT or (cache.ending is Ending.EXACT and start == cache.held_tokens):
        start = min(start, job.forecast.end if job.forecast and cache.ending is Ending.CUT_SHORT else start)
        if start >= job.cut_points.tail:
            return None
    chunk = server.info.ubatch if costs.is_dear else max(_MIN_CHUNK_TOKENS, int(_CHUNK_S / costs.prefill_seconds(1)))
    end = min(start + chunk, job.cut_points.tail)
    if end == start and cache.restored_tokens and server.caps.memory.uses_checkpoints and end < len(job.tokens):
        end += 1  # the server computes at least one token, and a file's state has no checkpoint to go back to
    if not server.may_reuse(cache, job.scope, job.tokens, end):
        return None
    # Its logits are checked, so that it can be saved as it is.
    plan = stops.prefill_to(end, attempt, server, is_saved=True)
    return [replace(step, label="ahead") for step in plan]


RULES: tuple[Rule, ...] = (
    _stop_after_failure,
    _yield_to_a_request,
    wait_for_poll,
    _load_a_snapshot,
    tiers.load_an_earlier_state,
    tiers.load_from_ram,
    _keep_the_old_state,
    _restore,
    _prefill_a_chunk,
)
