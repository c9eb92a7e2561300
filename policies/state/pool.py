"""Keeps count of a context pool that all slots share. When the pool overflows, every running request fails."""

from policies.cache.slot_cache import SlotCache
from policies.state.jobs import Attempt, Goal, Job
from policies.state.server import Server
from policies.state.slots import Slot

_MIN_REPLY_TOKENS = 128
_HALF_FORGOTTEN_S = 30  # after so long idle, a conversation is taken to be half as likely to return soon


def most_tokens(attempt: Attempt, server: Server) -> int:
    """Returns the most tokens that a running job is expected to hold in its slot, with room for any reply.

    It never underestimates a prompt.
    """
    job, slot = attempt.job, attempt.slot
    if job.goal not in (Goal.SERVE, Goal.CHECK):
        return max(_MIN_REPLY_TOKENS, slot.cache.held_tokens if slot else 0, job.size_tokens * (job.goal is Goal.WARM))
    seen = slot.busy_tokens if slot is not None else 0
    prompt = job.exact_tokens or (seen if attempt.has_first_token else 0) or job.request.bound_tokens
    generated = entry.reply_tokens if (entry := attempt.forwarded) else 0
    return _with_reply(job, prompt, max(seen - prompt, generated), server)


def running_tokens(server: Server) -> int:
    """Returns how many tokens all running work may need in the KV cache that the server's slots share.

    That includes work that nobody waits for: a request whose client has left, or a request sent around the proxy.
    """
    unattended = (slot for slot in server.table.slots if slot.holder is None and slot.unsure_from is not None)
    usual = _usual_reply_tokens(server)
    tokens = sum(max(slot.abandoned_tokens, slot.busy_tokens and slot.busy_tokens + usual) for slot in unattended)
    return tokens + sum(most_tokens(attempt, server) for attempt in server.table.claims)


def is_oversized(job: Job, server: Server) -> bool:
    """True if the prompt is known to be too long for a slot, so that the server will refuse it."""
    return job.tokens is not None and len(job.tokens) >= server.info.context_tokens


def must_wait(job: Job, server: Server) -> bool:
    """True if a request must wait for running work to end, for lack of room in the KV cache that the slots share.

    It must also wait if it may not run beside that work. A request is always let through when nothing else runs.
    """
    if is_oversized(job, server):
        return False
    if _runs_alone(job, server) or any(_runs_alone(attempt.job, server) for attempt in server.serving()):
        return bool(server.table.claims) or running_tokens(server) > 0
    if any(_may_mislead(job, attempt.job, server) for attempt in server.serving()):
        return True
    if not server.caps.may_share_pool or not (running := running_tokens(server)):
        return False
    prompt = job.exact_tokens or job.request.bound_tokens
    return running + _with_reply(job, prompt, 0, server) > server.caps.pool_tokens


def slots_at_risk(job: Job, target: Slot | None, server: Server) -> list[Slot]:
    """Returns the idle slots to clear so that a job fits into the KV cache that the slots share.

    Those that are cheapest to lose are chosen first, whereas the server itself would purge them by lowest id.
    """
    if server.caps.shares_pool is False:
        return []
    serving = {attempt.slot for attempt in server.serving()}
    idle = [s for s in server.table.slots if s is not target and s not in serving and s.cache.held_tokens]
    jobs = [job, *(attempt.job for attempt in server.serving() if attempt.verdict is None)]
    excess = sum(slot.cache.held_tokens for slot in idle) - server.caps.pool_tokens
    excess += sum(_with_reply(each, each.size_tokens, 0, server) for each in jobs)
    if excess > 0 and server.caps.shares_pool is None:
        return idle  # if the pool is shared, the server may purge any of them
    chosen = []
    for slot in sorted(idle, key=lambda slot: (slot.cache.is_live, expected_loss_tokens(slot, server.now))):
        if excess > 0:
            chosen.append(slot)
            excess -= slot.cache.held_tokens
    return chosen


def expected_loss_tokens(slot: Slot, now: float) -> float:
    cache = slot.cache
    if cache.conversation is None:
        return 0 if cache.is_known else cache.held_tokens
    is_sure = cache.conversation.awaits_tool_result and cache.conversation.is_sure_to_return(now)
    idle_s = 0 if cache.conversation.is_running or is_sure else now - slot.used_at
    return cache.held_tokens * _HALF_FORGOTTEN_S / (_HALF_FORGOTTEN_S + idle_s)


def may_be_overfull(server: Server) -> bool:
    """True if the slots may share one KV cache, and together may need more tokens than it holds.

    The server may then have purged a slot, or refused a restore.
    """
    reserved = {a.slot: _with_reply(a.job, a.job.size_tokens, 0, server) for a in server.serving()}
    tokens = sum(max(slot.cache.held_tokens, reserved.get(slot, 0)) for slot in server.table.slots)
    return server.caps.shares_pool is not False and tokens > server.caps.pool_tokens


def observe_size(slot: Slot, held_tokens: int, server: Server) -> None:
    """Records the number of tokens that the server reports for an idle slot.

    From a slot that kept or lost its tokens, it also learns whether the server clears idle slots, or whether the slots
    share one KV cache.
    """
    caps, cache = server.caps, slot.cache
    if held_tokens and cache.is_empty:  # left by a restore that an earlier proxy sent, for example
        server.forget(slot, held_tokens)
    elif held_tokens:
        if cache.idle_during_launch:
            caps.observe_idle_slot(was_cleared=False)
        cache.held_tokens = held_tokens
    elif cache.held_tokens:
        if may_be_overfull(server):
            caps.observe_pool(is_shared=True)
        elif cache.idle_during_launch:
            caps.observe_idle_slot(was_cleared=True)
            server.model.store(cache)
        server.replace(slot, SlotCache())


def observe_crowding(server: Server) -> None:
    """Marks slots that hold tokens in a shared KV cache at the same time, so that their state is distrusted later.

    It acts only where slots can overwrite each other's sliding window. Call it after any change to the slots. Idle
    slots do not count on a server that clears them, since it does so before it computes anything.
    """
    if not server.caps.may_overwrite_window:
        return
    serving = [attempt.slot for attempt in server.serving()]
    idle = [slot for slot in server.table.slots if slot not in serving and not slot.cache.is_empty]
    if len(serving) + (0 if server.caps.clears_idle_slots else len(idle)) > 1:
        for slot in filter(None, (*idle, *serving)):
            slot.cache.was_crowded = True


def _runs_alone(job: Job, server: Server) -> bool:
    caps = server.caps
    # Another request's start could clear the slot that was prepared for this job, and so send the job to the RAM cache.
    may_be_misled = not job.request.can_be_pinned and caps.distrusts_ram_cache and caps.clears_idle_slots is not False
    return may_be_misled or (caps.may_mix_slots and job.runs_alone)


def _may_mislead(a: Job, b: Job, server: Server) -> bool:
    """True if two requests must not run together, since the server might give one of them the other's slot.

    That matters where the other's cached state would give a wrong answer, as with other LoRA scales.
    """
    is_wrong = server.caps.may_overwrite_window or (server.info.has_adapters and a.scope.lora != b.scope.lora)
    return is_wrong and any(not each.request.can_be_pinned or each.request.width != 1 for each in (a, b))


def _with_reply(job: Job, prompt: int, generated: int, server: Server) -> int:
    """Returns the prompt's tokens plus room for a reply of the usual length beyond what has been `generated`.

    `max_tokens` only caps that room, since agents ask for far more than they use.
    """
    reply = generated + _usual_reply_tokens(server)
    if job.request.max_tokens is not None:
        reply = min(reply, job.request.max_tokens)
    return prompt + reply * max(1, job.request.width)


def _usual_reply_tokens(server: Server) -> int:
    return int(max(_MIN_REPLY_TOKENS, min(2 * (server.costs.reply_tokens or 0), server.info.context_tokens / 16)))
