"""Judging a reply that looks like NaN. In a shared pool, one prompt's NaN spreads to whatever is computed beside it."""

from policies.calls import Answered, CheckLogits, Failed, Failure
from policies.planning.rules import Decision, RenderFirst, Rule, Wait, scrub, wait_for_poll
from policies.prompts.tokens import pack
from policies.state.jobs import Attempt, Job
from policies.state.server import Server
from policies.state.steps import Purpose, Step
from policies.views import Verdict

_SLOT_HEADER_WAIT_S = 0.1
_MAX_DOUBTS = 4


def is_exposed(attempt: Attempt, server: Server) -> bool:
    """True if NaN from another request could spread to this one through a shared KV cache, even in mid-reply."""
    return server.caps.may_mix_slots and (attempt.had_company or server.faults > 0)


def ran_beside_fault(attempt: Attempt, server: Server) -> bool:
    return server.caps.may_mix_slots and server.faults > attempt.faults_before


def is_suspicious(attempt: Attempt, server: Server) -> bool:
    """True if a request's finished reply looks like the result of NaN logits, as when it ends in one repeated token."""
    if (answer := attempt.answer) is None or not attempt.job.request.generates:
        return False
    return answer.ends_in_run or (answer.may_end_in_nan and not answer.ended_itself and is_exposed(attempt, server))


def note_neighbours(attempt: Attempt, server: Server) -> None:
    """Records on a request which other requests share its KV cache and have not been checked for NaN yet.

    Recomputing a suspect reply cannot show NaN that spread from another request. Only that request's own reply can.
    """
    others = (other for other in server.serving() if other is not attempt and (other.forwarded or other.has_prefilled))
    attempt.neighbours = [other for other in others if server.caps.may_mix_slots and not _is_judged(other)]


def leave_doubt(attempt: Attempt, server: Server) -> None:
    """Gives an ending request's prompt to the requests that share its KV cache, unless it has shown itself free of NaN.

    If one of their replies later looks like NaN, that prompt is tested as a possible source.
    """
    entry, prompt = attempt.forwarded, attempt.job.prompt
    has_computed = attempt.has_prefilled or (entry is not None and entry.failure is not Failure.REFUSED)
    is_sound = (entry is not None and entry.was_varied) or attempt.passed_check
    if has_computed and not is_sound and prompt is not None and server.caps.may_mix_slots:
        for other in server.serving():
            if other is not attempt:
                other.doubtful_prompts = [*other.doubtful_prompts[1 - _MAX_DOUBTS :], prompt]


def _pass_on_a_failure(attempt: Attempt, server: Server) -> Decision | None:
    assert attempt.forwarded is not None
    result = attempt.forwarded.result
    if isinstance(result, Failed) and result.kind is not Failure.SUSPECT_RUN:
        return Verdict.OVERFLOW if result.kind is Failure.OVERFLOW else Verdict.DONE
    return None


def _accept_a_plain_reply(attempt: Attempt, server: Server) -> Decision | None:
    """Returns the decision to finish a request whose reply does not look like NaN, or None for a suspect reply.

    If the client has none of the reply yet and its slot is not known, it first asks to wait briefly for a reading of
    `/slots`, so that a response header can name the slot.
    """
    if is_suspicious(attempt, server):
        return None
    answer, until = attempt.answer, (attempt.job.spans[-1].end or 0) + _SLOT_HEADER_WAIT_S
    can_name_slot = answer is not None and not answer.reached_client and attempt.job.request.width > 0
    return Wait(until) if can_name_slot and server.table.is_unassigned(attempt) and server.now < until else Verdict.DONE


def _wait_until_stopped(attempt: Attempt, server: Server) -> Decision | None:
    is_busy = attempt.slot is not None and attempt.slot.unsure_from is not None
    return Wait() if is_busy or server.table.is_unassigned(attempt) else None


def _believe_a_fault(attempt: Attempt, server: Server) -> Decision | None:
    """Returns `NON_FINITE` if the last logit check found NaN, or if another request's NaN is taken to have hit a reply.

    Otherwise it returns None. Once NaN is confirmed in the other request, this reply need not be recomputed to check
    it, and after the cache has been cleaned that would find nothing.
    """
    subject = attempt.job.subject or attempt
    # A server that clears idle slots keeps NaN in its RAM cache, and may have taken this reply's state away already.
    is_beyond_replay = bool(server.faults and server.caps.clears_idle_slots and subject.had_company)
    is_hit = (ran_beside_fault(subject, server) or (is_beyond_replay and _answer(subject).ends_in_run)) and not _answer(
        subject
    ).ended_itself
    return Verdict.NON_FINITE if is_hit or (attempt.last is not None and attempt.last.found_nan) else None


def _replay(attempt: Attempt, server: Server) -> Decision | None:
    if attempt.find(Purpose.REPLAY) or attempt.slot is None or attempt.job.request.width != 1:
        return None
    if attempt.job.subject is not None and attempt.log:
        return Verdict.FAILED  # the slot for the replay could not be emptied
    if attempt.job.subject is None:
        return [Step(Purpose.REPLAY, CheckLogits())]
    # The logits were finite until the run began, so a replay in another slot needs only the tokens near there.
    call = CheckLogits(run=attempt.job.run if attempt.job.run > 1 else None)
    return [*scrub(server), Step(Purpose.REPLAY, call)]


def _wait_for_neighbours(attempt: Attempt, server: Server) -> Decision | None:
    subject = attempt.job.subject or attempt
    return Wait() if not _answer(subject).ended_itself and not all(map(_is_judged, subject.neighbours)) else None


def _replay_neighbours_that_left(attempt: Attempt, server: Server) -> Decision | None:
    subject = attempt.job.subject or attempt
    is_run = attempt.job.subject is not None or (_answer(subject).ends_in_run and not _answer(subject).ended_itself)
    for prompt in subject.doubtful_prompts if is_run and attempt.slot is not None else ():
        if prompt.lacks(cut_points=False):
            return RenderFirst(prompt, with_cut_points=False)
        step = Step(Purpose.CHECK, CheckLogits(prompt.tokens + pack([0]))) if prompt.tokens is not None else None
        if step is not None and all(entry.step != step for entry in attempt.log):
            return [step]
    return None


def _ask_again_if_stopped(attempt: Attempt, server: Server) -> Decision | None:
    return Verdict.FALSE_ALARM if attempt.forwarded and attempt.forwarded.failure is Failure.SUSPECT_RUN else None


_JUDGING = (_believe_a_fault, _replay, _wait_for_neighbours, _replay_neighbours_that_left)
# A reply that has ended is checked in its own slot, which still holds the state.
AFTER_REPLY: tuple[Rule, ...] = (
    _pass_on_a_failure,
    _accept_a_plain_reply,
    _wait_until_stopped,
    *_JUDGING,
    _ask_again_if_stopped,
)
# A reply that goes on is replayed in another slot, since stopping a sound reply would change the answer.
DURING_REPLY: tuple[Rule, ...] = (wait_for_poll, *_JUDGING)


def _answer(attempt: Attempt) -> Answered:
    return attempt.answer or Answered()


def _is_judged(attempt: Attempt) -> bool:
    """True if a request needs no further check for NaN: it has ended, its reply varies, or it has passed a check.

    It is also true of a finished reply that cannot be checked, such as one with several choices.
    """
    entry, job = attempt.forwarded, attempt.job
    is_past_replay = entry is not None and entry.result is not None and job.request.width != 1
    is_varied = entry is not None and entry.is_varied
    return attempt.verdict is not None or is_varied or is_past_replay or _has_replayed(attempt, attempt.check)


def _has_replayed(attempt: Attempt, check: Job | None) -> bool:
    entries = [*attempt.log, *(check.entries_here() if check else ())]
    return any(
        entry.step.purpose is Purpose.REPLAY and entry.result is not None and not entry.found_nan for entry in entries
    )
