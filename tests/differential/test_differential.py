"""The short form. Each kind of model meets each pool layout, and the RAM cache on and off."""

import pytest

from tests.differential.session import run

pytestmark = pytest.mark.extended
ROUNDS = 13  # each mishap once
WITHOUT_WINDOW_GUARD = "from policies.cache.capabilities import Capabilities as C; C.may_keep_whole_window = False"


@pytest.fixture
def build():
    return "b11434"


@pytest.mark.parametrize(
    "case",
    [
        "dense shared ram",
        "dense divided no-ram",
        "hybrid divided ram",
        "hybrid shared no-ram",
        "swa shared ram",
        "swa divided no-ram",
        "swa-full divided ram",
        "swa-full shared no-ram",
    ],
)
def test_every_answer_matches_a_cold_run(rig, case):
    result = run(rig, *case.split(), seed=1, rounds=ROUNDS)
    assert (result.wrong, result.needless_errors) == ([], 0)
    assert result.compared >= 20
    assert result.restores or case.startswith("swa ")


def test_it_fails_without_the_window_guard(rig):
    assert run(rig, "swa-full", "divided", "ram", seed=0, rounds=ROUNDS, patch=WITHOUT_WINDOW_GUARD).wrong
