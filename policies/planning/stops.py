"""Where a prefill stops other than to be saved: to coalesce, to pace, to leave a checkpoint, or to steer."""

import math
from collections.abc import Iterator

from policies.cache import trust
from policies.cache.costs import BATCH_TOKENS, MIN_GAIN_TOKENS
from policies.cache.memory import MARKED, NO_CHECKPOINTS, Checkpointed
from policies.cache.slot_cache import Ending, SlotCache
from policies.calls import Prefill
from policies.planning.rules import Plan, prefill
from policies.prompts.fingerprint import CHECKPOINT_DISTANCE, CHECKPOINT_SPACING
from policies.prompts.tokens import after_picture, common_prefix
from policies.state.jobs import Attempt, Job
from policies.state.server import Server
from policies.views import Feature, Reason, Role

MANY_MESSAGES = 8  # from here on, a batch per user message is worth avoiding
_UNPACED_CHUNK_TOKENS = 8192  # bounded, so that pacing can begin when a stream does
_PACED_SHARE, _UNPACED_SHARE = 0.15, 0.005
_MAX_UNPROTECTED_CHUNKS = 8
_NEAR_CHECKPOINT_TOKENS = 256


def other_stops(attempt: Attempt, start: int, server: Server) -> Iterator[int]:
    """`start` is where the prefill would begin if the slot's reply is kept."""
    job, caps, position = attempt.job, server.caps, attempt.position
    tokens, cuts = job.tokens, job.cut_points
    assert tokens is not None and cuts is not None
    if (end := coalescing_end(job, start, server)) > start:
        yield end
    needs_tail = needs_tail_checkpoint(job, server)
    if needs_tail and cuts.tail > position + CHECKPOINT_DISTANCE:
        yield cuts.tail
    wants_checkpoints = caps.memory.uses_checkpoints and (
        needs_tail or (caps.uses_snapshots and not caps.memory.marks_user_messages)
    )
    if wants_checkpoints and cuts.last_user > start + _NEAR_CHECKPOINT_TOKENS:
        yield cuts.last_user  # an edit of that message goes back to here
    if start < cuts.tail and not job.request.can_be_pinned and _may_lose_to_another_slot(attempt, server):
        yield cuts.tail
    chunk = _safe_chunk_tokens(attempt, server)
    if start < cuts.tail and len(tokens) - start > chunk * (1 if attempt.has_prefilled else 2):
        yield min(start + chunk, cuts.tail)
    if caps.distrusts_ram_cache and position >= MIN_GAIN_TOKENS and trust.longest_without_swap(position) < len(tokens):
        yield min(trust.longest_without_swap(position), max(cuts.tail, position + 1))


def prefill_to(end: int, attempt: Attempt, server: Server, *, is_saved: bool = False, min_reuse: int = 0) -> Plan:
    """Asks for the checkpoints that the client's own request would have left in that stretch."""
    job, memory, position = attempt.job, server.caps.memory, attempt.position
    assert job.tokens is not None and job.cut_points is not None
    end = after_picture(job.tokens, end)
    cuts = [job.cut_points.preamble, job.cut_points.last_user]
    if memory == MARKED and job.cut_points.tail <= end + CHECKPOINT_DISTANCE:
        cuts.append(min(job.cut_points.tail, end))
    marks = {min(cut, end - CHECKPOINT_DISTANCE) for cut in cuts if memory.uses_checkpoints and position < cut <= end}
    checkpoints = tuple(sorted(mark for mark in marks if mark > 0 and mark >= position))
    # Its logits are checked before a save, so that no NaN is ever stored.
    call = Prefill(
        job.tokens, end, position, checkpoints, logprobs=int(is_saved), min_reuse=min_reuse, is_for_client=True
    )
    return prefill(call, "prefill", may_be_held=server.caps.may_abort_at_checkpoint and _may_hold(end, attempt, server))


def coalescing_end(job: Job, start: int, server: Server) -> int:
    """0 unless many short messages are uncached, and the server may give each a batch."""
    assert job.prompt is not None and job.tokens is not None and job.cut_points is not None
    uncached = len(job.tokens) - start
    messages = len(job.prompt.fingerprint.messages) * uncached // len(job.tokens)
    messages = max(messages, job.change.new_messages if job.extends else 0)
    if server.caps.splits_batches is False or Feature.COALESCING in server.caps.without:
        return 0
    if messages < MANY_MESSAGES or not 2 * CHECKPOINT_SPACING < uncached < messages * server.info.ubatch:
        return 0
    # The prefill's checkpoint must not keep the server from making the one at the prompt's end.
    memory, cuts = server.caps.memory, job.cut_points
    may_be_spaced = memory.name is None or (isinstance(memory, Checkpointed) and memory.spacing)
    return min(cuts.last_message, cuts.tail - CHECKPOINT_SPACING) if may_be_spaced else cuts.last_message


def chunk_tokens(job: Job, server: Server) -> int:
    """Long enough that the calls add only a small share to the prefill's time."""
    costs, ubatch, whole = server.costs, server.info.ubatch, server.info.context_tokens
    if Feature.PACING in server.caps.without:
        return whole

    def at_least(tokens: int, share: float) -> int:
        # Beyond one ubatch, a server that keeps checkpoints gives a chunk's last one a batch of its own.
        tokens = max(tokens, math.ceil(costs.call_seconds / share / costs.prefill_seconds(1)))
        return math.ceil(tokens / ubatch) * ubatch * (1 + (tokens > ubatch and server.caps.memory.uses_checkpoints))

    if server.others_are_generating(job) and (paced := at_least(ubatch, _PACED_SHARE)) < max(BATCH_TOKENS, ubatch + 1):
        return paced
    # A chunk lacks the checkpoints that the client's request leaves on its way, so it needs a reason.
    others = (slot.cache.conversation for slot in server.table.slots)
    expects_stream = any(c not in (None, job.conversation) and c and c.is_sure_to_return(server.now) for c in others)
    return at_least(_UNPACED_CHUNK_TOKENS, _UNPACED_SHARE) if expects_stream and not costs.is_dear else whole


def needs_tail_checkpoint(job: Job, server: Server) -> bool:
    conversation, memory = job.conversation, server.caps.memory
    if conversation is None or conversation.role is Role.SIDE:
        return False
    can_have_one = isinstance(memory, Checkpointed) and memory != NO_CHECKPOINTS
    return can_have_one and (memory == MARKED or conversation.has_long_tail)


def may_cut_back(attempt: Attempt) -> bool:
    """Its own slot may hold most of the prompt, and an early stop would discard the rest."""
    return attempt.reason is Reason.WARM and not attempt.cache.is_known


def pacing_would_cost_reuse(job: Job, cache: SlotCache, server: Server) -> bool:
    """Each chunk adds checkpoints, and they would push out the one that the next user turn goes back to."""
    tokens, cuts = job.tokens, job.cut_points
    if tokens is None or cuts is None or not server.caps.memory.uses_checkpoints:
        return False
    cut, position = cuts.next_user_turn, server.reusable(job, cache)
    if cut + MIN_GAIN_TOKENS >= cuts.tail or len(tokens) - position <= server.info.ubatch:
        return False
    if cut >= position:
        return not server.caps.uses_snapshots
    return server.covered(job.scope, tokens, cut) + MIN_GAIN_TOKENS < min(cut, cache.checkpoint_before(cut + 1) or cut)


def _safe_chunk_tokens(attempt: Attempt, server: Server) -> int:
    job, caps, cuts = attempt.job, server.caps, attempt.job.cut_points
    assert attempt.slot is not None and cuts is not None
    if caps.clears_idle_slots is None or may_cut_back(attempt) or pacing_would_cost_reuse(job, attempt.cache, server):
        return server.info.context_tokens
    if caps.memory.uses_checkpoints and not caps.uses_snapshots and attempt.position >= cuts.last_user > 0:
        return max(chunk_tokens(job, server), (cuts.tail - cuts.last_user) // _MAX_UNPROTECTED_CHUNKS)
    return chunk_tokens(job, server)


def _may_lose_to_another_slot(attempt: Attempt, server: Server) -> bool:
    """The server gives a request without a pin the idle slot that shares most with it, if that is over a tenth."""
    tokens, others = attempt.job.tokens, set(server.table.slots) - {attempt.slot}
    assert tokens is not None
    rival = next((shared for shared, holders in server.sharing(attempt.job.scope, tokens) if others & holders), 0)
    return attempt.position <= max(rival, len(tokens) // 5)


def _may_hold(end: int, attempt: Attempt, server: Server) -> bool:
    assert attempt.job.tokens is not None
    if attempt.slot is None or server.caps.picks_slots:
        return end in server.prefill_ends or server.was_used_before or server.has_foreign_work
    cache = attempt.slot.cache
    shared = common_prefix(cache.known_tokens, attempt.job.tokens)
    goes_on_unseen = shared == len(cache.known_tokens) and cache.ending is not Ending.EXACT and cache.held_tokens >= end
    return not cache.is_known or shared >= end or goes_on_unseen
