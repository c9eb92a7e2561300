"""What the proxy says that it has saved, against a real run without it.

On the benchmark's workloads, the proxy's count for the server alone is within 15% of a real direct run.
"""

from dataclasses import replace

import pytest

from proxy.commands.bench import workloads
from tests.rig.play import play_workload
from tests.rig.talk import Stream, Talk, talk, words
from tests.rig.templates import template_flags
from tests.rig.workday import speaking_server

pytestmark = pytest.mark.slow


def waited_tokens(workload, front):
    if workload.before_restart:
        play_workload(replace(workload, script=workload.before_restart), front.url)
        front.stop()
        front.start()
    replies = play_workload(workload, front.url)
    assert [reply.error for reply in replies if reply.error] == []
    return sum(reply.waited_tokens for reply in replies)


@pytest.mark.extended
@pytest.mark.parametrize("build", ["b11434"])
@pytest.mark.parametrize("name", workloads.NAMES)
def test_it_is_close_to_a_direct_run(rig, name):
    (workload,), model, flags = workloads.standard([name], 4), "hybrid", ()
    if workload.is_spoken:
        voice = speaking_server(rig)[1]
        workload = replace(workloads.workday(user_messages=3, pause_s=3), voice=voice)
        model, flags = "hybrid-tags", template_flags("Qwen3.5-4B")
    direct = waited_tokens(workload, rig.server(model, *flags))
    proxy = rig.proxy(None, "--slot-dir", rig.slot_dir, "--", *rig.server_command(model, *flags))
    proxied, saved = waited_tokens(workload, proxy), proxy.status()["saved"]
    print(f"direct {direct}, proxied {proxied}, saved {saved}")
    assert proxied + saved["tokens"] == pytest.approx(direct, rel=0.15)
    assert proxy.metric("usher_saved_tokens") == saved["tokens"]
    source = {"workday": "work-ahead", "swarm": "shared-prefixes", "restart": "restarts"}.get(name)
    assert saved["sources"][source]["tokens"] > 1000 if source else saved["is_nil"]


@pytest.mark.parametrize("build", ["b9222"])
def test_it_knows_that_an_old_build_makes_no_checkpoint_at_a_user_message(rig):
    def waited(front):
        system = words(900, "shared")
        chats = [Talk(system).say(words(30, name)) for name in "abcd"]
        return sum(chat.send(front).timings["prompt_n"] for chat in chats)

    direct = waited(rig.server("hybrid"))
    proxy = rig.proxy(None, "--slot-dir", rig.slot_dir, "--", *rig.server_command("hybrid"))
    assert waited(proxy) + proxy.status()["saved"]["tokens"] == pytest.approx(direct, rel=0.15)


def test_coalescing_can_be_turned_off(rig):
    def send(*flags):
        _, proxy = rig.pair("dense", proxy_flags=["--without", "snapshots", *flags])
        agent = talk("history", 10)
        for number in range(30):
            agent.say(words(8, number))
        agent.send(proxy)
        return proxy.last_request()["steps"]

    assert send("--without", "coalescing") == ["forward"] != send()


def test_a_failed_reply_is_left_out_of_the_token_histograms(rig):
    _, proxy = rig.pair("dense")
    with Stream(proxy, talk("left", 10)) as stream:
        stream.read(3)
    proxy.last_request()
    talk("whole", 10).send(proxy)
    proxy.last_request()
    assert proxy.metric("gen_ai_server_time_to_first_token_seconds_count") == 1
