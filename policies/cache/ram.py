"""What llama-server's own RAM cache is believed to hold. Unlike a file, it keeps checkpoints and draft state."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from policies.cache.capabilities import Capabilities
from policies.cache.slot_cache import Ending, SlotCache
from policies.cache.tree import PrefixTree
from policies.conversations.registry import Conversation
from policies.views import Role

_MAX_ENTRIES = 64
_MAX_CHECKPOINTS, _CHECKPOINTS_A_CALL = 32, 3


class RamCache:
    def __init__(self, caps: Capabilities, tree: PrefixTree) -> None:
        self._caps, self._tree = caps, tree
        self.entries: dict[Conversation, SlotCache] = {}  # oldest first, which the server drops first

    def has_room_for(self, cache: SlotCache, leaving: Conversation | None) -> bool:
        """Without dropping a conversation that may return. The server stores before it loads the one `leaving`."""
        held = itertools.dropwhile(lambda each: each[0] is not leaving and each[0].is_finished, self.entries.items())
        wanted = (entry for _, entry in held)
        return sum(map(self._size_bytes, (cache, *wanted))) <= self._caps.ram_bytes

    def put(self, cache: SlotCache, key: str) -> None:
        assert cache.conversation is not None
        self.take(cache.conversation)
        if (room := self._caps.ram_bytes - self._size_bytes(cache)) < 0:
            return
        while len(self.entries) >= _MAX_ENTRIES or sum(map(self._size_bytes, self.entries.values())) > room:
            self.take(next(iter(self.entries)))
        # Another prompt may consume it unseen, so it is never taken to be exact or sound.
        entry = replace(cache, tokens=cache.known_tokens, ending=Ending.REPLY, is_sound=False, idle_during_launch=False)
        self.entries[cache.conversation] = entry
        self._tree.put(entry, key, entry.tokens)

    def put_copy(self, cache: SlotCache) -> None:
        """Of a conversation that goes on differently. It is listed under a finished stand-in for that conversation."""
        if cache.conversation is not None and not self.has_copy_of(cache):
            stand_in = replace(cache.conversation, role=Role.SIDE, is_running=False)
            self.put(replace(cache, conversation=stand_in), "")

    def has_copy_of(self, cache: SlotCache) -> bool:
        return cache.conversation is not None and any(
            each.prompt is cache.prompt for each in self.copies_of(cache.conversation)
        )

    def copies_of(self, conversation: Conversation) -> Iterator[SlotCache]:
        return (entry for key, entry in self.entries.items() if key.id == conversation.id and key is not conversation)

    def take(self, conversation: Conversation) -> SlotCache | None:
        self._tree.remove(entry := self.entries.pop(conversation, None))
        return entry

    def _size_bytes(self, cache: SlotCache) -> float:
        fixed, per_token = self._caps.state_bytes
        checkpoints = min(_MAX_CHECKPOINTS, _CHECKPOINTS_A_CALL * cache.calls) * self._caps.memory.uses_checkpoints
        return fixed * (1 + checkpoints) + per_token * cache.held_tokens
