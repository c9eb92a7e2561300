"""Where a request's prefill stops: to be saved, to coalesce, to pace, to steer, or to keep out of the RAM cache."""

import itertools
import math
from collections.abc import Iterator

from policies.cache.costs import BATCH_TOKENS, GUESS_S, MIN_GAIN_TOKENS
from policies.cache.model import longest_without_swap
from policies.cache.slot_cache import Ending
from policies.calls import Prefill, Save
from policies.planning import delays, gate
from policies.planning.rules import Decision, Plan, save_exactly
from policies.prompts.fingerprint import CHECKPOINT_DISTANCE, CHECKPOINT_SPACING
from policies.prompts.tokens import after_picture, before_picture, common_prefix
from policies.records import Kind
from policies.state.jobs import Attempt, Job
from policies.state.server import Server
from policies.state.steps import Purpose, Step
from policies.views import Feature, Move, Role

MANY_MESSAGES = 8  # from so many messages on, a batch per user message is worth avoiding
_PACED_SHARE = 0.02  # the share of a prefill's time that the calls of its chunks may add
_LIKELY = 0.25  # restores to expect of a system prompt that no other prompt is known to share
_MIN_PREAMBLE_TOKENS = 32  # a shorter system prompt is not worth the extra decode call of a stop
_MAX_WAITING_COMPARED = 64
_MAX_FORKS = 6  # only so many of the deepest places where stored prompts part from this one are considered


def prefill_to(end: int, attempt: Attempt, server: Server, purpose: Purpose, *, min_reuse: int = 0) -> Plan:
    """Returns a plan that prefills a request's prompt up to the token position `end`.

    The prefill leaves the same rollback checkpoints in that part as the client's own request would.
    """
    job, position = attempt.job, attempt.position
    assert job.tokens is not None and job.cut_points is not None
    end, users = after_picture(job.tokens, end), server.query(job).user_starts * server.caps.memory.has_checkpoints
    # From this position on, the server makes a checkpoint itself.
    last = end - CHECKPOINT_DISTANCE * server.caps.memory.checkpoints_near_end
    marks = tuple(sorted({at for at in users if max(1, position) <= at < last}))
    # The prefill's logits are checked, so that no NaN is ever saved.
    return [Step(purpose, Prefill(job.tokens, end, position, marks, 1, min_reuse=min_reuse, is_for_client=True))]


def save_here(attempt: Attempt, server: Server) -> Decision | None:
    cache, position = attempt.cache, attempt.position
    is_there = cache.ending is Ending.EXACT and len(cache.tokens) == position and cache.is_sound
    if not is_there or (kind := _save_points(attempt, server).get(position)) is None:
        return None
    assert attempt.job.tokens is not None
    # Another slot's batch may have taken the oldest cell of this slot's window.
    is_exposed = server.caps.shares_window_cells and attempt.had_company
    again = Step(Purpose.SECURE, Prefill(attempt.job.tokens, position, position, logprobs=1, is_for_client=True))
    return save_exactly([again] * is_exposed, Step(Purpose.SAVE, Save(), position, kind), server)


def stay_out_of_the_ram_cache(attempt: Attempt, server: Server) -> Decision | None:
    """Returns a step that prefills so little more of a prompt that the server will not look into its RAM cache.

    This is for a server whose RAM cache can give wrong answers. Returns None on any other, or if no such step is
    needed.
    """
    job, position = attempt.job, attempt.position
    assert job.cut_points is not None
    end = longest_without_swap(position)
    if not server.caps.distrusts_ram_cache or position < MIN_GAIN_TOKENS or end >= job.size_tokens:
        return None
    end = min(end, max(job.cut_points.tail, position + 1), _next_save_point(attempt, server) or end)
    return prefill_to(end, attempt, server, Purpose.PREFILL)


def pace(attempt: Attempt, server: Server) -> Decision | None:
    """Returns a step that prefills the next chunk of a long prompt while other slots generate; None if no chunk is due.

    A whole batch at once would freeze the other slots' streams.
    """
    job, chunk = attempt.job, chunk_tokens(attempt.job, server)
    assert job.cut_points is not None
    if server.caps.clears_idle_slots is None or job.size_tokens - attempt.position <= chunk * (
        2 - attempt.has_prefilled
    ):
        return None
    end = max(attempt.position, server.most_shared(job, attempt.cache)) + chunk
    is_first_stop = end < (_next_save_point(attempt, server) or job.cut_points.tail)
    return prefill_to(end, attempt, server, Purpose.CHUNK) if is_first_stop else None


def reach_a_save_point(attempt: Attempt, server: Server) -> Decision | None:
    end = _next_save_point(attempt, server)
    return prefill_to(end, attempt, server, Purpose.PREFILL) if end else None


def coalesce(attempt: Attempt, server: Server) -> Decision | None:
    """Returns a step that prefills a prompt's many short messages in whole batches, or None if that would not help.

    Left to itself, the server may give each message a batch of its own.
    """
    job, caps, cuts = attempt.job, server.caps, attempt.job.cut_points
    assert job.prompt is not None and cuts is not None
    uncached = job.size_tokens - attempt.position
    messages = len(job.prompt.fingerprint.messages) * uncached // job.size_tokens
    messages = max(messages, job.change.new_messages if job.extends else 0)
    if caps.splits_batches is False or Feature.COALESCING in caps.without or messages < MANY_MESSAGES:
        return None
    if not 2 * CHECKPOINT_SPACING < uncached < messages * server.info.ubatch:
        return None
    # The prefill's checkpoint must not keep the server from making the one at the prompt's end.
    may_be_spaced = caps.memory.name is None or caps.memory.spacing
    end = min(cuts.last_message, cuts.tail - CHECKPOINT_SPACING) if may_be_spaced else cuts.last_message
    return prefill_to(end, attempt, server, Purpose.PREFILL) if end > attempt.position else None


def steer(attempt: Attempt, server: Server) -> Decision | None:
    """Returns a step that prefills the slot chosen for a request, so that the server picks it as the most similar.

    Returns None if the request can name its slot with `id_slot`, or if the server will pick that slot anyway.
    """
    job, tokens = attempt.job, attempt.job.tokens
    assert tokens is not None and job.cut_points is not None
    if job.request.can_be_pinned or attempt.position >= job.cut_points.tail:
        return None
    others = [slot.cache.known_tokens for slot in server.table.slots if slot is not attempt.slot]
    rival = max((common_prefix(each, tokens) for each in others), default=0)
    may_lose = (others or server.caps.is_guarded) and attempt.position <= max(rival, len(tokens) // 5)
    return prefill_to(job.cut_points.tail, attempt, server, Purpose.PREFILL) if may_lose else None


def chunk_tokens(job: Job, server: Server) -> int:
    """Returns how many tokens of a request to prefill at a time, so that other clients' streams do not freeze.

    That is the fewest whole ubatches for which the extra requests add only a small share of time. It returns the
    context size if the prefill is not to be split.
    """
    costs, ubatch = server.costs, server.info.ubatch
    tokens = ubatch * max(1, math.ceil(costs.call_seconds / _PACED_SHARE / costs.prefill_seconds(ubatch)))
    is_paced = Feature.PACING not in server.caps.without and server.others_are_generating(job)
    return tokens if is_paced and tokens < max(BATCH_TOKENS, ubatch + 1) else server.info.context_tokens


def may_save(attempt: Attempt) -> bool:
    has_failed = any(isinstance(entry.step.call, Save) and entry.failure for entry in attempt.log)
    return not has_failed and not attempt.job.is_unaided


def _next_save_point(attempt: Attempt, server: Server) -> int | None:
    is_exact = attempt.cache.ending is Ending.EXACT and attempt.cache.held_tokens == attempt.position
    return next((end for end in _save_points(attempt, server) if end > attempt.position or not is_exact), None)


def _save_points(attempt: Attempt, server: Server) -> dict[int, Kind]:
    """Returns the token positions at which a request's prefill should stop, because a cache file there would pay.

    The dict maps each position to the kind of file, in rising order from the position that the slot has reached.
    """
    job, costs = attempt.job, server.costs
    is_open = server.caps.uses_snapshots and gate.is_open(Move.SAVE, job, server)
    if not is_open or not may_save(attempt) or attempt.cache.is_approximate:
        return {}
    assert job.tokens is not None and job.cut_points is not None
    spare_s, points = delays.spare_seconds(job, attempt.reused, server), dict[int, Kind]()
    tried = {entry.step.tokens for entry in attempt.log if entry.step.purpose is Purpose.SAVE}
    for wanted, uses, kind in sorted(_candidates(attempt, server), key=lambda each: (each[0], -each[1])):
        # Room is left for one more token, which a reference needs.
        position = before_picture(job.tokens, min(wanted, job.cut_points.tail, len(job.tokens) - 2))
        call_s = delays.call_seconds(server) * (position > attempt.position)
        seconds = call_s + costs.save.seconds(position, server.now)
        if position < attempt.position or position in tried or seconds > min(spare_s, GUESS_S if uses < 1 else spare_s):
            continue
        gain = position - max([*points, server.covered(job.scope, job.tokens, position)])
        if server.save_pays(position, gain, uses, call_s + uses * costs.lost_draft_seconds):
            points[position] = kind
    return points


def _candidates(attempt: Attempt, server: Server) -> Iterator[tuple[int, float, Kind]]:
    """Yields the token positions where another prompt may start to differ from a request's, as places to save a file.

    With each position come how often that cache file is expected to be restored, and the kind of file.
    """
    job, tokens, cuts = attempt.job, attempt.job.tokens, attempt.job.cut_points
    assert tokens is not None and cuts is not None and job.conversation is not None
    for other in itertools.islice(server.queue, _MAX_WAITING_COMPARED):
        if other.tokens is not None and other.scope == job.scope:
            yield job.fork_from(other), 1, Kind.SHARED
    if job.conversation.role is Role.SIDE:
        return
    for cache in server.caches():
        if cache.scope == job.scope and cache.conversation not in (None, job.conversation):
            yield common_prefix(cache.known_tokens, tokens), 1, Kind.SHARED
    for shared, snapshots in itertools.islice(server.catalog.tree.sharing(server.key(job.scope), tokens), _MAX_FORKS):
        if any(snapshot.conversation_id != job.conversation.id for snapshot in snapshots):
            yield shared, 1, Kind.SHARED
    # A stop for a save that may never be read would hold up all who wait.
    is_awaited = any(other.conversation and other.conversation.role is not Role.SIDE for other in server.queue)
    is_full = len(server.table.claims) == server.info.slot_count > 2
    if cuts.preamble >= _MIN_PREAMBLE_TOKENS and not is_awaited and not is_full:
        yield cuts.preamble, _LIKELY, Kind.SHARED
    if server.caps.may_overwrite_window and attempt.cache.was_crowded:
        yield cuts.tail, 1, Kind.CONVERSATION  # the conversation's next turn cannot trust the slot
