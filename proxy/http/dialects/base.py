"""What the proxy needs to know about a wire format. The defaults are OpenAI's."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from policies.calls import Answered
from policies.prompts.echo import Echo
from policies.prompts.fingerprint import Fingerprint, Json, chat_fingerprint
from policies.prompts.profiles import KeepAlive
from proxy.errors import ProxyError
from proxy.llama import sse
from proxy.llama.client import Llama
from proxy.upstream import system_messages

COMMENT = b":\n\n"


@dataclass(frozen=True, slots=True)
class Prompt:
    fingerprint: Fingerprint
    chat: Json | None = None  # the chat form or a raw `prompt`; None if it cannot be rendered into tokens


@dataclass(slots=True)
class Reply:
    """What has been read of the server's answer so far."""

    prompt_tokens: int | None = None
    reused_tokens: int | None = None
    reply_tokens: int = 0
    accepted_tokens: int | None = None
    prefill_seconds: float | None = None
    reply_seconds: float | None = None
    text: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)  # each with its id, name and arguments
    is_finished: bool = False
    was_cut_off: bool = False  # by a limit on its length, as far as the dialect tells
    error: str | None = None
    head: Json = field(default_factory=dict)  # the fields that name the reply in each of its events

    def read_timings(self, timings: Any) -> None:
        if not isinstance(timings, dict) or "prompt_n" not in timings:
            return
        self.reused_tokens = max(0, timings.get("cache_n", 0))
        self.prompt_tokens = self.reused_tokens + timings["prompt_n"]
        self.reply_tokens = timings.get("predicted_n", 0)
        self.accepted_tokens = timings.get("draft_n_accepted", 0)
        self.prefill_seconds = (timings.get("prompt_ms") or 0) / 1e3
        self.reply_seconds = (timings.get("predicted_ms") or 0) / 1e3

    def add(self, text: str | None = None, thoughts: str | None = None) -> str:
        self.text += filter(None, [text])
        self.thoughts += filter(None, [thoughts])
        return (thoughts or "") + (text or "")

    def add_call(self, id: str | None, name: str | None, arguments: str) -> str:
        """Adds a piece of a tool call to the reply that is being read, and returns the piece's `arguments` text.

        A piece with an id starts a new tool call, and a piece without one continues the last.
        """
        if id is not None or not self.calls:
            self.calls.append({"id": id or "", "name": "", "arguments": ""})
        self.calls[-1]["name"] += name or ""
        self.calls[-1]["arguments"] += arguments
        return arguments

    def as_message(self) -> Json:
        """Returns the reply as an assistant message of Chat Completions."""
        calls = [
            {"id": call["id"], "type": "function", "function": {"name": call["name"], "arguments": call["arguments"]}}
            for call in self.calls
        ]
        extras = {"reasoning_content": "".join(self.thoughts), "tool_calls": calls}
        return {"role": "assistant", "content": "".join(self.text)} | {k: v for k, v in extras.items() if v}

    def answered(self, *, reached_client: bool) -> Answered:
        values = (value for call in self.calls for value in sse.json_object(call["arguments"].encode()).values())
        message = self.as_message()
        return Answered(
            prompt_tokens=self.prompt_tokens,
            reused_tokens=self.reused_tokens,
            reply_tokens=self.reply_tokens,
            accepted_tokens=self.accepted_tokens,
            prefill_seconds=self.prefill_seconds,
            reply_seconds=self.reply_seconds,
            tool_arguments=tuple(v for v in values if isinstance(v, str)) if self.calls else None,
            reached_client=reached_client,
            message=message if self.is_finished and self.error is None else None,
            begun=message,
        )


class Dialect(ABC):
    name: str
    can_be_pinned = True
    count_route: str | None = None  # where the server counts such a prompt's tokens
    usual_keep_alive: KeepAlive = "comment"
    usual_echo = Echo()
    may_repeat_progress = True  # its progress events carry nothing else, so a retry can send them again

    def prompt(self, body: Json) -> Prompt | None:
        """Extracts the prompt from a request body, or returns None if the body holds several prompts.

        The result holds hashes by which the prompt's conversation is recognised and, where possible, the prompt in a
        form that the server can turn into tokens. A malformed body raises TypeError, KeyError or AttributeError.
        """
        return Prompt(chat_fingerprint(chat := self.chat_form(body)), chat)

    def chat_form(self, body: Json) -> Json:
        return body

    def with_one_system_message(self, body: Json) -> Json:
        """Returns the request with its second and later system messages merged into other messages."""
        return body | {"messages": system_messages.merged(body["messages"])}

    @abstractmethod
    def read_event(self, data: Json, reply: Reply) -> str:
        """Reads a stream's event into `reply`, and returns its generated text: content, thoughts or tool arguments."""

    @abstractmethod
    def read_body(self, data: Json, reply: Reply) -> str:
        """Reads a reply that is not streamed into `reply`, and returns its generated text."""

    async def count(self, llama: Llama, path: str, body: Json) -> int:
        """Has the server count the prompt's tokens. Raises Refused on a build that cannot count them."""
        return await llama.count_tokens(self.count_route or f"{path}/input_tokens", body)

    def keep_alive_for(self, headers: Mapping[str, str]) -> KeepAlive:
        """Returns how to keep a client's idle stream alive: with SSE comments, or with empty events.

        This is the default, for a client whose own settings (its profile) do not choose.
        """
        return self.usual_keep_alive

    def keep_alive_event(self, reply: Reply) -> bytes:
        return COMMENT

    def progress_event(self, progress: Json, *, is_first: bool) -> bytes:
        """Returns a stream event that reports the prefill's progress, or b"" if this API format has no such event."""
        return b""

    def error_body(self, error: ProxyError) -> Json:
        return openai_error(error)

    def error_event(self, body: Json) -> bytes:
        return sse.encode(body)


def openai_error(error: ProxyError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if error.status == 429 else kind
    return {"error": {"message": f"llama-usher: {error}", "type": kind, "param": None, "code": error.code}}
