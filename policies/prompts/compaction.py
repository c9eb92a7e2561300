"""How a client asks for a summary of its history, and what it sends afterwards. Its profile gives the shapes."""

import contextlib
import json
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import msgspec

from policies.prompts.echo import MARK, UNKNOWN, respelled
from policies.prompts.fingerprint import Json, system_count, text_of

Marker = Annotated[str, msgspec.Meta(min_length=1)]  # an empty marker would match every text
_SUMMARY = "{summary}"
_PROBE_CHARS = 60  # so much of a message's first line is searched for in a request for a summary


class _Data(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Said(_Data, frozen=True):
    """A message that the client makes up. `{summary}` in it stands for the summary."""

    role: Literal["user", "assistant"]
    content: str


class Flat(_Data, frozen=True):
    """The labels that a client puts before each piece of its history, when it quotes the history as one text."""

    opening: str
    user: str
    thoughts: str
    answer: str
    call: str
    result: str
    result_chars: int  # a longer tool result is cut to this length, and `cut` is appended
    cut: str
    recent_chars: int  # the client keeps at most so much of the history's end, and does not quote that part


class Split(_Data, frozen=True):
    """How a client that cuts its history inside a turn asks for a second summary, of the start of that turn."""

    opening: Marker  # how the last message of that second request begins
    joint: str  # the text between the two summaries
    instead_of_first: str  # stands in for the first summary if nothing came before that turn


class Listed(_Data, frozen=True):
    """A list that a client appends to the summary: the paths that these tools were given.

    A path that belongs in several lists appears only in the last.
    """

    tools: tuple[str, ...]
    before: Marker
    after: Marker


class Compaction(_Data, frozen=True):
    at_share: Annotated[float, msgspec.Meta(gt=0, le=1)] = (
        0.75  # the share of the context at which the client compacts by itself
    )
    drops_tools: bool = False  # the request for a summary is the history with no tools
    flat: Flat | None = None  # set if the request for a summary quotes the history as one text
    after: tuple[Literal["system", "first", "own-words", "recent"] | Said, ...] = ("system",)
    added_openings: tuple[Marker, ...] = ()  # how the user messages begin that the client has added by itself
    split: Split | None = None
    lists: tuple[Listed, ...] = ()


class Summary(NamedTuple):
    asked: str  # the text of the last message of the request for this summary
    reply: Json


def after_summary(shape: Compaction, history: list[Json], summaries: Sequence[Summary]) -> list[Json]:
    """Returns the messages that a client is expected to send after it has replaced its history with these summaries.

    The list ends in a placeholder where the messages are no longer known.
    """
    messages: list[Json] = []
    for part in shape.after:
        if part in ("system", "first"):
            messages += history[: system_count(history) if part == "system" else 1]
        elif not summaries:
            break
        elif part == "own-words":  # the client puts a new system message before the user's last own message
            words = [each for each in history if each["role"] == "user" and not _is_added(each, shape)]
            return [*messages, *words[:-1], {"role": "developer", "content": MARK}, UNKNOWN]
        elif not isinstance(part, Said):
            messages += _divided(shape, history, summaries)[1]
        elif _SUMMARY in part.content:
            said = {"role": part.role, "content": part.content.replace(_SUMMARY, _text(shape, history, summaries))}
            messages.append(summaries[-1].reply | said if part.role == "assistant" else said)
        else:
            messages.append({"role": part.role, "content": part.content})
    return [*messages, UNKNOWN]


def flat_text(shape: Compaction, history: list[Json]) -> str:
    """Returns the start of the one text in which a client will quote its chat history when it asks for a summary.

    The latest messages are left out, since the client may keep those instead of quoting them.
    """
    flat = shape.flat
    assert flat is not None
    messages, recent_chars = _around_last_summary(shape, history)[1], 0
    while messages and (recent_chars < flat.recent_chars or messages[-1].get("tool_calls")):
        recent_chars += len(json.dumps(messages.pop(), ensure_ascii=False))
    entries, results = [], dict[object, str]()
    for message in reversed(messages):  # backwards, so that each call finds its own result even where ids recur
        if message["role"] == "tool":
            results[message.get("tool_call_id")] = text_of(message.get("content"))
        else:
            entries.append("\n".join(_lines(flat, message, results)))
    return flat.opening + "\n\n".join(filter(None, reversed(entries)))


def quoted_chars(history: list[Json], asked: str) -> int:
    """Returns a score for how much of a chat history is quoted in the text of a request for a summary.

    The score is the total length of the user messages' opening words that occur in that text.
    """
    return sum(len(probe) for each in history if each["role"] == "user" and (probe := _probe(each)) in asked)


def _probe(message: Json) -> str:
    return text_of(message.get("content")).strip().partition("\n")[0][:_PROBE_CHARS]


def _path(call: Json) -> str:
    """Returns a tool call's `path` argument, or "" if the call has none or its arguments are broken."""
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        return str(json.loads(call["arguments"])["path"])
    return ""


def _lines(flat: Flat, message: Json, results: dict[object, str]) -> list[str]:
    label = flat.answer if message["role"] == "assistant" else flat.user
    pieces = [(flat.thoughts, message.get("reasoning_content")), (label, text_of(message.get("content")))]
    for call in message.get("tool_calls") or ():
        function, result = respelled(call, "compact")["function"], results.get(call.get("id"), "")
        result = result[: flat.result_chars] + flat.cut * (len(result) > flat.result_chars)
        pieces += [(flat.call, f"{function['name']}({function['arguments']})"), (flat.result, result)]
    return [label + text for label, text in pieces if text]


def _is_added(message: Json, shape: Compaction) -> bool:
    return text_of(message.get("content")).startswith(shape.added_openings)


def _text(shape: Compaction, history: list[Json], summaries: Sequence[Summary]) -> str:
    """Returns the text of a history's summary as the client will put it into its next prompt.

    That includes the lists of file paths from tool calls that the client appends.
    """
    earlier, text, split = _around_last_summary(shape, history)[0], summaries[-1].reply["content"], shape.split
    if split is not None and summaries[-1].asked.startswith(split.opening):
        first = summaries[-2].reply["content"] if len(summaries) > 1 else earlier or split.instead_of_first
        text = first + split.joint + text
    calls = [
        call["function"] for each in _divided(shape, history, summaries)[0] for call in each.get("tool_calls") or ()
    ]
    lists, listed = "", set[str]()
    for kind in reversed(shape.lists):
        paths = {_path(call) for call in calls if call["name"] in kind.tools} - {""}
        paths = (paths | set(earlier.partition(kind.before)[2].partition(kind.after)[0].splitlines())) - listed
        lists, listed = (kind.before + "\n".join(sorted(paths)) + kind.after) * bool(paths) + lists, listed | paths
    return str(text) + lists


def _around_last_summary(shape: Compaction, history: list[Json]) -> tuple[str, list[Json]]:
    """Returns the text of the earlier summary with which a chat history begins, or "", and the messages after it."""
    messages, made_up = history[system_count(history) :], [part for part in shape.after if isinstance(part, Said)]
    before, _, after = made_up[0].content.partition(_SUMMARY) if made_up else ("", "", "")
    if before and messages and (first := text_of(messages[0].get("content"))).startswith(before):
        return first.removeprefix(before).removesuffix(after), messages[len(made_up) :]
    return "", messages


def _divided(shape: Compaction, history: list[Json], summaries: Sequence[Summary]) -> tuple[list[Json], list[Json]]:
    """Splits a chat history into the messages that a summary replaces and the later ones that the client keeps.

    The second list begins at the first message that no request for a summary quotes.
    """
    messages, quoted, at = _around_last_summary(shape, history)[1], "".join(each.asked for each in summaries), 0
    for index, message in enumerate(messages):
        if (found := quoted.find(probe := _probe(message), at)) < 0:
            while index and messages[index]["role"] == "tool":  # a tool result stays with its call
                index -= 1
            return messages[:index], messages[index:]
        at = found + len(probe)
    return messages, []
