"""OpenAI's chat completions."""

from policies.prompts import Json
from proxy import clock, sse
from proxy.dialects.base import Dialect, Reply


class Chat(Dialect):
    name = "chat"
    usual_keep_alive = "event"

    def read_event(self, data: Json, reply: Reply) -> str:
        return self._read(data, "delta", reply)

    def read_body(self, data: Json, reply: Reply) -> str:
        return self._read(data, "message", reply)

    def keep_alive_event(self) -> bytes:
        choice: Json = {"index": 0, "delta": {}, "finish_reason": None}
        head = {"id": "", "object": "chat.completion.chunk", "created": int(clock.now()), "model": ""}
        return sse.encode(head | {"choices": [choice]})

    def _read(self, data: Json, key: str, reply: Reply) -> str:
        reply.read_timings(data.get("timings"))
        text = ""
        for choice in data.get("choices") or ():
            reply.is_finished |= bool(choice.get("finish_reason"))
            message = choice.get(key) or {}
            text += (message.get("reasoning_content") or "") + (message.get("content") or "")
            for call in message.get("tool_calls") or ():
                arguments = call.get("function", {}).get("arguments") or ""
                reply.add_tool_arguments(arguments, starts_call="id" in call)
                text += arguments
        return text
