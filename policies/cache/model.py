"""llama-server's own rules for its caches: the choice of a slot, the swap with the RAM cache, and checkpoints.

One instance follows the real server. Another, in `baseline`, follows the same server as it would be with no proxy.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from policies.cache.capabilities import Capabilities
from policies.cache.slot_cache import Ending, Seat, SlotCache
from policies.prompts.fingerprint import CHECKPOINT_DISTANCE, Fingerprint
from policies.prompts.tokens import Tokens, common_prefix

# The server swaps if a prompt keeps less than the first share of its slot. It loads no entry of the RAM cache of which
# the prompt keeps less than the second share.
_KEPT_SHARE, _LOADED_SHARE = 0.5, 0.25
_CELL_BLOCK = 256  # a window's cells are rounded up to a multiple of this
_MAX_ENTRIES, _MAX_DROPPED = 64, 8
_Seat = TypeVar("_Seat", bound=Seat)


@dataclass(frozen=True, slots=True)
class Query:
    """A prompt as the server compares it with its caches."""

    tokens: Tokens  # may go on beyond `size`; for a prompt that was not rendered, an earlier turn's tokens
    size: int
    user_starts: tuple[int, ...] = ()  # where its first and its last user message start, as far as that is known
    follows: Fingerprint | None = None  # set if it was not rendered: the earlier request that it extends


@dataclass(frozen=True, slots=True)
class Start:
    """What a prompt starts from in one slot."""

    source: SlotCache  # the slot's own state, or an entry of the RAM cache
    shared: int
    reused: int
    swaps: bool = False
    moved_tokens: int = 0  # tokens moved between the slot and the RAM cache, in both directions


def shared_tokens(cache: SlotCache, query: Query) -> int:
    """Returns the most tokens that a cached state and a prompt can have in common.

    This is an upper bound, since only the server has seen a reply's tokens.
    """
    known = cache.known_tokens
    shared = common_prefix(known, query.tokens)
    goes_on = shared == len(known) > 0
    if query.follows is not None:
        goes_on = cache.is_of(query.follows) and shared == min(len(known), len(query.tokens))
    if cache.ending is Ending.REPLY and goes_on:
        is_changed = cache.prompt is not None and not cache.prompt.reply_returns
        shared = cache.held_tokens - cache.reply_tokens * is_changed
    return min(shared, cache.held_tokens, query.size)


def longest_without_swap(shared: int) -> int:
    """Returns the most tokens that a slot or a prompt can have before the server may turn to its RAM cache.

    `shared` is the length of their common prefix. While that is over half of each, the server surely keeps the slot's
    state, and does not swap it for a cached one.
    """
    return int(shared / _KEPT_SHARE) - 1


class ServerModel:
    def __init__(self, caps: Capabilities) -> None:
        self._caps = caps
        self.ram: list[SlotCache] = []  # the entries of the RAM cache, oldest first
        # The latest entries believed to be dropped. Sizes are estimates, so the server may still have them.
        self.dropped: deque[SlotCache] = deque(maxlen=_MAX_DROPPED)

    def pick(self, query: Query, idle: Sequence[_Seat]) -> _Seat:
        """Predicts the slot that the server chooses for a request that names no slot.

        That is the idle slot that shares most of the prompt, if it shares enough, or else the one idle for longest.
        """
        best = max(idle, key=lambda seat: shared_tokens(seat.cache, query))
        is_similar = self._is_similar(shared_tokens(best.cache, query), query)
        return best if is_similar else min(reversed(idle), key=lambda seat: seat.used_at)

    def start(self, query: Query, cache: SlotCache, *, is_pinned: bool = True) -> Start:
        """Predicts the cached state that a prompt would start from in a given slot, and how many tokens it would reuse.

        That state is the slot's own, or an entry that the server swaps in from its RAM cache. A request that names an
        empty slot skips the RAM cache.
        """
        shared, caps = shared_tokens(cache, query), self._caps
        may_swap = caps.pins_use_ram_cache and not cache.is_empty if is_pinned else caps.may_have_ram_cache
        if not may_swap or (self._is_similar(shared, query) and shared >= _KEPT_SHARE * cache.held_tokens):
            return Start(cache, shared, self._reused_in_place(cache, shared, query.size))
        ram = self._after_storing(cache)
        source, kept = cache, shared / cache.held_tokens if cache.held_tokens else -1.0
        for entry in ram:  # a later entry wins only if it shares more tokens and keeps a larger share of itself
            if (more := shared_tokens(entry, query)) > shared and kept < more / entry.held_tokens >= _LOADED_SHARE:
                source, shared, kept = entry, more, more / entry.held_tokens
        moved = cache.held_tokens * (cache in ram) + source.held_tokens * (source is not cache)
        reused = (self._reused_in_place if source is cache else self.reusable)(source, shared, query.size)
        return Start(source, shared, reused, True, moved)

    def reusable(self, cache: SlotCache, shared: int, size: int) -> int:
        """Returns how many of the `shared` tokens that a prompt has in common with a cached state need no prefill.

        Some models can roll back only to a checkpoint, and the server always computes a prompt's last token.
        """
        most = max(0, min(shared, size - 1))
        is_direct = self._caps.memory.rolls_back_anywhere or most == cache.held_tokens
        return most if is_direct else cache.checkpoint_before(most + 1)

    def checkpoints_after(self, before: Iterable[int], reused: int, query: Query) -> tuple[int, ...]:
        """Predicts the positions of a slot's checkpoints (saved states to roll back to) after a prompt's prefill.

        The prefill starts at position `reused`, and `before` holds the positions of the checkpoints until then.
        """
        caps, memory = self._caps, self._caps.memory
        kept, own = [at for at in before if at <= reused], list[int]()
        end, users = query.size - CHECKPOINT_DISTANCE, query.user_starts * memory.checkpoints_at_users
        near_end = (max(reused, end - caps.info.ubatch), end) * memory.checkpoints_near_end
        for at in sorted({at for at in (*users, *near_end) if max(1, reused) <= at < query.size}):
            is_due = at in near_end or at == users[-1] or not kept or at > kept[-1] + caps.checkpoint_step
            if not is_due or (memory.spacing and at <= max(kept, default=0) + memory.spacing):
                continue
            if len(kept) + 1 >= caps.max_checkpoints and not memory.spacing:
                kept = _thinned(kept, own, caps.checkpoint_step)
            kept = [*(each for each in kept[max(0, len(kept) + 1 - caps.max_checkpoints) :] if each != at), at]
            own.append(at)
        return tuple(kept) if caps.max_checkpoints else ()

    def would_drop(self, cache: SlotCache) -> list[SlotCache]:
        """Predicts which entries the server's RAM cache would evict to store a slot's state.

        If the state does not fit at all, the list holds only that state.
        """
        if not self._can_store(cache):
            return [cache]
        after = self._after_storing(cache)
        return [entry for entry in self.ram if entry not in after and not _contains(cache, entry)]

    def launch(self, query: Query, seat: Seat, *, is_pinned: bool) -> Start:
        """Updates the simulated server as it assigns a slot to a prompt, and returns the state the prompt starts from.

        That includes any swap of the slot's state with an entry of the server's RAM cache.
        """
        start = self.start(query, seat.cache, is_pinned=is_pinned)
        if start.swaps:
            self.store(seat.cache)
        if start.source is not seat.cache:
            self.ram.remove(start.source)
            seat.cache = start.source
        return start

    def store(self, cache: SlotCache) -> None:
        """Adds a copy of a slot's state to the proxy's simulation of the server's RAM cache.

        The entries that this evicts are noted.
        """
        self.dropped += self.would_drop(copy := replace(cache, idle_during_launch=False))
        self.ram = self._after_storing(copy)

    def compute(self, cache: SlotCache, query: Query, reused: int, ending: Ending, reply_tokens: int = 0) -> None:
        """Updates the record of a slot's contents for a request that reused `reused` tokens and computed the rest.

        Afterwards the record holds the prompt, the reply and the new checkpoints.
        """
        cache.checkpoints = self.checkpoints_after(cache.checkpoints, reused, query)
        known = reused if query.follows else query.size
        cache.tokens = query.tokens if len(query.tokens) <= known else query.tokens[:known]
        cache.ending, cache.held_tokens, cache.reply_tokens = ending, query.size + reply_tokens, reply_tokens
        cache.is_known = True
        cache.is_sound = cache.idle_during_launch = cache.may_be_continued = False

    def _reused_in_place(self, cache: SlotCache, shared: int, size: int) -> int:
        """Returns how many tokens of a prompt's common prefix with a slot the server reuses from that slot's own state.

        Beyond what `reusable` allows, a slot can roll back into the latest tokens that have left its sliding attention
        window, unless they came from a file.
        """
        caps, window = self._caps, self._caps.window_tokens or 0
        slack = caps.info.ubatch + _CELL_BLOCK + window * (caps.info.slot_count - 1) * caps.may_share_pool
        is_near = window and cache.held_tokens - shared <= slack and shared >= cache.restored_tokens
        return min(shared, max(0, size - 1)) if is_near else self.reusable(cache, shared, size)

    def _is_similar(self, shared: int, query: Query) -> bool:
        return 0 < self._caps.similarity < shared / max(1, query.size)

    def _size_bytes(self, cache: SlotCache) -> float:
        fixed, per_token = self._caps.state_bytes
        return fixed * (1 + len(cache.checkpoints)) + per_token * cache.held_tokens

    def _can_store(self, cache: SlotCache) -> bool:
        return self._caps.may_have_ram_cache and self._size_bytes(cache) <= self._caps.ram_bytes

    def _after_storing(self, cache: SlotCache) -> list[SlotCache]:
        if not cache.held_tokens or not self._can_store(cache) or any(_contains(each, cache) for each in self.ram):
            return self.ram
        ram = [*(entry for entry in self.ram if not _contains(cache, entry)), cache][-_MAX_ENTRIES:]
        excess = sum(map(self._size_bytes, ram)) - self._caps.ram_bytes
        while excess > 0 and ram:
            excess -= self._size_bytes(ram.pop(0))
        return ram


def _contains(longer: SlotCache, shorter: SlotCache) -> bool:
    """True if the cached state `longer` is known to start with all the tokens of the cached state `shorter`."""
    if shorter.prompt is not None and shorter.prompt is longer.prompt:
        return shorter.held_tokens <= longer.held_tokens and shorter.ending is longer.ending
    start, whole = shorter.known_tokens, longer.known_tokens
    last = min(len(start), shorter.held_tokens) - 1
    if not 0 <= last < len(whole) or start[last] != whole[last]:  # one token rules out nearly all, at little cost
        return False
    return shorter.held_tokens == shared_tokens(shorter, Query(whole, len(whole)))


def _thinned(checkpoints: list[int], own: list[int], step: int) -> list[int]:
    """Returns the positions of the checkpoints (states to roll back to) that a slot keeps when near its limit.

    The slot drops those within `step` tokens of the checkpoint before, except the `own` ones of the present request.
    """
    kept: list[int] = []
    for at in checkpoints:
        if at in own or not kept or at > kept[-1] + step:
            kept.append(at)
    return kept
