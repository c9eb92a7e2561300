"""Cleaning up after NaN. Erasing frees cache cells but leaves their NaN, which leaks into the cells beside them."""

import math

from policies.cache.costs import MIN_GAIN_TOKENS
from policies.calls import HEALTH_PROMPT, CheckLogits, Prefill
from policies.planning.rules import FILLER, Decision, Rule, scrub
from policies.prompts.tokens import common_prefix, pack
from policies.state.jobs import Attempt, Goal, Step
from policies.state.server import Server
from policies.state.slots import Slot
from policies.views import Verdict

_FLUSHES = 3
_CACHE_BLOCK_TOKENS = 256  # attention reads whole blocks of cells, used or not
_MARGIN_TOKENS = 64  # the server generates a little more before it notices a hang-up


def condemn(attempt: Attempt, server: Server) -> None:
    """Drops the snapshots that may hold its state. Its slot takes no more requests until it is cleaned."""
    job, slot = attempt.job, attempt.slot or server.table.slots[0]
    if job.goal is not Goal.CHECK:  # the reply that it checked is condemned too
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


def _give_up(attempt: Attempt, server: Server) -> Decision | None:
    return Verdict.FAILED if attempt.last and attempt.last.failure else None


def _overwrite_the_cells(attempt: Attempt, server: Server) -> Decision | None:
    flushes = [entry for entry in attempt.log if entry.step.tag == "flush"]
    if len(flushes) == _FLUSHES or (flushes and not flushes[-1].found_nan):
        return None
    assert attempt.slot is not None
    # If a first flush has failed, the NaN lies between other slots' cells.
    others = [
        slot for slot in server.table.free_slots() if _is_suspect(slot, server) or (flushes and slot.cache.held_tokens)
    ]
    slots = [*others * server.caps.may_mix_slots, attempt.slot]
    tokens = sum(max(server.poisoned.get(slot, 0), slot.cache.held_tokens) + _MARGIN_TOKENS for slot in slots)
    size = math.ceil(tokens * (2 if flushes else 1) / _CACHE_BLOCK_TOKENS) * _CACHE_BLOCK_TOKENS
    size = min(size, server.info.context_tokens - 1)
    call = Prefill(pack(FILLER + position % 100 for position in range(size)), size, logprobs=1, is_cached=False)
    emptying = [step for slot in slots for step in scrub(server, slot, erase_first=True)]
    return [*emptying, Step(f"flush {size}", call, "flush", is_experiment=True)]


def _ask_the_health_prompt(attempt: Attempt, server: Server) -> Decision | None:
    if (entry := attempt.find("health")) is None:
        ask = Step("check logits", CheckLogits(HEALTH_PROMPT, is_cached=False), "health", is_experiment=True)
        return [*scrub(server, erase_first=True), ask, *scrub(server, erase_first=True)]
    if entry.found_nan:
        server.tally("non_finite", "canary_failed")
        server.fault = "it gives non-finite logits even for a clean prompt"
    return None


RULES: tuple[Rule, ...] = (_give_up, _overwrite_the_cells, _ask_the_health_prompt)


def _is_suspect(slot: Slot, server: Server) -> bool:
    """Also one that ran beside another, and never showed sound logits."""
    return slot in server.poisoned or (slot.cache.had_company and not slot.cache.is_sound)
