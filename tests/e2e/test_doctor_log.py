"""The log reader against the log that a real server has just written."""

import pytest

from tests.rig.doctor import diagnose


@pytest.mark.parametrize("level", [3, 4])
def test_what_a_log_does_not_show_is_not_called_clean(rig, level):
    server = rig.server("hybrid", "-c", 1024, "-np", 1, "-lv", level, "--log-colors", "on")
    history = [{"role": ("user", "assistant")[turn % 2], "content": f"Step {turn}"} for turn in range(19)]
    edited = [{"role": "user", "content": "Step aside"}]
    for messages in (history, edited):
        server.post("/v1/chat/completions", {"messages": messages, "max_tokens": 1}).raise_for_status()
    server.stop()
    report = diagnose("--log", server.log)
    found = set(report.found) - {"cold-prompts"}  # the first prompt is one
    if level == 4:
        assert found == {"forced-reprocessing", *(["split-batches"] if rig.build == "b9864" else [])}
        assert not report.not_checked
    elif rig.build == "b9222":
        assert (found, set(report.not_checked)) == ({"forced-reprocessing"}, {"split-batches"})
    else:
        assert not {"slow-cache-update", "forced-reprocessing", "split-batches"} & set(report.passed)
        assert all(
            "-lv 4" in report.not_checked[name]["reason"] for name in ("forced-reprocessing", "slow-cache-update")
        )
