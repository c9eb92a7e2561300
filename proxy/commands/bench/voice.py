"""Makes a server really generate a scripted reply, with thoughts and a tool call, whatever its model.

A reasoning budget of 0 forces the tokens of `reasoning_budget_message`. The words for that come from the template.
"""

import contextlib
import re
from dataclasses import dataclass

import orjson

from policies.prompts.tokens import common_prefix
from proxy.llama.client import Json, Llama, Refused

_THOUGHTS, _TEXT, _INPUT, _RESULT = "Thinking it over", "Saying something", "reading a file", "All done"
_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "A path."}},
    "required": ["input"],
}
TOOL: Json = {
    "type": "function",
    "function": {"name": "read", "description": "Reads a file.", "parameters": _PARAMETERS},
}
_CHAT: Json = {"messages": [{"role": "user", "content": "Go."}], "tools": [TOOL]}


def scripted(thoughts: str, text: str, tool_input: str | None = None, call_id: str = "call00000") -> Json:
    """Builds an assistant message with thoughts, a text and, given `tool_input`, a call of the `read` tool."""
    function = {"name": "read", "arguments": orjson.dumps({"input": tool_input}).decode()}
    calls = {"tool_calls": [{"id": call_id, "type": "function", "function": function}]} if tool_input else {}
    return {"role": "assistant", "content": text, "reasoning_content": thoughts} | calls


@dataclass(frozen=True)
class Voice:
    """The fields that make the server say each kind of reply, with stand-ins for its words."""

    call: Json
    answer: Json

    def saying(self, reply: Json) -> Json:
        """Returns the fields to add to a chat request that force the server to generate the given assistant message."""
        calls = reply.get("tool_calls")
        fields = self.call if calls else self.answer
        message = (
            fields["reasoning_budget_message"]
            .replace(_THOUGHTS, reply["reasoning_content"])
            .replace(_TEXT, reply["content"])
        )
        if calls:
            message = message.replace(_INPUT, orjson.loads(calls[0]["function"]["arguments"])["input"])
        return fields | {"reasoning_budget_message": message}


async def find_voice(server: Llama) -> Voice | None:
    """Finds by trial the request fields that force this server to generate a given answer, and a given tool call.

    Returns both sets of fields, or None if this build or this chat template cannot be made to call a tool.
    """
    with contextlib.suppress(Refused):
        prompt, end = await server.render(_CHAT), (await server.get("/props"))["eos_token"]
        result = {"role": "tool", "tool_call_id": "call00000", "content": _RESULT}
        call = (await _words(server, prompt, scripted(_THOUGHTS, _TEXT, _INPUT), result)).partition(_RESULT)[0]
        answer = (await _words(server, prompt, scripted(_THOUGHTS, _TEXT))).partition(_TEXT)[0] + _TEXT + end
        # Which token ends a call is not known, so each tag after its argument is tried, the last first.
        cuts = [found.end() for found in re.finditer(r"[>\]}`]+?", call) if found.start() > call.find(_INPUT) >= 0]
        for answering in await _ways_to_start(server, prompt, answer, end) if cuts else ():
            if (await _say(server, answering)).get("content", "").strip() != _TEXT:
                continue
            for cut in reversed(cuts):
                for calling in await _ways_to_start(server, prompt, call[:cut] + end, end, like=answering):
                    said = await _say(server, calling)
                    if _INPUT in str(said.get("tool_calls")) and (said.get("content") or "").strip() in ("", _TEXT):
                        return Voice(calling, answering)
    return None


async def _words(server: Llama, prompt: str, *more: Json) -> str:
    text = await server.render(_CHAT | {"messages": [*_CHAT["messages"], *more]})
    return text[common_prefix(prompt, text) :]


async def _ways_to_start(server: Llama, prompt: str, words: str, end: str, like: Json | None = None) -> list[Json]:
    """Returns alternative sets of request fields, each of which may force the server to reply with `words`.

    With `like`, only the sets with the same keys as `like` are returned. The server begins to force text after the tag
    that opens the model's thoughts. If the chat template has no thoughts, the request may name such a tag.
    """
    first = (await server.tokenize(words, add_special=False))[0]
    opening, last = await server.detokenize([first]), await server.detokenize((await server.tokenize(prompt))[-1:])
    bias = {"logit_bias": [[first, 100]]}
    ways: list[Json] = [
        {"reasoning_budget_message": words[len(opening) :], "reasoning_budget_start_tag": opening} | bias,
        {"reasoning_budget_message": f"\n{words}"},  # one token is lost where the prompt opens the thoughts
        {"reasoning_budget_message": words, "reasoning_budget_start_tag": last},
    ]
    common = {"reasoning_budget_tokens": 0, "reasoning_budget_end_tags": [end]}
    ways = [way | common for way in ways[1:] + ways[:1]]
    return [way for way in ways if like is None or way.keys() == like.keys()]


async def _say(server: Llama, fields: Json) -> Json:
    """Sends a fixed one-message chat with these extra request fields, and returns the message that the server replies.

    Returns {} if the server refuses the request, or if the reply is cut off at the token limit.
    """
    limit = len(await server.tokenize(fields["reasoning_budget_message"])) + 2
    with contextlib.suppress(Refused):
        reply = await server.post("/v1/chat/completions", _CHAT | fields | {"max_tokens": limit, "temperature": 0})
        if (choice := reply["choices"][0])["finish_reason"] != "length":
            return dict(choice["message"])
    return {}
