"""Each conversation has its slot, and no pin ever meets a busy one."""

import functools

import pytest

from tests.rig.talk import CHAT, Stream, Talk, assert_same_as_cold, eventually, talk, together, tool, words
from tests.rig.tap import Tap


@pytest.mark.parametrize(("model", "layout"), [("dense", ()), ("hybrid", ("-np", "4"))])
def test_every_follow_up_prefills_only_its_new_tokens(rig, model, layout):
    model = rig.hybrid if model == "hybrid" else model
    server, proxy = rig.pair(model, *layout, "-lv", "4")
    shared, swaps = words(200, "shared"), server.log.read_text().count("updating prompt cache")
    agents = [Talk(shared).say(words(80, number)) for number in range(4)]
    previous = together(*(functools.partial(agent.send, proxy) for agent in agents))
    assert len({answer.slot for answer in previous}) == 4
    for turn in range(2):
        for number, agent in enumerate(agents):
            agent.say(words(80, (number, turn))) if number % 2 else agent.use_tool(words(80, (number, turn)))
            answer, prefilled = agent.cost(proxy, server)
            assert (answer.slot, answer.reason) == (previous[number].slot, "warm")
            assert prefilled <= answer.prompt_tokens - previous[number].prompt_tokens + 8
            previous[number] = answer
    assert server.log.read_text().count("updating prompt cache") == swaps  # those of the calibration
    assert_same_as_cold(server, model, previous[0], previous[1])


def test_a_warm_turn_is_neither_rendered_nor_tokenized(rig):
    with Tap(rig.server("dense", *rig.recommended)) as tap:
        proxy = rig.proxy(tap)
        agent = talk("a", 100)
        agent.send(proxy)
        tap.calls.clear()
        agent.say("next").send(proxy)
        assert {call.target for call in tap.calls} <= {"/slots", "/props", CHAT}


def test_side_requests_and_sub_agents_leave_the_main_slot_alone(rig, build):
    """On b9222 only an unpinned request fills the RAM cache, so there the main conversation may come back from that."""
    _, proxy = rig.pair("dense", "-np", "2")
    main = talk("main", 200, session="s1", tools=[tool("task")])
    title = talk("make a title", 40, session="s1")
    title.send(proxy)
    first, taken = main.send(proxy), set()
    for number in range(2):
        sub_agent = talk(f"sub {number}", 300, session=f"child{number}", tools=[tool("read")])
        sub_agent.headers["x-parent-session-id"] = "s1"
        taken |= {sub_agent.send(proxy).slot, talk(f"compact {number}", 400, session="s1").send(proxy).slot}
    again = main.say("go on").send(proxy)
    assert again.timings["cache_n"] >= first.prompt_tokens - 8
    assert build == "b9222" or (first.slot not in taken and again.reason == "warm")
    seen = proxy.status()["conversations"]
    assert sorted(c["role"] for c in seen) == ["main", "side", "side", "side", "sub-agent", "sub-agent"]
    assert {c["parent"] for c in seen if c["role"] == "sub-agent"} == {c["id"] for c in seen if c["role"] == "main"}


def test_what_is_cheapest_to_lose_goes_first_among_several_clients(rig):
    """The proxy starts the server, since only the command tells that b9222 has no RAM cache to keep the loser."""
    command = rig.server_command("dense", "-np", "3", "--cache-ram", "0")
    proxy = rig.proxy(None, "--without", "snapshots", "--", *command)
    with Stream(proxy, talk("running", 20)).read(2):
        talk("large", 600).send(proxy)
        small = talk("small", 100).send(proxy)
        newcomer = talk("new", 100).send(proxy)
    assert (newcomer.slot, newcomer.reason) == (small.slot, "evict")
    assert proxy.metric("usher_evictions_total") == 1


def test_more_conversations_than_slots_are_served_in_order(rig):
    _, proxy = rig.pair("dense", "-np", "1")
    busy = Stream(proxy, talk("busy", 20)).read(1)

    def arrive(number):
        eventually(lambda: proxy.station()["queued"] == number)
        return talk(f"agent {number}", 30).send(proxy).conversation

    def release():
        eventually(lambda: proxy.station()["queued"] == 4)
        busy.close()

    arrived = together(*(lambda number=number: arrive(number) for number in range(4)), release)[:4]
    eventually(lambda: len(proxy.events("request")) == 5)
    assert [str(line["conversation"]) for line in proxy.events("request")][1:] == arrived


@pytest.mark.parametrize("flags", [(), ("-np", "2")], ids=["no-flags", "divided"])
def test_a_stream_is_the_same_whether_or_not_another_client_pins_its_slot(rig, flags):
    """With the RAM cache on, a pin to a busy slot swaps the state under the running stream."""
    server = rig.server("dense", *flags)
    proxy = rig.proxy(server)
    counting, other = talk("counting", 100), talk("bananas", 100)
    expected = Stream(server, counting, max_tokens=150).read().text
    other.send(proxy)
    talk("third", 100).send(proxy)
    stream = Stream(proxy, counting, max_tokens=150, cache_prompt=False).read(5)
    (busy,) = (slot["id"] for slot in server.get("/slots").json() if slot["is_processing"])
    wrapped = busy + len(server.get("/slots").json())
    pinned, _ = together(lambda: other.send(proxy, id_slot=wrapped), stream.read)
    assert stream.text == expected
    assert (pinned.slot, pinned.reason) == (str(busy), "client")


def test_no_pin_meets_work_that_the_proxy_did_not_place(rig, build):
    """Several choices, an unpinned route, and a client that bypasses the proxy: each takes slots unannounced."""
    server = rig.server("dense", "-np", "3", *rig.recommended)
    pins = []

    async def note_pin(call):
        if call.body.get("id_slot", -1) >= 0:
            pins.append(call.body["id_slot"])

    def busy_slots():
        return {slot["id"] for slot in server.get("/slots").json() if slot["is_processing"]}

    with Tap(server) as tap:
        tap.hook = note_pin
        proxy = rig.proxy(tap)
        agents, checked = [talk(f"agent {number}", 40) for number in range(3)], 0
        for endpoint, options in ((proxy, {"n": 2}), (server, {})):
            for agent in agents:
                agent.say("more").send(proxy)
            with Stream(endpoint, talk("other", 20), **options).read(2):
                taken = busy_slots()
                pins.clear()
                for agent in agents:
                    agent.say("again").send(proxy)
                assert taken.isdisjoint(pins) and len(taken) == options.get("n", 1)
                checked += bool(pins)
            eventually(lambda: "unsure" not in proxy.slot_states())
        assert checked >= (1 if build == "b9222" else 2)  # that build picks the slot of a displaced conversation
        assert len(proxy.events("server is used by others")) == 1
        replies = proxy.post("/completion", {"prompt": ["one two", "three four"], "n_predict": 2}).json()
        assert len(replies) == 2 and agents[0].say("last").send(proxy).text


def test_a_proxy_restarted_under_a_working_server_wipes_nothing(rig):
    server = rig.server(rig.hybrid, "-np", "3", *rig.recommended)
    proxy = rig.proxy(server)
    agent = talk("warm", 400).say(words(80, 0))
    first = agent.send(proxy)
    proxy.kill()
    with Stream(server, talk("running", 20)).read(2):
        proxy.start()
        assert proxy.slot_states().count("unsure") == 1
        assert talk("new", 100).send(proxy).slot != first.slot
        answer = agent.say("next").send(proxy)
        assert answer.slot == first.slot
        assert answer.timings["cache_n"] >= first.prompt_tokens - 8
