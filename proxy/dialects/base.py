"""What the proxy needs to know about a wire format. The defaults are OpenAI's."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from policies.profiles import KeepAlive
from policies.prompts import Json, Prompt, chat_prompt
from policies.turns import Outcome
from proxy import sse
from proxy.errors import ProxyError
from proxy.llama import Llama

COMMENT = b":\n\n"


@dataclass(slots=True)
class Reply:
    """What has been read of the server's answer so far."""

    outcome: Outcome = field(default_factory=Outcome)
    tool_arguments: list[str] = field(default_factory=list)
    is_finished: bool = False
    was_cut_off: bool = False  # by a limit on its length, as far as the dialect tells
    error: str | None = None
    head: Json = field(default_factory=dict)  # the fields that name the reply in each of its events

    def read_timings(self, timings: Any) -> None:
        if not isinstance(timings, dict) or "prompt_n" not in timings:
            return
        outcome = self.outcome
        outcome.reused_tokens = max(0, timings.get("cache_n", 0))
        outcome.prompt_tokens = outcome.reused_tokens + timings["prompt_n"]
        outcome.reply_tokens = timings.get("predicted_n", 0)
        outcome.prefill_seconds = (timings.get("prompt_ms") or 0) / 1e3
        outcome.reply_seconds = (timings.get("predicted_ms") or 0) / 1e3
        outcome.accepted_drafts = timings.get("draft_n_accepted")

    def add_tool_arguments(self, text: str, *, starts_call: bool) -> None:
        self.outcome.called_tool = True
        if starts_call or not self.tool_arguments:
            self.tool_arguments.append("")
        self.tool_arguments[-1] += text


class Dialect(ABC):
    name: str
    can_be_pinned = True
    count_route: str | None = None  # where the server counts such a prompt's tokens
    usual_keep_alive: KeepAlive = "comment"
    may_repeat_progress = True  # its progress events carry nothing else, so a second attempt can send them again

    def prompt(self, body: Json) -> Prompt | None:
        """None if the body holds several prompts. A malformed body raises TypeError, KeyError or AttributeError."""
        return chat_prompt(self.chat_form(body))

    def chat_form(self, body: Json) -> Json:
        return body

    @abstractmethod
    def read_event(self, data: Json, reply: Reply) -> str:
        """Returns the generated text in it: content, thoughts or tool arguments."""

    @abstractmethod
    def read_body(self, data: Json, reply: Reply) -> str:
        """The same for a reply that is not streamed."""

    async def count(self, llama: Llama, path: str, body: Json) -> int:
        """The prompt's tokens, by the server. Raises Refused on a build that cannot count them."""
        return int((await llama.post(self.count_route or f"{path}/input_tokens", body))["input_tokens"])

    def keep_alive_event(self, reply: Reply) -> bytes:
        return COMMENT

    def progress_event(self, progress: Json, *, is_first: bool) -> bytes:
        """Empty where the server reports no progress either."""
        return b""

    def error_body(self, error: ProxyError) -> Json:
        return openai_error(error)

    def error_event(self, body: Json) -> bytes:
        return sse.encode(body)


def openai_error(error: ProxyError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if error.status == 429 else kind
    return {"error": {"message": f"llama-usher: {error}", "type": kind, "param": None, "code": error.code}}
