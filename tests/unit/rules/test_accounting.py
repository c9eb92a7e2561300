"""What the ledger books for one request, where the server prefills 1,000 tokens a second."""

import pytest

from policies.cache.baseline import Turn
from policies.cache.model import Query
from policies.calls import Answered, Failed, Failure, Prefill
from policies.scheduling import accounting
from policies.state.steps import Purpose
from policies.views import RENDERING, Activity, Move, Span
from tests.unit.rules.build import NOW, answered, attempt_at, bill, made, server_with, state, text


def booked(server, held, size, reused, prefill_s=None):
    """Answers the next turn of the state `held`, which is in the first slot, and returns the net seconds booked."""
    attempt = attempt_at(server, text(size), after=held)
    bill(server, attempt.job)
    answer = Answered(size, reused, 10, prefill_s or (size - reused) / 1000, 0.1)
    answered(attempt, answer, start=server.start(attempt.job, held), prefilled_tokens=size - reused)
    accounting.account(attempt, answer, server)
    return sum(seconds for _, seconds in attempt.job.bill.booked)


def test_tokens_that_the_server_alone_would_have_prefilled_again_are_a_gain():
    server = server_with(held := state(text(3000)))
    assert booked(server, held, 3200, reused=3000) == pytest.approx(3)


def test_tokens_that_the_proxy_did_not_know_to_be_cached_are_no_gain():
    server = server_with(held := state(text(500)))
    assert booked(server, held, 3200, reused=3000) == 0


@pytest.mark.parametrize(("prefill_s", "gain_s"), [(0.04, 3), (1.04, 2)])
def test_a_short_prefill_that_was_slow_gains_only_the_time_that_it_saved(prefill_s, gain_s):
    server = server_with(held := state(text(3000)))
    assert booked(server, held, 3040, reused=3000, prefill_s=prefill_s) == pytest.approx(gain_s)


@pytest.mark.parametrize(("reply", "gain_s"), [(100, 3), (None, 0), (32_000, 0)])
def test_nothing_is_booked_against_a_slot_whose_request_was_cancelled_or_outgrew_the_context(reply, gain_s):
    server, other = server_with(held := state(text(3000)), slots=1), state(text(1000, topic=1))
    server.baseline.arrive(turn := Turn(Query(other.tokens, 1000)))
    server.baseline.answer(turn, other.prompt, 0, reply)
    server.baseline.leave(turn, NOW)
    assert booked(server, held, 3200, reused=3000) == pytest.approx(gain_s)


def test_the_wait_for_a_stopped_prefill_is_a_cost_of_the_snapshots_and_not_of_rendering():
    attempt = attempt_at(server := server_with(), text(3000))
    bill(server, job := attempt.job)
    job.bill.came_alone, job.spans = True, [Span(Activity.QUEUE, NOW, NOW + 2)]
    made(attempt, Purpose.ASK, Prefill(job.tokens, 2996, is_for_client=True), Failed(Failure.TOO_LITTLE_REUSE))
    answered(attempt, answer := Answered(3000, 0, 10, 3.0, 0.1), prefilled_tokens=3000)
    accounting.account(attempt, answer, server)
    assert {name: seconds for name, seconds in job.bill.booked if seconds} == {Move.RESTORE: -1, Move.SAVE: -1}


def test_the_time_between_a_lone_requests_turn_and_its_prefill_is_a_cost():
    attempt = attempt_at(server := server_with(), text(3000))
    bill(server, job := attempt.job)
    job.bill.came_alone = True
    job.spans = [Span(Activity.QUEUE, NOW, NOW + 0.25), Span(Activity.PREFILL, NOW + 0.75, NOW + 3.75)]
    answered(attempt, answer := Answered(3000, 0, 10, 3.0, 0.1), prefilled_tokens=3000)
    accounting.account(attempt, answer, server)
    assert {name: seconds for name, seconds in job.bill.booked if seconds} == {RENDERING: -0.75}
