"""Never more work than the server alone, whatever its flags."""

import pytest

from tests.rig.talk import Talk, talk, words

pytestmark = pytest.mark.slow


def session(endpoint):
    """Two agents, siblings on one prompt, one-off requests and a long history, one request at a time."""
    shared = words(250, "shared")
    main, other = talk("main", 300, session="main"), talk("other", 200)
    siblings = [Talk(shared).say(words(30, number)) for number in range(2)]
    history = talk("history", 100)
    for number in range(12):
        history.say(words(4, number))
    for turn in range(2):
        for agent in (main, *siblings, other, history):
            agent.send(endpoint)
            agent.say(words(70, (turn, agent.messages[0])))
        Talk(words(100, "one-off")).say(words(10, turn)).send(endpoint)
    for agent in (main, other, main):
        agent.say("and now?").send(endpoint)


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
    session(alone)
    session(proxy)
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
