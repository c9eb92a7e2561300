"""Whether a call may reuse what a slot holds. Every prompt that is sent or forwarded asks here first.

llama-server can reuse state that is wrong, and answer from it under a 200:

- Under `--swa-full`, a file or the RAM cache holds only a model's last window, yet the server rolls back into it.
- Under `--swa-full`, the slots of a shared pool also overwrite what has left each other's window.
- Neither a slot nor the RAM cache remembers the LoRA scales that its state was computed with.

On a server where one of these can happen, a slot is unsafe unless the proxy knows why it is safe.
"""

from policies.cache.capabilities import Capabilities
from policies.cache.model import longest_without_swap
from policies.cache.slot_cache import Ending, Scope, SlotCache


def is_safe(cache: SlotCache, scope: Scope, shared: int, size: int, caps: Capabilities) -> bool:
    """True if a prompt can be sent to a slot with this cached state with no risk that the server reuses wrong data.

    Wrong data is a partly lost sliding window, or state computed with other LoRA scales. The prompt has `size` tokens,
    of which `shared` are in common with the state.
    """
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
    """True if no prompt with this API key and these LoRA scales can get a wrong answer from a slot's cached state.

    The server may then be left to choose that slot by itself.
    """
    if (cache.is_known and cache.held_tokens <= 1) or not caps.is_guarded:
        return True
    can_roll_back = not cache.window_floor and not _is_overwritten(cache, caps)
    return cache.is_known and can_roll_back and not _has_other_lora(cache, scope, caps)


def _is_overwritten(cache: SlotCache, caps: Capabilities) -> bool:
    return caps.may_overwrite_window and cache.was_crowded


def _has_other_lora(cache: SlotCache, scope: Scope, caps: Capabilities) -> bool:
    if cache.scope is None:
        return caps.mixes_adapters
    return caps.info.has_adapters and cache.scope.lora != scope.lora
