"""The history keeps counts and times across runs, and never any text."""

from datetime import date, datetime

import pytest

from policies.views import Activity, Cause, JobView, Miss, Span
from proxy.http.waits import Period, remaining_wait
from proxy.storage import history
from proxy.storage.history import FILE_NAME, History, recorded_counts
from proxy.telemetry.trace import Trace

DAY = date(2026, 3, 11)  # a Wednesday


def request(day=DAY, model="a.gguf", reply_s=6.0, miss=None, **job):
    at = datetime(day.year, day.month, day.day, 12).timestamp()
    counts = {"prompt_tokens": 900, "prefilled_tokens": 100, "reply_tokens": 50, "prefill_seconds": 3.0}
    view = JobView(spans=(Span(Activity.GENERATE, at, at + reply_s),), miss=miss, **counts | job)
    return Trace("chat", started_at=at, ended_at=at + 9, model_name=model, job=view, first_words="a secret")


async def test_a_later_run_finds_the_totals_and_the_counts_but_no_text(tmp_path):
    first = History(tmp_path)
    first.add(request(miss=Miss(Cause.EVICTED, None, 0, 60, 2.0)), {})
    first.add(request(model="b.gguf", miss=Miss(Cause.NEW_CONVERSATION, None, 0, 100, 3.0)), {})
    first.add(request(date(2026, 3, 8), prompt_tokens=0), {})  # it was refused
    await first.close()
    later = History(tmp_path)
    parts = remaining_wait(await later.totals(*Period.TODAY.days(DAY)))["parts"]
    assert parts == {"replies": 12, "tool-results": 1, "first-prompts": 3, "avoidable-prefill": 2}
    assert remaining_wait(await later.totals(*Period.LAST_WEEK.days(DAY)))["seconds"] == 6
    await later.close()
    assert recorded_counts(tmp_path, ["a.gguf", "a"], 10) == [(900, 100, 50)]
    assert b"secret" not in (tmp_path / FILE_NAME).read_bytes()
    assert (tmp_path / FILE_NAME).stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(("reply_s", "missed_s", "expected"), [(700, 100, True), (700, 500, False), (60, 0, False)])
async def test_tuning_is_suggested_where_replies_and_tool_results_are_most_of_a_long_wait(reply_s, missed_s, expected):
    kept = History(None)
    kept.add(request(reply_s=reply_s, prefill_seconds=missed_s, miss=Miss(Cause.EVICTED, None, 0, 1, missed_s)), {})
    assert remaining_wait(await kept.totals(DAY, DAY))["is_worth_tuning"] is expected


async def test_old_requests_go_and_their_totals_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "_KEPT_REQUESTS", 3)
    kept = History(tmp_path)
    for number in range(5):
        kept.add(request(reply_tokens=number), {})
    assert remaining_wait(await kept.totals(DAY, DAY))["parts"]["replies"] == 30
    assert [reply for *_, reply in recorded_counts(tmp_path, ["a.gguf"], 10)] == [4, 3, 2]


async def test_a_file_that_is_no_history_is_left_alone(tmp_path):
    (tmp_path / FILE_NAME).write_text("not a database" * 100)
    kept = History(tmp_path)
    kept.add(request(), {})
    assert remaining_wait(await kept.totals(DAY, DAY))["seconds"] == 9 and not kept.is_persistent
    assert (tmp_path / FILE_NAME).read_text() == "not a database" * 100


async def test_a_history_that_is_damaged_beyond_its_first_page_is_not_taken_for_an_empty_one(tmp_path):
    (first := History(tmp_path)).add(request(), {})
    await first.close()
    whole = (path := tmp_path / FILE_NAME).read_bytes()
    path.write_bytes(whole[:4096].ljust(len(whole), b"\0"))
    (later := History(tmp_path)).add(request(), {})
    assert remaining_wait(await later.totals(DAY, DAY))["seconds"] == 9 and not later.is_persistent


async def test_a_history_that_cannot_be_written_is_not_shown_as_the_current_one(tmp_path):
    (first := History(tmp_path)).add(request(reply_s=100), {})
    await first.close()
    whole = (path := tmp_path / FILE_NAME).read_bytes()
    path.write_bytes(whole[:18] + b"\3" + whole[19:])  # SQLite only reads such a file, even for root
    (later := History(tmp_path)).add(request(), {})
    assert remaining_wait(await later.totals(DAY, DAY))["seconds"] == 9 and not later.is_persistent


def test_the_wait_of_a_request_that_was_only_relayed_is_not_split_by_a_guess():
    (relayed := request()).is_relayed = True
    assert not list(relayed.seconds_by_kind())
