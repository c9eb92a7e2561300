"""Whether a call may reuse what a slot holds. Every prompt that the proxy sends or forwards asks here first.

llama-server can reuse state that is wrong, and answer from it under a 200:

- Under `--swa-full`, a file or the RAM cache holds only a model's last window, yet the server rolls back into it.
- Under `--swa-full`, the slots of a shared pool also overwrite what has left each other's window.
- Neither a slot nor the RAM cache remembers the LoRA scales that its state was computed with.

On a server where one of these can happen, a slot is unsafe unless the proxy knows why it is safe.
"""

from policies.contents import Content, Ending, Scope
from policies.costs import MIN_GAIN_TOKENS
from policies.slots import SlotTable
from policies.snapshots import Snapshot
from policies.tokens import Tokens, common_prefix
from policies.traits import Rewind, Traits
from policies.turns import Lease, Turn

LARGEST_WINDOW_TOKENS = 8192  # of the models that llama.cpp runs


def may_reuse(content: Content, scope: Scope, tokens: Tokens, traits: Traits) -> bool:
    """For a call that is pinned to the slot."""
    shared = min(common_prefix(content.known_tokens, tokens), len(tokens) - 1) if traits.is_guarded else 0
    return _is_safe(content, scope, shared, len(tokens), traits)


def may_answer_from(content: Content, turn: Turn, traits: Traits) -> bool:
    """The same for the client's own request, which the proxy may be unable to render."""
    if turn.tokens is not None:
        return may_reuse(content, turn.scope, turn.tokens, traits)
    conversation, shared = turn.conversation, 0
    is_next_turn = turn.extends and not turn.change.may_drop_thoughts and not content.window_floor
    if conversation is not None and content.conversation is conversation and content.prompt and is_next_turn:
        shared = conversation.prompt_tokens - MIN_GAIN_TOKENS
    return _is_safe(content, turn.scope, shared, turn.size_tokens, traits)


def may_build_on(content: Content, turn: Turn, traits: Traits) -> bool:
    """Whether the slot can be brought to the turn's prompt, if need be in several calls."""
    if turn.tokens is None or not traits.distrusts_ram_cache:
        return may_answer_from(content, turn, traits)
    shared = max(MIN_GAIN_TOKENS, common_prefix(content.known_tokens, turn.tokens))
    return may_reuse(content, turn.scope, turn.tokens[: longest_prompt(shared)], traits)


def longest_prompt(shared_tokens: int) -> int:
    """The server turns to its RAM cache if a slot holds too little of a prompt. Half is enough for usual settings."""
    return 2 * shared_tokens - 1


def may_land_anywhere(turn: Turn, has_slot: bool) -> bool:
    return not has_slot or not turn.can_be_pinned or turn.width != 1


def is_safe_for_any_prompt(content: Content, turn: Turn, traits: Traits) -> bool:
    """For a slot that the server may pick by itself."""
    if (content.is_known and content.held_tokens <= 1) or not traits.is_guarded:
        return True
    can_roll_back = not content.window_floor and not _is_overwritten(content, traits)
    return content.is_known and can_roll_back and not _has_other_lora(content, turn.scope, traits)


def is_cut_to_window(snapshot: Snapshot, traits: Traits) -> bool:
    """A whole cache grows by the same bytes with every token."""
    fixed, per_token = traits.file_growth
    return snapshot.size_bytes < fixed + per_token * (snapshot.held_tokens - 0.5)


def observe_snapshot(snapshot: Snapshot, traits: Traits) -> None:
    if is_cut_to_window(snapshot, traits):
        traits.saves_whole_state = False
        if traits.rewind is Rewind.ANYWHERE:
            traits.rewind = Rewind.CHECKPOINTS  # from here on, files are cut where a later prompt holds all of them
    elif traits.saves_whole_state is None and snapshot.held_tokens > (traits.window_tokens or LARGEST_WINDOW_TOKENS):
        traits.saves_whole_state = True


def observe_crowding(table: SlotTable, traits: Traits) -> None:
    """Call after any change. A server that clears idle slots does so before it computes anything."""
    if not traits.may_overwrite_window:
        return
    leases = [claim for claim in table.claims if isinstance(claim, Lease)]
    idle = [s for s in table.slots if not isinstance(s.holder, Lease) and not s.content.is_empty]
    if len(leases) + (0 if traits.clears_idle_slots else len(idle)) > 1:
        for slot in (*idle, *(lease.slot for lease in leases if lease.slot is not None)):
            slot.content.was_crowded = True


def _is_safe(content: Content, scope: Scope, shared: int, size: int, traits: Traits) -> bool:
    if content.is_empty:
        return True  # a pin to an empty slot skips the RAM cache
    if _has_other_lora(content, scope, traits):
        return False
    if not traits.is_guarded:
        return True
    if not content.is_known or shared < content.window_floor:
        return False
    if _is_overwritten(content, traits) and not (content.ending is Ending.EXACT and shared == content.held_tokens):
        return False
    # The server also turns to its RAM cache if it would keep under half of the slot.
    stays = content.ending is not Ending.CUT_SHORT and max(content.held_tokens, size) <= longest_prompt(shared)
    return stays or not traits.distrusts_ram_cache


def _is_overwritten(content: Content, traits: Traits) -> bool:
    return traits.may_overwrite_window and content.was_crowded


def _has_other_lora(content: Content, scope: Scope, traits: Traits) -> bool:
    if content.scope is None:
        return traits.mixes_adapters
    return traits.has_adapters and content.scope.lora != scope.lora
