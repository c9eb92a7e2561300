"""The log reader on excerpts of real servers' logs, saved in the ways that people save them."""

import gzip
import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from proxy.commands.doctor.command import doctor
from tests.rig.doctor import Diagnosis

LOGS = Path(__file__).parents[1] / "data" / "logs"


def sample(name):
    return (LOGS / f"{name}.log").read_text()


def read(content, *flags):
    result = CliRunner().invoke(doctor, ["--json", "--log", "-", *flags], input=content)
    assert result.exit_code == 0, result.output
    return Diagnosis(result.stdout)


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines()).encode()


def coloured(line, escape="\x1b"):
    return f"{escape}[34m{line[:12]}{escape}[0m {escape}[32m{line[13:15]}{escape}[0m{line[15:]}"


SAVED_FORMS = {
    "colours": each_line(coloured),
    "no timestamps": each_line(lambda line: line[15:]),
    "docker compose": each_line(lambda line: f"llama-1  | 2026-03-01T10:00:00.123456789Z {line}"),
    "docker json": each_line(lambda line: json.dumps({"log": coloured(line) + "\n", "stream": "stderr"})),
    "journald": each_line(lambda line: f"Mar 01 10:00:00 box llama-server[812]: {line}"),
    "journald json": each_line(lambda line: json.dumps({"MESSAGE": list(coloured(line).encode())})),
    "syslog": each_line(lambda line: f"box llama-server[812]: {coloured(line, '#033')}"),
    "router": each_line(lambda line: f"[50997] {line}"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "decimal commas": lambda text: text.replace(".", ",").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    **{
        name: lambda text, name=name: text.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
    },
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_every_saved_form_reads_the_same(form):
    text = sample("b9864-lv4") + sample("b9864-slow-swap")
    plain = read(text.encode())
    assert set(plain.found) == {"slow-cache-update", "forced-reprocessing", "split-batches", "cold-prompts"}
    assert read(SAVED_FORMS[form](text)) == plain


def test_a_slow_swap():
    measurement = read(sample("b9864-slow-swap")).found["slow-cache-update"]["measurement"]
    assert measurement == {"updates": 2, "slow_updates": 1, "worst_s": pytest.approx(0.91771), "worst_line": 35}


def test_split_batches_and_forced_reprocessing():
    report = read(sample("b9864-lv4"))
    assert report.found["forced-reprocessing"]["measurement"] == {"count": 1, "first_line": 58}
    split = {"prompts": 1, "small_chunks": 10, "median_chunk_tokens": 17, "ubatch": 256}
    assert report.found["split-batches"]["measurement"] == split
    assert "slow-cache-update" in report.passed


def test_a_restart_does_not_join_prompts_with_the_same_task_id():
    measurement = read(sample("b9864-lv4") * 2).found["split-batches"]["measurement"]
    assert (measurement["prompts"], measurement["small_chunks"]) == (2, 10)


def test_slow_prompts_show_their_chunks_at_the_default_level():
    report = read(sample("b9864-default"))
    assert "assumed" in report.found["split-batches"]["summary"]
    assert set(report.not_checked) == {"slow-cache-update", "forced-reprocessing"}
    assert "split-batches" in read(sample("b9864-default"), "--ubatch", "32").passed


def test_only_a_detailed_log_with_requests_can_be_clean():
    detailed = sample("b11434-lv4")
    assert not read(detailed).not_checked
    assert len(read(detailed[: detailed.index("listening on")]).not_checked) == 7
    assert ["-lv 4" in check["reason"] for check in read(sample("b11434-default"))["not_checked"]] == [True] * 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a llama-server log"),
        (bytes(range(256)), "not a llama-server log"),
        (gzip.compress(b"srv  init: cut short" * 9)[:-12], "Cannot read"),
    ],
    ids=["empty", "binary", "cut gzip"],
)
def test_what_is_not_a_log_is_refused(content, message, tmp_path):
    (path := tmp_path / "server.log").write_bytes(content)
    result = CliRunner().invoke(doctor, ["--log", str(path)])
    assert result.exit_code == 1
    assert message in result.stderr


def logged_turn(size, prefilled=None, similarity=None, kept=1.0):
    """Returns the lines of one request at the default verbosity. Without `prefilled`, it was cancelled."""
    choice = f"LCP similarity, f_sim_best = {similarity} (> 0.100 thold), f_keep = {kept}" if similarity else "LRU"
    lines = [f"selected slot by {choice}", "processing task, is_child = 0"]
    lines += [f"prompt eval time = {prefilled}.00 ms / {prefilled} tokens"] * bool(prefilled)
    lines += [f"stop processing: n_tokens = {size}, truncated = 0"]
    return "".join(f"I slot release: id  0 | task 1 | {line}\n" for line in lines)


def test_cancelled_requests_are_not_passed_as_clean():
    report = read(logged_turn(2000, 2000) + logged_turn(2000, None, 0.2, 0.2) * 3)
    assert "deep-rollbacks" in report.not_checked
    assert "Another 3 requests ended early" in report.found["cold-prompts"]["summary"]


def test_an_edit_in_the_first_request_of_a_logs_tail_is_found():
    assert read(logged_turn(2000, 1600, 0.2, 0.2)).found["deep-rollbacks"]["measurement"]["tokens"] == 1600


def test_a_conversation_that_came_back_from_the_ram_cache_is_no_rollback():
    assert "deep-rollbacks" in read(logged_turn(7000, 7000) + logged_turn(1600, 400, 0.35, 0.08)).passed
