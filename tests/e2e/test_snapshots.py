"""Shared prefixes and evicted conversations start from snapshots, and answer as a cold run does."""

import asyncio
from pathlib import Path

import pytest

from proxy.commands.bench.measure import run_workload
from proxy.commands.bench.workloads import swarm
from tests.rig.models import model_path
from tests.rig.talk import Talk, assert_same_as_cold, talk, together, tool, words
from tests.rig.tap import Tap

pytestmark = pytest.mark.slow

THINKING = ("--chat-template-file", Path(__file__).parents[1] / "rig" / "thinking.jinja")
MODELS = [("dense", ()), ("hybrid", ()), ("swa", ("--swa-full",))]


@pytest.mark.parametrize(("model", "flags"), MODELS, ids=[name for name, _ in MODELS])
def test_siblings_and_later_conversations_prefill_a_shared_prefix_once(rig, model, flags):
    server, proxy = rig.pair(model, *flags)
    tools = [tool("read", words(300, "read"))]
    agents = [Talk("work", options={"tools": [*tools, tool(f"own{n}", words(20, n))]}).say("go") for n in range(4)]
    before = server.prefilled()
    answers = together(*(lambda agent=agent: agent.send(proxy) for agent in agents[:3]))
    answers.append(agents[3].send(proxy))
    assert len({answer.slot for answer in answers}) == 4
    own_tokens = 150
    assert server.prefilled() - before < answers[0].prompt_tokens + 3 * own_tokens
    assert_same_as_cold(server, model, *answers[1:])


@pytest.mark.parametrize(("model", "flags"), [*MODELS, ("hybrid", THINKING)], ids=["dense", "hybrid", "swa", "tags"])
def test_an_evicted_conversation_is_restored_also_after_an_edit_or_dropped_thoughts(rig, model, flags):
    server, proxy = rig.pair(model, "-np", "1", "--cache-ram", "0", *flags)
    agent, answers = talk("agent", 300), []
    agent.send(proxy)
    agent.say(words(100, "second")).send(proxy)

    def after_eviction(new_tokens):
        before = server.prefilled()
        other = talk(f"other {len(answers)}", 80).send(proxy)
        answers.append(agent.send(proxy))
        # An opening thinking tag covers the checkpoint at a prompt's end, so the file ends before the last message.
        assert server.prefilled() - before - other.prompt_tokens <= new_tokens + (170 if flags == THINKING else 45)

    agent.say(words(100, "third"))
    after_eviction(116)
    agent.messages[-1]["content"] = words(100, "edited")
    after_eviction(116)
    agent.use_tool(words(60, "result"), thoughts=words(40, "thoughts"))
    after_eviction(160)
    agent.say("thanks")
    after_eviction(130)
    assert proxy.metric("usher_transfers_total", action="restore", result="done") >= 4
    assert_same_as_cold(server, model, *answers[1:])


def test_no_request_rolls_back_into_a_restored_sliding_window(rig):
    """Newer builds save only the last window, even with --swa-full, and would answer from cells that are gone."""
    server, proxy = rig.pair("swa", "-np", "1", "--swa-full")
    agent, answers = talk("agent", 700), []
    agent.send(proxy)
    for number, pins in enumerate((True, False)):
        talk("other", 50).send(proxy)
        assert agent.say(words(30, number)).send(proxy).timings["cache_n"] > 700
        sibling = Talk(agent.system[: 2000 + 500 * number]).say("hello")
        if pins:
            answers.append(sibling.send(proxy))
    prompt = server.post("/apply-template", sibling.body()).json()["prompt"]
    assert (
        proxy.post("/completion", {"prompt": [prompt, prompt], "n_predict": 2}).json()[0]["timings"]["cache_n"] == 0
        or rig.build == "b9222"
    )
    assert_same_as_cold(server, "swa", *answers)


@pytest.mark.parametrize(("model", "flags"), MODELS, ids=[name for name, _ in MODELS])
def test_no_state_crosses_a_change_of_lora(rig, model, flags):
    server, proxy = rig.pair(model, "-np", "2", *flags, "--lora", model_path(f"{model}-lora"))
    agent = talk("agent", 150)
    Talk(agent.system).say("first task").send(
        proxy, lora=[{"id": 0, "scale": 0.2}]
    )  # so the prefix is sure to be saved
    scaled = agent.send(proxy, lora=[{"id": 0, "scale": 0.2}])
    default = agent.send(proxy)
    sibling = Talk(agent.system).say("other task").send(proxy, lora=[{"id": 0, "scale": 0.2}])
    assert sibling.timings["cache_n"] > 100
    assert default.logprobs != pytest.approx(scaled.logprobs, abs=0.3)
    assert_same_as_cold(server, model, scaled, sibling, default, slack=2)  # the adapter amplifies rounding
    agent.send(proxy)
    assert proxy.post("/lora-adapters", [{"id": 0, "scale": 0.0}]).ok
    switched_off = agent.send(proxy)
    assert switched_off.logprobs != pytest.approx(default.logprobs, abs=0.3)
    assert_same_as_cold(server, model, switched_off)


def test_one_slow_restore_is_the_last(rig):
    async def slow_restores(call):
        await asyncio.sleep(2 if "action=restore" in call.target else 0)

    with Tap(rig.server("dense", "-np", "1", *rig.without_ram_cache)) as tap:
        tap.hook = slow_restores
        proxy = rig.proxy(tap)
        agents = [talk(name, 200) for name in "ab"]
        for turn in range(3):
            for agent in agents:
                agent.say(words(10, turn)).send(proxy)
        assert len(tap.seen("action=restore")) == 1
        assert len(proxy.events("restores are slow")) == 1


@pytest.mark.parametrize(
    ("model", "flags", "options", "limit"),
    [
        ("hybrid", (), {}, 1.05),
        pytest.param("dense", ("-np", "4"), {}, 1.10, marks=pytest.mark.extended),
        pytest.param("hybrid", (), {"headers": False}, 1.10, marks=pytest.mark.extended),
        pytest.param("hybrid", ("-c", "8192"), {}, 1.10, marks=pytest.mark.extended),
        # These tags start before the prompt's last checkpoint, so a sub-agent that loses its slot cannot be saved.
        pytest.param("hybrid-tags", THINKING, {}, 1.55, marks=pytest.mark.extended),
        pytest.param("swa", (), {}, 1.10, marks=pytest.mark.extended),
    ],
    ids=["shared-pool", "divided-pool", "no-headers", "small-pool", "thinking-tags", "sliding-window"],
)
def test_a_swarm_prefills_close_to_its_floor(rig, model, flags, options, limit):
    server, proxy = rig.pair(model, *flags)
    result = run_workload(swarm(**options), proxy.url, server.url)
    assert not result.failures
    assert result.over_floor <= limit
