"""Where a prefill stops to be saved, so that no other request has to prefill that prefix again."""

import itertools
import math
from collections.abc import Iterator

from policies.cache.costs import GUESS_S, MIN_GAIN_TOKENS
from policies.cache.memory import NO_CHECKPOINTS
from policies.calls import Save
from policies.prompts.tokens import before_picture
from policies.records import Kind, Snapshot
from policies.state.jobs import Attempt
from policies.state.server import Server
from policies.views import Role

# How many restores to expect of a snapshot.
_SURE, _LIKELY, _UNLIKELY = 1.0, 0.25, 0.05
_MIN_PREAMBLE_TOKENS = 32  # a shorter one is not worth the decode call of a stop
_MAX_INTERVALS = 16
_FIRST_INTERVAL_TOKENS = 1024
_MAX_WAITING_COMPARED = 64
_MAX_FORKS = 6  # the deepest places where stored prompts part from this one
_Candidate = tuple[int, float, Kind]


def may_save(attempt: Attempt) -> bool:
    has_failed = any(isinstance(entry.step.call, Save) and entry.failure for entry in attempt.log)
    return not has_failed and not attempt.job.is_unaided


def save_points(attempt: Attempt, server: Server) -> dict[int, Kind]:
    """Those at or after the attempt's position, in order."""
    job, costs, now = attempt.job, server.costs, server.now
    if not may_save(attempt) or not server.caps.uses_snapshots:
        return {}
    assert job.prompt is not None and job.tokens is not None and job.cut_points is not None
    candidates = (*_shared(attempt, server), *_own(attempt, server))
    # A stop for a guess would hold up all who wait.
    waiting = (other.conversation for other in server.queue if other.conversation is not None)
    is_full = len(server.table.claims) == server.info.slot_count > 2
    if job.prompt.fingerprint.is_raw or is_full or any(conversation.role is not Role.SIDE for conversation in waiting):
        candidates = tuple(candidate for candidate in candidates if candidate[1] == _SURE)
    points: dict[int, Kind] = {}
    for wanted, uses, kind in sorted(candidates, key=lambda candidate: (candidate[0], -candidate[1])):
        position = min(wanted, job.cut_points.tail, len(job.tokens) - 2)  # a reference takes one more token
        position = before_picture(job.tokens, position)
        # Before a long prefill has been timed, a slow machine looks like a costly call. A likely save goes ahead.
        is_doubtful = costs.seconds_per_prompt_token is None and costs.call_seconds < 2 * GUESS_S
        call_s = 0.0 if is_doubtful and uses >= _LIKELY else costs.call_seconds
        if position < attempt.position or (uses < _SURE and call_s + costs.save.seconds(position, now) > GUESS_S):
            continue
        covered = max([*points, server.covered(job.scope, job.tokens, position)])
        if server.save_pays(position, position - covered, uses, call_s * (position > attempt.position)):
            points[position] = kind
    return points


def _shared(attempt: Attempt, server: Server) -> Iterator[_Candidate]:
    job = attempt.job
    assert job.tokens is not None and job.cut_points is not None and job.conversation is not None
    for other in itertools.islice(server.queue, _MAX_WAITING_COMPARED):
        if other.tokens is not None and other.scope == job.scope:
            yield job.fork_from(other), _SURE, Kind.SHARED
    own_id = job.conversation.id
    for shared, holders in itertools.islice(server.sharing(job.scope, job.tokens), _MAX_FORKS):
        if any(h.conversation_id != own_id if type(h) is Snapshot else h is not attempt.slot for h in holders):
            yield shared, _SURE, Kind.SHARED
    if job.cut_points.preamble >= _MIN_PREAMBLE_TOKENS:
        yield job.cut_points.preamble, _LIKELY, Kind.SHARED


def _own(attempt: Attempt, server: Server) -> Iterator[_Candidate]:
    job, cuts, ubatch = attempt.job, attempt.job.cut_points, server.info.ubatch
    assert job.prompt is not None and cuts is not None and job.conversation is not None
    if job.conversation.role is Role.SIDE:
        return
    is_first_turn, is_paced = job.conversation.turns == 0, server.others_are_generating(job)
    is_alone = len(server.table.claims) == 1 and not server.queue
    if _cannot_return_to_tail(attempt, server):
        yield cuts.tail, _SURE, Kind.CONVERSATION
    elif is_first_turn and is_alone and not job.prompt.fingerprint.has_history:
        yield cuts.tail, _UNLIKELY, Kind.CONVERSATION
    if is_paced and server.caps.memory.uses_checkpoints:  # the checkpoints of its chunks push out the older ones
        for cut in (cuts.last_user, cuts.next_user_turn):
            if cuts.tail - cut > 4 * ubatch:
                yield cut, _SURE, Kind.CONVERSATION
    if is_first_turn and not server.caps.memory.restores_in_part:
        top = cuts.preamble if job.prompt.fingerprint.has_history else cuts.tail
        # Each stop costs decode calls, and beside a stream also the steps that pass until the next request.
        spacing = ubatch * max(1 + top // (ubatch * _MAX_INTERVALS), 1 + is_paced)
        for position in range(math.ceil(_FIRST_INTERVAL_TOKENS / spacing) * spacing, top - spacing // 4, spacing):
            yield position, _UNLIKELY, Kind.INTERVAL


def _cannot_return_to_tail(attempt: Attempt, server: Server) -> bool:
    job, memory, position = attempt.job, server.caps.memory, attempt.position
    assert attempt.slot is not None and job.tokens is not None and job.cut_points is not None
    if memory == NO_CHECKPOINTS or (server.caps.may_overwrite_window and attempt.slot.cache.was_crowded):
        return True
    existing = [checkpoint for checkpoint in attempt.slot.cache.checkpoints if checkpoint <= position]
    expected = existing + memory.checkpoints_left(existing, position, len(job.tokens), server.info.ubatch)
    nearest = max((checkpoint for checkpoint in expected if checkpoint < job.cut_points.tail), default=0)
    return (
        memory.uses_checkpoints and memory.name == "to-checkpoints" and job.cut_points.tail - nearest > MIN_GAIN_TOKENS
    )
