"""OpenAI's Responses."""

from policies.prompts.fingerprint import Json
from proxy.http.dialects.base import Dialect, Reply
from proxy.llama import sse
from proxy.upstream import system_messages

_KEPT_FIELDS = ("tool_choice", "parallel_tool_calls", "chat_template_kwargs", "reasoning_format", "reasoning_effort")


class Responses(Dialect):
    name = "responses"
    count_route = "/v1/responses/input_tokens"
    may_repeat_progress = False

    def chat_form(self, body: Json) -> Json:
        messages: list[Json] = []
        if "instructions" in body:
            messages.append({"role": "system", "content": body["instructions"] or ""})
        items = body["input"]
        for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
            _add_item(item, messages)
        chat = {name: body[name] for name in _KEPT_FIELDS if name in body} | {"messages": messages}
        functions = (tool for tool in body.get("tools") or () if tool.get("type") == "function")
        if tools := [{"type": "function", "function": _function(tool)} for tool in functions]:
            chat["tools"] = tools
        if effort := (body.get("reasoning") or {}).get("effort"):
            chat["reasoning_effort"] = effort
        return chat

    def with_one_system_message(self, body: Json) -> Json:
        return system_messages.merged_into(body, "instructions", "input", "input_text")

    def read_event(self, data: Json, reply: Reply) -> str:
        kind = data.get("type", "")
        if kind in ("response.completed", "response.incomplete"):
            self.read_body(data["response"], reply)
            reply.read_timings(data.get("timings"))
        elif kind == "response.output_text.delta":
            return reply.add(data["delta"])
        elif kind == "response.reasoning_text.delta":
            return reply.add(thoughts=data["delta"])
        return str(data.get("delta", "")) if kind.endswith(".delta") else ""

    def read_body(self, data: Json, reply: Reply) -> str:
        reply.is_finished = True
        if usage := data.get("usage"):
            reply.prompt_tokens, reply.reply_tokens = usage["input_tokens"], usage["output_tokens"]
            reply.reused_tokens = usage.get("input_tokens_details", {}).get("cached_tokens")
        text, reply.text, reply.thoughts = "", [], []
        for item in data.get("output") or ():
            said = "".join(part.get("text", "") for part in item.get("content") or ())
            text += reply.add(thoughts=said) if item.get("type") == "reasoning" else reply.add(said)
            if item.get("type") == "function_call":
                text += reply.add_call(item.get("call_id", ""), item.get("name"), item.get("arguments", ""))
        return text

    def keep_alive_event(self, reply: Reply) -> bytes:
        return sse.encode({"type": "ping"}, "ping")

    def progress_event(self, progress: Json, *, is_first: bool) -> bytes:
        """Returns a `response.in_progress` stream event that reports the prefill's progress to a Responses API client.

        The first such event comes after a `response.created`, since the SDKs insist that a stream begins with one. The
        server's own follows later, with the real id.
        """
        response = {"response": {"id": "", "object": "response", "status": "in_progress", "output": []}}
        created = sse.encode({"type": "response.created"} | response, "response.created") if is_first else b""
        name = "response.in_progress"
        return created + sse.encode({"type": name} | response | {"prompt_progress": progress}, name)

    def error_event(self, body: Json) -> bytes:
        """Returns the `response.failed` stream event that reports an error to a Responses API client.

        The event holds the error twice: Codex reads it in `response`, and OpenAI's SDKs raise on the one at the top.
        Vercel's SDK refuses the event without a `sequence_number`. The server numbers no events, so no number is
        repeated.
        """
        error = body["error"] | {"code": str(body["error"].get("code"))}
        failed = {"type": "response.failed", "response": {"object": "response", "status": "failed", "error": error}}
        return sse.encode(failed | {"sequence_number": 0, "error": error}, "response.failed")


def _function(tool: Json) -> Json:
    return {name: value for name, value in tool.items() if name != "type"} | {"strict": tool.get("strict", True)}


def _add_item(item: Json, messages: list[Json]) -> None:
    kind = item.get("type", "message")
    if kind == "function_call_output":
        messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": _parts(item["output"])})
        return
    if kind == "message" and item["role"] != "assistant":
        messages.append({"role": item["role"], "content": _parts(item["content"])})
        return
    # Thoughts, text and calls that follow each other are one assistant message.
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    message = messages[-1]
    if kind == "reasoning":
        message["reasoning_content"] = item["content"][0]["text"]
    elif kind == "function_call":
        function = {"name": item["name"], "arguments": item["arguments"]}
        message.setdefault("tool_calls", []).append({"id": item["call_id"], "type": "function", "function": function})
    else:
        parts = _parts(item["content"])
        message["content"] += [{"type": "text", "text": parts}] if isinstance(parts, str) else parts


def _parts(content: str | list[Json]) -> str | list[Json]:
    if isinstance(content, str):
        return content
    return [_part(part) for part in content]


def _part(part: Json) -> Json:
    if "image_url" in part:
        return {"type": "image_url", "image_url": {"url": part["image_url"]}}
    return {"type": "text", "text": part["text"]} if "text" in part else part
