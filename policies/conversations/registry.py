"""Recognises which conversation a request continues. Headers only give hints, and the messages decide."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum

from policies.prompts.fingerprint import Fingerprint
from policies.prompts.profiles import Hints
from policies.prompts.tokens import common_prefix
from policies.views import Excerpt, Miss, Move, Party, Role

_MAX_CANDIDATES = 64  # conversations compared per index key, newest first
_LIVE_S = 600
_END_MESSAGES, _MAX_NEW_MESSAGES = 3, 8


class ChangeKind(StrEnum):
    NEW = "new"
    EXTENDED = "extended"
    SYSTEM = "system"
    TOOLS = "tools"
    TOOL_ORDER = "tool-order"
    EDITED = "edited"


@dataclass(frozen=True, slots=True)
class Change:
    """How a request differs from its conversation's previous one."""

    kind: ChangeKind
    message: int | None = None  # the index of the first changed message, counted from 0 as in the chat form
    new_messages: int = 0
    new_chars: int = 0
    adds_user: bool = False
    may_drop_thoughts: bool = False  # a new user message follows the replies to the previous user message
    has_thoughts: bool = False  # those replies contain thoughts
    keeps_later_messages: bool = False  # messages after the change recur, so `--cache-reuse` would shift them


@dataclass(slots=True, eq=False)
class Conversation:
    id: int
    owner: str  # stands for the API key and the model
    fingerprint: Fingerprint
    role: Role
    hint: int | None
    seen_at: float
    parent_id: int | None = None
    sent: Fingerprint | None = None  # the fingerprint of its last request that reached the server
    branch: Fingerprint | None = None  # the fingerprint of the history that the last edit discarded
    turns: int = 0
    # The miss of a request that was cancelled during its prefill.
    open_miss: tuple[Miss, Excerpt | None] | None = None
    was_shifted: bool = False  # its last reply ran past the end of the context, so the server dropped earlier tokens
    is_running: bool = False
    prompt_tokens: int = 0
    awaits_tool_result: bool = False
    home: int | None = None  # index of its upstream
    # A summary was written since its last request, so its next may have another history and system prompt.
    is_summed_up: bool = False
    gave_nan: bool = False  # its last request gave non-finite logits
    server: int | None = None  # the connection that last served it
    party: Party = Party()  # noqa: RUF009  (the client of its last request)
    last_move: Move = Move.PIN  # the latest move that changed its state; a later loss is booked to that move
    restored_by: Move = Move.RESTORE  # the move that gained by its last restore; lost drafts are booked to that move
    needed_at: float = 0.0  # when one of its sub-agents was last seen
    tasks: tuple[int, ...] = ()  # hashes of its latest tool arguments
    keys: set[int] = field(default_factory=set)

    @property
    def is_finished(self) -> bool:
        is_done_sub_agent = self.role is Role.SUB_AGENT and not self.awaits_tool_result and self.turns > 0
        return not self.is_running and (self.role is Role.SIDE or is_done_sub_agent)

    def is_sure_to_return(self, now: float) -> bool:
        has_reason = self.awaits_tool_result or (self.turns > 1 and not self.is_finished)
        return self.is_running or (has_reason and self.is_expected(now))

    def is_expected(self, now: float) -> bool:
        return not self.is_finished and now - max(self.seen_at, self.needed_at) < _LIVE_S


class Conversations:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._ids = itertools.count(1)
        self._recent: OrderedDict[int, Conversation] = OrderedDict()
        self._index: dict[int, dict[int, Conversation]] = {}

    def __len__(self) -> int:
        return len(self._recent)

    def newest_first(self) -> Iterator[Conversation]:
        return reversed(self._recent.values())

    def recognise(
        self, owner: str, fingerprint: Fingerprint, hints: Hints, task: str, now: float
    ) -> tuple[Conversation, Change]:
        """Returns the conversation that a request continues, or a new one, and what changed since its previous request.

        `task` is the text of the request's last message. The conversation is marked `is_running`, and the caller clears
        that when the request ends.
        """
        same_hint = self._find(owner, "hint", hints.conversation)
        same_opening = self._find(owner, "opening", fingerprint.opening)
        if not fingerprint.is_raw:  # also find a first turn that was sent again with a further user message
            shorter = (hash(fingerprint.messages[:n].tobytes()) for n in range(1, min(fingerprint.opening_count, 4)))
            same_opening += [c for opening in shorter for c in self._find(owner, "opening", opening)]
            same_opening += [c for end in _ends(fingerprint) for c in self._find(owner, "end", end)]
        idle = [c for c in dict.fromkeys(same_hint + same_opening) if not c.is_running]
        matches = [(strength, c) for c in idle if (strength := _match(c, fingerprint, hints))]
        conversation = max(matches, key=lambda match: (match[0], match[1].seen_at))[1] if matches else None

        if conversation is None:
            conversation = self._start(owner, fingerprint, hints, task, same_hint, now)
            change = _all_new(fingerprint)
        else:
            change = _compare(conversation.fingerprint, fingerprint)
            if change.kind is not ChangeKind.EXTENDED:
                conversation.branch = conversation.fingerprint
            elif conversation.role is Role.SIDE and change.new_messages and not (hints.is_side and fingerprint.tools):
                conversation.role = Role.MAIN if conversation.parent_id is None else Role.SUB_AGENT
            # The last request never reached the server, which still holds the request before it.
            if conversation.sent is not conversation.fingerprint:
                change = _compare(conversation.sent, fingerprint) if conversation.sent else _all_new(fingerprint)
            conversation.fingerprint = fingerprint
            conversation.hint = hints.conversation or conversation.hint
        conversation.is_running, conversation.is_summed_up, conversation.seen_at = True, False, now
        if (parent := self._recent.get(conversation.parent_id or 0)) is not None:
            parent.needed_at = now
        self._file(conversation, ())
        self._recent[conversation.id] = conversation
        self._recent.move_to_end(conversation.id)
        while len(self._recent) > self._limit:
            self._set_keys(self._recent.popitem(last=False)[1], set())
        return conversation, change

    def note_tool_arguments(self, conversation: Conversation, texts: Iterable[str]) -> None:
        """Records the arguments of a conversation's tool calls, in order to recognise its sub-agents in any client.

        A new conversation whose last message is one of these texts is a sub-agent of this conversation.
        """
        if conversation.id in self._recent:
            self._file(conversation, texts)

    def _start(
        self, owner: str, fingerprint: Fingerprint, hints: Hints, task: str, same_hint: list[Conversation], now: float
    ) -> Conversation:
        parents = self._find(owner, "hint", hints.parent) or self._find(owner, "task", hash(task.strip()))
        parent = next((c for c in parents if c.role is not Role.SIDE), None)
        role = Role.SUB_AGENT if parent or hints.parent else Role.MAIN
        relatives = [c for c in same_hint if c.role is not Role.SIDE]
        # A title request can arrive before its conversation, which has tools or at least more text.
        titles = [c for c in relatives if not c.fingerprint.tools and c.turns <= 1]
        titles = [c for c in titles if fingerprint.tools or c.fingerprint.chars < fingerprint.chars]
        is_aside = not fingerprint.tools and any(
            c.fingerprint.system != fingerprint.system for c in relatives if c not in titles
        )
        if (hints.is_side and (parent is None or hints.parent)) or is_aside:
            role = Role.SIDE
        else:
            for title in titles:
                title.role = Role.SIDE
        parent_id = parent.id if parent else None
        return Conversation(next(self._ids), owner, fingerprint, role, hints.conversation, now, parent_id)

    def _find(self, owner: str, kind: str, value: int | None) -> list[Conversation]:
        found = self._index.get(hash((owner, kind, value)), {}) if value is not None else {}
        return list(itertools.islice(reversed(found.values()), _MAX_CANDIDATES))

    def _file(self, conversation: Conversation, tasks: Iterable[str]) -> None:
        keys = [("opening", conversation.fingerprint.opening), ("hint", conversation.hint)]
        keys += [("end", end) for end in _ends(conversation.fingerprint)[:1]]
        conversation.tasks = (*conversation.tasks, *(hash(task.strip()) for task in tasks))[-_MAX_CANDIDATES:]
        keys += [("task", task) for task in conversation.tasks]
        self._set_keys(conversation, {hash((conversation.owner, *key)) for key in keys if key[1] is not None})

    def _set_keys(self, conversation: Conversation, keys: set[int]) -> None:
        for key in conversation.keys:
            del self._index[key][conversation.id]
            if not self._index[key]:
                del self._index[key]
        for key in keys:
            self._index.setdefault(key, {})[conversation.id] = conversation
        conversation.keys = keys


def _match(conversation: Conversation, new: Fingerprint, hints: Hints) -> tuple[bool, bool, int] | None:
    """Returns a sort key for how surely a request continues this conversation (greater is surer), or None if not."""
    old = conversation.fingerprint
    shared = common_prefix(old.messages, new.messages)
    same_preamble = old.preamble == new.preamble
    extends = same_preamble and shared == len(old.messages)
    both_hinted = hints.conversation is not None and conversation.hint is not None
    same_hint = both_hinted and hints.conversation == conversation.hint
    if both_hinted and not same_hint:
        return None
    if extends:
        return True, same_hint, shared
    if hints.is_side and (new.tools or same_hint) and not same_preamble and conversation.role is not Role.SIDE:
        return None  # a side request that quotes the history under another system prompt or tool list
    if bool(old.tools) != bool(new.tools) and (old.system != new.system or conversation.role is Role.SIDE):
        return None  # a compaction request may quote the whole history
    branch = conversation.branch
    if branch and branch.preamble == new.preamble and common_prefix(branch.messages, new.messages) > shared:
        return None  # the discarded branch lives on, so that edit was a fork
    if same_preamble and set(_ends(old)[:1]) & set(_ends(new)):
        continues = True  # something earlier was dropped, such as the oldest turn or a picture
    elif same_hint:
        is_alike = old.system == new.system or conversation.is_summed_up
        continues = old.opening == new.opening or (is_alike and not hints.is_side)
    elif new.is_raw:
        continues = shared * 2 >= len(old.messages)
    else:
        continues = shared > old.opening_count or (shared == len(old.messages) and new.has_history)
    return (False, same_hint, shared) if continues else None


def _ends(fingerprint: Fingerprint) -> list[int]:
    """Returns hashes of a request's last three messages: as it is, then without its last message, and so on.

    They identify a conversation whose earlier messages were dropped. Only a few are made, and none for a raw prompt.
    """
    messages, size = fingerprint.messages, len(fingerprint.messages)
    ends = range(size, max(_END_MESSAGES - 1, size - _MAX_NEW_MESSAGES), -1) if not fingerprint.is_raw else ()
    return [hash(messages[end - _END_MESSAGES : end].tobytes()) for end in ends]


def _all_new(fingerprint: Fingerprint) -> Change:
    return Change(ChangeKind.NEW, new_messages=len(fingerprint.messages), new_chars=fingerprint.chars)


def _compare(old: Fingerprint, new: Fingerprint) -> Change:
    shared = common_prefix(old.messages, new.messages)
    added = len(new.messages) - shared
    if old.preamble == new.preamble and shared == len(old.messages):
        had_replies_since_user = old.last_user < len(old.messages) - 1
        adds_user, has_thoughts = new.last_user > old.last_user, new.last_thought > old.last_user
        drops = had_replies_since_user and adds_user
        first_reply = old.system_count + old.last_user + 1 if drops else None
        return Change(ChangeKind.EXTENDED, first_reply, added, new.chars - old.chars, adds_user, drops, has_thoughts)
    if old.system != new.system:
        kind, message = ChangeKind.SYSTEM, 0
    elif old.tools != new.tools:
        kind, message = (ChangeKind.TOOL_ORDER if old.tool_set == new.tool_set else ChangeKind.TOOLS), None
    else:
        kind, message = ChangeKind.EDITED, new.system_count + shared
    if kind is not ChangeKind.EDITED:
        shared, added = 0, len(new.messages)
    keeps_later = not set(old.messages[shared:]).isdisjoint(new.messages[shared:])
    return Change(kind, message, added, new.chars, keeps_later_messages=keeps_later)
