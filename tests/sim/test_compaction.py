"""Agents that compact, at real size."""

from dataclasses import replace

import pytest

from policies.prompts.profiles import Hints
from tests.search.prompts import Prompt
from tests.sim import arms
from tests.sim.agents import ClaudeCode, Codex, OpenCode
from tests.sim.chat import TEMPLATES, Message, text
from tests.sim.fronts import Ask
from tests.sim.setups import MACHINES, Setup

CONTEXT = 65536
HYBRID, MTP = MACHINES["strix-qwen"], MACHINES["rtx3090"]
DENSE = replace(HYBRID, memory="dense", fixed_bytes=0)


class Person:
    def __init__(self, front, agent, conversation=1):
        self.front, self.agent, self.hints = front, agent, Hints(conversation)
        self.chat = Prompt(TEMPLATES["rewriting"], (Message("system", text(4000)),), True, Message("tools", text(4000)))

    def ask(self, chat, pause_s, **marks):
        ask = Ask(chat, Message("assistant", text(200), text(100)), hints=self.agent.hints(self.hints, **marks))
        self.front.clock.finish(arms.sleeping(pause_s))
        self.front.clock.finish(arms.asking(self.front, ask))
        assert ask.error is None and not ask.task.is_wrong
        return ask

    def say(self, tokens=20, pause_s=900):
        ask = self.ask(self.chat.then(Message("user", text(tokens))), pause_s)
        self.chat = ask.chat.then(ask.reply)
        return ask

    def fill(self):
        while len(self.chat.tokens) < self.agent.threshold(CONTEXT) - 4000:
            self.say(3000)

    def compact(self, *, discards=False):
        ask = self.ask(self.agent.summary_request(self.chat), 900, is_summary=True)
        self.chat = self.chat if discards else self.agent.after_summary(self.chat, ask.reply)
        return ask


def setup(machine, slots, **options):
    return Setup(machine, slots=slots, context=slots * CONTEXT, **options)


@pytest.mark.parametrize(
    ("machine", "slots"), [(HYBRID, 1), (HYBRID, 2), (DENSE, 1), (MTP, 2)], ids=["one", "two", "dense", "mtp"]
)
def test_each_of_codexs_requests_for_a_summary_waits_for_under_a_quarter_of_its_tokens(machine, slots):
    person = Person(arms.usher(setup(machine, slots)), Codex())
    for _ in range(2):
        person.fill()
        summary = person.compact()
        assert summary.waited_tokens < len(summary.chat.tokens) / 4
        assert person.say(pause_s=0).waited_tokens <= len(person.chat.tokens) - 8000


def test_a_long_request_for_a_title_is_no_second_client_that_would_stop_the_work_on_a_summary():
    person = Person(front := arms.usher(setup(HYBRID, 1)), Codex())
    chats = person.chat.then(Message("user", text(40000))), Prompt(person.chat.template, (Message("user", text(6000)),))
    hints = person.agent.hints(person.hints), Hints(2, is_side=True, is_known_client=True)
    turn, title = (Ask(chat, Message("assistant", text(20)), hints=own) for chat, own in zip(chats, hints, strict=True))
    front.clock.finish(arms.asking(front, turn), arms.asking(front, title))
    person.chat = turn.chat.then(turn.reply)
    person.say(pause_s=10)
    summary = person.ask(person.agent.summary_request(person.chat), 600, is_summary=True)
    assert summary.waited_tokens < len(summary.chat.tokens) / 4


def test_opencodes_second_request_for_a_summary_is_prepared_and_so_is_the_message_after_it():
    person = Person(arms.usher(setup(HYBRID, 1)), OpenCode())
    shares = []
    for _ in range(2):
        person.fill()
        summary = person.compact()
        shares.append(summary.waited_tokens / len(summary.chat.tokens))
        assert person.say().waited_tokens < 50
    assert shares[0] == 1 and shares[1] < 0.5


@pytest.mark.parametrize("agent", [Codex, OpenCode, ClaudeCode])
@pytest.mark.parametrize(("machine", "ram_mib"), [(HYBRID, 0), (MTP, 8192)], ids=["no-ram", "mtp"])
def test_a_history_that_goes_on_after_a_discarded_summary_is_still_there(agent, machine, ram_mib):
    waits = []
    for arm in (arms.direct, arms.usher):
        person = Person(arm(setup(machine, 2, ram_mib=ram_mib)), agent())
        person.fill()
        person.compact(discards=True)
        waits.append(person.say().waited_tokens)
    assert waits[1] <= waits[0] + 48


def test_a_summary_with_no_session_header_is_not_taken_for_that_of_the_chat_which_spoke_last():
    front = arms.usher(setup(HYBRID, 1))
    earlier, later = (Person(front, OpenCode(), None) for _ in range(2))
    for person in (earlier, later):
        person.say(3000)
    earlier.compact()
    assert earlier.say().waited_tokens < 50
