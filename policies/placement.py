"""Which slot a request gets: hard constraints first, then what costs the fewest tokens."""

from dataclasses import dataclass

from policies.contents import Content, Parked
from policies.costs import MIN_GAIN_TOKENS
from policies.prompts import CHARS_PER_TOKEN
from policies.slots import Slot
from policies.state import ServerState
from policies.tokens import common_prefix
from policies.turns import Reason, Turn

_HALF_FORGOTTEN_S = 30  # idle this long, a conversation is taken to be half as likely to return soon


@dataclass(frozen=True, slots=True)
class Placement:
    slot: Slot | None  # None leaves the choice to the server
    reason: Reason


_SERVERS_CHOICE = Placement(None, Reason.SERVER)


def place(turn: Turn, free: list[Slot], state: ServerState, now: float) -> Placement:
    """`free` holds the conversation's own slot if it has one, and only the client's if it asked for one."""
    traits, own = state.traits, state.slot_of(turn.conversation)
    if turn.client_slot is not None:
        return Placement(free[0], Reason.CLIENT)
    if turn.is_probe:
        return _cheapest(turn, free, state, now)
    if turn.prompt is None or turn.width != 1 or traits.picks_slots:
        return _SERVERS_CHOICE
    if not turn.can_be_pinned and (turn.prompt.chat is None or turn.is_unaided):
        return _SERVERS_CHOICE
    if traits.is_guarded:
        return Placement(own, Reason.WARM) if own is not None else _cheapest(turn, free, state, now)
    may_be_cleared = traits.clears_idle_slots is None and traits.slot_count > 1
    if own is not None:
        same_lora = own.content.scope == turn.scope
        if may_be_cleared and own.content.idle_during_launch and same_lora:
            return _SERVERS_CHOICE
        return Placement(own, Reason.WARM)
    if turn.tokens is not None and len(turn.tokens) >= traits.context_tokens:
        return _SERVERS_CHOICE  # it will be refused, and must evict nobody
    if any(not slot.content.is_known for slot in free) and _may_be_in_unknown_slot(turn, free, state):
        return _SERVERS_CHOICE
    if traits.snapshots_may_work:
        return _cheapest(turn, free, state, now)
    return _SERVERS_CHOICE if may_be_cleared else _without_snapshots(turn, free, state, now)


def is_live(content: Content) -> bool:
    return content.conversation is not None and not content.conversation.is_finished


def expected_loss_tokens(slot: Slot, now: float) -> float:
    content = slot.content
    if content.conversation is None:
        return 0 if content.is_known else content.held_tokens
    idle_s = 0 if content.conversation.is_running else now - slot.used_at
    return content.held_tokens * _HALF_FORGOTTEN_S / (_HALF_FORGOTTEN_S + idle_s)


def _cheapest(turn: Turn, free: list[Slot], state: ServerState, now: float) -> Placement:
    def rank(slot: Slot) -> tuple[int, float, bool, float]:
        content = slot.content
        if is_live(content):
            return 2 if content.parked is Parked.FULLY else 3, expected_loss_tokens(slot, now), True, slot.used_at
        if not content.is_known:
            return 1, content.held_tokens, True, slot.used_at
        gain = state.reusable(turn, content)
        return 0, -gain if gain >= MIN_GAIN_TOKENS else 0, not content.is_empty, slot.used_at

    slot = min(free, key=rank)
    if is_live(slot.content) or not slot.content.is_known:
        return Placement(slot, Reason.EVICT)
    return Placement(slot, Reason.EMPTY if slot.content.is_empty else Reason.SPARE)


def _without_snapshots(turn: Turn, free: list[Slot], state: ServerState, now: float) -> Placement:
    """A prefix cannot be copied here, and the RAM cache is all that remembers an evicted conversation."""
    assert turn.conversation is not None
    cheapest = _cheapest(turn, free, state, now)
    has_ram_cache = state.traits.has_ram_cache is not False
    if has_ram_cache and turn.conversation.may_be_in_ram_cache:
        return _SERVERS_CHOICE

    def net_gain(slot: Slot) -> int:
        holder = slot.content.conversation
        if holder is not None and (holder.is_sure_to_return(now) or holder.id == parent_id):
            return 0
        shared = _shared_tokens(turn, slot.content)
        return shared - (slot.content.held_tokens - shared if is_live(slot.content) else 0)

    parent_id = turn.conversation.parent_id
    similar = max(free, key=net_gain)
    if net_gain(similar) >= MIN_GAIN_TOKENS:
        return Placement(similar, Reason.PREFIX)
    return _SERVERS_CHOICE if has_ram_cache and cheapest.reason is Reason.EVICT else cheapest


def _shared_tokens(turn: Turn, content: Content) -> int:
    if turn.tokens is not None:
        return common_prefix(content.known_tokens, turn.tokens)
    assert turn.prompt is not None
    ours, theirs = turn.prompt.outline, content.conversation.outline if content.conversation else None
    return ours.preamble_chars // CHARS_PER_TOKEN if theirs and theirs.preamble == ours.preamble else 0


def _may_be_in_unknown_slot(turn: Turn, free: list[Slot], state: ServerState) -> bool:
    """After a restart of the proxy only the server knows what its slots hold, and it picks the best match."""
    assert turn.prompt is not None
    tokens, landmarks = turn.tokens, turn.prompt.landmarks
    if tokens is None or landmarks is None:
        return True
    if state.traits.needs_probe:  # stored snapshots wait for the probe, which needs a slot
        stored = (common_prefix(snapshot.tokens, tokens) for snapshot in state.catalog.all())
        known = max(stored, default=0)
    else:
        known = state.covered(turn, tokens)
    if not turn.prompt.outline.has_history:
        if state.traits.snapshots_may_work and any(s.content.is_known and not is_live(s.content) for s in free):
            return False  # a first turn could gain a system prompt there, and would wipe a whole conversation
        in_slots = max(common_prefix(slot.content.known_tokens, tokens) for slot in state.table.slots)
        return max(known, in_slots) + MIN_GAIN_TOKENS < landmarks.preamble
    return known + MIN_GAIN_TOKENS < landmarks.last_reply
