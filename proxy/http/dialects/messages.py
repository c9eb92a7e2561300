"""Anthropic's Messages."""

import re
from typing import Any

import msgspec

from policies.prompts.echo import Echo
from policies.prompts.fingerprint import Json
from proxy.errors import ProxyError
from proxy.http.dialects.base import Dialect, Reply
from proxy.llama import sse
from proxy.upstream import system_messages

# llama-server blanks these five characters of the system prompt, which differ in every request of Claude Code's.
_BILLING_STAMP = re.compile(r"\A(x-anthropic-billing-header:.*?cch=).{5};", re.DOTALL)
_ERROR_TYPES = {403: "permission_error", 413: "request_too_large", 429: "rate_limit_error", 503: "overloaded_error"}


class Messages(Dialect):
    name = "messages"
    can_be_pinned = False
    count_route = "/v1/messages/count_tokens"
    usual_keep_alive = "event"
    usual_echo = Echo(spelling="compact")  # arguments come back as an object

    def chat_form(self, body: Json) -> Json:
        messages: list[Json] = []
        if (system := body.get("system")) is not None:
            texts = (_BILLING_STAMP.sub(r"\1fffff;", text) for text in _texts(system))
            messages.append({"role": "system", "content": "".join(texts)})
        for message in body["messages"]:
            messages += _chat_messages(message["role"], message["content"])
        chat: Json = {"messages": messages}
        if tools := body.get("tools"):
            chat["tools"] = [{"type": "function", "function": _function(tool)} for tool in tools]
        if (body.get("tool_choice") or {}).get("type") in ("any", "tool"):
            chat["tool_choice"] = "required"
        if "chat_template_kwargs" in body:
            chat["chat_template_kwargs"] = body["chat_template_kwargs"]
        return chat

    def with_one_system_message(self, body: Json) -> Json:
        return system_messages.merged_into(body, "system", "messages")

    def read_event(self, data: Json, reply: Reply) -> str:
        kind = data.get("type")
        if kind == "content_block_delta":
            delta = data["delta"]
            if "partial_json" in delta:
                return reply.add_call(None, None, delta["partial_json"])
            return reply.add(delta.get("text"), delta.get("thinking"))
        if kind == "content_block_start" and (block := data["content_block"])["type"] == "tool_use":
            reply.add_call(block.get("id", ""), block.get("name"), "")
        elif kind in ("message_start", "message_delta"):
            _read_usage(data.get("message", data).get("usage", {}), reply)
            reply.is_finished |= kind == "message_delta"
            reply.was_cut_off |= data.get("delta", {}).get("stop_reason") == "max_tokens"
        return ""

    def read_body(self, data: Json, reply: Reply) -> str:
        reply.is_finished, reply.was_cut_off = True, data.get("stop_reason") == "max_tokens"
        _read_usage(data.get("usage", {}), reply)
        text = ""
        for block in data.get("content") or ():
            text += reply.add(block.get("text"), block.get("thinking"))
            if block.get("type") == "tool_use":
                reply.add_call(block.get("id", ""), block.get("name"), msgspec.json.encode(block["input"]).decode())
        return text

    def keep_alive_event(self, reply: Reply) -> bytes:
        return sse.encode({"type": "ping"}, "ping")

    def error_body(self, error: ProxyError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": f"llama-usher: {error}", "code": error.code}}

    def error_event(self, body: Json) -> bytes:
        return sse.encode({"type": "error"} | body, "error")


def _read_usage(usage: Json, reply: Reply) -> None:
    if "input_tokens" in usage:
        reply.reused_tokens = reused = usage.get("cache_read_input_tokens", 0)
        reply.prompt_tokens = reused + usage["input_tokens"]
    reply.reply_tokens = usage.get("output_tokens", 0)


def _texts(content: str | list[Json]) -> list[str]:
    return [content] if isinstance(content, str) else [block["text"] for block in content if block["type"] == "text"]


def _picture(block: Json) -> Json:
    source = block["source"]
    url = f"data:{source.get('media_type', 'image/jpeg')};base64,{source['data']}" if "data" in source else str(source)
    return {"type": "image_url", "image_url": {"url": url}}


def _parts(blocks: Any) -> list[Json]:
    known = (block for block in blocks if block["type"] in ("text", "image"))
    return [_picture(block) if block["type"] == "image" else {"type": "text", "text": block["text"]} for block in known]


def _function(tool: Json) -> Json:
    parameters = tool.get("input_schema", {})
    return {"name": tool.get("name", ""), "description": tool.get("description", ""), "parameters": parameters}


def _chat_messages(role: str, content: str | list[Json]) -> list[Json]:
    """Converts one Anthropic message into chat messages.

    The message itself comes first, if it holds more than tool results. Each tool result follows as a `tool` message.
    """
    if isinstance(content, str):
        return [{"role": role, "content": content}]
    parts: list[Json] = []
    calls: list[Json] = []
    results: list[Json] = []
    thoughts = ""
    for block in content:
        match block["type"]:
            case "text":
                parts.append({"type": "text", "text": block["text"]})
            case "image":
                parts.append(_picture(block))
            case "thinking":
                thoughts += block["thinking"]
            case "tool_use":
                function = {"name": block["name"], "arguments": msgspec.json.encode(block.get("input", {})).decode()}
                calls.append({"id": block.get("id", ""), "type": "function", "function": function})
            case "tool_result":
                result = block.get("content") or ""
                has_image = isinstance(result, list) and any(part["type"] == "image" for part in result)
                text = _parts(result) if has_image else "".join(_texts(result))
                results.append({"role": "tool", "tool_call_id": block.get("tool_use_id", ""), "content": text})
    if not (parts or calls or thoughts):
        return results
    extras = {"tool_calls": calls, "reasoning_content": thoughts}
    return [{"role": role, "content": parts or ""} | {name: value for name, value in extras.items() if value}, *results]
