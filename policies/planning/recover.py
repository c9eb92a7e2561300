"""Cleaning up after NaN. Erasing frees cache cells but leaves their NaN, which leaks into the cells beside them."""

import math

from policies.cache.costs import MIN_GAIN_TOKENS
from policies.calls import HEALTH_PROMPT, CheckLogits, Prefill
from policies.planning.rules import FILLER, Plan, Procedure, scrub
from policies.prompts.tokens import common_prefix, pack
from policies.state.jobs import Attempt, Goal
from policies.state.server import Server
from policies.state.slots import Slot
from policies.state.steps import Purpose, Step
from policies.views import Verdict

_FLUSHES = 3
_CACHE_BLOCK_TOKENS = 256  # attention reads whole blocks of cells, used or not
_MARGIN_TOKENS = 64  # the server generates a little more before it notices a hang-up


def condemn(attempt: Attempt, server: Server) -> None:
    """Records that the server computed NaN for a request, and drops the cache files that may hold the same NaN.

    The request's slot takes no more requests until it is cleaned.
    """
    job, slot = attempt.job, attempt.slot or server.table.slots[0]
    if job.goal is not Goal.CHECK:  # the reply that a check was for is condemned too, and is counted then
        server.tally("non_finite", "confirmed")
        server.log("error", "non-finite logits", slot=slot.id, request=job.id if job.id > 0 else None)
    for snapshot in server.catalog.in_namespace(server.caps.namespace) if job.goal is Goal.SERVE else ():
        is_source = common_prefix(snapshot.tokens, job.tokens or pack()) >= MIN_GAIN_TOKENS
        is_own = job.conversation is not None and snapshot.conversation_id == job.conversation.id
        if snapshot.scope == server.key(job.scope) and (is_source or is_own):
            server.catalog.drop(snapshot.name)
    tokens = job.size_tokens + (attempt.forwarded.reply_tokens if attempt.forwarded else 0)
    server.faults += 1
    server.poisoned[slot] = max(tokens, slot.cache.held_tokens, server.poisoned.get(slot, 0))
    server.forget(slot, server.poisoned[slot])


def recover(attempt: Attempt, server: Server) -> Procedure:
    """Yields the steps that clean NaN out of the server's KV cache, by prefilling filler tokens over it.

    A harmless prompt is tested afterwards. If even that gives NaN, the server is marked as faulty.
    """
    for round in range(_FLUSHES):
        yield _flush(attempt, server, is_repeated=round > 0)
        if attempt.log[-1].failure:
            yield Verdict.FAILED
        if not attempt.log[-1].found_nan:
            break
    for plan in (scrub(server, erase_first=True), [Step(Purpose.CHECK, CheckLogits(HEALTH_PROMPT, is_cached=False))]):
        yield plan
        if attempt.log[-1].failure:
            yield Verdict.FAILED
    if attempt.log[-1].found_nan:
        server.tally("non_finite", "canary_failed")
        server.fault = "it gives non-finite logits even for a clean prompt"
    yield scrub(server, erase_first=True)


def _flush(attempt: Attempt, server: Server, *, is_repeated: bool) -> Plan:
    """Returns the steps that empty the slots that may hold NaN, and overwrite their KV cache cells with filler tokens.

    If a first round has failed, the NaN lies between other slots' cells, so those slots are emptied too.
    """
    assert attempt.slot is not None
    free = server.table.free_slots() * server.caps.may_mix_slots
    slots = [*(s for s in free if _is_suspect(s, server) or (is_repeated and s.cache.held_tokens)), attempt.slot]
    tokens = sum(max(server.poisoned.get(slot, 0), slot.cache.held_tokens) + _MARGIN_TOKENS for slot in slots)
    size = math.ceil(tokens * (1 + is_repeated) / _CACHE_BLOCK_TOKENS) * _CACHE_BLOCK_TOKENS
    size = min(size, server.info.context_tokens - 1)
    call = Prefill(pack(FILLER + position % 100 for position in range(size)), size, logprobs=1, is_cached=False)
    return [
        *(step for slot in slots for step in scrub(server, slot, erase_first=True)),
        Step(Purpose.FLUSH, call, size),
    ]


def _is_suspect(slot: Slot, server: Server) -> bool:
    """True if a slot is known to hold NaN, or was computed beside another request and never showed finite logits."""
    return slot in server.poisoned or (slot.cache.had_company and not slot.cache.is_sound)
