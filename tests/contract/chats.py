"""The simulator's clients before a real server: each of its texts becomes as many real tokens."""

import itertools
import time

from tests.rig.talk import CHAT, WORDS, words


class RealFront:
    """One request at a time. The model picks its replies from whole words, so that they render as generated."""

    def __init__(self, endpoint, server):
        self._endpoint, self._replies = endpoint, {}
        ids = server.post("/tokenize", {"content": "".join(f" {word}" for word in WORDS)}).json()["tokens"]
        self._bias = [[id, 100] for id in ids]

    def ask(self, ask):
        messages = [{"role": each.role, "content": self._text(each)} for each in ask.chat.messages]
        body = {"messages": messages, "max_tokens": len(ask.reply.tokens) + 1, "logit_bias": self._bias}
        body |= {"seed": len(self._replies), "temperature": 20, "top_k": len(WORDS), "top_p": 1, "min_p": 0}
        session = None if ask.hints.is_side else ask.hints.conversation
        headers = {"x-session-id": str(session)} if session else {}
        reply = self._endpoint.post(CHAT, body, headers=headers).json()
        print(reply["timings"]["cache_n"], "of", reply["usage"]["prompt_tokens"], "reused")
        text = reply["choices"][0]["message"]["content"]
        self._replies[ask.reply.tokens[0]] = "".join(f" {word}" for word in text.split()[:-1])
        return lambda resume: resume(ask)

    def _text(self, message):
        runs = ((id, len(list(run))) for id, run in itertools.groupby(message.tokens))
        return "".join(self._replies.get(id) or f" {words(size, id)}" for id, size in runs)


def in_turn(process):
    """Makes a client's sub-agents run one after the other."""
    value = None
    while (wanted := _resume(process, value)) is not None:
        if isinstance(wanted, list):
            for each in wanted:
                yield from in_turn(each)
        value = None if isinstance(wanted, list) else (yield wanted)


def run(process):
    value = None
    while (wanted := _resume(process, value)) is not None:
        value = wanted(lambda result: result) if callable(wanted) else time.sleep(wanted)


def _resume(process, value):
    try:
        return process.send(value)
    except StopIteration:
        return None
