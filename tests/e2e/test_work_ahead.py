"""In a pause, all of the next prompt is prefilled that can be known.

Checkpoints are scarce: each is a whole recurrent state in the server's memory. So a guess ends in four filler tokens.
The server makes its checkpoint four tokens before a prompt's end, which is then where the next message starts and
would get one anyway.
"""

import random
import time

import pytest

from proxy.commands.bench.voice import TOOL, scripted
from tests.rig.speaker import Speaker
from tests.rig.talk import Stream, Talk, ask, assert_same_as_cold, eventually, talk, together, words
from tests.rig.tap import Tap
from tests.rig.templates import template_folder
from tests.rig.workday import Day, Refused, pause, speaking_server

pytestmark = pytest.mark.slow
LOGPROBS = {"max_tokens": 1, "logprobs": True, "top_logprobs": 5}


@pytest.fixture
def start(rig):
    if rig.build != "b11434":
        pytest.skip("only this build can be made to say a scripted reply")

    def start(model="hybrid", template="Qwen3.5-4B", flags=("-np", "1"), proxy_flags=(), **options):
        server, voice = speaking_server(rig, model, template, *flags)
        if voice is None:
            pytest.skip("a random model cannot be made to call a tool under this template")
        return Day(rig.proxy(server, "--slot-dir", rig.slot_dir, *proxy_flags), server, voice, **options)

    return start


def ahead(day, result):
    return day.front.metric("usher_ahead_tokens_total", result=result)


def assert_right(day, model="hybrid"):
    day.messages.append({"role": "user", "content": words(30, "last")})
    assert_same_as_cold(day.server, model, ask(day.front, day.body(**LOGPROBS)), slack=2)


@pytest.mark.parametrize("flags", [("-np", "1"), ("-b", "512")], ids=["one-slot", "four-slots"])
@pytest.mark.parametrize("model", ["dense", "hybrid", "swa"])
def test_only_new_words_are_waited_for(start, model, flags):
    day = start(model, flags=flags).turn().turn(1)
    day.assert_waited_only_for_new_words()
    assert ahead(day, "used") > 500 and ahead(day, "wasted") < 10
    assert day.front.events("worked ahead") and any(line["ahead_used_tokens"] for line in day.front.events("request"))
    assert "ahead" in {span["phase"] for chore in day.front.status()["chores"] for span in chore["spans"]}
    assert_right(day, model)


def pytest_generate_tests(metafunc):
    if "template" in metafunc.fixturenames:  # they are downloaded only for a run that asks for them
        is_wanted = metafunc.config.getoption("markexpr") == "templates"
        metafunc.parametrize("template", sorted(path.stem for path in template_folder().iterdir()) if is_wanted else [])


@pytest.mark.templates
def test_each_of_llama_cpps_templates(start, template):
    chance = random.Random(template)
    model, slots = chance.choice(["hybrid", "dense", "swa"]), chance.choice("14")
    day = start(model, template, ("-np", slots, "--no-warmup"))
    try:
        day.turn(1).turn(0)
    except Refused:
        with pytest.raises(Refused):
            Day(day.server, day.server, day.voice).turn(1, then=id).turn(0, then=id)
        pytest.skip("the server alone cannot parse the scripted reply either")
    day.assert_waited_only_for_new_words()
    assert_right(day, model)


def test_it_can_be_turned_off(start):
    day = start(proxy_flags=("--without", "work-ahead")).turn().turn(0)
    assert (ahead(day, "prefilled"), day.waited[-1][1] > 500) == (0, True)


def test_a_slot_that_is_right_is_left_alone(start):
    day = start("dense").turn(4, then=lambda proxy: time.sleep(0.5))
    assert len(day.front.events("worked ahead")) <= 2  # one shows that it is right, and one follows the answer


@pytest.mark.parametrize("goes_back", ["asks again", "edits"])
def test_going_back_costs_no_more_than_directly(start, goes_back):
    def cost(day):
        del day.messages[-1 if goes_back == "asks again" else -5 :]
        if goes_back == "edits":
            day.messages[-1] = {"role": "user", "content": "something else"}
        return ask(day.front, day.body(**LOGPROBS))

    day = start().turn(0).turn()
    proxied = cost(day)
    direct = cost(Day(day.server, day.server, day.voice).turn(0, then=id).turn(then=id))
    assert proxied.timings["prompt_n"] <= direct.timings["prompt_n"] < 30
    assert_same_as_cold(day.server, "hybrid", proxied, slack=2)


def test_a_client_that_drops_thoughts_and_moves_a_reminder_is_learned(start):
    day = start(echo=lambda reply: {k: v for k, v in reply.items() if k != "reasoning_content"})
    day.turn(0)
    for turn in range(3):
        for message in day.messages:
            message["content"] = (message["content"] or "").partition("<reminder>")[0]
        day.messages.append(
            {
                "role": "user",
                "content": f"{words(30, turn)}<reminder>Plan only. Change no file.</reminder>",
            }
        )
        day.turn(1, says=False)
    day.assert_waited_only_for_new_words(since=5)


def test_a_stopped_reply_is_left_as_it_is_since_it_may_be_continued(start):
    day = start().turn(0)
    day.turn(1, ends=False)
    before, script = ahead(day, "prefilled"), scripted(words(30, 1), words(1500, 2))
    with Stream(
        day.front, Talk(""), **day.body(max_tokens=2000, ignore_eos=False), **day.voice.saying(script)
    ) as stream:
        stream.read(50)
    eventually(day.server.is_idle)
    pause(day.front)
    assert ahead(day, "prefilled") == before > 0


def next_responses_items(proxy, items):
    body = {"input": items, "tools": [{"type": "function", **TOOL["function"]}], "max_output_tokens": 200}
    output = proxy.post("/v1/responses", body).json()["output"]
    calls = (item["call_id"] for item in output if "call_id" in item)
    return output + [{"type": "function_call_output", "call_id": id, "output": words(300, 2)} for id in calls]


def next_messages(proxy, items):
    tools = [{"name": "read", "input_schema": TOOL["function"]["parameters"]}]
    content = proxy.post("/v1/messages", {"messages": items, "tools": tools, "max_tokens": 200}).json()["content"]
    results = [{"type": "tool_result", "tool_use_id": b["id"], "content": words(300, 2)} for b in content if "id" in b]
    return [{"role": "assistant", "content": content}] + [{"role": "user", "content": results}] * bool(results)


@pytest.mark.usefixtures("start")
@pytest.mark.parametrize("send", [next_responses_items, next_messages])
def test_the_other_dialects(rig, send):
    server, voice = speaking_server(rig, "hybrid", "Qwen3.5-4B", "-np", "2")
    inputs = iter(["a file", None, None])
    with Tap(server) as tap:
        tap.hook = Speaker(server, lambda _: voice.saying(scripted(words(30, 1), "Done", next(inputs))))
        proxy, items = rig.proxy(tap, "--slot-dir", rig.slot_dir), [{"role": "user", "content": words(100, "task")}]
        for _ in range(2):
            items += send(proxy, items)
        pause(proxy)
        send(proxy, [*items, {"role": "user", "content": "and now?"}])
        assert proxy.last_request()["prefilled_tokens"] < 20 < 300 < proxy.last_request()["ahead_used_tokens"]


def test_a_parent_is_back_in_its_slot_before_it_asks(rig):
    _, proxy = rig.pair("hybrid", "-np", "1", "--cache-ram", "0")
    parent, child = talk("parent", 800, session="parent"), talk("child", 300, session="child")
    child.headers["x-parent-session-id"] = "parent"
    reply = parent.send(proxy, grammar='root ::= "yes"', max_tokens=20, ignore_eos=False)  # so it ends by itself
    child.send(proxy)
    pause(proxy)
    parent.messages += [{"role": "assistant", "content": reply.text}, {"role": "user", "content": "go on"}]
    assert parent.send(proxy).timings["prompt_n"] < 20
    assert proxy.last_request()["steps"] == ["forward"]


def test_after_a_start_the_last_conversation_is_ready(rig):
    server, proxy = rig.pair("hybrid", "-np", "1")
    agent = talk("agent", 300).say(words(400, "more"))
    agent.send(proxy)
    proxy.stop()
    server.stop()
    server, proxy = rig.pair("hybrid", "-np", "1")
    eventually(lambda: proxy.station()["slots"][0]["tokens"] > 700)
    answer = agent.say("next").send(proxy)
    assert (answer.timings["prompt_n"] < 40, proxy.last_request()["steps"]) == (True, ["forward"])
    assert_same_as_cold(server, "hybrid", answer)


@pytest.mark.parametrize("head_start_s", [0.05, 1])
def test_a_title_gives_way_on_one_slot(rig, head_start_s):
    _, proxy = rig.pair("hybrid", "-np", "1")
    headers = {"User-Agent": "opencode", "x-session-id": "one"}
    title, main = Talk("You are a title generator.", headers).say("task"), Talk(words(300, "main"), headers).say("task")

    def main_turn():
        time.sleep(head_start_s)
        main.send(proxy, stream=True)

    answer, _ = together(lambda: title.send(proxy, stream=True, max_tokens=600, ignore_eos=True), main_turn)
    assert [line["role"] for line in eventually(lambda: proxy.events("request")[1:] and proxy.events("request"))] == [
        "main",
        "side",
    ]
    assert len(answer.text.split()) == 600


def test_a_model_still_falls_asleep_and_wakes_warm(rig):
    if rig.build == "b9222":
        pytest.skip("it cannot sleep")
    command = rig.server_command("hybrid", "-np", "1", "--sleep-idle-seconds", "4")
    proxy, agent = rig.proxy(None, "--slot-dir", rig.slot_dir, "--", *command), talk("agent", 300)
    agent.send(proxy)
    agent.say(words(400, "more")).send(proxy)
    eventually(lambda: proxy.get("/props").json()["is_sleeping"], 15)
    assert agent.say("next").send(proxy).timings["prompt_n"] < 40
