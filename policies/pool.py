"""A context pool that all slots share: when it overflows, every running request dies."""

from policies.contents import Content
from policies.placement import expected_loss_tokens, is_live
from policies.slots import Slot
from policies.state import Census, ServerState
from policies.turns import Lease, Turn

_MIN_REPLY_TOKENS = 128
_CENSUS_TURNS = 16  # a census that is still open after this many turns gives way to a new one


def reserved_tokens(turn: Turn, state: ServerState) -> int:
    """The prompt, perhaps only estimated, and a usual reply."""
    return _with_reply(turn, turn.size_tokens, 0, state)


def most_tokens(lease: Lease, state: ServerState) -> int:
    """What the request may come to hold. Unlike an estimate, this never takes a prompt for less than it is."""
    turn, outcome = lease.turn, lease.outcome
    seen = lease.slot.busy_tokens if lease.slot is not None else 0
    prompt = turn.exact_tokens or (seen if lease.has_first_token else 0) or turn.bound_tokens
    return _with_reply(turn, prompt, max(seen - prompt, outcome.reply_tokens if outcome else 0), state)


def running_tokens(state: ServerState) -> int:
    """Also counts what runs with nobody waiting for it: a request whose client left, or one sent around the proxy."""
    unattended = (slot for slot in state.table.slots if slot.holder is None and slot.unsure_from is not None)
    usual = _usual_reply_tokens(state)
    tokens = sum(max(slot.abandoned_tokens, slot.busy_tokens and slot.busy_tokens + usual) for slot in unattended)
    return tokens + sum(most_tokens(lease, state) for lease in state.leases())


def must_wait(turn: Turn, state: ServerState) -> bool:
    """A request alone is always let through, and so is one that the server will refuse as too long."""
    traits = state.traits
    if turn.tokens is not None and len(turn.tokens) >= traits.context_tokens:
        return False
    if _runs_alone(turn, state) or any(_runs_alone(lease.turn, state) for lease in state.leases()):
        return any(state.leases()) or running_tokens(state) > 0
    if not traits.may_share_pool or not (running := running_tokens(state)):
        return False
    return running + _with_reply(turn, turn.exact_tokens or turn.bound_tokens, 0, state) > traits.context_tokens


def uncounted(state: ServerState) -> list[Turn]:
    """The requests whose real size might let a waiting one start."""
    has_room = state.traits.may_share_pool and len(state.table.claims) < len(state.table.slots)
    waiting = [turn for turn in state.queue[: len(state.table.slots)] if has_room and must_wait(turn, state)]
    running = [lease.turn for lease in state.leases()] if waiting else []
    return [turn for turn in (*running, *waiting) if turn.exact_tokens is None]


def _runs_alone(turn: Turn, state: ServerState) -> bool:
    traits = state.traits
    # Another request's start could clear the slot that was prepared for it, and send it to the RAM cache.
    may_be_misled = not turn.can_be_pinned and traits.distrusts_ram_cache and traits.clears_idle_slots is not False
    return may_be_misled or (turn.runs_alone and traits.shares_pool is not False)


def _with_reply(turn: Turn, prompt: int, generated: int, state: ServerState) -> int:
    """Agents ask for a `max_tokens` far above what they use."""
    reply = generated + _usual_reply_tokens(state)
    if turn.max_tokens is not None:
        reply = min(reply, turn.max_tokens)
    return prompt + reply * max(1, turn.width)


def _usual_reply_tokens(state: ServerState) -> int:
    return int(max(_MIN_REPLY_TOKENS, min(2 * (state.costs.reply_tokens or 0), state.traits.context_tokens / 16)))


def slots_at_risk(turn: Turn, target: Slot | None, state: ServerState, now: float) -> list[Slot]:
    """The idle slots that must go to make room, cheapest first. The server itself would purge by lowest id."""
    if state.traits.shares_pool is False or not state.traits.uses_snapshots:
        return []
    if turn.size_tokens >= state.traits.context_tokens:
        return []
    idle = [
        s for s in state.table.slots if s is not target and not isinstance(s.holder, Lease) and s.content.held_tokens
    ]
    held = sum(slot.content.held_tokens for slot in idle)
    running = sum(reserved_tokens(lease.turn, state) for lease in state.leases() if not lease.is_over)
    excess = held + running + reserved_tokens(turn, state) - state.traits.context_tokens
    if excess <= 0:
        return []
    if state.traits.shares_pool is None:
        return idle  # any of them may be purged
    chosen = []
    for slot in sorted(idle, key=lambda slot: (is_live(slot.content), expected_loss_tokens(slot, now))):
        if excess > 0:
            chosen.append(slot)
            excess -= slot.content.held_tokens
    return chosen


def is_overfull(state: ServerState) -> bool:
    def tokens(slot: Slot) -> int:
        reserved = reserved_tokens(slot.holder.turn, state) if isinstance(slot.holder, Lease) else 0
        return max(slot.content.held_tokens, reserved)

    return sum(map(tokens, state.table.slots)) > state.traits.context_tokens


def take_census(ended: Slot, state: ServerState) -> None:
    """Call when a request has just ended in this slot."""
    census = state.census
    if state.traits.shares_pool is False or state.traits.clears_idle_slots:
        state.census = None
        return
    if census is not None and census.unconfirmed and census.age_turns < _CENSUS_TURNS and not state.traits.shares_pool:
        census.age_turns += 1
        return
    idle = {s.id: s.content.held_tokens for s in state.table.free_slots() if s is not ended and s.content.held_tokens}
    generating = (lease for lease in state.leases() if lease.has_first_token and lease.slot is not ended)
    confirmed = ended.content.held_tokens + sum(lease.position for lease in generating if not lease.is_over)
    if confirmed + sum(idle.values()) > state.traits.context_tokens:
        state.census = Census(confirmed, idle)
        _conclude(state)


def observe_survival(slot: Slot, held_tokens: int, state: ServerState) -> None:
    """The slot still holds at least this much."""
    if state.census is not None and slot.id in state.census.unconfirmed:
        state.census.confirmed_tokens += min(held_tokens, state.census.unconfirmed.pop(slot.id))
        _conclude(state)


def observe_size(slot: Slot, held_tokens: int, state: ServerState) -> None:
    """The slot is idle and holds exactly this much."""
    traits, content = state.traits, slot.content
    in_census = state.census is not None and slot.id in state.census.unconfirmed
    if held_tokens and content.is_empty:  # a restore, say, that an earlier proxy had sent
        state.replace(slot, Content(is_known=False, held_tokens=held_tokens))
    elif held_tokens:
        if content.idle_during_launch and content.held_tokens:
            traits.clears_idle_slots = False
        content.held_tokens = held_tokens
        observe_survival(slot, held_tokens, state)
    elif content.held_tokens:
        if (in_census or is_overfull(state)) and traits.shares_pool is None:
            traits.shares_pool = True
        elif content.idle_during_launch and traits.clears_idle_slots is None:
            traits.clears_idle_slots = traits.shares_pool = True
        state.replace(slot, Content())


def _conclude(state: ServerState) -> None:
    assert state.census is not None
    if state.traits.shares_pool is None and state.census.confirmed_tokens > state.traits.context_tokens:
        state.traits.shares_pool, state.census = False, None
