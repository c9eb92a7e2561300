"""What llama-server's own RAM cache is believed to hold. Unlike a file, it keeps checkpoints and draft state."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from policies.cache.capabilities import Capabilities
from policies.cache.slot_cache import CHECKPOINTS_A_CALL, MAX_CHECKPOINTS, Ending, SlotCache
from policies.cache.tree import PrefixTree
from policies.conversations.registry import Conversation
from policies.views import Role

_MAX_ENTRIES = 64


class RamCache:
    def __init__(self, caps: Capabilities, tree: PrefixTree) -> None:
        self._caps, self._tree = caps, tree
        self.entries: dict[Conversation, SlotCache] = {}  # oldest first, which the server drops first

    def has_room_for(self, cache: SlotCache, leaving: Conversation | None) -> bool:
        """Without dropping a conversation that may return. The server stores before it loads the one `leaving`."""
        held = itertools.dropwhile(lambda each: each[0] is not leaving and each[0].is_finished, self.entries.items())
        return self._total_bytes(cache, *(entry for _, entry in held if not entry.may_be_gone)) <= self._caps.ram_bytes

    def put(self, cache: SlotCache, key: str) -> None:
        """Its size depends on checkpoints that the proxy cannot count. So an entry is first doubted, then dropped."""
        assert cache.conversation is not None
        self.take(cache.conversation)
        limit = self._caps.ram_bytes
        if self._total_bytes(cache, a_call=1) > limit:
            return
        while len(self.entries) >= _MAX_ENTRIES or self._total_bytes(cache, *self.entries.values(), a_call=1) > limit:
            self.take(next(iter(self.entries)))
        # Another prompt may consume it unseen, so it is never taken to be exact or sound.
        entry = replace(cache, tokens=cache.known_tokens, ending=Ending.REPLY, is_sound=False, idle_during_launch=False)
        self.entries[cache.conversation] = entry
        self._tree.put(entry, key, entry.tokens)
        sure = [each for each in self.entries.values() if not each.may_be_gone]
        while self._total_bytes(*sure) > limit:
            sure.pop(0).may_be_gone = True

    def put_copy(self, cache: SlotCache) -> None:
        """Of a conversation that goes on differently. It is listed under a finished stand-in for that conversation."""
        if cache.conversation is not None and not self.has_copy_of(cache):
            stand_in = replace(cache.conversation, role=Role.SIDE, is_running=False)
            self.put(replace(cache, conversation=stand_in), "")

    def has_copy_of(self, cache: SlotCache) -> bool:
        return cache.conversation is not None and any(
            each.prompt is cache.prompt and not each.may_be_gone for each in self.copies_of(cache.conversation)
        )

    def copies_of(self, conversation: Conversation) -> Iterator[SlotCache]:
        """Also the states of a conversation that it has branched off from, which opens as it does."""
        opening = conversation.owner, conversation.fingerprint.opening
        for key, entry in self.entries.items():
            is_branch = entry.prompt is not None and (key.owner, entry.prompt.fingerprint.opening) == opening
            if key is not conversation and (key.id == conversation.id or is_branch):
                yield entry

    def take(self, conversation: Conversation) -> SlotCache | None:
        self._tree.remove(entry := self.entries.pop(conversation, None))
        return entry

    def _total_bytes(self, *caches: SlotCache, a_call: int = CHECKPOINTS_A_CALL) -> float:
        """`a_call` is how many checkpoints each call is taken to have left."""
        fixed, per_token = self._caps.state_bytes
        checkpoints = sum(min(MAX_CHECKPOINTS, a_call * len(cache.call_starts)) for cache in caches)
        states = len(caches) + checkpoints * self._caps.memory.uses_checkpoints
        return fixed * states + per_token * sum(cache.held_tokens for cache in caches)
