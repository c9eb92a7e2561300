"""A shared pool never overflows through the proxy's admission, and nobody starves.

A usual reply is taken to be twice the recent mean, at least 128 tokens and otherwise at most a sixteenth of the
context. The proxy reads the layout from the file of an empty slot, or from a command that it knows. Otherwise a server
with four slots, as by default, is taken to share its pool until they have held more than one context between them.
Any other is taken to divide it, until the first overflow.
"""

import asyncio
import random

import pytest
import requests

from tests.rig.talk import CHAT, Stream, eventually, talk, together, words
from tests.rig.tap import Tap

pytestmark = pytest.mark.slow

POOL = ("-c", "4096")


def digits(count):
    """`count` tokens, of one character each."""
    return "".join(random.Random(count).choices("0123456789", k=count))


def assert_both_end_well(proxy, stream, arrive):
    together(stream.read, arrive)
    assert stream.last["timings"]["predicted_n"] == 300
    assert proxy.metric("usher_retries_total", cause="pool_overflow") == 0


@pytest.mark.parametrize("newcomer", ["chat", "raw", "several", "more-than-the-pool"])
def test_prompts_are_counted_in_real_tokens(rig, newcomer):
    proxy = rig.proxy(rig.server("dense", *POOL, "--no-cache-idle-slots"), "--keep-alive", "0")
    agent = talk("agent", 300)
    agent.send(proxy)
    path, body = {
        "chat": (CHAT, talk("other", 1800).body()),
        "raw": ("/completion", {"prompt": digits(1800), "n_predict": 2}),
        "several": ("/completion", {"prompt": [digits(900), digits(901)], "n_predict": 2}),
        "more-than-the-pool": ("/completion", {"prompt": [digits(280 + i) for i in range(15)], "n_predict": 2}),
    }[newcomer]
    stream = Stream(proxy, agent.say(digits(2200)), max_tokens=300).read(1)
    assert_both_end_well(proxy, stream, lambda: proxy.post(path, body).raise_for_status())


def test_counting_lets_requests_that_fit_run_together(rig):
    _, proxy = rig.pair("dense", *POOL)
    agents = [talk(name, 1200) for name in "ab"]
    for agent in agents:
        agent.send(proxy)
    with Stream(proxy, agents[0].say("go on")).read(1), Stream(proxy, agents[1].say("go on")).read(1):
        assert proxy.slot_states().count("busy") == 2


def test_a_request_that_timed_out_in_the_queue_is_not_taken_for_served(rig):
    proxy = rig.proxy(rig.server("dense", *POOL, "--no-cache-idle-slots"), "--keep-alive", "0")
    agent = talk("agent", 100)
    agent.send(proxy)
    agent.say(words(2500, "large"))
    stream = Stream(proxy, talk("stream", 1700), max_tokens=300).read(1)
    with pytest.raises(requests.Timeout):
        proxy.post(CHAT, agent.body(), timeout=0.2)
    eventually(lambda: proxy.station()["queued"] == 0)
    assert_both_end_well(proxy, stream, lambda: agent.send(proxy))


def test_a_request_whose_client_left_counts_until_the_server_stops_it(rig):
    server, running = rig.server("dense", *POOL, "--no-cache-idle-slots"), []

    async def miss_the_hang_up(call):
        if call.target == CHAT and call.body["max_tokens"] == 150:
            running.append(asyncio.create_task(asyncio.to_thread(server.post, CHAT, call.body)))
            await asyncio.shield(running[0])

    with Tap(server) as tap:
        tap.hook = miss_the_hang_up
        proxy = rig.proxy(tap, "--keep-alive", "0", "--ubatch", "4096")
        stream = Stream(proxy, talk("stream", 100), max_tokens=300).read(1)
        with pytest.raises(requests.Timeout):
            proxy.post(CHAT, talk("leaves", 2200).body(max_tokens=150, ignore_eos=True), timeout=1)
        assert_both_end_well(proxy, stream, lambda: talk("newcomer", 2000).send(proxy))
        assert running[0].result().ok


def test_a_request_that_names_its_slot_and_waits_for_room_is_passed_only_twice(rig):
    _, proxy = rig.pair("dense", *POOL)
    for name in "abcd":
        talk(name, 5).send(proxy)
    first = Stream(proxy, talk("first", 1500), id_slot=0).read(1)

    def pass_it():
        eventually(lambda: proxy.station()["queued"] == 1)
        small = [Stream(proxy, talk(f"small {number}", 5), id_slot=1, max_tokens=2).read() for number in range(2)]
        assert all(stream.text for stream in small)
        with pytest.raises(requests.Timeout):
            proxy.post(CHAT, talk("third", 5).body(id_slot=1), timeout=1.5)
        first.close()

    large, _ = together(lambda: talk("large", 2800).send(proxy, id_slot=3), pass_it)
    assert large.slot == "3"


def test_a_shared_pool_is_known_from_the_start_where_snapshots_can_be_seen(rig):
    for layout, expected in ((("-np", "3", "-kvu"), True), (("-np", "4"), False)):
        _, proxy = rig.pair("dense", *POOL, *layout)
        assert proxy.station()["traits"]["shares_pool"] is expected
        proxy.stop()


def test_a_cap_on_each_slot_is_not_taken_for_the_size_of_the_pool(rig):
    if rig.build != "b11434":
        pytest.skip("this build has no such flag")
    proxy = rig.proxy(
        None, "--slot-dir", rig.slot_dir, "--", *rig.server_command("dense", "-c", 4096, "--kv-unified-per-slot", 1024)
    )
    with Stream(proxy, talk("a", 600), max_tokens=350).read(1), Stream(proxy, talk("b", 600), max_tokens=350).read(1):
        assert proxy.slot_states().count("busy") == 2
