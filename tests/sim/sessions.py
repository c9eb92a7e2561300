"""Seeded clients, shaped like recorded ones. What a client sends never depends on how long its answers took."""

import random
from dataclasses import dataclass, field, replace

from policies.prompts.profiles import Hints
from tests.sim.chat import TEMPLATES, Chat, Message, Template, text
from tests.sim.fronts import Ask


@dataclass(frozen=True)
class Habits:
    """Sizes are medians in tokens. The rates are chances for each user message."""

    template: Template = TEMPLATES["rewriting"]
    user_messages: int = 4
    tool_steps: int = 3
    system_tokens: int = 4000
    message_tokens: int = 100
    result_tokens: int = 300
    reply_tokens: int = 200
    pause_s: float = 170
    tool_s: float = 1
    edits: float = 0.0
    retries: float = 0.0
    stops: float = 0.0
    titles: float = 0.0
    sub_agents: float = 0.0
    has_headers: bool = True
    options: dict = field(default_factory=dict)  # for each `Ask`


class Person:
    """`prompts` holds the system prompts, so that people can share them."""

    def __init__(self, front, seed, habits, prompts=None):
        self.front, self.habits, self.random = front, habits, random.Random(seed)
        self.seed, self.prompts = seed, {} if prompts is None else prompts

    def work(self):
        habits, hints = self.habits, self._hints("main")
        history = Chat(habits.template, (self._system("main"),))
        for turn in range(habits.user_messages):
            chat = history.then(self._message("user", habits.message_tokens))
            if self._does(habits.stops):
                ask = yield self._ask(chat, hints, patience_s=self.random.uniform(0, habits.reply_tokens / 25))
                chat = chat.then(ask.stopped_reply, self._message("user", habits.message_tokens))
                yield habits.tool_s
            if self._does(habits.edits):
                yield self._ask(chat, hints)
                chat = replace(chat, messages=chat.messages[:-1]).then(self._message("user", habits.message_tokens))
            if self._does(habits.retries):
                yield self._ask(chat, hints)
            history = yield from self._tool_loop(chat, hints, "user message" if turn else "first turn")
            if self._does(habits.titles):
                title = Chat(habits.template, (self._system("title", 60), chat.messages[1]), has_tools=False)
                yield self._ask(
                    title, replace(hints, is_side=True, is_known_client=habits.has_headers), "title", reply_tokens=8
                )
            yield self._about(habits.pause_s)

    def _tool_loop(self, chat, hints, kind):
        habits, steps = self.habits, self.random.randint(0, 2 * self.habits.tool_steps)
        delegates = hints.parent is None and kind != "sub-agent" and self._does(habits.sub_agents)
        for step in range(steps + delegates):
            ask = yield self._ask(chat, hints, kind, calls_tool=True)
            if delegates and not step:
                seeds = [self.random.random() for _ in range(3)]
                yield [Person(self.front, seed, habits, self.prompts).assist(hints) for seed in seeds]
            yield self._about(habits.tool_s)
            chat = chat.then(ask.reply, self._message("tool", habits.result_tokens))
            kind = kind if kind == "sub-agent" else "tool result"
        ask = yield self._ask(chat, hints, kind)
        return chat.then(ask.reply)

    def assist(self, parent):
        chat = Chat(self.habits.template, (self._system("sub-agent"), self._message("user", 80)))
        yield from self._tool_loop(chat, replace(self._hints("sub-agent"), parent=parent.conversation), "sub-agent")

    def _ask(self, chat, hints, kind="user message", reply_tokens=None, calls_tool=False, **options):
        size = max(2, int(self._about(reply_tokens or self.habits.reply_tokens)))
        thoughts = size // 2 * chat.template.thinks
        reply = Message("assistant", text(size - thoughts), text(thoughts), calls_tool)
        new_tokens = len(chat.messages[-1].plain)
        return self.front.ask(Ask(chat, reply, kind, new_tokens, hints, **self.habits.options | options))

    def _system(self, name, size=None):
        return self.prompts.setdefault(name, Message("system", text(size or self.habits.system_tokens)))

    def _message(self, role, size):
        return Message(role, text(max(1, int(self._about(size)))))

    def _hints(self, name):
        return Hints(hash((self.seed, name))) if self.habits.has_headers else Hints()

    def _about(self, median):
        return median * min(8, self.random.lognormvariate(0, 0.8))

    def _does(self, chance):
        return self.random.random() < chance
