"""How a client sends a reply back in its next request, and what it changes in earlier messages as it does."""

import contextlib
import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Literal

from policies.prompts.fingerprint import Json, text_of
from policies.prompts.tokens import common_prefix

MARK = "Zqxj7"  # stands in for text that is not known yet
UNKNOWN: Json = {"role": "user", "content": MARK}  # a user's next message, whose text is not known yet
_MIN_REMINDER_CHARS, _MIN_SHARED_CHARS = 12, 24
_MAX_REMINDERS = 4
_OF_NUMBERS = "0123456789:-/.,T "
_SPELLINGS: dict[str, Callable[[str], str]] = {
    "verbatim": lambda text: text,
    "compact": lambda text: json.dumps(json.loads(text), ensure_ascii=False, separators=(",", ":")),
    "spaced": lambda text: json.dumps(json.loads(text), ensure_ascii=False),
    "escaped": lambda text: json.dumps(json.loads(text)),
    "sorted": lambda text: json.dumps(json.loads(text), ensure_ascii=False, separators=(",", ":"), sort_keys=True),
}

# What a client keeps of a reply that was stopped after its text had begun. If the reply has no text yet, a "text"
# client appends the user's new words to its last message, where they stand before that message's tool results.
Stopped = Literal["nothing", "text", "whole"]
Reminder = tuple[str, str]  # (text, ""), or (start, end) once its text has been seen to vary


@dataclass(frozen=True, slots=True)
class Echo:
    """How one client changes messages that it sends back, after one kind of reply: a tool call or a final answer."""

    keeps_thoughts: bool = True
    keeps_earlier_thoughts: bool = True
    strips_text: bool = False
    spelling: str = "verbatim"  # how the client formats the JSON of tool arguments; a key of `_SPELLINGS`
    reminders: tuple[Reminder, ...] = ()  # text that the client adds to the latest messages, and later removes


@dataclass(frozen=True, slots=True)
class Guess:
    """A predicted request that no client has sent yet, with all that is needed to turn it into tokens."""

    source: object  # the last request, whose other fields are taken to stay the same
    messages: list[Json]  # the last messages end in `MARK`, where their text is not known
    held_tokens: int = 0  # the tokens in the slot once the reply had ended; 0 unless the guess repeats the reply
    has_tools: bool = True  # False leaves out the tools of `source`


def next_messages(echo: Echo, messages: list[Json], reply: Json) -> list[Json]:
    """Returns the messages that a client is expected to send after a reply: the history, the reply, and placeholders.

    The placeholders stand for the tools' results or the user's next words.
    """
    results = [{"role": "tool", "tool_call_id": call["id"], "content": MARK} for call in reply.get("tool_calls", ())]
    return next_history(echo, messages, reply) + (results or [UNKNOWN])


def after_a_stop(shape: Stopped, history: list[Json], begun: Json | None) -> list[Json]:
    """Returns the messages that a client is expected to send once its user has stopped a reply and has typed again.

    `begun` is the reply as far as it came, and `shape` says how much of it this client keeps.
    """
    if shape != "nothing" and begun is not None and begun["content"]:
        # The client may have stopped reading a few tokens before the proxy did, so the text's end is not known.
        kept = {"role": "assistant", "content": begun["content"] + MARK}
        history = [*history, kept | {"reasoning_content": begun.get("reasoning_content", "") * (shape == "whole")}]
    elif shape == "text" and history[-1]["role"] == "tool":
        history = list(itertools.dropwhile(lambda each: each["role"] == "tool", reversed(history)))[::-1]
    elif shape == "text":
        history = [*history[:-1], history[-1] | {"content": text_of(history[-1].get("content")) + MARK}]
    return [*history, UNKNOWN]


def next_history(echo: Echo, messages: list[Json], reply: Json | None = None) -> list[Json]:
    """Returns a chat's messages and its reply, changed as the client is expected to change them when it resends them.

    A client may drop thoughts, remove its temporary reminders, or reformat tool arguments. No new message is appended.
    """
    history, latest = [], _latest(messages)
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            history.append(message if echo.keeps_earlier_thoughts else _without_thoughts(message))
        elif index < latest or (kept := _without_reminders(message, echo.reminders)) is message:
            history.append(message)
        elif kept["content"]:
            history.append(kept)
    if reply is None:
        return history
    echoed = reply | {"content": reply["content"].strip() if echo.strips_text else reply["content"]}
    if calls := reply.get("tool_calls"):
        echoed["tool_calls"] = [respelled(call, echo.spelling) for call in calls]
    return [*history, echoed if echo.keeps_thoughts else _without_thoughts(echoed)]


def learn(echo: Echo, before: list[Json], reply: Json, after: list[Json]) -> Echo:
    """Returns an updated record of how a client changes old messages and replies when it sends them back.

    It compares one request's messages, `before`, and their reply with the next request's messages, `after`. After an
    edit or a retry the record is returned unchanged.
    """
    seen, at, removed, latest = echo, 0, list[str](), _latest(before)
    for index, old in enumerate(before):
        new = after[at] if at < len(after) else {"role": ""}
        if old == new:
            at += 1
            continue
        if old["role"] != new["role"]:
            if old["role"] == "assistant" or index < latest:
                return echo
            removed.append(text_of(old.get("content")))
            continue
        at += 1
        if old.get("reasoning_content") and not new.get("reasoning_content"):
            seen = replace(seen, keeps_earlier_thoughts=False)
        if old.get("content") != new.get("content") and old["role"] != "assistant" and index >= latest:
            if (lost := _removed(old.get("content"), new.get("content"))) is None:
                return echo
            removed += lost
    if at >= len(after) or after[at]["role"] != "assistant":
        return echo
    survived = [text for message in after[latest:at] for text in _texts(message.get("content"))]
    reminders = [
        each for each in reduce(_with_reminder, removed, echo.reminders) if not any(_find(t, each) for t in survived)
    ]
    seen = replace(seen, reminders=tuple(reminders[-_MAX_REMINDERS:]))
    return _learn_reply(seen, reply, after[at])


def _learn_reply(echo: Echo, reply: Json, echoed: Json) -> Echo:
    if reply.get("reasoning_content"):
        echo = replace(echo, keeps_thoughts=bool(echoed.get("reasoning_content")))
    if (text := reply["content"]) != text.strip():
        echo = replace(echo, strips_text=text_of(echoed.get("content")) == text.strip())
    sent = [call["function"]["arguments"] for call in echoed.get("tool_calls") or ()]
    for spelling in (echo.spelling, *_SPELLINGS):
        if [respelled(call, spelling)["function"]["arguments"] for call in reply.get("tool_calls", ())] == sent:
            return replace(echo, spelling=spelling)
    return echo


def respelled(call: Json, spelling: str) -> Json:
    with contextlib.suppress(ValueError, RecursionError):
        return call | {
            "function": call["function"] | {"arguments": _SPELLINGS[spelling](call["function"]["arguments"])}
        }
    return call


def _without_thoughts(message: Json) -> Json:
    return {name: value for name, value in message.items() if name != "reasoning_content"}


def _texts(content: object) -> list[str]:
    return [str(part.get("text", "")) for part in content] if isinstance(content, list) else [text_of(content)]


def _removed(old: object, new: object) -> list[str] | None:
    """Compares a message's old and new content, and returns the content parts, or the one stretch of text, now missing.

    Returns None if the content changed in another way.
    """
    parts, kept = _texts(old), _texts(new)
    if set(kept) <= set(parts):
        return [part for part in parts if part not in kept]
    text, rest = text_of(old), text_of(new)
    start = common_prefix(text, rest)
    return (
        [text[start : start + len(text) - len(rest)]] if len(text) > len(rest) and text.endswith(rest[start:]) else None
    )


def _latest(messages: list[Json]) -> int:
    """Returns the index at which a chat's last series of consecutive user messages begins.

    With no user message it is the chat's length. Text that a client adds for one turn, and removes later, can stand
    only from that index on.
    """
    index = next((i for i in reversed(range(len(messages))) if messages[i]["role"] == "user"), len(messages))
    while index > 0 and messages[index - 1]["role"] == "user":
        index -= 1
    return index


def _with_reminder(known: tuple[Reminder, ...], text: str) -> tuple[Reminder, ...]:
    if len(text.strip()) < _MIN_REMINDER_CHARS:
        return known
    for each in known:
        if (start := common_prefix(each[0], text)) >= _MIN_SHARED_CHARS and (text, "") != each:
            end = common_prefix((each[1] or each[0][start:])[::-1], text[start:][::-1])
            # Two times or counts can share digits by chance, so the pattern keeps no digits next to the varying text.
            head, tail = text[:start].rstrip(_OF_NUMBERS), text[len(text) - end :].lstrip(_OF_NUMBERS)
            return (*(other for other in known if other != each), (head, tail) if head and tail else (text, ""))
    return tuple(dict.fromkeys((*known, (text, ""))))


def _find(text: str, reminder: Reminder) -> slice | None:
    start = text.find(reminder[0])
    end = text.find(reminder[1], start + len(reminder[0])) if start >= 0 else -1
    return slice(start, end + len(reminder[1])) if end >= 0 else None


def _without_reminders(message: Json, reminders: tuple[Reminder, ...]) -> Json:
    def clean(text: str) -> str:
        for reminder in reminders:
            if found := _find(text, reminder):
                text = text[: found.start] + text[found.stop :]
        return text

    content = message.get("content")
    if all(clean(text) == text for text in _texts(content)):
        return message
    if not isinstance(content, list):
        return message | {"content": clean(text_of(content))}
    parts = (part | {"text": clean(part["text"])} if "text" in part else part for part in content)
    return message | {"content": [part for part in parts if part.get("text", True)]}
