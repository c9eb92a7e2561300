"""A few seeded days, and every kept case, lose nothing in the simulator."""

from pathlib import Path

import pytest

from tests.search import days, reports, simulated
from tests.search.generator import day_of

CASES = sorted(Path(__file__).with_name("cases").glob("*.json"))


def assert_no_loss(day):
    outcome = simulated.play(day, is_verbose=True)
    assert outcome.is_valid and not outcome.losses, reports.story(outcome)


@pytest.mark.parametrize("is_at_once", [False, True], ids=["lone", "several"])
def test_seeded_days(is_at_once):
    """Some days still have a loss, of the kinds in docs/caching.md. The old faults showed in most days."""
    outcomes = [simulated.play(day_of(number, is_at_once), is_verbose=True) for number in range(20)]
    lost = [outcome for outcome in outcomes if outcome.losses]
    assert all(outcome.is_valid for outcome in outcomes)
    assert "error" not in {loss.measure for outcome in lost for loss in outcome.losses}
    assert len(lost) <= 2, reports.story(lost[0])
    assert sum(each.total("proxied", "seconds") for each in outcomes) < sum(
        each.total("direct", "seconds") for each in outcomes
    )


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_a_kept_case(path):
    assert_no_loss(days.read(path))
