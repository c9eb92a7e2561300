import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policies.cache.costs import Costs
from policies.prompts.tokens import common_prefix, pack


def costs_of_a_gpu():
    costs = Costs()
    costs.observe_prefill(2000, 1.0)
    costs.restore.observe(20_000, 0.5, now=0)
    return costs


def test_a_restore_must_save_more_time_than_it_takes():
    assert costs_of_a_gpu().restore_pays(20_000, 2000, now=1)
    assert not costs_of_a_gpu().restore_pays(20_000, 500, now=1)


def test_a_slow_restore_is_believed_at_once_and_forgiven_later():
    costs = costs_of_a_gpu()
    costs.restore.observe(20_000, 40, now=10)
    assert not costs.restore_pays(20_000, 20_000, now=11)
    assert costs.restore_pays(20_000, 20_000, now=2000)
    costs.swap.observe(20_000, 40, now=10)
    assert costs.swap.seconds(20_000, now=2000) < 1 < costs.swap.seconds(20_000, now=11)


def test_the_fixed_cost_of_a_call_is_told_from_the_cost_of_its_tokens():
    costs = Costs()
    for tokens in (72, 8000, 300, 4000):
        costs.observe_prefill(tokens, 2.5 + tokens / 320)
    assert costs.call_seconds == pytest.approx(2.5, rel=0.1)
    assert costs.prefill_seconds(3200) == pytest.approx(10, rel=0.1)


def test_a_shortened_prefill_is_charged_for_a_slow_small_batch():
    costs = costs_of_a_gpu()
    assert costs.small_batch_seconds(40, 1.02, 2000) == pytest.approx(1)
    assert costs.small_batch_seconds(40, 0.05, 2000) == 0  # that is within the noise
    assert costs.small_batch_seconds(40, 1.02, 60) == 0  # the server alone would have had a small batch too
    assert costs.small_batch_seconds(400, 1.02, 2000) == 0


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 3000), st.lists(st.integers(2, 9), max_size=80), st.integers(0, 80))
def test_common_prefix(length, tail, other_length):
    shared = list(range(length))
    assert common_prefix(pack(shared + tail), pack(shared + [1] * other_length)) == length
