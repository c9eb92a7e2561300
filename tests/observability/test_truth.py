"""What the status, the terminal and the other commands say is so. `test_page_states` has the page."""

import contextlib
import os
import pty
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from proxy.addresses import free_port
from tests.observability.traffic import lose_time
from tests.rig.doctor import diagnose, run_doctor
from tests.rig.processes import USHER
from tests.rig.talk import CHAT, Stream, Talk, eventually, talk, together, words


def usher(*arguments):
    return subprocess.run([USHER, *arguments], capture_output=True, text=True, env=os.environ | {"COLUMNS": "200"})


def test_while_four_agents_run_no_record_takes_a_miss_back(rig):
    _, proxy = rig.pair(rig.hybrid, "-np", "4")
    agents, shown = [Talk(words(300, "shared")).say(words(100, number)) for number in range(4)], {}

    def work(agent):
        for turn in range(4):
            agent.send(proxy, max_tokens=20, ignore_eos=True, stream=turn % 2 == 1)
            agent.use_tool(words(30, turn))

    with ThreadPoolExecutor() as pool:
        running = [pool.submit(work, agent) for agent in agents]
        while not all(each.done() for each in running):
            shown |= {r["id"]: r["miss"]["cause"] for r in proxy.status()["requests"] if r["miss"] and not r["result"]}
    proxy.last_request()
    final = {r["id"]: r["miss"] and r["miss"]["cause"] for r in proxy.status()["requests"]}
    assert len(final) == 16 and shown.items() <= final.items()
    with Stream(proxy, agents[0]) as cancelled:
        cancelled.read(2)
    assert proxy.last_request()["miss"] is None


@pytest.mark.slow
def test_the_gain_of_a_restore_at_the_start_goes_to_the_snapshots(rig):
    proxy = rig.proxy(None, "--slot-dir", rig.slot_dir, "--", *rig.server_command("dense", "-np", "1"))
    (agent := talk("agent", 1000)).send(proxy)
    proxy.stop()
    proxy.start()
    eventually(lambda: proxy.slot_states() == ["spare"] and proxy.station()["slots"][0]["tokens"] > 1000)
    agent.say("next").send(proxy)
    assert not any(step.startswith("restore") for step in proxy.last_request()["steps"])
    assert max(proxy.status()["ledger"]["features"], key=lambda each: each["gained_s"])["name"] in ("restore", "save")


def test_what_a_cancelled_request_has_prefilled_is_not_booked_as_a_gain(rig):
    _, proxy = rig.pair("dense", "-np", "1")
    talk("earlier", 200).send(proxy)
    agent = talk("agent", 1000)
    with Stream(proxy, agent) as cancelled:
        cancelled.read(2)
    assert agent.say("again").send(proxy).timings["cache_n"] > 1000
    proxy.last_request()
    assert proxy.status()["saved"]["tokens"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("build", ["b11434"])
def test_the_proxys_own_loss_is_named_and_booked_as_a_loss(rig):
    proxy = lose_time(rig)
    miss, ledger = proxy.last_request()["miss"], proxy.status()["ledger"]
    assert (miss["cause"], miss["move"]) == ("proxy", "work-ahead") and miss["tokens"] > 1400
    assert min(ledger["features"], key=lambda each: each["net_s"])["name"] == "work-ahead" and ledger["net_s"] < 0
    shown = usher("status", "--url", proxy.url).stdout
    assert " lost in the last 7 days" in shown and "work-ahead has stepped back" in shown


@pytest.mark.parametrize("build", ["b11434"])
@pytest.mark.parametrize(("model", "flags"), [("tiny-gemma", ["--ctx-checkpoints", "0"]), ("tiny-indexer", [])])
def test_no_advice_names_a_flag_that_is_not_set_or_blames_the_disk(rig, model, flags):
    _, proxy = rig.pair(model, "-c", "16384", *flags)
    agents = [talk(name, 600) for name in "abcde"]
    for turn in range(2):
        for agent in agents:
            agent.say(words(20, turn)).send(proxy)
    said = proxy.get("/usher/status").text
    assert "--swa-full" not in said and "disk" not in said and "restore-failed" not in said


def test_a_context_shift_is_named_and_no_checkpoint_is_asked_of_a_dense_model(rig):
    _, proxy = rig.pair("dense", "-np", "1", "-c", "1024", "--context-shift")
    agent = talk("agent", 800)
    agent.send(proxy, max_tokens=300, ignore_eos=True)
    agent.say("go on").send(proxy)
    miss = proxy.last_request()["miss"]
    assert miss["cause"] == "context-shifted" and "--ctx-size" in miss["cure"]


def test_more_slots_are_advised_only_once_answered_requests_have_waited(rig, tmp_path):
    def advice(proxy):
        return [each["id"] for each in proxy.station()["advice"]]

    _, embedder = rig.pair("dense", "-np", "1", "--embeddings", "--pooling", "mean")
    together(*[lambda: embedder.post("/v1/embeddings", {"input": words(200, 0)})] * 3)
    (path := tmp_path / "refusing.jinja").write_text(
        "{% for m in messages %}{{ raise_exception('no') if m.content == 'refuse' else m.content }}{% endfor %}"
    )
    _, proxy = rig.pair("dense", "-np", "1", "--chat-template-file", path)
    for name in "ab":
        talk(name, 50).send(proxy)
    refused = together(*[lambda n=n: proxy.post(CHAT, talk(n, 50).say("refuse").body()) for n in "xyz"])
    assert all(reply.status_code >= 400 for reply in refused)
    assert "single-slot" not in advice(embedder) + advice(proxy)
    together(*[lambda n=n: talk(n, 600).send(proxy) for n in "xyz"])
    assert "single-slot" in advice(proxy)


def test_the_line_that_connect_advises_works_as_it_is(rig):
    proxy = rig.proxy(rig.server("tiny-dense", "--api-key", "a key"), "--upstream-api-key", "a key")
    advice = usher("connect", "claude", "--url", proxy.url, "--api-key", "a key").stderr
    line = re.search(r'eval ".*"', advice)[0].replace("(usher ", f"({USHER} ")
    shown = subprocess.run(["sh", "-c", f"{line}; printenv ANTHROPIC_BASE_URL"], capture_output=True, text=True)
    assert shown.stdout.strip() == proxy.url


def on_a_terminal(rig, *flags):
    """Returns the lines of a start, up to the one that says that it is ready, or to the end."""
    ours, theirs = pty.openpty()
    command = [USHER, "run", "--slot-dir", rig.slot_dir, *rig.server_command("tiny-hybrid", *flags)]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs) as process, os.fdopen(ours) as terminal:
        os.close(theirs)
        lines = []
        with contextlib.suppress(OSError):  # the terminal has been closed
            while not lines or not re.search(r"\] ready ", lines[-1]):
                lines.append(re.sub(r"\x1b\[\d+m", "", terminal.readline()))
        process.terminate()
    return lines


def test_a_start_prints_a_few_lines_and_ends_with_the_address_to_use(rig):
    lines = on_a_terminal(rig, "--port", port := free_port())
    assert len(lines) <= 10 and f"url=http://127.0.0.1:{port}/v1" in lines[-1]


def test_a_start_that_fails_shows_all_that_the_server_said(rig):
    said = "".join(on_a_terminal(rig, "--port", free_port(), "--no-such-flag"))
    assert "invalid argument: --no-such-flag" in said and "before it was ready" in said


@pytest.mark.slow
def test_the_doctor_recommends_usher_run_without_the_flags_that_it_adds(rig):
    shown = run_doctor("--", *rig.server_command("tiny-dense", "-c", 1024, "--slot-save-path", rig.slot_dir)).stdout
    assert "usher serve" not in shown and "no-slot-saving" not in shown
    (line,) = (line for line in shown.splitlines() if line.startswith("  usher run "))
    assert "--no-cache-idle-slots" not in line


def test_the_doctor_ranks_what_a_default_log_shows_by_its_seconds(rig):
    server = rig.server("dense", "-np", "1", "-c", "2048", "--cache-ram", "0")
    agent = talk("agent", 300).say(words(500, "file"))
    agent.send(server)
    edits = []
    for number in range(3):
        agent.messages[2]["content"] = f"{number} {words(500, number)}"
        edits.append(agent.send(server).timings)
        assert server.post(CHAT, talk("huge", 3000).body()).status_code == 400
        agent.send(server)
    server.stop()
    report = diagnose("--log", server.log)
    worst = report["findings"][0]
    assert (worst["id"], worst["measurement"]["count"]) == ("deep-rollbacks", 3)
    assert worst["seconds"] == pytest.approx(sum(each["prompt_ms"] for each in edits) / 1e3, rel=0.05)
    assert report.found["context-overflows"]["measurement"]["count"] == 3
