"""Which server takes a new conversation: the one where it will start soonest."""

from policies.prompts import CHARS_PER_TOKEN, Outline
from policies.state import ServerState

_TURNS = 4  # a conversation stays with its server, so it meets the same crowd again


def expected_wait_seconds(outline: Outline, state: ServerState, arriving: list[Outline]) -> float:
    """`arriving` are the requests sent to this server that have no slot yet."""
    present = {slot.content.conversation.outline.preamble for slot in state.table.slots if slot.content.conversation}
    leases = [lease for lease in state.leases() if not lease.is_over]
    tokens = sum(max(0, lease.turn.size_tokens - lease.position) for lease in leases if not lease.has_first_token)
    for each in (*arriving, outline):
        tokens += (each.chars - (each.preamble_chars if each.preamble in present else 0)) // CHARS_PER_TOKEN
        present.add(each.preamble)
    ahead = len(leases) + len(arriving)
    # A turn in progress slows those beside it; with no slot free, whole turns must end first.
    turns = ahead / state.traits.slot_count + max(0, ahead + 1 - state.traits.slot_count)
    return state.costs.prefill_seconds(tokens) + _TURNS * turns * (state.costs.turn_seconds or 1.0)
