import sys

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from proxy.addresses import free_port
from proxy.commands.bench import workloads
from proxy.commands.bench.client import Reply
from proxy.commands.bench.command import bench
from proxy.commands.bench.compare import summarize
from proxy.commands.bench.measure import Result, percentile
from proxy.commands.bench.meter import BenchError, Counters, parse_counters, trie_size

NOBODY = f"127.0.0.1:{free_port()}"


@given(st.lists(st.lists(st.integers(0, 2), max_size=6), max_size=8))
def test_the_floor_is_the_number_of_distinct_prefixes(prompts):
    assert trie_size(prompts) == len({tuple(p[: n + 1]) for p in prompts for n in range(len(p))})


def test_large_counters_are_read_in_exponent_form():
    text = "# HELP llamacpp:prompt_tokens_total Tokens.\nllamacpp:prompt_tokens_total 1.23457e+06\n"
    assert parse_counters(text + "llamacpp:n_decode_total 12\n") == Counters(1_234_570, 12)


def test_metrics_of_something_else_are_refused():
    with pytest.raises(BenchError, match="llama-server itself"):
        parse_counters("usher_requests_total 3\n")


def test_percentiles_are_by_nearest_rank():
    assert [percentile(range(20, 0, -1), percent) for percent in (50, 95, 100)] == [10, 19, 20]


def test_repeats_give_medians_and_keep_every_failure():
    turn = workloads.long_history(pairs=1).turns[0]
    answered, failed = Reply(turn, sent_at=1, token_times=[3, 4, 7]), Reply(turn, error="HTTP 500")
    runs = [Result(n, n, 100, 1, 9, [n], replies) for n, replies in ((900, [answered, failed]), (100, [answered]))]
    row = summarize("w", "a", [*runs, Result(200, 200, 100, 1, 9, [200], [answered])])
    assert (row.prefilled, row.over_floor, row.ttft_p95_seconds, row.worst_gap_seconds) == (200, 2, 2, 3)
    assert (row.runs, row.requests, row.failures) == (3, 4, ["HTTP 500"])


@pytest.mark.parametrize("name", workloads.NAMES)
def test_the_seed_decides_the_prompts_and_a_salt_changes_only_their_opening(name):
    def turns(**options):
        return workloads.standard([name], slots=2, **options)[0].turns

    assert turns(seed=1) == turns(seed=1) != turns(seed=2)
    for plain, salted in zip(turns(), turns(salt="pepper"), strict=True):
        (plain_system, *plain_rest), (salted_system, *salted_rest) = plain.body["messages"], salted.body["messages"]
        assert salted_system["content"] == f"pepper {plain_system['content']}"
        assert salted_rest == plain_rest


def test_the_swarm_has_two_families_with_opencodes_headers():
    turns = workloads.swarm().turns
    subs = [turn for turn in turns if "x-parent-session-id" in turn.headers]
    mains = {turn.headers["x-session-id"] for turn in turns if turn not in subs}
    titles = [turn for turn in turns if "tools" not in turn.body]
    assert (len(turns), len(subs), len({turn.headers["x-session-id"] for turn in subs})) == (56, 48, 12)
    assert {turn.headers["x-parent-session-id"] for turn in subs} == mains
    assert sorted(turn.headers["x-session-id"] for turn in titles) == sorted(mains)
    assert [turn.body["messages"][-1]["role"] for turn in subs[:4]] == ["user", "tool", "tool", "tool"]


def test_the_swarm_without_headers_sends_the_same_prompts():
    bare = workloads.swarm(headers=False).turns
    assert not any(turn.headers for turn in bare)
    assert [turn.body for turn in bare] == [turn.body for turn in workloads.swarm().turns]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either --upstream URL or a command"),
        (["--upstream", NOBODY, "--", "llama-server"], "either --upstream URL or a command"),
        (["--upstream", "ftp://127.0.0.1"], "is not a URL"),
        (["--", "./no-such-server"], "is not a program"),
        (["--upstream", NOBODY, "--json", "no-such-folder/out.json"], "does not exist"),
        (["--upstream", NOBODY, "--plot", "out.txt"], "must end in"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    result = CliRunner().invoke(bench, arguments)
    assert result.exit_code == 2
    assert message in result.stderr


def test_a_missing_extra_is_reported_before_measuring(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = CliRunner().invoke(bench, ["--upstream", NOBODY, "--plot", "out.png"])
    assert result.exit_code == 1
    assert "`bench` extra" in result.stderr
