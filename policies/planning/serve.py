"""How to warm a request's slot. Only the next step is chosen, since a sibling or a stream may arrive during any."""

from policies.cache.costs import MIN_GAIN_TOKENS
from policies.cache.slot_cache import Ending
from policies.calls import Erase, Failure, Forward, Prefill
from policies.conversations.registry import ChangeKind
from policies.planning import gate, stops, tiers
from policies.planning.rendering import needs_rendering
from policies.planning.rules import Decision, Plan, RenderFirst, Rule, Wait, make_reference, scrub, wait_for_poll
from policies.state import pool
from policies.state.jobs import Attempt
from policies.state.server import Server
from policies.state.steps import Purpose, Step
from policies.views import Reason, Verdict

_SIBLING_WAIT_S = 0.25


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
    """Returns a decision to delay a mostly uncached request briefly while new conversations are tokenized, or None.

    Its prefill can then stop, and be saved, at the end of the prefix that it shares with them. Such requests often
    arrive only milliseconds apart.
    """
    job = attempt.job
    is_cold = job.tokens is not None and attempt.position * 2 < len(job.tokens) and server.caps.uses_snapshots
    if attempt.log or not is_cold or not any(other.change.kind is ChangeKind.NEW for other in server.rendering):
        return None
    until = gate.hold_until(job, attempt.granted_at + _SIBLING_WAIT_S, server)
    return Wait(until) if server.now < until else None


def _empty_all_for_new_adapters(attempt: Attempt, server: Server) -> Decision | None:
    """Returns the steps that empty every slot before a request that changes the LoRA adapters; None for other requests.

    The server would otherwise go on using what it has cached under the old adapters.
    """
    if not attempt.job.request.changes_adapters or not server.info.has_adapters or attempt.log:
        return None
    used = (slot for slot in server.table.slots if not slot.cache.is_empty)
    return [step for slot in used for step in scrub(server, slot, erase_first=True)]


def _erase_unsafe_state(attempt: Attempt, server: Server) -> Decision | None:
    """Returns a step that erases a request's slot if reusing its cache could give a wrong answer, or else None.

    It also returns None where the server cannot erase slots. There the next prompt is sent with caching off.
    """
    job, slot = attempt.job, attempt.slot
    if slot is None or job.prompt is None or attempt.log or job.is_unaided or not server.caps.can_save:
        return None
    return None if server.may_build_on(slot.cache, job) else [Step(Purpose.SCRUB, Erase())]


def _forward_what_cannot_be_warmed(attempt: Attempt, server: Server) -> Decision | None:
    job = attempt.job
    is_opaque = job.cut_points is None or job.is_unaided or job.request.width != 1
    return (
        _forward(attempt, server) if is_opaque or server.caps.ignores_cache or pool.is_oversized(job, server) else None
    )


def _recompute_after_nan(attempt: Attempt, server: Server) -> Decision | None:
    job = attempt.job
    assert job.tokens is not None and job.cut_points is not None
    call = Prefill(job.tokens, job.cut_points.tail, logprobs=1, is_cached=False, is_for_client=True)
    return [Step(Purpose.RECOMPUTE, call)] if job.must_recompute else None


def _coalesce_without_a_pin(attempt: Attempt, server: Server) -> Decision | None:
    """Plans to prefill a chat of many short messages in whole batches, for a request whose slot the server will choose.

    Some builds would give each message a batch of its own. Returns None if there is no gain, if the request has already
    made a call, or if another request could take the prefilled slot first.
    """
    is_alone = len(server.table.claims) == 1 and not server.queue
    is_steerable = is_alone and server.caps.similarity and not attempt.job.change.keeps_later_messages
    return (
        stops.coalesce(attempt, server) if _has_no_pin(attempt, server) and is_steerable and not attempt.log else None
    )


def _steer_on_a_server_that_clears(attempt: Attempt, server: Server) -> Decision | None:
    """Plans to prefill a request's prompt in the slot that the proxy chose, so that the server picks that slot too.

    This is for an API in which a request cannot name its slot, on a server that moves idle slots to its RAM cache.
    There the server might otherwise load a cached state that this request must not use. Returns None in any other case.
    """
    job = attempt.job
    assert job.cut_points is not None
    if not server.caps.clears_idle_slots or _has_no_pin(attempt, server) or job.request.can_be_pinned:
        return None
    is_needed = not attempt.has_prefilled and job.cut_points.tail >= MIN_GAIN_TOKENS
    return stops.prefill_to(job.cut_points.tail, attempt, server, Purpose.PREFILL) if is_needed else None


def _leave_it_to_the_server(attempt: Attempt, server: Server) -> Decision | None:
    """Plans to forward a request at once where the server's own caching does best, and otherwise returns None.

    That is so if the server picks the slot or clears idle slots. It is also so if the client named a slot whose
    contents are unknown, or if `--cache-reuse` may shift the cached tokens, unless reusing that state could be unsafe.
    """
    caps = server.caps
    if _has_no_pin(attempt, server) or caps.clears_idle_slots:
        return _forward(attempt, server)
    is_clients = attempt.reason is Reason.CLIENT and not attempt.cache.is_known
    is_untouched = attempt.reason is Reason.WARM and attempt.cache.ending is Ending.REPLY
    may_shift = is_untouched and server.could_shift(attempt.job)
    return _forward(attempt, server) if (is_clients or may_shift) and not caps.is_guarded else None


def _has_no_pin(attempt: Attempt, server: Server) -> bool:
    return attempt.slot is None or server.caps.picks_slots


def _forward(attempt: Attempt, server: Server) -> Plan:
    call = Forward(holds_start=not attempt.job.ended(Verdict.FALSE_ALARM), holds_all=attempt.job.can_be_held)
    return [Step(Purpose.FORWARD, call)]


RULES: tuple[Rule, ...] = (
    _stop_at_nan_or_overflow,
    wait_for_poll,
    _place_again_under_a_new_guard,
    _render,
    _wait_for_siblings,
    _empty_all_for_new_adapters,
    _erase_unsafe_state,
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
    tiers.ask_the_slot,
    stops.save_here,
    stops.stay_out_of_the_ram_cache,
    stops.pace,
    stops.reach_a_save_point,
    stops.coalesce,
    stops.steer,
    _forward,
)
