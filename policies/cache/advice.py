"""Which flags would serve a server's user better."""

from policies.cache.capabilities import Capabilities
from policies.flags.recommended import safe_batch, usual_flags
from policies.views import Advice


def advice(caps: Capabilities, *, has_queued: bool) -> tuple[Advice, ...]:
    """Returns the flags that would make a server work better, each with the reason, as advice for its user.

    `has_queued` is True once a request has arrived while the server was busy with another.
    """
    found = []
    # A second cache may be an indexer's, so only the model's file or a snapshot's size proves a window.
    has_window = caps.info.window_tokens or caps.saves_whole_state is False
    keeps_whole_window = caps.keeps_checkpoints is False and caps.memory.rolls_back_anywhere and has_window
    if keeps_whole_window and caps.may_overwrite_window:
        why = "under --swa-full the slots of a shared pool overwrite each other, so every turn needs a restore"
        found.append(Advice("window-overwritten", "-np 1", f"{why}; dropping --swa-full mends it too"))
    if keeps_whole_window and caps.may_lose_window and caps.pins_use_ram_cache:
        why = "this model's whole window is kept, and then the RAM cache gives wrong answers; the proxy avoids it"
        found.append(Advice("ram-cache-unsafe", usual_flags(can_save=caps.can_save, keeps_whole_window=True), why))
    was_not_added = caps.info.is_in_router or not caps.info.is_private
    if has_window and was_not_added and caps.info.settings and (batch := safe_batch(caps.info.settings)):
        why = "a batch of several ubatches can drop a part of this model's sliding window, which changes answers"
        found.append(Advice("window-batches", f"-b {batch}", why))
    if not caps.can_save and caps.info.has_projector:
        why = "older builds cannot save slots while a projector is loaded"
        found.append(Advice("mmproj-blocks-saving", "--slot-save-path DIR, and --no-mmproj or a newer build", why))
    elif not caps.can_save:
        why = "without snapshots a shared prefix is prefilled once per slot, and nothing survives a restart"
        found.append(Advice("no-slot-saving", usual_flags(), why))
    # Otherwise the advice above already includes this flag.
    if caps.clears_idle_slots and (caps.can_save or caps.info.has_projector):
        why = "the server clears idle slots, so it picks the slots itself and agents overwrite each other"
        found.append(Advice("idle-slots-cleared", usual_flags(can_save=True), why))
    if caps.ignores_cache:
        why = "the server prefills every prompt again, so the proxy no longer warms slots"
        found.append(Advice("no-prompt-cache", "--cache-prompt", why))
    if caps.info.slot_count == 1 and has_queued and not keeps_whole_window:
        why = "requests have waited for the only slot; more slots run them together, and can use more VRAM"
        found.append(Advice("single-slot", "-np 4 -kvu", why))
    return tuple(found)
