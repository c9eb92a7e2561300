"""A working day whose replies the server really generates, in any dialect."""

import asyncio
import time

from policies.prompts.tokens import common_prefix, pack
from proxy.commands.bench.client import open_session
from proxy.commands.bench.voice import TOOL, find_voice, scripted
from proxy.llama.client import Llama
from tests.rig.talk import CHAT, eventually, words
from tests.rig.templates import template_flags


def voice_of(server):
    """It leaves the server's slots empty."""

    async def find():
        async with open_session() as session:
            return await find_voice(Llama(session, server.url))

    voice = asyncio.run(find())
    for slot in server.get("/slots").json():
        server.post(f"/slots/{slot['id']}?action=erase")
    return voice


def speaking_server(rig, model="hybrid", template="Qwen3.5-4B", *flags):
    server = rig.server(f"{model}-tags", *rig.recommended, *template_flags(template), *flags)
    return server, voice_of(server)


def pause(proxy):
    """Until the proxy has nothing more to do."""

    def is_quiet():
        before = proxy.status()["chores"]
        time.sleep(0.6)
        return before == proxy.status()["chores"] and all(chore["result"] for chore in before)

    eventually(is_quiet)


class Refused(Exception):
    pass


class Day:
    """`echo` is what the client does to a reply before it sends it back."""

    def __init__(self, front, server, voice, echo=lambda reply: reply, name="day"):
        self.front, self.server, self.voice, self.echo = front, server, voice, echo
        self.messages = [{"role": "system", "content": words(200, name)}]
        self.waited = []  # for each request: the role of its last message, the tokens waited for, and the new ones

    def turn(self, tool_steps=2, then=pause, *, says=True, ends=True):
        self.messages += [{"role": "user", "content": words(30, len(self.messages))}] * says
        for step in range(tool_steps + ends):
            reply = self.ask(calls_tool=step < tool_steps)
            self.messages.append(self.echo(reply))
            for call in reply.get("tool_calls", ()):
                self.messages.append(
                    {"role": "tool", "tool_call_id": call["id"], "content": words(250, len(self.messages))}
                )
            then(self.front)
        return self

    def ask(self, *, calls_tool=False):
        seed = len(self.messages)
        script = scripted(words(30, ("thoughts", seed)), words(10, seed), "a file" if calls_tool else None)
        reply = self.front.post(CHAT, self.body() | self.voice.saying(script)).json()
        if "error" in reply:
            raise Refused(reply)
        assert bool(reply["choices"][0]["message"].get("tool_calls")) is calls_tool, reply
        self.waited.append((self.messages[-1]["role"], reply["timings"]["prompt_n"], self.new_tokens()))
        return reply["choices"][0]["message"]

    def body(self, **options):
        return {"messages": list(self.messages), "tools": [TOOL], "max_tokens": 200, "temperature": 0} | options

    def new_tokens(self):
        """The last message's own, and what the template puts after it."""
        other = [*self.messages[:-1], self.messages[-1] | {"content": "?"}]
        texts = (
            self.server.post("/apply-template", self.body(messages=m)).json()["prompt"] for m in (self.messages, other)
        )
        prompt, variant = (pack(self.server.post("/tokenize", {"content": text}).json()["tokens"]) for text in texts)
        return len(prompt) - common_prefix(prompt, variant)

    def assert_waited_only_for_new_words(self, since=1):
        later = self.waited[since:]
        assert all(waited <= new + 16 for role, waited, new in later if role == "user"), later
        assert sum(waited for _, waited, _ in later) <= 1.05 * sum(new for _, _, new in later), later
