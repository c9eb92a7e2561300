"""OpenAI's chat completions."""

from collections.abc import Mapping

from policies.prompts.fingerprint import Json
from policies.prompts.profiles import KeepAlive
from proxy.http.dialects.base import Dialect, Reply
from proxy.llama import sse


class Chat(Dialect):
    name = "chat"

    def keep_alive_for(self, headers: Mapping[str, str]) -> KeepAlive:
        """Returns how to keep an idle stream alive: with SSE comments for OpenAI's and Vercel's SDKs, else with events.

        Those SDKs skip comments. LangChain, and Vercel's older releases, would keep an event's empty id.
        """
        return "comment" if "X-Stainless-Lang" in headers or "ai-sdk/" in headers.get("User-Agent", "") else "event"

    def read_event(self, data: Json, reply: Reply) -> str:
        if not reply.head:
            reply.head = {name: data[name] for name in ("id", "object", "created", "model") if name in data}
        return self._read(data, "delta", reply)

    def read_body(self, data: Json, reply: Reply) -> str:
        return self._read(data, "message", reply)

    def keep_alive_event(self, reply: Reply) -> bytes:
        """Returns a Chat Completions chunk without content, which keeps an idle stream alive.

        The chunk has the assistant's role only if the server has not sent the reply's id yet. A first delta must have
        the role, or LangChain drops the tool calls that follow it. A delta with the reply's id must not, since OpenAI's
        Python SDK would append that role to the server's.
        """
        return sse.encode(_chunk({} if reply.head else {"role": "assistant"}) | reply.head)

    def progress_event(self, progress: Json, *, is_first: bool) -> bytes:
        return sse.encode(_chunk({"role": "assistant", "content": None}) | {"prompt_progress": progress})

    def _read(self, data: Json, key: str, reply: Reply) -> str:
        reply.read_timings(data.get("timings"))
        text = ""
        for choice in data.get("choices") or ():
            reply.is_finished |= bool(choice.get("finish_reason"))
            reply.was_cut_off |= choice.get("finish_reason") == "length"
            message = choice.get(key) or {}
            text += reply.add(message.get("content"), message.get("reasoning_content"))
            for call in message.get("tool_calls") or ():
                function = call.get("function", {})
                text += reply.add_call(call.get("id"), function.get("name"), function.get("arguments") or "")
        return text


def _chunk(delta: Json) -> Json:
    """Builds a Chat Completions stream chunk around `delta`, with an empty id, object, time and model.

    SDKs take no id or model from a chunk in which all four are empty, since Azure sends such chunks.
    """
    head = {"id": "", "object": "", "created": 0, "model": ""}
    return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
