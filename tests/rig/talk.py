"""Conversations to send, and the answers that come back."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import orjson
import pytest

CHAT = "/v1/chat/completions"
WORDS = "red blue green river stone cloud apple window garden music paper light water horse table road".split()  # noqa: SIM905
# Batching alone moves a log-probability by about a third of this; changing one old message moves it by more.
TOLERANCE = {"dense": 0.1, "hybrid": 0.015, "swa": 0.015}


def words(count, seed):
    """`count` tokens of text."""
    return " ".join(random.Random(str(seed)).choices(WORDS, k=count))


def tool(name, description=""):
    parameters = {"type": "object", "properties": {"task": {"type": "string"}}, "required": ["task"]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def eventually(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.03)
    return value


def data_events(lines):
    return (orjson.loads(line[5:]) for line in lines if line.startswith(b"data:") and b"[DONE]" not in line)


@dataclass
class Answer:
    body: dict
    headers: dict
    text: str
    logprobs: dict
    timings: dict

    @property
    def slot(self):
        return self.headers["X-Usher-Slot"]

    @property
    def reason(self):
        return self.headers["X-Usher-Reason"]

    @property
    def conversation(self):
        return self.headers["X-Usher-Conversation"]

    @property
    def prompt_tokens(self):
        return self.timings["cache_n"] + self.timings["prompt_n"]


def ask(endpoint, body, headers=None):
    response = endpoint.post(CHAT, body, headers=headers)
    assert response.status_code == 200, response.text
    if body.get("stream"):
        events = list(data_events(response.content.splitlines()))
        assert response.content.endswith(b"data: [DONE]\n\n"), events[-1]
        text = "".join(choice["delta"].get("content") or "" for event in events for choice in event["choices"])
        return Answer(body, response.headers, text, {}, events[-1]["timings"])
    reply = response.json()
    choice = reply["choices"][0]
    first = choice["logprobs"]["content"][0]["top_logprobs"] if choice.get("logprobs") else []
    logprobs = {each["id"]: each["logprob"] for each in first}
    return Answer(body, response.headers, choice["message"]["content"], logprobs, reply["timings"])


def assert_same_as_cold(server, model, *answers, slack=1):
    """Overwrites the server's slots, so it comes last in a test."""
    for answer in answers:
        cold = ask(server, answer.body | {"cache_prompt": False})
        assert cold.timings["cache_n"] == 0
        assert answer.prompt_tokens == cold.prompt_tokens
        common = cold.logprobs.keys() & answer.logprobs.keys()
        assert len(common) >= 4
        expected = {token: cold.logprobs[token] for token in common}
        got = {token: answer.logprobs[token] for token in common}
        assert got == pytest.approx(expected, abs=slack * TOLERANCE[model]), (got, expected)


@dataclass
class Talk:
    """One conversation. Its replies are scripted, so that it is the same whoever answers."""

    system: str
    headers: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    messages: list = field(default_factory=list)

    def say(self, text):
        if self.messages:
            self.messages.append({"role": "assistant", "content": words(6, len(self.messages))})
        self.messages.append({"role": "user", "content": text})
        return self

    def use_tool(self, result, thoughts=None):
        call = {"id": f"call{len(self.messages)}", "type": "function", "function": {"name": "read", "arguments": "{}"}}
        extra = {"reasoning_content": thoughts} if thoughts else {}
        self.messages.append({"role": "assistant", "content": "", "tool_calls": [call], **extra})
        self.messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        return self

    def body(self, **options):
        messages = [{"role": "system", "content": self.system}, *map(dict, self.messages)]
        logprobs = {} if options.get("stream") else {"logprobs": True, "top_logprobs": 5}
        return {"messages": messages, "max_tokens": 3, "temperature": 0, **logprobs, **self.options, **options}

    def send(self, endpoint, **options):
        return ask(endpoint, self.body(**options), self.headers)

    def cost(self, proxy, server, **options):
        """The answer, and the tokens that the server prefilled meanwhile."""
        before = server.prefilled()
        answer = self.send(proxy, **options)
        return answer, server.prefilled() - before


def talk(name, system_tokens=300, session=None, **options):
    """A conversation with a system prompt of its own, and one user message."""
    headers = {"x-session-id": session} if session else {}
    return Talk(f"{name} {words(system_tokens, name)}", headers, options).say(words(20, (name, "task")))


class Stream:
    """A streamed reply that is read when the test says so."""

    def __init__(self, endpoint, conversation, **options):
        body = conversation.body(**{"stream": True, "max_tokens": 20000, "ignore_eos": True} | options)
        self.response = endpoint.post(CHAT, body, stream=True, headers=conversation.headers)
        assert self.response.status_code == 200, self.response.text
        self.events = data_events(self.response.iter_lines(chunk_size=None))
        self.text = ""
        self.last = None

    def read(self, tokens=None):
        for event in self.events:
            self.last = event
            piece = "".join(choice["delta"].get("content") or "" for choice in self.last.get("choices", ()))
            self.text += piece
            if piece and tokens is not None and (tokens := tokens - 1) == 0:
                break
        return self

    def close(self):
        self.response.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
