"""Every cache miss has a cause."""

import pytest

from tests.rig.talk import Talk, talk, tool, words
from tests.rig.templates import template_flags


def test_each_change_to_a_conversation_is_named_with_its_place_and_cost(rig):
    _, proxy = rig.pair("dense", proxy_flags=["--show-prompt-text"])
    tools = [tool("read"), tool("write")]
    agent = talk("agent", 100, session="s", tools=tools).say(words(40, 1)).say(words(40, 2))

    def miss():
        answer = agent.send(proxy)
        found = proxy.last_request()["miss"]
        assert found is None or (0 < found["tokens"] <= answer.prompt_tokens and found["seconds"] > 0)
        return found

    assert miss()["cause"] == "new-conversation"
    agent.use_tool(words(40, 3), thoughts="let me think")
    assert miss() is None
    agent.say("thanks")
    assert (found := miss())["cause"] == "thoughts-dropped" and found["message"] == 6
    agent.messages[2]["content"] = "an edit"
    found = miss()
    assert (found["cause"], found["message"]) == ("message-edited", 3)
    assert found["text"]["before"].endswith("user\n") and found["text"]["now"].startswith("an edit")
    tools.reverse()
    assert miss()["cause"] == "tools-reordered"
    tools.append(tool("list"))
    assert miss()["cause"] == "tools-changed"
    agent.system += " Today is Friday."
    found = miss()
    assert found["cause"] == "system-prompt-changed" and 100 <= found["at_token"] <= 106
    assert proxy.metric("usher_cache_miss_tokens_total", cause="system-prompt-changed") == found["tokens"]
    assert "Friday" not in proxy.log.read_text()


def test_an_eviction_and_a_missing_checkpoint_are_named(rig):
    proxy = rig.proxy(rig.server("hybrid", "-np", "1", "--cache-ram", "0", "--ctx-checkpoints", "0"))
    agent = talk("agent", 100)
    agent.send(proxy)
    agent.say("next").send(proxy)
    assert proxy.last_request()["miss"]["cause"] == "no-checkpoint"
    Talk("other").say("hi").send(proxy)
    agent.say("again").send(proxy)
    assert proxy.last_request()["miss"]["cause"] == "evicted"
    assert "text" not in proxy.last_request()["miss"]


def last_miss(proxy):
    proxy.last_request()
    return proxy.status()["requests"][-1]["miss"]


@pytest.mark.slow
@pytest.mark.parametrize("build", ["b11434"])
@pytest.mark.parametrize(("template", "can_keep"), [("GLM-4.7-Flash", True), ("Qwen3.5-4B", False)])
def test_the_flag_that_keeps_thoughts_is_named_only_where_it_works(rig, template, can_keep):
    flags = ("-np", "1", *template_flags(template), "--no-reasoning-preserve")
    _, proxy = rig.pair("dense", *flags, proxy_flags=["--without", "work-ahead"])
    agent = talk("agent", 50, tools=[tool("read")])
    agent.use_tool(words(100, 1), thoughts=words(30, 2)).send(proxy)
    agent.say("thanks").send(proxy)
    miss = last_miss(proxy)
    assert (miss["cause"], "--reasoning-preserve" in miss["cure"]) == ("thoughts-dropped", can_keep)


def test_a_template_that_rewrites_the_history_is_named(rig, tmp_path):
    (path := tmp_path / "counting.jinja").write_text(
        "{{ messages | length }} messages{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    _, proxy = rig.pair("dense", "-np", "1", "--chat-template-file", path, proxy_flags=["--without", "work-ahead"])
    agent = talk("agent", 100)
    agent.send(proxy)
    agent.say("next").send(proxy)
    assert last_miss(proxy)["cause"] == "history-rewritten"


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "options"), [(["--no-cache-prompt"], {}), ([], {"cache_prompt": False})])
def test_caching_that_is_off_is_named_and_costs_nothing_more(rig, flags, options):
    proxy = rig.proxy(None, "--slot-dir", rig.slot_dir, "--", *rig.server_command("dense", "-np", "1", *flags))
    agent = talk("agent", 300)
    for _ in range(2):
        answer = agent.say("next").send(proxy, **options)
        assert proxy.last_request()["prefilled_tokens"] == answer.prompt_tokens
    assert last_miss(proxy)["cause"] == "caching-off"
