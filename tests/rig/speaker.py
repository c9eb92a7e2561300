"""A hook for `Tap` that has the real server generate scripted replies, in any dialect."""

import asyncio

import orjson
from aiohttp import web

from proxy.http.dialects.messages import Messages
from proxy.llama import sse
from tests.rig.talk import CHAT


class Speaker:
    """`fields` gives what to add to a request's body, as `Voice.saying` does."""

    def __init__(self, server, fields):
        self.server, self.fields = server, fields

    async def __call__(self, call):
        path = call.target.partition("?")[0]
        if path in (CHAT, "/v1/responses"):
            call.raw = orjson.dumps(call.body | self.fields(call.body))
        if path != "/v1/messages":
            return None
        # The server drops unknown fields on this route, so it gets the same prompt as a chat.
        body = Messages().chat_form(call.body) | self.fields(call.body) | {"max_tokens": 400}
        message = _as_message((await asyncio.to_thread(self.server.post, CHAT, body)).json())
        if not call.body.get("stream"):
            return web.json_response(message)
        events = b"".join(sse.encode(event, event["type"]) for event in _events(message))
        return web.Response(body=events, content_type="text/event-stream")


def _as_message(reply):
    said, timings = reply["choices"][0]["message"], reply["timings"]
    blocks = [{"type": "thinking", "thinking": said.get("reasoning_content", ""), "signature": ""}]
    blocks += [{"type": "text", "text": said["content"]}] * bool(said["content"])
    for call in said.get("tool_calls", ()):
        function = call["function"]
        blocks.append(
            {
                "type": "tool_use",
                "id": call["id"],
                "name": function["name"],
                "input": orjson.loads(function["arguments"]),
            }
        )
    usage = {
        "input_tokens": timings["prompt_n"],
        "cache_read_input_tokens": timings["cache_n"],
        "output_tokens": timings["predicted_n"],
    }
    stop_reason = "tool_use" if said.get("tool_calls") else "end_turn"
    head = {"id": reply["id"], "type": "message", "role": "assistant", "model": reply["model"]}
    return head | {"content": blocks, "stop_reason": stop_reason, "usage": usage}


def _events(message):
    yield {"type": "message_start", "message": message | {"content": [], "stop_reason": None}}
    for index, block in enumerate(message["content"]):
        kind = block["type"]
        if kind == "tool_use":
            start, delta = (
                {"input": {}},
                {"type": "input_json_delta", "partial_json": orjson.dumps(block["input"]).decode()},
            )
        else:
            start, delta = {kind: ""}, {"type": f"{kind}_delta", kind: block[kind]}
        yield {"type": "content_block_start", "index": index, "content_block": block | start}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    usage = {"output_tokens": message["usage"]["output_tokens"]}
    yield {"type": "message_delta", "delta": {"stop_reason": message["stop_reason"]}, "usage": usage}
    yield {"type": "message_stop"}
