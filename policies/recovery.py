"""After non-finite logits. In a shared pool one prompt's NaN spreads to whatever is computed beside it."""

from policies.contents import Content
from policies.slots import Slot
from policies.state import ServerState
from policies.turns import Lease


def can_spread(state: ServerState) -> bool:
    return state.traits.slot_count > 1 and state.traits.shares_pool is not False


def is_exposed(lease: Lease, state: ServerState) -> bool:
    """Another request's NaN could reach this one, even halfway through its reply."""
    return can_spread(state) and (lease.had_company or state.faults > 0)


def ran_beside_fault(lease: Lease, state: ServerState) -> bool:
    return can_spread(state) and state.faults > lease.faults_before


def awaits_verdict(lease: Lease, state: ServerState) -> bool:
    """A replay cannot show NaN that came from a neighbour. Only that neighbour's own reply can."""
    others = (other for other in state.leases() if other is not lease and other.has_computed and not other.is_over)
    return can_spread(state) and not ran_beside_fault(lease, state) and any(not each.seems_sound for each in others)


def observe_end(lease: Lease, state: ServerState) -> None:
    is_judged = lease.has_sound_prompt or lease.passed_logit_check
    if lease.has_computed and not is_judged and lease.turn.prompt is not None and can_spread(state):
        for other in state.leases():
            other.had_doubtful_company |= other is not lease


def observe_fault(slot: Slot | None, tokens: int, state: ServerState) -> None:
    """The slot takes no more requests until it is cleaned, and in a shared pool neither does any other."""
    slot = slot or state.table.slots[0]
    state.faults += 1
    state.poisoned[slot] = max(tokens, state.poisoned.get(slot, 0))
    state.replace(slot, Content(is_known=False, held_tokens=tokens))


def suspects(state: ServerState) -> list[Slot]:
    """The slots to erase with the poisoned ones: those that ran beside another, and never showed sound logits."""
    if not can_spread(state):
        return []
    exposed = (slot for slot in state.table.slots if slot.content.had_company and not slot.content.is_sound)
    return list(dict.fromkeys([*state.poisoned, *exposed]))
