import re
import subprocess
import time
from dataclasses import replace

import orjson
import psutil
import pytest

from proxy.addresses import free_port
from proxy.commands.bench import workloads
from proxy.commands.bench.arms import FreshServer
from proxy.commands.bench.compare import Trial, compare
from proxy.commands.bench.measure import run_workload
from proxy.commands.bench.report import print_table
from proxy.commands.bench.survey import survey
from tests.rig.processes import USHER, Server

pytestmark = pytest.mark.slow


def bench(*arguments):
    return subprocess.run([USHER, "bench", *map(str, arguments)], capture_output=True, text=True)


def rows_in(path):
    return {(row["workload"], row["arm"]): row for row in orjson.loads(path.read_bytes())["results"]}


def test_workloads_are_counted_as_the_server_counts_them(rig):
    server = rig.server("dense", "-np", "2", "-c", "4096")
    # One conversation on a model that can rewind: even the bare server prefills each token once.
    growing = run_workload(workloads.long_history(pairs=3, follow_ups=2), server.url)
    assert growing.prefilled == growing.floor == server.prefilled()
    assert growing.decode_calls == server.decode_calls()
    assert (len(growing.ttfts), growing.failures) == (3, [])

    beside = run_workload(workloads.prefill_beside_stream(prompt_tokens=200), server.url)
    assert (len(beside.ttfts), beside.failures) == (1, [])
    prompt, stream = beside.replies
    assert stream.token_times[0] < prompt.sent_at and prompt.token_times[-1] < stream.token_times[-1]

    too_long = run_workload(workloads.long_history(pairs=50), server.url)
    assert too_long.ttfts == []
    assert too_long.failures[0].startswith("HTTP 400")


def test_only_what_follows_a_restart_is_counted(rig):
    server = rig.server("dense", "-c", "4096")

    def restart_server():
        server.stop()
        server.start()

    warm = run_workload(workloads.restart(1, conversation_tokens=300), server.url, restart=lambda: None)
    assert warm.prefilled == warm.floor < 100
    cold = run_workload(workloads.restart(2, conversation_tokens=300), server.url, restart=restart_server)
    assert cold.floor == warm.floor
    assert cold.prefilled == server.prefilled() > 300


def test_a_server_that_cannot_be_measured_is_explained(rig):
    server = rig.server("dense", "-np", "1", "-c", "512", "--api-key", "sesame")
    assert "--upstream-api-key" in bench("--upstream", server.url).stderr

    chosen = [word for name in ("history", "beside", "restart") for word in ("--workload", name)]
    run = bench("--upstream", f"{server.url}/v1", "--upstream-api-key", "sesame", *chosen)
    assert run.returncode == 1
    assert "a slot has 512: raise -c" in run.stderr
    assert "needs 2 slots" in run.stderr
    assert "give the server's command" in run.stderr


def test_a_server_without_metrics_is_explained(rig):
    port = free_port()
    command = [word for word in rig.server_command("dense", "-c", "512", "--port", port) if word != "--metrics"]
    server = rig.run(Server(command, port, rig.folder / "server.log"))
    run = bench("--upstream", server.url)
    assert run.returncode == 1
    assert "start llama-server with --metrics" in run.stderr


@pytest.mark.extended
def test_arms_on_a_running_server_do_not_warm_each_other(rig):
    server, report = rig.server("dense"), rig.folder / "report.json"
    run = bench("--upstream", server.url, "--workload", "history", "--json", report)
    assert run.returncode == 0, run.stderr
    assert "overwrites the server's slots" in run.stderr
    direct, usher = rows_in(report).values()
    assert direct["floor"] == usher["floor"] == pytest.approx(6900, abs=50)
    assert min(direct["prefilled"], usher["prefilled"]) > direct["floor"] - 10


@pytest.mark.extended
def test_a_command_gets_a_table_a_report_and_a_plot(rig):
    report, plot = rig.folder / "report.json", rig.folder / "plot.png"
    options = ["--workload", "swarm", "--workload", "restart", "--json", report, "--plot", plot]
    run = bench(*options, "--slot-dir", rig.slot_dir, "--", *rig.server_command("hybrid"))
    assert run.returncode == 0, run.stderr
    rows = rows_in(report)
    assert rows["swarm", "usher"]["prefilled"] < rows["swarm", "direct"]["prefilled"]
    assert rows["restart", "usher"]["prefilled"] < 300 < 3000 < rows["restart", "direct"]["prefilled"]
    assert all(f"{row['prefilled']:,}" in run.stdout for row in rows.values())
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert list(rig.slot_dir.iterdir()) == []


@pytest.mark.parametrize("build", ["b11434"])
def test_the_gain_of_a_working_day_stands_in_the_table(rig, capsys):
    arms = FreshServer(rig.server_command("tiny-qwen", "-np", "1"))
    day = workloads.workday(user_messages=3, tool_steps=1, system_tokens=300, reply_tokens=16, pause_s=2)
    with arms.direct() as stage:
        day = replace(day, voice=survey(stage, ["workday"], 0).voice)
    direct, usher = rows = compare([Trial(day, "direct", arms.direct), Trial(day, "usher", arms.proxied)])
    assert 1 <= usher.over_floor < direct.over_floor and usher.waited < 0.8 * direct.waited
    print_table(rows)
    shown = capsys.readouterr().out
    assert all(re.search(rf"{row.arm} +{row.waited:,} +{row.over_floor:.2f} ", shown) for row in rows)


@pytest.mark.extended
def test_a_terminated_run_leaves_no_server(rig):
    command = [USHER, "bench", "--workload", "swarm", "--", *rig.server_command("dense")]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        assert run.stderr.readline() == "1/2 swarm, direct\n"
        while not (children := run.children()):
            time.sleep(0.05)
        run.terminate()
        assert run.wait(90) == 143
    assert not any(child.is_running() for child in children)
