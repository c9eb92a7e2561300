"""A cheap fingerprint of every request's prompt, and the cut points of one that has been rendered."""

from array import array
from dataclasses import dataclass
from typing import Any

import msgspec

Json = dict[str, Any]
CHARS_PER_TOKEN = 3  # low for prose, so that an estimate errs towards too many tokens
CHECKPOINT_DISTANCE = 4  # tokens between a prompt's last checkpoint and its end
CHECKPOINT_SPACING = 64  # some builds keep their checkpoints further apart than this
TEMPLATE_SWITCHES = ("chat_template_kwargs", "reasoning_effort", "reasoning_format")  # fields that reach the prompt
SYSTEM_ROLES = ("system", "developer")
_RAW_BLOCK = 64


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """Hashes of the parts of a request that reach the prompt. They can be compared only within one process."""

    system: int  # the hash of the leading system messages and the template's switches
    tools: int  # 0 without tools
    tool_set: int  # a hash of the tools that ignores their order
    messages: "array[int]"  # one hash for each message after the leading system messages
    system_count: int
    opening_count: int  # the number of messages before the first reply
    last_user: int  # the index in `messages` of the last user message, or -1
    chars: int
    preamble_chars: int
    is_raw: bool = False
    last_thought: int = -1  # the index in `messages` of the last message with thoughts, or -1

    @property
    def preamble(self) -> tuple[int, int]:
        return self.system, self.tools

    @property
    def opening(self) -> int:
        return hash(self.messages[: self.opening_count].tobytes())

    @property
    def has_history(self) -> bool:
        return not self.is_raw and len(self.messages) > self.opening_count


@dataclass(frozen=True, slots=True)
class CutPoints:
    """Token positions at which another prompt may part from this one."""

    preamble: int  # the end of the system prompt and tools
    last_reply: int  # about where the previous turn's prompt ended
    last_user: int  # the start of the last user message
    last_message: int  # the start of the last message; in a guessed prompt, of the first unknown message
    next_user_turn: int  # the end of what a further user message leaves unchanged; early if thoughts are dropped
    tail: int  # the end of what a tool result leaves unchanged
    repeats_reply: bool = False  # in a guessed prompt: the last reply has as many tokens as when it was sampled


def text_of(content: object) -> str:
    if isinstance(content, list):
        return "\n".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""


def system_count(messages: list[Json]) -> int:
    """Returns the number of system messages with which a chat begins."""
    return next((index for index, each in enumerate(messages) if each["role"] not in SYSTEM_ROLES), len(messages))


def chat_fingerprint(chat: Json) -> Fingerprint:
    """Returns hashes and sizes of a chat request's system prompt, tools and messages, to compare requests cheaply.

    Raises TypeError, KeyError or AttributeError if the messages are not shaped like messages.
    """
    if not isinstance(chat["messages"], list):
        raise TypeError("messages must be a list")
    hashes, roles, sizes, last_thought = array("q"), list[str](), [], -1
    for message in chat["messages"]:
        text = message.get("content") or ""
        extra: object = None
        if not isinstance(text, str):
            media = [msgspec.json.encode(part) for part in text if "text" not in part and "refusal" not in part]
            text, extra = text_of(text), tuple(media) or None
        thoughts = message.get("reasoning_content") or ""
        size = len(text) + len(thoughts) + 4 * CHARS_PER_TOKEN
        if tool_calls := message.get("tool_calls"):
            calls = tuple((call["function"]["name"], str(call["function"]["arguments"])) for call in tool_calls)
            size += sum(len(arguments) for _, arguments in calls)
            extra = extra, calls
        last_thought = len(roles) if thoughts or "</think>" in text else last_thought
        roles.append(message["role"])
        sizes.append(size)
        hashes.append(hash((roles[-1], text, thoughts, extra)))

    leading = system_count(chat["messages"])
    roles = roles[leading:]
    tools = [msgspec.json.encode(tool) for tool in chat.get("tools") or ()]
    tool_chars = sum(map(len, tools))
    return Fingerprint(
        system=hash((hashes[:leading].tobytes(), *(str(chat.get(name)) for name in TEMPLATE_SWITCHES))),
        tools=hash(tuple(tools)) if tools else 0,
        tool_set=hash(frozenset(tools)),
        messages=hashes[leading:],
        system_count=leading,
        opening_count=roles.index("assistant") if "assistant" in roles else len(roles),
        last_user=len(roles) - 1 - roles[::-1].index("user") if "user" in roles else -1,
        chars=sum(sizes) + tool_chars,
        preamble_chars=sum(sizes[:leading]) + tool_chars,
        last_thought=max(-1, last_thought - leading),
    )


def raw_fingerprint(text: str) -> Fingerprint:
    """Returns hashes of a plain-text prompt, one for each whole block of its text, to compare prompts cheaply.

    The blocks take the place that messages have in a chat's hashes.
    """
    starts = range(0, len(text) - _RAW_BLOCK + 1, _RAW_BLOCK)
    blocks = array("q", [hash(text[start : start + _RAW_BLOCK]) for start in starts] or [hash(text)])
    return Fingerprint(0, 0, 0, blocks, 0, 1, -1, len(text), 0, is_raw=True)
