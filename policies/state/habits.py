"""What has been learned of each client from its earlier turns."""

import contextlib
from collections import deque
from dataclasses import dataclass, field, replace

from cachetools import LRUCache

from policies.conversations.registry import Conversation
from policies.events import Request
from policies.prompts.compaction import Summary, quoted_chars
from policies.prompts.echo import Echo, learn
from policies.prompts.fingerprint import Json, system_count, text_of
from policies.views import Party

_MAX_CONVERSATIONS, _MAX_CLIENTS, _MAX_PAUSES = 16, 256, 128
# A user is expected to switch modes again within this time. A first change gets less time, since it may be permanent,
# as when a tool is added.
_MODE_LASTS_S, _NEW_MODE_LASTS_S = 3600, 600


@dataclass(frozen=True, slots=True)
class LastTurn:
    conversation: Conversation
    request: Request
    reply: Json | None  # None unless the reply is complete
    ended_at: float
    has_new_mode: bool = False  # its conversation's last switch was to a mode that had not been seen before
    summaries: list[Summary] = field(default_factory=list)  # its history's summaries, written since this turn


class Habits:
    def __init__(self) -> None:
        self._echoes = LRUCache[tuple[Party, bool], Echo](_MAX_CLIENTS)  # by client, and whether a tool was called
        self._last = LRUCache[Conversation, LastTurn](_MAX_CONVERSATIONS)
        # For a client and a mode: the client's last request in the other mode, and until when it may switch back.
        self._modes = LRUCache[tuple[Party, int], tuple[Request, float]](_MAX_CONVERSATIONS)
        self._pauses = LRUCache[tuple[Party, bool], deque[float]](_MAX_CLIENTS)  # keyed like `_echoes`
        self.summary_requests = LRUCache[Party, Request](_MAX_CONVERSATIONS)  # each client's last request for a summary

    def echo(self, request: Request, reply: Json | None = None) -> Echo:
        """Returns how a client is expected to alter a reply when it sends it back in the next request's history.

        It may drop the thoughts, for example. Without a reply, the result is for a final answer, which a user's message
        follows.
        """
        calls_tool = reply is not None and "tool_calls" in reply
        if (echo := self._echoes.get((request.party, calls_tool))) is not None:
            return echo
        usual = replace(request.usual_echo, reminders=()) if calls_tool else request.usual_echo
        other = self._echoes.get((request.party, True), usual)
        return replace(usual, keeps_thoughts=other.keeps_thoughts, strips_text=other.strips_text)

    def pauses(self, conversation: Conversation) -> list[float]:
        """Returns the sorted lengths, in seconds, of a client's latest pauses between a reply and the next request.

        Only pauses of the kind that the conversation is in now count: waiting for a tool, or waiting for the user.
        """
        return sorted(self._pauses.get((conversation.party, conversation.awaits_tool_result), ()))

    def observe_pause(self, conversation: Conversation, until: float) -> None:
        if (last := self._last.get(conversation)) is not None:
            key = last.request.party, "tool_calls" in (last.reply or ())
            self._pauses.setdefault(key, deque(maxlen=_MAX_PAUSES)).append(until - last.ended_at)

    def other_mode(self, request: Request, now: float) -> Request | None:
        """Returns the client's last request in the other agent mode that its user may soon switch back to, or None.

        A mode, such as planning or building, is a system prompt with a set of tools.
        """
        other, until = self._modes.get((request.party, _mode(request)), (None, 0.0))
        return other if now < until else None

    def summed_up_by(self, request: Request) -> LastTurn | None:
        """Given a request for a summary, returns the last turn of the conversation to be summed up, or else None."""
        own = [turn for turn in self._last.values() if turn.request.party == request.party]
        if request.hints.conversation is not None:
            named = (turn for turn in own if turn.request.hints.conversation == request.hints.conversation)
            return max(named, key=lambda turn: turn.conversation.seen_at, default=None)
        asked = "".join(text_of(each.get("content")) for each in request.messages or () if each["role"] == "user")
        quoted = [(chars, turn) for turn in own if (chars := quoted_chars(turn.request.messages or [], asked))]
        return max(quoted, key=lambda each: (each[0], each[1].conversation.seen_at))[1] if quoted else None

    def observe_summary(self, request: Request, reply: Json) -> None:
        self.summary_requests[request.party] = request
        if request.messages and (last := self.summed_up_by(request)) is not None:
            last.summaries[:] = *last.summaries[-1:], Summary(text_of(request.messages[-1].get("content")), reply)

    def observe(self, conversation: Conversation, request: Request, reply: Json | None, now: float) -> bool:
        """Stores a conversation's latest turn, and learns from it how the client sends earlier replies back.

        Returns True if the client has switched modes, that is, gone on under other tools or another system prompt.
        """
        last, has_switched = self._last.pop(conversation, None), False
        has_new_mode = last is not None and last.has_new_mode
        if last is not None and _is_other_mode(last.request, request):
            is_new = (request.party, _mode(request)) not in self._modes
            # A system prompt that is new each time, as with the time of day in it, is no mode.
            has_switched, has_new_mode = not (is_new and has_new_mode), is_new
            for one, other in ((request, last.request), (last.request, request)) * has_switched:
                self._modes[request.party, _mode(one)] = other, now + (_NEW_MODE_LASTS_S if is_new else _MODE_LASTS_S)
        if last is not None and last.reply is not None and last.request.messages and request.messages:
            with contextlib.suppress(TypeError, KeyError, AttributeError):  # raised by messages of an unusual shape
                echo = learn(self.echo(last.request, last.reply), last.request.messages, last.reply, request.messages)
                self._echoes[request.party, "tool_calls" in last.reply] = echo
        self._last[conversation] = LastTurn(conversation, request, reply, now, has_new_mode)
        return has_switched


def _mode(request: Request) -> int:
    return hash(request.fingerprint.preamble) if request.fingerprint else 0


def _is_other_mode(old: Request, new: Request) -> bool:
    """True if the new request continues the old history under other tools or another system prompt."""
    before, after = old.fingerprint, new.fingerprint
    if not (before and after and old.messages and new.messages) or before.preamble == after.preamble:
        return False
    systems = [messages[: system_count(messages)] for messages in (old.messages, new.messages)]
    goes_on = len(after.messages) > len(before.messages) and bool(after.tools) >= bool(before.tools)
    return goes_on and (before.tools != after.tools or systems[0] != systems[1])
