"""The turns at which real agents wait, in the shapes that they were recorded to send, and in other words.

Each is played on the server alone and after `usher run`, with one slot under Qwen3.5's template.
"""

import time

import pytest

from policies.prompts.profiles import built_in_profiles
from tests.rig.front import TOOLS, assert_no_longer_wait, both_ways, opening, result_for, say, scripting, text

pytestmark = pytest.mark.slow
PROFILES = {profile.name: profile for profile in built_in_profiles()}
HEADERS = {
    "opencode": {"user-agent": "opencode/1", "x-session-id": "one"},
    "codex": {"user-agent": "codex-tui", "thread-id": "one"},
    "claude": {"user-agent": "claude-cli/2", "x-claude-code-session-id": "one"},
    "pi": {"user-agent": "pi/1", "x-session-affinity": "one"},
}
COMPACTION = {"x-codex-turn-metadata": '{"request_kind":"compaction"}'}
PLAN_TOOLS = [{"type": "function", "function": TOOLS[0]["function"] | {"description": "Only reads."}}]
WORDS = say("user", text(20, "next"))
NEW_TOKENS = 60  # those words, their headers, and a few before them


@pytest.fixture(autouse=True)
def _only_where_replies_can_be_scripted(build):
    if build != "b11434":
        pytest.skip("only b11434 can be made to say a script")


def waits(rig, client, situation, context=16384):
    """Returns the tokens that the last request waited for, directly and through the proxy."""

    def play(front):
        front.headers = HEADERS[client]
        situation(front)

    direct, proxied = both_ways(rig, "tiny-qwen", f"-c {context} -np 1 -fa off", play)
    assert_no_longer_wait(direct.waits, proxied.waits)
    return direct.waits[-1], proxied.waits[-1]


def long_pause(front):
    """Lasts until no further stint on a second prompt follows."""
    front.pause(quiet_s=3)


def ask_for_summary(front, client, chat):
    """Returns the history that the client makes of the summary. OpenCode and pi keep the last three messages."""
    instructions = PROFILES[client].summary_prompts
    if client == "codex":
        front.headers = HEADERS[client] | COMPACTION
        summary = front.think([*chat, say("user", "Sum it up.")], "summary")
        front.headers = HEADERS[client]
        *earlier, last = (each for each in chat if each["role"] == "user")
        context = say("user", f"<environment_context>{text(30, 'here')}")
        return [chat[0], *earlier, context, last, say("user", summary["content"])]
    if client == "claude":
        summary = front.think([*chat, say("user", f"{instructions[0]}. Sum it up.")], "summary", tools=TOOLS)
        return [chat[0], say("user", f"So far: {summary['content']}")]
    quoted = "\n\n".join(each["content"] for each in chat[1:-3])
    summary = front.think([say("system", f"{instructions[0]}. Be brief."), say("user", quoted)], "summary")
    made_up = [say(part.role, part.content) for part in PROFILES[client].compaction.after[1:-1]]
    if client == "opencode":
        return [chat[0], made_up[0], summary, *chat[-3:]]
    read = "\n".join(f"f{seed}.txt" for seed in ("00", "01", "10"))
    summed_up = f"{summary['content']}\n\n<read-files>\n{read}\n</read-files>"
    return [chat[0], say("user", made_up[0]["content"].format(summary=summed_up)), *chat[-3:]]


@pytest.mark.parametrize("client", HEADERS)
@pytest.mark.parametrize(("thoughts", "answer"), [(3000, 25), (25, 3000)], ids=["in its thoughts", "in its answer"])
def test_after_esc_the_next_words_wait_for_no_earlier_tool_result(rig, client, thoughts, answer):
    """The part that is stopped is long, so that the server is still in it when the hang-up reaches the proxy."""

    def situation(front):
        chat = [*opening(), say("user", text(25, "task"))]
        for step in range(3):
            chat += [front.think(chat, step, calls=True, tools=TOOLS), result_for(step, 400 if step < 2 else 10)]
        begun = front.interrupt(chat, 60, tools=TOOLS, **scripting("long", thoughts, answer))
        front.pause()
        if begun["content"] and client in ("opencode", "claude"):
            chat.append(begun if client == "opencode" else say("assistant", begun["content"]))
        chat.insert(len(chat) - (client == "claude" and not begun["content"]), WORDS)
        front.talk(chat, tools=TOOLS)

    direct, proxied = waits(rig, client, situation)
    assert direct > 800 and proxied < NEW_TOKENS + 50


@pytest.mark.parametrize(("client", "unknown"), [("opencode", 0), ("pi", 0), ("codex", 120), ("claude", 40)])
def test_the_message_after_a_compaction_waits_only_for_what_could_not_be_known(rig, client, unknown):
    def situation(front):
        chat = opening(1500)
        for turn in range(2):
            front.task(chat, turn, result=600, pause=False)
        chat = ask_for_summary(front, client, chat)
        front.pause()
        front.talk([*chat, WORDS], tools=TOOLS)

    assert waits(rig, client, situation)[1] < NEW_TOKENS + unknown


def test_codexs_own_compaction_finds_its_history_and_then_its_system_prompt_in_files(rig):
    def situation(front):
        chat = opening(1000)
        for turn in range(4):
            front.task(chat, turn, result=500, pause=False)
            long_pause(front)
        chat += [WORDS, front.think([*chat, WORDS], "last", calls=True, tools=TOOLS), result_for("last", 200)]
        front.talk(ask_for_summary(front, "codex", chat), tools=TOOLS)
        assert front.waits[-2] < 400 if front.proxied else front.waits[-2] > 5000

    direct, proxied = waits(rig, "codex", situation, context=7168)
    assert direct > 1300 and proxied < 300


def test_a_person_who_switches_modes_finds_each_one_current(rig):
    reminder = PROFILES["opencode"].reminders[0]

    def situation(front):
        chat, switches = opening(), []
        for turn, tools in enumerate([TOOLS, PLAN_TOOLS, TOOLS, PLAN_TOOLS]):
            words = say("user", text(25, turn))
            parts = [words["content"], *[f"{reminder[0]} is on.{reminder[1]}"] * (tools is PLAN_TOOLS)]
            loop = [say("user", [{"type": "text", "text": part} for part in parts])]
            loop += [front.think(chat + loop, turn, calls=True, tools=tools), result_for(turn, 600)]
            switches.append(front.waits[-1])
            chat += [words, *loop[1:], front.think(chat + loop, f"end{turn}", tools=tools)]
            long_pause(front)
        assert max(switches[2:]) < NEW_TOKENS + 30 if front.proxied else min(switches[2:]) > 600
        assert not front.proxied or not front.events("stepping back")

    waits(rig, "opencode", situation)


def test_a_request_during_work_on_a_second_prompt_finds_its_conversation_whole(rig):
    def situation(front):
        chat = opening(3000)
        front.task(chat, 0, result=1500, pause=False)
        deadline = time.monotonic() + 30
        while front.proxied and front.metric("usher_ahead_tokens_total", result="saved") == 0:
            assert time.monotonic() < deadline
            time.sleep(0.02)
        front.talk([*chat, WORDS], tools=TOOLS)

    assert waits(rig, "codex", situation, context=8192)[1] < NEW_TOKENS
