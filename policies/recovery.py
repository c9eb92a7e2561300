"""After non-finite logits. In a shared pool one prompt's NaN spreads to whatever is computed beside it."""

from policies.contents import Content
from policies.slots import Slot
from policies.state import ServerState
from policies.turns import Lease

_MAX_DOUBTS = 4


def can_spread(state: ServerState) -> bool:
    return state.traits.slot_count > 1 and state.traits.shares_pool is not False


def is_exposed(lease: Lease, state: ServerState) -> bool:
    """Another request's NaN could reach this one, even halfway through its reply."""
    return can_spread(state) and (lease.had_company or state.faults > 0)


def ran_beside_fault(lease: Lease, state: ServerState) -> bool:
    return can_spread(state) and state.faults > lease.faults_before


def unjudged_neighbours(lease: Lease, state: ServerState) -> list[Lease]:
    """A replay cannot show NaN that came from a neighbour. Only that neighbour's own reply can."""
    others = (other for other in state.leases() if other is not lease and other.has_computed and not other.is_over)
    return [other for other in others if not other.seems_sound] if can_spread(state) else []


def observe_end(lease: Lease, state: ServerState) -> None:
    """A request that ends before it has shown sound logits leaves its prompt for its neighbours to check."""
    is_judged = lease.has_sound_prompt or lease.passed_logit_check
    if (lease.outcome or lease.prefills) and not is_judged and lease.turn.prompt is not None and can_spread(state):
        for other in state.leases():
            other.doubtful_prompts = [*other.doubtful_prompts[-_MAX_DOUBTS + 1 :], lease.turn.prompt]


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
