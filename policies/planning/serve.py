"""How to warm a request's slot. Only the next step is chosen, since a sibling or a stream may arrive during any."""

import math

from policies.cache.costs import GUESS_S, MIN_GAIN_TOKENS
from policies.cache.slot_cache import Ending
from policies.calls import Erase, Failure, Forward, Prefill, Restore, Save
from policies.conversations.registry import ChangeKind
from policies.planning import stops, tiers
from policies.planning.rendering import needs_rendering
from policies.planning.rules import (
    Decision,
    Plan,
    RenderFirst,
    Rule,
    Wait,
    make_reference,
    prefill,
    save_exactly,
    scrub,
    wait_for_poll,
)
from policies.planning.save_points import save_points
from policies.state import pool
from policies.state.jobs import Attempt, Phase, Step
from policies.state.server import Server
from policies.views import Reason, Verdict

_SIBLING_WAIT_S = 0.25
_STEPS_TO_LOAD = 4  # the calls that empty a slot and restore it


def _stop_at_nan_or_overflow(attempt: Attempt, server: Server) -> Decision | None:
    if (last := attempt.last) is not None and last.found_nan:
        return Verdict.NON_FINITE
    return Verdict.OVERFLOW if last is not None and last.failure is Failure.OVERFLOW else None


def _place_again_under_a_new_guard(attempt: Attempt, server: Server) -> Decision | None:
    return Verdict.DISPLACED if attempt.slot is None and server.caps.is_guarded and not attempt.was_guarded else None


def _render(attempt: Attempt, server: Server) -> Decision | None:
    prompt = attempt.job.prompt
    is_needed = prompt is not None and prompt.lacks(cut_points=True) and needs_rendering(attempt.job, server)
    return RenderFirst(prompt, with_cut_points=True) if prompt is not None and is_needed else None


def _wait_for_siblings(attempt: Attempt, server: Server) -> Decision | None:
    """They arrive milliseconds apart, and a prefill must know them to stop at their fork."""
    tokens, until = attempt.job.tokens, attempt.granted_at + _SIBLING_WAIT_S
    is_cold = tokens is not None and attempt.position * 2 < len(tokens) and server.caps.uses_snapshots
    is_arriving = any(job.change.kind is ChangeKind.NEW for job in server.rendering)
    return Wait(until) if is_cold and is_arriving and not attempt.log and server.now < until else None


def _empty_all_for_new_adapters(attempt: Attempt, server: Server) -> Decision | None:
    """The server would go on using what it cached under the old scales."""
    if not attempt.job.request.changes_adapters or not server.info.has_adapters or attempt.log:
        return None
    used = (slot for slot in server.table.slots if not slot.cache.is_empty)
    return [step for slot in used for step in scrub(server, slot, erase_first=True)]


def _erase_unsafe_state(attempt: Attempt, server: Server) -> Decision | None:
    """Where the server cannot erase, the next call goes uncached instead."""
    job, slot = attempt.job, attempt.slot
    if slot is None or job.prompt is None or attempt.log or job.is_unaided or not server.caps.can_save:
        return None
    return None if server.may_build_on(slot.cache, job) else [Step("scrub", Erase(), "scrub")]


def _forward_what_cannot_be_warmed(attempt: Attempt, server: Server) -> Decision | None:
    job = attempt.job
    if job.cut_points is None or job.is_unaided or job.request.width != 1 or server.caps.ignores_cache:
        return _forward(attempt, server)
    return _forward(attempt, server) if pool.is_oversized(job, server) else None


def _recompute_after_nan(attempt: Attempt, server: Server) -> Decision | None:
    job = attempt.job
    assert job.tokens is not None and job.cut_points is not None
    call = Prefill(job.tokens, job.cut_points.tail, logprobs=1, is_cached=False, is_for_client=True)
    return prefill(call, "recompute", may_be_held=False) if job.must_recompute else None


def _coalesce_without_a_pin(attempt: Attempt, server: Server) -> Decision | None:
    """At most one prefill. The server may hold most of this prompt already, so it must not stop short of that."""
    job, caps = attempt.job, server.caps
    if attempt.slot is not None and not caps.picks_slots:
        return None
    assert job.prompt is not None and job.cut_points is not None
    if attempt.has_prefilled or job.change.keeps_later_messages or not caps.can_be_steered:
        return _forward(attempt, server)
    if caps.uses_snapshots and not job.prompt.fingerprint.has_history and job.cut_points.preamble >= MIN_GAIN_TOKENS:
        return stops.prefill_to(job.cut_points.preamble, attempt, server, is_saved=True)  # this finds the slot
    end = stops.coalescing_end(job, 0, server) if job.change.new_messages >= stops.MANY_MESSAGES else 0
    is_alone = len(server.table.claims) == 1 and not server.queue
    return stops.prefill_to(end, attempt, server) if is_alone and end >= MIN_GAIN_TOKENS else _forward(attempt, server)


def _steer_on_a_server_that_clears(attempt: Attempt, server: Server) -> Decision | None:
    """Any other request would undo a prefill there. One that cannot be pinned needs it, and so runs alone."""
    job = attempt.job
    if not server.caps.clears_idle_slots:
        return None
    assert job.cut_points is not None
    if job.request.can_be_pinned or attempt.has_prefilled or job.cut_points.tail < MIN_GAIN_TOKENS:
        return _forward(attempt, server)
    return stops.prefill_to(job.cut_points.tail, attempt, server)


def _leave_it_to_the_server(attempt: Attempt, server: Server) -> Decision | None:
    """The client has named a slot that only it knows, or `--cache-reuse` may shift what a prefix would discard."""
    cache, memory = attempt.cache, server.caps.memory
    is_clients = attempt.reason is Reason.CLIENT and not cache.is_known
    is_untouched = attempt.reason is Reason.WARM and cache.ending is Ending.REPLY
    may_shift = is_untouched and attempt.job.change.keeps_later_messages and memory.name in ("anywhere", None)
    return _forward(attempt, server) if (is_clients or may_shift) and not server.caps.is_guarded else None


def _save_or_prefill(attempt: Attempt, server: Server) -> Decision | None:
    if stops.may_cut_back(attempt):
        return None
    cache, position = attempt.cache, attempt.position
    saves = {} if cache.is_approximate else save_points(attempt, server)
    saves = {end: kind for end, kind in saves.items() if all(e.step.label != f"save {end}" for e in attempt.log)}
    if position in saves and cache.ending is Ending.EXACT and len(cache.tokens) == position and cache.is_sound:
        is_exposed = server.caps.shares_window_cells and attempt.had_company
        again = stops.prefill_to(position, attempt, server, is_saved=True) if is_exposed else []
        return save_exactly(again, Step(f"save {position}", Save(), saves[position]), server)
    start = max(position, cache.held_tokens) if tiers.may_keep_reply(attempt) else position
    end = min([*(end for end in saves if end > start), *stops.other_stops(attempt, start, server)], default=None)
    return None if end is None else stops.prefill_to(end, attempt, server, is_saved=end in saves)


def _start_with_siblings(attempt: Attempt, server: Server) -> Decision | None:
    """Those that are loading a shared prefix. Each of their calls would otherwise wait for a batch of this request."""
    others = [other for other in server.serving() if other is not attempt and other.verdict is None]
    has_used_file = any(isinstance(entry.step.call, Save | Restore) for entry in attempt.log)
    if not has_used_file or any(other.job.phase is not Phase.PREPARING for other in others):
        return None
    since = max((other.granted_at for other in others if _is_loading(other, server)), default=-math.inf)
    until = since + GUESS_S + server.costs.call_seconds + _STEPS_TO_LOAD * (server.costs.step_seconds or 0)
    return Wait(until) if server.now < until else None


def _is_loading(attempt: Attempt, server: Server) -> bool:
    job, last = attempt.job, attempt.last
    if last is None and not attempt.plan:
        return server.covered(job.scope, job.tokens) > attempt.position + MIN_GAIN_TOKENS
    steps = [*attempt.plan, *([last.step] if last is not None and last.result is None else [])]
    return any(isinstance(step.call, Restore) for step in steps)


def _forward(attempt: Attempt, server: Server) -> Plan:
    return [
        Step(
            "forward",
            Forward(holds_start=not attempt.job.ended(Verdict.FALSE_ALARM), holds_all=attempt.job.can_be_held),
        )
    ]


RULES: tuple[Rule, ...] = (
    _stop_at_nan_or_overflow,
    wait_for_poll,
    _place_again_under_a_new_guard,
    _render,
    _wait_for_siblings,
    _empty_all_for_new_adapters,
    _erase_unsafe_state,
    tiers.load_an_earlier_state,
    tiers.load_from_ram,
    tiers.avoid_a_needless_swap,
    _forward_what_cannot_be_warmed,
    _recompute_after_nan,
    _coalesce_without_a_pin,
    _steer_on_a_server_that_clears,
    _leave_it_to_the_server,
    tiers.recover_from_a_failed_restore,
    make_reference,
    tiers.restore,
    _save_or_prefill,
    _start_with_siblings,
    _forward,
)
