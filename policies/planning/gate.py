"""The one gate. A request is forwarded unchanged, unless a move's precondition is known to hold.

Rules only propose. Every plan, pin, kept slot and hold passes here, and so does the ledger's verdict on its kind.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from policies.cache import memory
from policies.cache.costs import BATCH_TOKENS, MIN_GAIN_TOKENS
from policies.cache.model import Query, Start
from policies.cache.slot_cache import Ending, SlotCache
from policies.calls import Prefill
from policies.planning import delays
from policies.planning.rules import Decision, Plan, Rule
from policies.prompts.fingerprint import CHECKPOINT_DISTANCE
from policies.prompts.tokens import common_prefix
from policies.state.jobs import Attempt, Goal, Job, Saving
from policies.state.server import Server
from policies.state.slots import Slot
from policies.state.steps import Purpose, Step
from policies.views import Move, Party, Role, Verdict

_FEW_TOKENS = 2 * MIN_GAIN_TOKENS  # about the length of a reply's end, a header, or the distance to a checkpoint
_SPARE_CHECKPOINTS = 8  # kept free for the next requests, since a slot nearly full of checkpoints drops most of them
_CHECKPOINTS_A_TURN = 5  # the most that one turn adds, with those of the guess that follows it
_TURNS = 4  # the turns that a conversation is taken to stay, while the idle cells below its own slow it down
_TOOL_S = 30  # an agent whose tool has run for longer is no longer about to return


def decide(rules: Sequence[Rule], attempt: Attempt, server: Server) -> Decision:
    """Asks each rule in order what to do next, and returns the first decision, or `DONE` if no rule gives one.

    A decision that is a list of steps is skipped unless every step is allowed.
    """
    for rule in rules:
        decision = rule(attempt, server)
        if decision and (not isinstance(decision, list) or allows(decision, attempt, server)):
            return decision
    return Verdict.DONE


def allows(plan: Plan, attempt: Attempt, server: Server) -> bool:
    """True if every step of a plan may be taken: its kind of optimization is switched on, and its precondition holds.

    All preconditions are tested on the slot as it is now, before any of the steps.
    """
    for step in (step for step in plan if step.purpose in _MOVES):
        move, precondition = _MOVES[step.purpose]
        if (forecast := attempt.job.forecast) is not None:
            move = Move.ASIDE if forecast.aside else Move.BET
        if not is_open(move, attempt.job, server) or not precondition(step, attempt, server):
            return False
    return True


def is_open(move: Move, job: Job, server: Server) -> bool:
    """True unless a kind of optimization is suspended for a client, because it has recently lost more time than it won.

    At shutdown nothing is suspended. On a server that could answer from a wrong cache, only the prefill of predicted
    prompts and the prefill in chunks can be suspended.
    """
    is_needed = server.is_shutting_down or (server.caps.is_guarded and move not in (Move.BET, Move.PACE))
    return is_needed or not server.has_stepped_back(move, job.party)


def may_pin(job: Job, slot: Slot, server: Server) -> bool:
    """True if the proxy may send a request to this slot by setting `id_slot`. The slot must be idle.

    Outside its conversation's own slot, a request may overwrite nothing that the server would keep with no proxy,
    except a finished conversation that goes to the server's RAM cache. That limit is lifted with several clients, and
    on a server that could answer from a wrong cache.
    """
    if not slot.is_free or not is_open(Move.PIN, job, server):
        return False
    is_own = slot.cache.conversation is job.conversation and job.extends
    if is_own or server.caps.is_guarded or server.has_company(job):
        return True
    cache, swaps = slot.cache, server.start(job, slot.cache).swaps
    if server.baseline.has_in_a_slot(cache):
        return swaps and not server.model.would_drop(cache) and cache.conversation is not None and not cache.is_live
    # On older builds a pin keeps the server from copying the slot to its RAM cache.
    skips_copy = not swaps and server.model.start(server.query(job), cache, is_pinned=False).swaps
    return not (skips_copy and server.baseline.has(cache))


def may_keep_idle(slot: Slot, job: Job, prefills: int, server: Server) -> bool:
    """True if an idle slot may keep its tokens in the KV cache that all slots share, while another request runs.

    Idle tokens slow that request down, which is weighed against the cost of moving or losing them. `prefills` is how
    many tokens the request must prefill.
    """
    caps, costs, cache = server.caps, server.costs, slot.cache
    if not (caps.shares_pool and caps.can_save and cache.held_tokens) or job.conversation is None:
        return True
    if not caps.would_cache_idle_slots and (server.baseline.has_in_a_slot(cache) or not cache.is_known):
        return True  # the server alone keeps this slot too
    is_storable = cache not in server.model.would_drop(cache)
    if is_storable and not caps.has_ram_tier and caps.memory is not memory.NO_CHECKPOINTS:
        return True  # the proxy cannot move the state to the RAM cache, as the server would
    if caps.may_shift and caps.would_cache_idle_slots:
        return False  # the server alone clears this slot, so `--cache-reuse` must not get to shift its tokens
    owner, has_company = cache.conversation, server.has_company(job)
    is_at_work = owner and (owner.is_running or owner.awaits_tool_result) and owner.id != job.conversation.parent_id
    if not is_open(Move.KEEP, job, server) or (has_company and is_at_work and server.now < slot.used_at + _TOOL_S):
        return is_open(Move.KEEP, job, server)
    swap_s = costs.swap_seconds(cache.held_tokens, server.now) * is_storable
    if not has_company:  # only a title is so short that the swap which it spares can outweigh the idle cells
        may_pay = cache.is_live and (job.is_minor or not caps.would_cache_idle_slots)
        return may_pay and _idle_cost_seconds(cache, job, prefills, server) <= swap_s
    if not is_storable or caps.has_draft_state:  # the RAM cache may lose the state
        return _idle_cost_seconds(cache, job, prefills, server) <= swap_s + costs.prefill_seconds(cache.held_tokens)
    # Attention runs up to the last cell in use, so even a small state can cost as much as all that lay below it.
    is_left_over = not cache.is_live and all(other is job for other in server.requests())
    return not is_left_over and _idle_cost_seconds(cache, job, prefills, server) <= swap_s * (1 + cache.is_live)


def _idle_cost_seconds(cache: SlotCache, job: Job, prefills: int, server: Server) -> float:
    """Returns how many seconds an idle slot's tokens in a shared KV cache add to another request and its next turns.

    The small delay that counts as negligible is subtracted.
    """
    turn_s = server.costs.attention_seconds(cache.held_tokens, prefills, job.expected_reply_tokens(server.costs))
    return turn_s * (1 if job.is_minor else _TURNS) - delays.allowance_seconds(prefills, server)


def is_spare(cache: SlotCache, server: Server) -> bool:
    """True if a slot's cache may be erased to make room for background work on a prompt that may come later.

    The cache must be of use to nobody, or be left from a finished side request, such as for a chat title or a summary.
    """
    is_aside = cache.conversation is not None and cache.conversation.role is Role.SIDE and not cache.is_live
    return is_aside or server.is_worthless(cache)


def may_park(cache: SlotCache, party: Party, server: Server) -> bool:
    """True if an ongoing conversation's cache is known to come back whole if it is moved to the server's RAM cache.

    The proxy asks this before it borrows the conversation's slot to prefill a predicted prompt.
    """
    caps = server.caps
    # The turn at which a slot thins out its checkpoints is not known for sure, so it is taken to have kept them all.
    made = _CHECKPOINTS_A_TURN * (cache.conversation.turns if cache.conversation else 0) * caps.memory.has_checkpoints
    count = max(len(cache.checkpoints), min(made, caps.max_checkpoints))
    # A draft's state has no known size. It is taken to be no larger than the model's, in each checkpoint too.
    most = replace(cache, held_tokens=cache.held_tokens * (1 + caps.has_draft_state * (1 + count)))
    most.checkpoints = (0,) * count
    is_known = server.info.settings is not None and cache.is_known and caps.sleeps_after_s == math.inf
    # A RAM cache entry has only the last window, so it cannot go back into a reply as the slot could.
    is_whole = not caps.window_tokens or cache.ending is Ending.EXACT
    # The call that brings the state back starts from a checkpoint, and adds up to two more.
    has_room = caps.memory.has_checkpoints and len(cache.checkpoints) + 4 <= caps.max_checkpoints
    is_whole &= caps.memory.rolls_back_anywhere or has_room
    return is_known and is_whole and server.fits_ram(most) and not server.has_stepped_back(Move.PIN, party)


def hold_until(job: Job, deadline: float, server: Server) -> float:
    """Returns the given deadline if the proxy may delay a request until then, or else minus infinity.

    A delay needs another request that gains by it, and a finite deadline.
    """
    is_allowed = not job.bill.came_alone or any(other is not job for other in server.requests())
    return deadline if is_allowed and math.isfinite(deadline) and is_open(Move.HOLD, job, server) else -math.inf


def _may_extend(step: Step, attempt: Attempt, server: Server) -> bool:
    """True if the proxy may prefill a prefix of a client's prompt in a request of its own, before forwarding it.

    The prefill must discard nothing that is cached, push out no rollback checkpoint, and not delay the client too much.
    On a server that could answer from a wrong cache, any proper prefix is allowed.
    """
    job, call, caps = attempt.job, step.call, server.caps
    assert isinstance(call, Prefill)
    if call.tokens is not job.tokens or call.end >= len(call.tokens):
        return False
    if caps.is_guarded:
        return True
    if attempt.slot is None and (server.was_used_before or server.has_foreign_work) and not caps.splits_batches:
        return False  # the server may find more of the prompt than the proxy knows of
    cache = _cache_for(attempt, server)
    start = server.model.start(server.query(job), cache)
    most = server.most_shared(job, cache, is_pinned=attempt.slot is not None and not caps.picks_slots)
    # Builds that space their checkpoints abort on a prompt that ends at one, so there the call must end beyond all that
    # the slot holds.
    is_beyond = call.end > most or (call.end + CHECKPOINT_DISTANCE >= most and not caps.memory.spacing)
    if not is_beyond or (call.end <= start.reused and not caps.memory.rolls_back_anywhere):
        return False
    spare_s = delays.spare_seconds(job, attempt.reused, server)
    is_affordable = step.purpose is Purpose.ASK or delays.call_seconds(server) <= spare_s
    return is_affordable and _checkpoints_fit(call, server.query(job), start, server)


def _may_bet(step: Step, attempt: Attempt, server: Server) -> bool:
    """True if a step that prefills a predicted prompt, while the server is idle, is allowed.

    A wrong prediction may cost only the cached tokens after the last user message, and only after a reply that the
    client will not ask to continue.
    """
    job, forecast, call, model = attempt.job, attempt.job.forecast, step.call, server.model
    assert forecast is not None and job.tokens is not None and job.cut_points is not None and isinstance(call, Prefill)
    start, base = server.start(job, attempt.cache), forecast.base
    if forecast.aside:
        return not model.start(Query(call.tokens, call.end), attempt.cache).swaps and not attempt.cache.is_live
    # A conversation that the proxy moved to the RAM cache must come back, whatever that does to its checkpoints.
    if forecast.parked_from is not None:
        return True
    is_own = job.conversation is not None and attempt.cache.conversation is job.conversation
    follows_summary = forecast.conversation is not None and base is None
    is_free = follows_summary and (not attempt.cache.is_live or may_park(attempt.cache, job.party, server))
    if not is_own and not is_free and not _survives_a_bet(attempt.cache, start, server):
        return False
    if base is not None and base.tokens and base.cut_points and start.source.prompt is base:
        again = Query(base.tokens, len(base.tokens))
        at_risk = min(model.start(again, start.source).reused, base.cut_points.last_user)
        at_risk -= _reused_after(call, again, start, server)[0]
        if (start.source.may_be_continued and not forecast.follows_a_stop) or at_risk > _FEW_TOKENS:
            return False
    is_users_turn = job.conversation is None or not job.conversation.awaits_tool_result
    users = (*call.checkpoints_at, *[job.cut_points.last_message] * is_users_turn)
    expected = Query(job.tokens, len(job.tokens) + MIN_GAIN_TOKENS, users)
    is_new_state = forecast.starts_afresh or base is None  # a new state has no checkpoints to lose
    return is_new_state or _checkpoints_fit(call, expected, start, server)


def _survives_a_bet(cache: SlotCache, start: Start, server: Server) -> bool:
    """True if the prefill of a predicted prompt may overwrite a slot that caches another conversation.

    The slot must not hold the latest turn of an ongoing conversation. Its cache must also go to the server's RAM cache,
    be of use to nobody, or be at most one ubatch long, like that of a request for a chat title.
    """
    is_swapped = start.swaps and cache not in server.model.would_drop(cache)
    return not cache.is_live and (is_swapped or server.is_worthless(cache) or cache.held_tokens <= server.info.ubatch)


def _may_rewind(step: Step, attempt: Attempt, server: Server) -> bool:
    """True if a slot's cache may be rolled back to an earlier token, so that it can be saved there.

    The rollback must go to a known checkpoint, and by a few tokens only, unless the cache is about to be lost anyway.
    """
    cache, call, saving = server.start(attempt.job, attempt.cache).source, step.call, attempt.job.saving
    assert isinstance(call, Prefill)
    # Builds that space their checkpoints abort if the believed checkpoint is one token off.
    is_known = server.model.reusable(cache, call.end, call.end) + 1 >= call.end and not server.caps.memory.spacing
    return is_known and call.end > saving.floor_tokens and _is_harmless(call, cache, saving, server)


def _may_save(step: Step, attempt: Attempt, server: Server) -> bool:
    """True if a slot may be saved to a file: its cache is exact, and any request that waits can afford the time.

    A cache is not exact once `--cache-reuse` has shifted its tokens.
    """
    seconds = server.costs.save.seconds(step.tokens, server.now)
    return not attempt.cache.is_approximate and seconds <= delays.spare_seconds(attempt.job, attempt.reused, server)


def _may_restore(step: Step, attempt: Attempt, server: Server) -> bool:
    """True if a cache file may be loaded into a slot, because the server has less of the prompt cached than the file.

    It is also true on a server that could answer from a wrong cache, after the server was seen to reuse too little, and
    where the slot has unknown contents that the scheduler has chosen to overwrite.
    """
    cache = attempt.cache
    if server.caps.is_guarded or attempt.job.has_found_too_little:
        return True
    is_anothers = not cache.is_known and cache.conversation is not attempt.job.conversation
    # Asking the slot first costs everybody a batch if it fails. So with several clients the file is restored even if
    # the server may hold a little more.
    doubted = BATCH_TOKENS // 2 * server.has_company(attempt.job)
    return is_anothers or server.most_shared(attempt.job, cache) < step.tokens + doubted


def _may_erase(_: Step, attempt: Attempt, server: Server) -> bool:
    """True if a slot's cache may be erased.

    The cache must be of use to nobody or be saved in a file, unless the task is to clear the slot or the proxy is
    shutting down. Background work that builds the file of a predicted prompt may erase only a cache that nobody needs.
    """
    cache, forecast = attempt.cache, attempt.job.forecast
    if forecast is not None and forecast.aside:
        return is_spare(cache, server)
    return attempt.job.saving.erases or server.is_shutting_down or server.is_worthless(cache) or server.is_saved(cache)


def _may_swap(_: Step, attempt: Attempt, server: Server) -> bool:
    forecast = attempt.job.forecast
    return may_park(attempt.cache, forecast.party, server) if forecast and forecast.aside else server.caps.has_ram_tier


def _may_refer(step: Step, attempt: Attempt, server: Server) -> bool:
    """True if one token may be computed after a saved prompt, to note its log-probabilities, without harm to the slot.

    With a draft model, the rollback checkpoint that this leaves is too large for a slot that stays in use.
    """
    assert isinstance(step.call, Prefill)
    job, caps = attempt.job, server.caps
    stays = job.goal is Goal.SERVE or not job.saving.gives_up
    is_costly = stays and caps.has_draft_state and caps.memory.has_checkpoints
    return not is_costly and _is_harmless(step.call, attempt.cache, job.saving, server)


def _is_harmless(call: Prefill, cache: SlotCache, saving: Saving, server: Server) -> bool:
    """True if a prefill that may roll a slot's cache back keeps what is still wanted of that cache.

    A slot that stays in use may lose only a few tokens. One that is being given up must keep only the checkpoint from
    which the next request will start.
    """
    if saving.gives_up:
        left = server.model.checkpoints_after(cache.checkpoints, call.end - 1, Query(call.tokens, call.end))
        return saving.floor_tokens in left or saving.floor_tokens not in cache.checkpoints
    has_room = not server.caps.memory.has_checkpoints or _has_spare_checkpoints(cache.checkpoints, server)
    return has_room and cache.held_tokens - call.end <= _FEW_TOKENS


def _has_spare_checkpoints(checkpoints: Sequence[int], server: Server) -> bool:
    return len(checkpoints) + _SPARE_CHECKPOINTS <= server.caps.max_checkpoints


def _cache_for(attempt: Attempt, server: Server) -> SlotCache:
    """Returns what is cached in a request's slot or, if it has none yet, in the slot that the server will pick."""
    if attempt.slot is not None:
        return attempt.cache
    return server.model.pick(server.query(attempt.job), server.table.free_slots() or server.table.slots).cache


def _reused_after(call: Prefill, request: Query, start: Start, server: Server) -> tuple[int, tuple[int, ...]]:
    """Predicts how many cached tokens a request could reuse if the proxy first sent a given prefill to its slot.

    Returns that number, and the positions of the rollback checkpoints that the slot would then have.
    """
    own = Query(call.tokens, call.end, call.checkpoints_at)
    left = server.model.checkpoints_after(start.source.checkpoints, start.reused, own)
    shared = min(call.end, common_prefix(call.tokens, request.tokens))
    return server.model.reusable(SlotCache(held_tokens=call.end, checkpoints=left), shared, request.size), left


def _checkpoints_fit(call: Prefill, request: Query, start: Start, server: Server) -> bool:
    """True if the rollback checkpoints that an extra prefill adds to a slot push out nothing that is needed.

    They must displace neither another checkpoint nor, by their size, an entry of the server's RAM cache.
    """
    model, before = server.model, start.source.checkpoints
    resumed, first = _reused_after(call, request, start, server)
    without = model.checkpoints_after(before, start.reused, request)
    both = model.checkpoints_after(first, resumed, request)
    needed = (at for at in without if at <= start.reused or at in request.user_starts)
    is_kept = all(any(0 <= at - each <= _FEW_TOKENS for each in both) for at in needed)
    if not is_kept or not {at for at in before if at <= start.reused} <= set(first):
        return False
    if len(both) > len(without) and not _has_spare_checkpoints(both, server):
        return False
    # Another request can send the slot to the RAM cache after a guess, before the expected one comes.
    is_stored_alike = call.is_for_client or _is_stored_alike(call.end, len(before), len(first), server)
    return is_stored_alike and _is_stored_alike(request.size, len(without), len(both), server, is_lasting=True)


def _is_stored_alike(tokens: int, fewer: int, more: int, server: Server, *, is_lasting: bool = False) -> bool:
    """True if a slot's cache is no worse off in the server's RAM cache with `more` rollback checkpoints than `fewer`.

    If it fits there with `fewer`, it must also fit with `more`, and must evict no more entries.
    """
    lean, full = (SlotCache(ending=Ending.REPLY, held_tokens=tokens, checkpoints=(0,) * n) for n in (fewer, more))
    if more <= fewer or lean in (dropped := server.model.would_drop(lean)):
        return True
    has_room = len(after := server.model.would_drop(full)) <= len(dropped) and full not in after
    # A draft model's share of each checkpoint is not known.
    return has_room and not (is_lasting and server.caps.has_draft_state)


# For each kind of step: the optimization that it counts as, and its precondition. Forwarding, and a step that keeps an
# answer from being wrong, are not listed, so they are never refused.
_MOVES: dict[Purpose, tuple[Move, Callable[[Step, Attempt, Server], bool]]] = {
    Purpose.PREFILL: (Move.EXTEND, _may_extend),
    Purpose.CHUNK: (Move.PACE, _may_extend),
    Purpose.ASK: (Move.RESTORE, _may_extend),
    Purpose.AHEAD: (Move.BET, _may_bet),
    Purpose.SWAP: (Move.SCRUB, _may_swap),
    Purpose.REWIND: (Move.SAVE, _may_rewind),
    Purpose.SAVE: (Move.SAVE, _may_save),
    Purpose.REFERENCE: (Move.SCRUB, _may_refer),
    Purpose.RESTORE: (Move.RESTORE, _may_restore),
    Purpose.ERASE: (Move.SCRUB, _may_erase),
}
