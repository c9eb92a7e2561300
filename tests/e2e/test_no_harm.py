"""Never more work than the server alone, whatever its flags."""

import time

import pytest

from tests.rig.front import assert_no_longer_wait
from tests.rig.models import model_path
from tests.rig.projector import picture, write_projector
from tests.rig.talk import Talk, ask, talk, words

pytestmark = pytest.mark.slow


def session(front, server):
    """Returns the tokens that each request waits for, with two agents, siblings, one-off requests and a history."""
    waits = []

    def send(conversation):
        waits.append(conversation.cost(front, server)[1])

    shared = words(250, "shared")
    main, other = talk("main", 300, session="main"), talk("other", 200)
    siblings = [Talk(shared).say(words(30, number)) for number in range(2)]
    history = talk("history", 100)
    for number in range(12):
        history.say(words(4, number))
    for turn in range(2):
        for agent in (main, *siblings, other, history):
            send(agent)
            agent.say(words(70, (turn, agent.messages[0])))
        send(Talk(words(100, "one-off")).say(words(10, turn)))
    for agent in (main, other, main):
        send(agent.say("and now?"))
    return waits


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("dense", ()),
        ("hybrid", ()),
        pytest.param("dense", ("-np", "4"), marks=pytest.mark.extended),
        pytest.param("hybrid", ("-np", "1"), marks=pytest.mark.extended),
        pytest.param("dense", ("--cache-ram", "0"), marks=pytest.mark.extended),
    ],
)
def test_the_proxy_never_prefills_more_than_the_server_alone(rig, model, flags):
    alone, behind = rig.server(model, *flags), rig.server(model, *flags)
    proxy = rig.proxy(behind)
    assert_no_longer_wait(session(alone, alone), session(proxy, behind))
    assert behind.prefilled() <= alone.prefilled()
    assert proxy.station()["traits"]["clears_idle_slots"] is (not flags)
    advice = [line["flags"] for line in proxy.events("better server flags")]
    assert advice.count("--no-cache-idle-slots --slot-save-path DIR") == 1


def test_a_server_that_clears_idle_slots_is_noticed_at_start_if_it_can_save(rig):
    proxy = rig.proxy(rig.server("dense", "--slot-save-path", rig.slot_dir))
    first, second = talk("a", 200), talk("b", 200)
    earlier = first.send(proxy)
    second.send(proxy)
    assert first.say("more").send(proxy).timings["cache_n"] >= earlier.prompt_tokens
    assert [line["flags"] for line in proxy.events("better server flags")] == ["--no-cache-idle-slots"]


def test_a_server_without_a_prompt_cache_is_not_warmed_for_long(rig):
    server, proxy = rig.pair("dense", "--no-cache-prompt")
    for name in "ab":
        talk(name, 100).send(proxy)
    answer, prefilled = talk("c", 100).cost(proxy, server)
    assert prefilled == answer.prompt_tokens
    assert [line["flags"] for line in proxy.events("better server flags")] == ["--cache-prompt"]


def test_an_edit_is_left_to_cache_reuse(rig):
    server, proxy = rig.pair("dense", "--cache-reuse", "16")
    agent = talk("a", 50)
    for number in range(10):
        agent.say(words(50, number))
    agent.send(proxy)
    del agent.messages[3:5]
    _, prefilled = agent.cost(proxy, server)
    assert prefilled < 20


@pytest.mark.parametrize(
    ("starts_server", "flags", "fields"),
    [(False, ["--cache-reuse", "32"], {}), (True, ["--cache-reuse", "32"], {}), (True, [], {"n_cache_reuse": 32})],
)
def test_a_chat_that_drops_its_oldest_turns_stays_where_it_can_be_shifted(rig, starts_server, flags, fields):
    if starts_server:
        proxy = rig.proxy(None, "--slot-dir", rig.slot_dir, "--", *rig.server_command("dense", *flags))
    else:
        _, proxy = rig.pair("dense", *flags)
    agent, answers = Talk(words(200, "card")), []
    for turn in range(8):
        agent.say(words(150, turn))
        if turn >= 4:
            del agent.messages[: 2 * (turn > 4)]
            answers.append((agent.send(proxy, **fields), proxy.last_request()["prefilled_tokens"]))
    assert len({answer.conversation for answer, _ in answers}) == 1
    assert all(prefilled < 200 for _, prefilled in answers[1:])


def echoing_session(front, server, first_message):
    """Returns the tokens that each request waits for, over four turns with long replies, pauses and a title."""
    messages, waits = [{"role": "system", "content": words(600, "system")}], []
    options = {"max_tokens": 120, "temperature": 0, "ignore_eos": True, "grammar": 'root ::= "1" [ a-zA-Z]*'}
    for turn in range(4):
        messages.append({"role": "user", "content": words(60, turn) if turn else first_message})
        before = server.prefilled()
        messages.append({"role": "assistant", "content": ask(front, {"messages": messages} | options).text})
        waits.append(server.prefilled() - before)
        if turn == 1:
            waits.append(Talk("Generate a title.").say("task").cost(front, server)[1])
        time.sleep(1.5 * (front is not server))
    return waits


@pytest.mark.extended
@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("hybrid", ""),
        ("hybrid", "-np 1 -fa on -ctk q8_0 -ctv q8_0"),
        ("hybrid", "-np 1 --mmproj {projector}"),
        ("hybrid", "-np 1 --spec-type ngram-simple"),
        ("dense", "-np 1 -md {draft} --spec-type draft-simple -td 1"),
        ("swa", "-np 1"),
    ],
)
def test_the_set_ups_that_people_run_wait_for_no_more(rig, model, flags):
    first_message = [picture(1), {"type": "text", "text": "look"}] if "mmproj" in flags else "hello"
    flags = flags.format(projector=write_projector(rig.folder / "mmproj.gguf"), draft=model_path("dense")).split()
    rig.frees_calls = False
    alone, (behind, proxy) = rig.server(model, *flags), rig.pair(model, *flags)
    direct, proxied = echoing_session(alone, alone, first_message), echoing_session(proxy, behind, first_message)
    assert_no_longer_wait(direct, proxied)
    assert sum(proxied) <= 1.02 * sum(direct)
