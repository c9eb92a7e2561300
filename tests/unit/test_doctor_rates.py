import math

import pytest

from proxy.commands.doctor.answers import Answer
from proxy.commands.doctor.rates import chance_of_difference, confidence_interval
from proxy.commands.doctor.soak import Failure, Tally
from proxy.commands.doctor.soak_report import BASELINE, soak_report


def test_intervals_have_their_closed_forms_at_the_ends():
    assert confidence_interval(0, 200) == pytest.approx((0, 1 - 0.025 ** (1 / 200)))
    assert confidence_interval(5000, 5000) == pytest.approx((0.025 ** (1 / 5000), 1))


@pytest.mark.parametrize("rate", [0.01, 0.05, 0.5])
def test_the_interval_covers_the_true_rate_at_least_95_times_in_100(rate):
    intervals = {failures: confidence_interval(failures, 40) for failures in range(41)}
    covering = [k for k, (low, high) in intervals.items() if low <= rate <= high]
    assert 0.95 <= sum(math.comb(40, k) * rate**k * (1 - rate) ** (40 - k) for k in covering) < 0.9999


@pytest.mark.parametrize(
    ("counts", "p"), [((3, 4, 1, 4), 34 / 70), ((0, 4, 4, 4), 2 / 70), ((0, 9, 0, 5), 1), ((1, 1, 0, 9), 0.1)]
)
def test_fishers_exact_test(counts, p):
    assert chance_of_difference(*counts) == pytest.approx(p)


def tally(runs, failed, kind="non-finite"):
    return Tally(runs, ["rollback"], failures=[Failure(run, "rollback", kind, "") for run in failed])


def test_more_settings_need_a_larger_difference():
    tallies = {BASELINE: tally(200, range(1, 14, 2)), "A=1": tally(200, [])}
    [alone] = soak_report(tallies)[1]["vary"]
    assert alone["significant"]
    assert "fails less often" in alone["summary"]
    among_four = soak_report(tallies | dict.fromkeys(["B=1", "C=1", "D=1"], tally(200, [3])))[1]["vary"][0]
    assert among_four["p_value"] == pytest.approx(4 * alone["p_value"])
    assert not among_four["significant"]


@pytest.mark.parametrize(("failed", "hint"), [(range(1, 11), "--tolerance"), (range(4, 11), "one lasting fault")])
def test_failures_that_are_not_flakiness_are_pointed_out(failed, hint):
    assert hint in soak_report({BASELINE: tally(10, failed, "mismatch")})[0].findings[0].summary
    assert hint not in soak_report({BASELINE: tally(10, [2, 10], "mismatch")})[0].findings[0].summary


def test_distance_ignores_unlikely_tokens_and_sees_a_new_favourite():
    cold = Answer({1: -0.5, 2: -1.5, 3: -9.0})
    assert cold.distance(Answer({1: -0.6, 2: -1.5, 4: -7.0})) == pytest.approx(0.1)
    assert cold.distance(Answer({5: -0.5, 1: -0.6, 2: -1.5})) == pytest.approx(8.5)
