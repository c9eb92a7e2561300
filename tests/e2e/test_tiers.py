"""The proxy adds to the server's own caches, and takes nothing away from them."""

import asyncio
import time

import pytest
from aiohttp import web

from tests.rig.talk import CHAT, Stream, Talk, ask, assert_same_as_cold, eventually, talk, words
from tests.rig.tap import Tap

pytestmark = pytest.mark.slow


def restores(proxy, result="done"):
    return proxy.metric("usher_transfers_total", action="restore", result=result)


def take_turns(proxy, turns=3, size=400, **options):
    agents = [talk(name, size) for name in "ab"]
    return [agent.say(words(80, turn)).send(proxy, **options) for turn in range(turns) for agent in agents]


@pytest.mark.parametrize("model", ["dense", "hybrid", "swa"])
def test_an_evicted_conversation_returns_from_the_ram_cache(rig, model):
    server, proxy = rig.pair(model, "-np", "1")
    answers = take_turns(proxy)
    assert all(answer.timings["cache_n"] > 400 for answer in answers[2:])
    assert (restores(proxy) == 0) is (rig.build != "b9222")  # there a pinned request never looks in that cache
    assert restores(proxy, "useless") == 0
    assert_same_as_cold(server, model, answers[-1])


@pytest.mark.parametrize(
    "flags",
    [("-np", "1"), ("-fa", "off"), ("-np", "2", "-fa", "on", "-ctk", "q8_0", "-ctv", "q8_0")],
    ids=["one-slot", "no-flash-attention", "quantised"],
)
def test_a_sliding_window_survives_a_restart(rig, flags):
    server, proxy = rig.pair("swa", *flags)
    agent = talk("agent", 3000)
    agent.send(proxy)
    proxy.stop()
    server.stop()
    server, proxy = rig.pair("swa", *flags)
    answer, prefilled = agent.say(words(40, "more")).cost(proxy, server)
    assert prefilled < 100
    assert "--swa-full" not in proxy.log.read_text()
    assert_same_as_cold(server, "swa", answer, slack=3 if "q8_0" in flags else 1)


def test_a_sliding_window_is_not_saved_where_the_proxy_cannot_see_the_files(rig):
    proxy = rig.proxy(rig.server("swa", "-np", "1", *rig.recommended))
    why = proxy.station()["traits"]["why_no_snapshots"]
    assert why is None if rig.build == "b9222" else "--slot-dir" in why


def test_ngram_speculation_keeps_its_snapshots(rig):
    command = rig.server_command("dense", "-np", "1", "--cache-ram", "0", "--spec-type", "ngram-simple")
    proxy = rig.proxy(None, "--slot-dir", rig.slot_dir, "--", *command)
    assert all(answer.timings["cache_n"] > 400 for answer in take_turns(proxy, 2)[2:])


def test_a_long_prefill_without_a_stream_is_not_taken_for_a_slow_swap(rig):
    _, proxy = rig.pair("dense", "-np", "1")
    for name in "ab":
        talk(name, 10).say(words(2500, name)).send(proxy)
    proxy.last_request()
    assert proxy.events("cache swaps are slow") == []


def test_after_one_slow_swap_files_take_over(rig):
    if rig.build == "b9222":
        pytest.skip("a pinned request never swaps there")
    slow_calls, last = [], {}

    async def slow_swaps(call):
        """The server swaps when one agent's prompt meets the other's in the slot."""
        if "action=erase" in call.target:
            last.clear()
        elif "chat" in call.target or len(call.body.get("prompt", ())) > 100:
            tokens = {"tokens": call.body.get("prompt", ())[3:4]}
            name = call.body.get("messages", [server.post("/detokenize", tokens).json()])[0]["content"][0]
            if last.get("name", name) != name:
                slow_calls.append(call)
                await asyncio.sleep(4)
            last["name"] = name

    server = rig.server("dense", "-np", "1", *rig.recommended)
    with Tap(server) as tap:
        tap.hook = slow_swaps
        answers = take_turns(proxy := rig.proxy(tap, "--slot-dir", rig.slot_dir), 4)
        assert (len(slow_calls), len(proxy.events("cache swaps are slow"))) == (1, 1)
        assert all(answer.timings["cache_n"] > 400 for answer in answers[-4:])
    assert_same_as_cold(server, "dense", answers[-1])


def test_a_stopped_reply_is_steered_from_its_slot_and_not_from_an_older_file(rig):
    server, proxy = rig.pair("hybrid")
    agent = talk("agent", 300)
    for turn in range(5):
        agent.send(proxy)
        agent.use_tool(words(250, turn))
    Stream(proxy, agent).read(5).close()
    eventually(server.is_idle)
    answer, prefilled = agent.say("no, try the other file").cost(proxy, server)
    assert prefilled < 330  # b9864 goes back to the last tool result
    assert_same_as_cold(server, "hybrid", answer)


def test_a_long_reply_is_not_given_up_in_a_pause(rig):
    server, proxy = rig.pair("hybrid")
    body = talk("agent", 400).body(max_tokens=200, ignore_eos=True, grammar='root ::= "1" [ a-zA-Z]*')
    reply = ask(proxy, body)
    time.sleep(2.5)
    assert proxy.station()["slots"][int(reply.slot)]["tokens"] >= reply.prompt_tokens + 199
    assert server.prefilled() < reply.prompt_tokens + 150


def test_a_growing_conversation_writes_little_and_the_budget_caps_even_that(rig):
    _, proxy = rig.pair("dense", "-np", "1")
    agent = talk("agent", 200)
    for turn in range(6):
        answer = agent.say(words(300, turn)).send(proxy)
        time.sleep(1.2)
    proxy.stop()
    largest = max(path.stat().st_size for path in rig.slot_dir.glob("*.bin"))
    proxy = rig.proxy(rig.services[0], "--slot-dir", rig.slot_dir, "--write-budget", f"{largest}B")
    written = proxy.status()["snapshots"]["written_bytes"]
    assert largest < written < 3 * largest
    assert "--write-budget" in proxy.station()["traits"]["why_no_snapshots"]
    assert agent.say("more").send(proxy).timings["cache_n"] > answer.prompt_tokens - 100
    proxy.stop()
    assert max(path.stat().st_size for path in rig.slot_dir.glob("*.bin")) == largest


def test_a_retry_after_a_500_finds_its_slot_intact(rig):
    server = rig.server("hybrid", "-np", "1", *rig.recommended)

    async def fail_to_parse(call):
        if "chat" not in call.target:
            return None
        await asyncio.to_thread(server.post, call.target, call.body)
        return web.json_response({"error": {"code": 500, "message": "Failed to parse input"}}, status=500)

    with Tap(server) as tap:
        proxy, agent = rig.proxy(tap, "--slot-dir", rig.slot_dir), talk("agent", 2000)
        agent.send(proxy)
        tap.hook = fail_to_parse
        assert proxy.post(CHAT, agent.use_tool(words(300, "result")).body()).status_code == 500
        tap.hook = None
        assert agent.cost(proxy, server)[1] < (330 if rig.build == "b9864" else 10)


def test_a_router_proves_a_window_in_a_pause_and_not_before_the_first_request(rig):
    if rig.build == "b9222":
        pytest.skip("its windows need no padding")
    _, proxy = rig.router({"m": "swa"}, "-np", "1")
    agent = talk("agent", 400, model="m")
    first = agent.send(proxy)
    assert proxy.metric("usher_tokens_prefilled_total") < first.prompt_tokens + 130
    eventually(lambda: proxy.station()["traits"]["snapshots"])
    assert agent.say("more").send(proxy).timings["prompt_n"] < 60


def test_a_changed_reasoning_effort_does_not_cost_later_sessions_their_shared_prefix(rig):
    server, proxy = rig.pair("dense")
    agent = Talk(system := words(800, "system")).say("one")
    agent.send(proxy)
    agent.say("two").send(proxy, reasoning_effort="low")
    assert proxy.station()["traits"]["rewind"] == "anywhere"
    assert Talk(system[:-100]).say("three").cost(proxy, server)[1] < 50


def test_a_full_disk_costs_no_more_than_having_no_snapshots(rig):
    if rig.build == "b9222":
        pytest.skip("a pinned request never swaps there")
    small_files = ["sh", "-c", 'trap "" XFSZ; ulimit -f 1500; exec "$0" "$@"']
    proxy = rig.proxy(None, "--slot-dir", rig.slot_dir, "--", *small_files, *rig.server_command("dense", "-np", "1"))
    assert all(answer.timings["cache_n"] > 600 for answer in take_turns(proxy, size=600)[2:])
    assert proxy.metric("usher_transfers_total", action="save", result="failed") > 0


def test_a_request_that_only_sounds_like_a_side_request_keeps_its_cache(rig):
    server, proxy = rig.pair("dense", "-np", "1")
    reader = Talk("").say(f"Summarize this: {words(900, 'document')}")
    reader.send(proxy)
    talk("other", 200).send(proxy)
    assert reader.say("shorter").cost(proxy, server)[1] < 50
