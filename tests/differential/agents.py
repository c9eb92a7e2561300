"""A seeded client that echoes the model's own replies, and edits, retries, branches and hangs up."""

import contextlib
import copy
import random
import time
from dataclasses import dataclass

import requests

from tests.rig.talk import CHAT, data_events, words

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
REPLY_TOKENS = 6
_MAX_WORDS = 750


@dataclass
class Answer:
    path: str
    messages: list
    text: str
    logprobs: dict  # of the first token, where the dialect gives them
    history: str


def body_for(path, messages, **options):
    system, turns = messages[0]["content"], messages[1:]
    options = {"temperature": 0, "max_tokens": REPLY_TOKENS} | options
    if path == CHAT:
        return {"messages": messages, "logprobs": True, "top_logprobs": 5} | options
    if path == MESSAGES:
        return {"system": system, "messages": turns} | options
    parts = {"user": "input_text", "assistant": "output_text"}
    items = [
        {"type": "message", "role": m["role"], "content": [{"type": parts[m["role"]], "text": m["content"]}]}
        for m in turns
    ]
    return {"instructions": system, "input": items, "max_output_tokens": options.pop("max_tokens")} | options


def read(path, response, is_stream):
    """The text, and the first token's likeliest alternatives. None for an error."""
    if response.status_code != 200:
        return None
    events = list(data_events(response.content.splitlines())) if is_stream else [response.json()]
    if any(event.get("error") for event in events):
        return None
    if path == CHAT:
        choices = [choice for event in events for choice in event["choices"]]
        first = next(choice["logprobs"]["content"][0] for choice in choices if choice.get("logprobs"))
        text = "".join((choice.get("delta") or choice.get("message") or {}).get("content") or "" for choice in choices)
        return text, {each["id"]: each["logprob"] for each in first["top_logprobs"]}
    if path == RESPONSES:
        return events[-1].get("response", events[-1])["output"][0]["content"][0]["text"], {}
    if is_stream:
        return "".join(event.get("delta", {}).get("text", "") for event in events), {}
    return events[0]["content"][0]["text"], {}


class Agent:
    def __init__(self, seed, number, path):
        self.random, self.path = random.Random(f"{seed} {number}"), path
        self.system = words(280, (seed, number // 2))  # longer than the window of the rig's model, and shared by two
        self.headers = {"x-session-id": f"agent {number}"} if self.random.random() < 0.5 else {}
        self.messages, self.branch, self.moves = [], None, []
        self.answers, self.errors = [], 0

    def act(self, proxy):
        move = self.random.choice(["next"] * 5 + ["edit", "edit", "retry", "branch", "cancel"])
        if not self.messages or sum(len(each["content"].split()) for each in self.messages) > _MAX_WORDS:
            move = "start"
        self.moves.append(move)
        if move == "start":
            self.messages = [{"role": "system", "content": self.system}, self._user()]
        elif move == "edit":
            self.branch = copy.deepcopy(self.messages)
            edited = self.random.choice([each for each in self.messages if each["role"] != "assistant"])
            kept = edited["content"].split()
            edited["content"] = " ".join([*kept[: len(kept) - self.random.randint(1, min(len(kept), 150))], "changed"])
        elif move == "branch" and self.branch:
            self.messages, self.branch = self.branch, self.messages
        if self.messages[-1]["role"] == "assistant":
            self.messages.append(self._user()) if move in ("next", "branch", "cancel") else self.messages.pop()
        self._hang_up(proxy) if move == "cancel" else self._ask(proxy)

    def _user(self):
        return {"role": "user", "content": words(self.random.choice([5, 20, 120]), self.random.random())}

    def _ask(self, proxy):
        """After Responses or Messages, which give no log-probabilities, the same prompt is also sent as a chat."""
        for path in dict.fromkeys([self.path, CHAT] if self.random.random() < 0.5 else [self.path]):
            is_stream, got = self.random.random() < 0.5, None
            with contextlib.suppress(requests.ConnectionError, requests.exceptions.ChunkedEncodingError):
                response = proxy.post(path, body_for(path, self.messages, stream=is_stream), headers=self.headers)
                got = read(path, response, is_stream)
            if got is None:
                self.errors += 1
                return
            self.answers.append(Answer(path, copy.deepcopy(self.messages), *got, self._describe(response)))
        # With its leading space the reply is rendered as it was generated, so the slot's copy of it is reused.
        self.messages.append({"role": "assistant", "content": self.random.choice(["", " "]) + got[0].strip()})

    def _describe(self, response):
        moment, number = time.strftime("%H:%M:%S", time.gmtime()), response.headers["X-Usher-Conversation"]
        return f"at {moment} in conversation {number}, after: {' '.join(self.moves[-6:])}"

    def _hang_up(self, proxy):
        body = body_for(self.path, self.messages, stream=self.random.random() < 0.7, max_tokens=60)
        delay_s, chunks = self.random.uniform(0.01, 0.4), self.random.randint(0, 6)
        with (
            contextlib.suppress(requests.RequestException),
            proxy.post(self.path, body, headers=self.headers, stream=True, timeout=delay_s) as response,
        ):
            for _ in zip(range(chunks), response.iter_content(None), strict=False):
                pass
