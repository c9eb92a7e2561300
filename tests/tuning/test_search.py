"""Whole runs of the tuner against the stand-in server."""

import json

import pytest

from proxy.commands.tune import report
from tests.tuning.stand_in import CONTEXT, HARDWARE, Hardware, Run


@pytest.mark.parametrize("name", ["rtx3090", "strix-gemma"])
def test_it_finds_the_planted_best_within_its_time(tmp_path, name):
    run = Run(HARDWARE[name], tmp_path, noise=0.01).tune()
    assert run.wait(run.winner) <= 1.05 * run.wait(run.planted_best())
    assert run.result.wait_ratio == pytest.approx(run.wait(run.winner) / run.wait(run.original), rel=0.15)
    assert run.result.interval[0] < run.result.wait_ratio < run.result.interval[1] < 1
    assert run.hardware.fits(run.winner, CONTEXT) and run.seconds < 60 * run.minutes
    assert run.result.command[:7] == [*run.words, "--ctx-size", str(CONTEXT)]


def test_a_good_command_comes_back_as_it_was_typed(tmp_path):
    flags = "-ub 1024 --spec-type draft-mtp,ngram-simple --spec-ngram-simple-size-n 8 --spec-ngram-simple-size-m 24"
    run = Run(HARDWARE["rtx3090"], tmp_path, f"-c {CONTEXT} {flags}").tune()
    assert (run.result.command, run.result.wait_ratio) == (run.words, 1)
    assert list(report.in_words(run.result))[-1] == "Your command is good. Nothing needs to change."


def test_a_faster_setup_that_fails_only_at_the_full_context_is_not_picked(tmp_path):
    hardware = Hardware("strix-gemma", 24_000, 17_000, 2, 0.12, growth_mib=2200)
    run = Run(hardware, tmp_path, f"-c {CONTEXT} -ngl 99", minutes=45, noise=0.01).tune()
    assert any(why.startswith("at the full context, it ended") for _, why in run.result.dropped)
    assert hardware.fits(run.winner, CONTEXT) and run.result.holds_context and run.result.wait_ratio < 0.95


def test_without_time_to_fill_the_context_it_changes_only_what_takes_no_memory(tmp_path):
    run = Run(HARDWARE["strix-gemma"], tmp_path, minutes=8, noise=0.01).tune()
    assert any("raise --minutes" in why for _, why in run.result.dropped)
    assert run.winner.needs_no_more_than(run.original) and run.seconds <= 8 * 60


@pytest.mark.parametrize(
    ("fault", "reason"), [("nan", "it gives NaN"), ("wrong", "it changes the answers"), ("hangs", "it hangs")]
)
def test_a_faulty_setup_is_dropped_with_its_reason(tmp_path, fault, reason):
    run = Run(HARDWARE["rtx3090"], tmp_path, faults=lambda setup: fault if setup.draft else None)
    run.tune(cancel_after_s=500)
    assert run.winner.draft is None
    assert any("draft-mtp" in flags and why.startswith(reason) for flags, why in run.result.dropped)


def test_a_run_that_is_cut_short_gives_the_best_so_far_and_says_what_it_lacks(tmp_path):
    run = Run(HARDWARE["rtx3090"], tmp_path).tune(cancel_after_s=300)
    assert run.winner.draft and run.result.interval is None
    said = "\n".join(report.in_words(run.result))
    assert all(words in said for words in ("was not confirmed", "not been tested at the full context", "no time for"))
    assert json.loads(json.dumps(report.as_json(run.result)))["holds_context"] is False
