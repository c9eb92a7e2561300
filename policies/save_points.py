"""Where a prefill stops to be saved, so that no other request has to prefill that prefix again."""

import itertools
import math
from collections.abc import Iterator

from policies.conversations import Role
from policies.costs import MIN_GAIN_TOKENS
from policies.prompts import Landmarks
from policies.snapshots import Kind
from policies.state import ServerState
from policies.tokens import Tokens, common_prefix
from policies.traits import Rewind
from policies.turns import Lease

# How many restores to expect of a snapshot.
_SURE, _LIKELY, _UNLIKELY = 1.0, 0.25, 0.05
_MIN_PREAMBLE_TOKENS = 32  # a shorter one is not worth the decode call of a stop
_MAX_RUNGS = 16
_FIRST_RUNG_TOKENS = 1024
_MAX_WAITING_COMPARED = 64


def save_points(lease: Lease, tokens: Tokens, landmarks: Landmarks, state: ServerState, now: float) -> dict[int, Kind]:
    """Those at or after the lease's position, in order."""
    if not lease.may_save or not state.traits.uses_snapshots:
        return {}
    turn = lease.turn
    scope = turn.scope.within(state.traits.namespace)
    rewinds = not state.traits.needs_checkpoints
    matches = [match.reusable_tokens for match in state.catalog.matches(scope, tokens, rewinds)]
    is_disturbing = state.others_are_generating(turn)
    points: dict[int, Kind] = {}
    for wanted, uses, kind in sorted(_candidates(lease, tokens, landmarks, state), key=lambda c: (c[0], -c[1])):
        position = min(wanted, len(tokens) - 2)  # a reference takes one more token, and the request needs the last
        if position < lease.position or position > landmarks.tail:
            continue
        covered = max([0, *points, *(min(m, position) for m in matches if rewinds or m <= position)])
        stalls = is_disturbing and state.costs.save.seconds(position, now) > state.costs.prefill_seconds(
            state.traits.ubatch
        )
        if state.costs.save_pays(position, position - covered, now, uses) and (uses == _SURE or not stalls):
            points[position] = kind
    return points


def _candidates(
    lease: Lease, tokens: Tokens, landmarks: Landmarks, state: ServerState
) -> Iterator[tuple[int, float, Kind]]:
    turn, traits = lease.turn, state.traits
    assert turn.prompt is not None
    for other in _other_prompts(lease, state):
        yield min(common_prefix(other, tokens), landmarks.tail), _SURE, Kind.SHARED
    if landmarks.preamble >= _MIN_PREAMBLE_TOKENS:
        yield landmarks.preamble, _LIKELY, Kind.SHARED
    if turn.conversation is None or turn.conversation.role is Role.SIDE:
        return
    is_first_turn = turn.conversation.turns == 0
    if _leaves_no_checkpoint_at_tail(lease, len(tokens), landmarks.tail, state):
        yield landmarks.tail, _SURE, Kind.CONVERSATION
    elif is_first_turn and len(state.table.claims) == 1 and not state.queue:
        yield landmarks.tail, _UNLIKELY, Kind.CONVERSATION
    if not traits.needs_checkpoints:
        return
    if state.others_are_generating(turn):  # the checkpoints of a paced prefill push out the older ones
        for cut in (landmarks.last_user, landmarks.next_user_turn):
            if landmarks.tail - cut > 4 * traits.ubatch:
                yield cut, _SURE, Kind.CONVERSATION
    if is_first_turn:
        top = landmarks.preamble if turn.prompt.outline.has_history else landmarks.tail
        # Each stop costs decode calls, and beside a stream also the steps that pass until the next request.
        batches = max(1 + top // (traits.ubatch * _MAX_RUNGS), 2 if state.others_are_generating(turn) else 1)
        spacing = batches * traits.ubatch
        for rung in range(math.ceil(_FIRST_RUNG_TOKENS / spacing) * spacing, top - spacing // 4, spacing):
            yield rung, _UNLIKELY, Kind.RUNG


def _leaves_no_checkpoint_at_tail(lease: Lease, size: int, tail: int, state: ServerState) -> bool:
    if state.traits.may_overwrite_window and lease.slot is not None and lease.slot.content.was_crowded:
        return True
    if state.traits.rewind is not Rewind.CHECKPOINTS or lease.slot is None:
        return state.traits.rewind is Rewind.NEVER
    existing = [checkpoint for checkpoint in lease.slot.content.checkpoints if checkpoint <= lease.position]
    expected = existing + state.traits.checkpoints_left(existing, lease.position, size)
    return tail - max((checkpoint for checkpoint in expected if checkpoint < tail), default=0) > MIN_GAIN_TOKENS


def _other_prompts(lease: Lease, state: ServerState) -> Iterator[Tokens]:
    turn = lease.turn
    for other in itertools.islice(state.queue, _MAX_WAITING_COMPARED):
        if other.tokens is not None and other.scope == turn.scope:
            yield other.tokens
    for slot in state.table.slots:
        if slot is not lease.slot and slot.content.scope == turn.scope:
            yield slot.content.known_tokens
    own_id = turn.conversation.id if turn.conversation else None
    for snapshot in state.catalog.in_scope(turn.scope.within(state.traits.namespace)):
        if snapshot.conversation_id != own_id:
            yield snapshot.tokens
