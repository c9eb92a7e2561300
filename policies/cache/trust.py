"""Whether a call may reuse what a slot holds. Every prompt that is sent or forwarded asks here first.

llama-server can reuse state that is wrong, and answer from it under a 200:

- Under `--swa-full`, a file or the RAM cache holds only a model's last window, yet the server rolls back into it.
- Under `--swa-full`, the slots of a shared pool also overwrite what has left each other's window.
- Neither a slot nor the RAM cache remembers the LoRA scales that its state was computed with.

On a server where one of these can happen, a slot is unsafe unless the proxy knows why it is safe.
"""

from policies.cache.capabilities import Capabilities
from policies.cache.memory import Full, Windowed
from policies.cache.slot_cache import Ending, Scope, SlotCache
from policies.records import Snapshot

LARGEST_WINDOW_TOKENS = 8192  # of the models that llama.cpp runs


def is_safe(cache: SlotCache, scope: Scope, shared: int, size: int, caps: Capabilities) -> bool:
    """For a prompt of `size` tokens that is pinned to the slot, and has `shared` in common with it."""
    if cache.is_empty:
        return True  # a pin to an empty slot skips the RAM cache
    if _has_other_lora(cache, scope, caps):
        return False
    if not caps.is_guarded:
        return True
    shared = min(shared, size - 1)
    if not cache.is_known or shared < cache.window_floor:
        return False
    if _is_overwritten(cache, caps) and not (cache.ending is Ending.EXACT and shared == cache.held_tokens):
        return False
    stays = cache.ending is not Ending.CUT_SHORT and max(cache.held_tokens, size) <= longest_without_swap(shared)
    return stays or not caps.distrusts_ram_cache


def is_safe_for_any_prompt(cache: SlotCache, scope: Scope, caps: Capabilities) -> bool:
    """For a slot that the server may pick by itself."""
    if (cache.is_known and cache.held_tokens <= 1) or not caps.is_guarded:
        return True
    can_roll_back = not cache.window_floor and not _is_overwritten(cache, caps)
    return cache.is_known and can_roll_back and not _has_other_lora(cache, scope, caps)


def longest_without_swap(shared_tokens: int) -> int:
    """The server turns to its RAM cache if what is shared is under half of the slot, or too little of the prompt."""
    return 2 * shared_tokens - 1


def is_cut_to_window(snapshot: Snapshot, caps: Capabilities) -> bool:
    """A whole cache grows by the same bytes with every token."""
    fixed, per_token = caps.file_growth
    return snapshot.size_bytes < fixed + per_token * (snapshot.held_tokens - 0.5)


def observe_snapshot(snapshot: Snapshot, caps: Capabilities) -> None:
    if is_cut_to_window(snapshot, caps):
        caps.saves_whole_state = False
        if isinstance(caps.memory, Full):
            caps.memory = Windowed()
    elif caps.saves_whole_state is None and snapshot.held_tokens > (caps.window_tokens or LARGEST_WINDOW_TOKENS):
        caps.saves_whole_state = True


def _is_overwritten(cache: SlotCache, caps: Capabilities) -> bool:
    return caps.may_overwrite_window and cache.was_crowded


def _has_other_lora(cache: SlotCache, scope: Scope, caps: Capabilities) -> bool:
    if cache.scope is None:
        return caps.mixes_adapters
    return caps.info.has_adapters and cache.scope.lora != scope.lora
