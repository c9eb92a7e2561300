"""Snapshots of a sliding-window model under `--swa-full`.

Newer builds save only the last window of such a model, yet believe that a restored slot can roll back anywhere. A
rollback below the restored length then answers wrongly. So no request that could cause one may reach that slot.
"""

from policies.contents import Content
from policies.slots import Slot
from policies.snapshots import Snapshot
from policies.state import ServerState
from policies.tokens import common_prefix
from policies.traits import Rewind
from policies.turns import Turn


def is_cut_to_window(snapshot: Snapshot, state: ServerState) -> bool:
    """A whole cache grows by the same bytes with every token."""
    fixed, per_token = state.traits.file_growth
    return snapshot.size_bytes < fixed + per_token * (snapshot.held_tokens - 0.5)


def observe_snapshot(snapshot: Snapshot, state: ServerState) -> None:
    if is_cut_to_window(snapshot, state) and state.traits.rewind is Rewind.ANYWHERE:
        state.traits.rewind = Rewind.CHECKPOINTS  # from here on, files are cut where a later prompt holds all of them


def allows_restore(snapshot: Snapshot, state: ServerState) -> bool:
    if not is_cut_to_window(snapshot, state):
        return True
    leases = (lease for lease in state.leases() if not lease.is_over)
    return state.traits.needs_checkpoints and not any(may_land_anywhere(each.turn, each.slot) for each in leases)


def may_land_anywhere(turn: Turn, slot: Slot | None) -> bool:
    return slot is None or not turn.can_be_pinned or turn.width != 1


def would_roll_back_too_far(turn: Turn, content: Content) -> bool:
    if not content.window_floor:
        return False
    return turn.tokens is None or common_prefix(content.known_tokens, turn.tokens[:-1]) < content.window_floor
