"""Compares each request's wait with that under no proxy, and credits the difference to the optimisations behind it."""

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

from policies.cache import drafts
from policies.cache.baseline import Turn
from policies.cache.costs import MIN_GAIN_TOKENS
from policies.cache.ledger import TRADES
from policies.calls import Answered, Prefilled
from policies.conversations.registry import ChangeKind
from policies.planning import delays
from policies.planning.stops import MANY_MESSAGES
from policies.records import Kind
from policies.state.jobs import Attempt, Goal, Job
from policies.state.server import Server
from policies.state.steps import Entry, Purpose
from policies.views import RENDERING, Activity, Move, Saved, Source

_IDLE_MOVES = {Goal.WARM: Move.BET, Goal.CALIBRATE: Move.BET, Goal.PERSIST: Move.SAVE}
# The moves that leave a conversation with other checkpoints than the server alone has.
_MOVES_ON_STATE = {Purpose.RESTORE: Move.RESTORE, Purpose.CHUNK: Move.PACE, Purpose.PREFILL: Move.EXTEND}


def note_arrival(job: Job, server: Server) -> None:
    job.bill.came_alone = not any(other is not job and other.conversation for other in server.requests())
    running = (attempt.job for attempt in server.table.claims if attempt.job.goal in _IDLE_MOVES)
    moves = ((each.forecast.move if each.forecast else _IDLE_MOVES[each.goal], each.party) for each in running)
    job.bill.delayed_by = next(moves, None)


def begin(job: Job, server: Server) -> None:
    """Enters a chat request in the model of how the server would behave with no proxy, for a later comparison.

    It is entered before it is queued, since without the proxy it would have gone to the server at once.
    """
    if job.conversation is not None and job.bill.turn is None:
        job.bill.turn = Turn(server.query(job))
        server.baseline.arrive(job.bill.turn)


def account(attempt: Attempt, answer: Answered, server: Server) -> dict[Source, Saved]:
    """Records the time that each of the proxy's optimisations gained or lost for a request that has ended.

    Returns the tokens and seconds of waiting that the request was spared, compared with no proxy, by their source.
    """
    job, costs, turn = attempt.job, server.costs, attempt.job.bill.turn
    if turn is None or job.conversation is None or job.prompt is None:
        return {}
    theirs = _reused_alone(turn, attempt, answer, server)
    turn.query = replace(turn.query, size=job.size_tokens)
    reply = max(0, answer.reply_tokens - 1) if answer.reply_tokens or answer.prompt_tokens else None
    server.baseline.answer(turn, job.prompt, theirs, reply)
    if answer.reused_tokens is None:
        return {}
    ours = job.size_tokens - sum(entry.prefilled_tokens for entry in job.entries_here())
    gain = ours - theirs if abs(ours - theirs) > MIN_GAIN_TOKENS else 0
    bet = Move.ASIDE if Move.ASIDE in map(_move_on_state, job.entries_here()) else Move.BET
    ahead = max(0, gain if bet is Move.ASIDE else min(job.bill.ahead_tokens[0], gain))
    seconds = _seconds_by_move(attempt, turn, gain - ahead, server)
    seconds[bet] += costs.prefill_seconds(ahead)
    if gain > 0 and not attempt.had_company:
        small_s = costs.small_batch_seconds(
            job.size_tokens - ours, answer.prefill_seconds or 0, job.size_tokens - theirs
        )
        seconds[max(seconds, key=seconds.__getitem__)] -= small_s
    seconds[Move.EXTEND] += (coalesced_s := _coalesced_seconds(attempt, job.size_tokens - theirs, server))
    _book(job, seconds, delays.allowance_seconds(job.size_tokens - theirs, server), server)
    drafts_s = _lost_draft_seconds(attempt, answer, server)
    _book(job, {job.conversation.restored_by: -drafts_s}, 0, server, is_sequel=True)
    tokens = {Source.WORK_AHEAD: ahead, _source(job): max(0, gain - ahead)}
    saved = {source: Saved(count, costs.prefill_seconds(count)) for source, count in tokens.items()}
    # Rendering a prompt is no one optimisation's fault, so its cost gets none of them suspended.
    rest_s = -_queued_seconds(job, server) if job.bill.came_alone and not job.bill.delayed_by else 0.0
    job.bill.booked = (*seconds.items(), (job.conversation.restored_by, -drafts_s), (RENDERING, rest_s))
    job.bill.lost = (min(seconds, key=seconds.__getitem__), -gain) if gain < 0 else None
    rest_s += sum(seconds.values()) - drafts_s - coalesced_s - sum(each.seconds for each in saved.values())
    saved[_source(job)] = Saved(tokens[_source(job)], saved[_source(job)].seconds + max(0.0, rest_s))
    return saved | {Source.COALESCING: Saved(0, coalesced_s), Source.OWN_COSTS: Saved(min(0, gain), min(0.0, rest_s))}


def _reused_alone(turn: Turn, attempt: Attempt, answer: Answered, server: Server) -> int:
    """Returns how many cached prompt tokens the server would have reused for a request if there were no proxy.

    That is the count which the server reported, unless the proxy's simulation of the cache shows a difference.
    """
    alone = server.baseline.start_of(turn).reused
    first = next(entry for entry in attempt.log if entry.is_own_prefill or entry is attempt.forwarded)
    reused = first.result.reused_tokens if isinstance(first.result, Prefilled) else answer.reused_tokens
    if reused is None or (first.failure and first is not attempt.forwarded):
        return alone
    expected = alone if first.start is None else first.start.reused
    # Where the server had far more cached than the simulation knew of, it would probably have had that alone too.
    is_reliable = turn.is_exact and reused <= 2 * expected + MIN_GAIN_TOKENS
    return alone if is_reliable and abs(expected - alone) > MIN_GAIN_TOKENS else reused


def _seconds_by_move(attempt: Attempt, turn: Turn, gain_tokens: int, server: Server) -> defaultdict[Move, float]:
    job, costs, entries = attempt.job, server.costs, list(attempt.job.entries_here())
    assert job.conversation is not None
    seconds, moves = defaultdict[Move, float](float), [_move_on_state(entry) for entry in entries]
    # A gain goes to what brought the state here, and a loss to what last changed this conversation's state.
    restore: Move | None = next((move for move in moves if move in (Move.RESTORE, Move.ASIDE)), None)
    job.conversation.restored_by = restore or job.conversation.restored_by
    if gain_tokens > 0 and _source(job) is Source.RESTARTS:  # its file may have been restored before it came
        restore = restore or Move.RESTORE
    if job.has_found_too_little:  # it was queued while the server ended a prefill that was stopped for a file's sake
        restore = restore or Move.RESTORE
        job.bill.delayed_by = job.bill.delayed_by or (restore, job.party)
    has_lost_a_bet = gain_tokens < 0 and job.bill.ahead_tokens[1] > 0
    cause = Move.BET if has_lost_a_bet else restore or (Move.BET if any(job.bill.ahead_tokens) else None)
    was_kept = attempt.own_slot is attempt.slot and server.caps.shares_pool and server.caps.would_cache_idle_slots
    cause = cause or (
        (Move.KEEP if was_kept else Move.PIN)
        if gain_tokens >= 0
        else next(filter(None, moves), job.conversation.last_move)
    )
    job.conversation.last_move = next(
        filter(None, moves), Move.BET if cause is Move.BET else job.conversation.last_move
    )
    moved = sum(entry.start.moved_tokens for entry in entries if entry.start and not entry.step.is_experiment)
    swaps_s = costs.swap_seconds(turn.moved_tokens, server.now) - costs.swap_seconds(moved, server.now)
    seconds[Move.SCRUB if server.caps.is_guarded and gain_tokens < 0 else cause] += costs.prefill_seconds(gain_tokens)
    seconds[Move.KEEP if job.bill.idle_tokens else job.bill.swapped_by or cause] += swaps_s
    prefilled, reply_tokens = sum(e.prefilled_tokens for e in entries), sum(e.reply_tokens for e in entries)
    if not attempt.had_company:  # otherwise the running requests' own cells decide how far attention goes
        seconds[Move.KEEP] -= costs.attention_seconds(job.bill.idle_tokens, prefilled, reply_tokens)
    emptying = restore or (Move.SCRUB if server.caps.is_guarded else Move.PIN)
    emptying = Move.ASIDE if job.bill.swapped_by is Move.ASIDE else emptying
    seconds[emptying] -= job.seconds_in(Activity.RESTORE)
    if job.bill.came_alone and job.bill.delayed_by:
        seconds[job.bill.delayed_by[0]] -= _queued_seconds(job, server)
    if cause is Move.RESTORE:  # the restore needed a save too, so both share the gain
        seconds[Move.RESTORE] /= 2
        seconds[Move.SAVE] += seconds[Move.RESTORE]
    seconds[Move.SAVE] -= job.seconds_in(Activity.SAVE)
    for entry in (entry for entry in entries if entry.is_own_prefill):
        seconds[Move.PACE if entry.step.purpose is Purpose.CHUNK else Move.EXTEND] -= delays.call_seconds(server)
    if job.bill.was_held:  # without the hold, the turn that went first would have waited for this whole reply
        seconds[Move.HOLD] += job.seconds_in(Activity.GENERATE) * (1 if len(job.attempts) == 1 else -1)
    return seconds


def _move_on_state(entry: Entry) -> Move | None:
    is_spare = entry.step.snapshot is not None and entry.step.snapshot.kind is Kind.SPARE
    return Move.ASIDE if is_spare and entry.step.purpose is Purpose.RESTORE else _MOVES_ON_STATE.get(entry.step.purpose)


def _lost_draft_seconds(attempt: Attempt, answer: Answered, server: Server) -> float:
    is_slower = attempt.slot is not None and server.has_worse_drafts(attempt.cache)
    return drafts.lost_share(server.costs.drafts) * (answer.reply_seconds or 0) * is_slower


def _queued_seconds(job: Job, server: Server) -> float:
    """Returns the seconds for which the proxy kept a request from the server, in the queue or between its calls.

    They count only from when the proxy connected to that server. Before then the request waited for the model to load
    or wake, as it would have without the proxy.
    """
    waits = [(span.start, span.end or span.start) for span in job.spans if span.phase is Activity.QUEUE]
    waits += [(before.end or after.start, after.start) for before, after in pairwise(job.spans)]
    return sum(max(0.0, end - max(start, server.connected_at)) for start, end in waits)


def _book(job: Job, seconds: dict[Move, float], allowance_s: float, server: Server, *, is_sequel: bool = False) -> None:
    """Adds the seconds that each optimisation gained or lost for one request to its running account, the gains first.

    An optimisation that keeps losing is suspended for a while, with a warning in the log. An amount within
    `allowance_s` does not count towards that.
    """
    label, (used, wasted) = server.info.label, job.bill.ahead_tokens
    for move, amount in sorted(seconds.items(), key=lambda each: -each[1]):
        party = job.bill.delayed_by[1] if job.bill.delayed_by and job.bill.delayed_by[0] is move else job.party
        is_vain = move is Move.BET and not job.bill.has_switched and wasted > max(used, 4 * MIN_GAIN_TOKENS)
        is_traded = move in TRADES and server.has_company(job) and not server.ledger.is_behind(label)
        # A save in a pause is not suspended for a delay: it insures against a crash, and waits longer if it is slow.
        is_premium = move is Move.SAVE and job.bill.delayed_by is not None and not job.awaited
        counts = is_vain or amount > allowance_s or (amount < -allowance_s and not is_traded and not is_premium)
        if not amount and not is_vain:
            continue
        server.tally("move_seconds", move, "gained" if amount > 0 else "lost", amount=abs(amount))
        if rest_s := server.ledger.book(label, party, move, amount, server.now, counts=counts, is_sequel=is_sequel):
            server.tally("steps_back", move)
            server.log("warning", "stepping back", move=move, client=party.name, seconds=rest_s)


def _source(job: Job) -> Source:
    assert job.prompt is not None
    is_new = job.change.kind is ChangeKind.NEW
    if job.before.server_restarted or (is_new and job.prompt.fingerprint.has_history):
        return Source.RESTARTS
    return Source.SHARED_PREFIXES if is_new else Source.KEPT_SLOTS


def _coalesced_seconds(attempt: Attempt, uncached: int, server: Server) -> float:
    """Returns the seconds that a request saved because the proxy prefilled its many short messages in whole batches.

    That helps only on a build that would give each user message a batch of its own. Each such batch takes at least the
    time of one reply token.
    """
    job, costs = attempt.job, server.costs
    assert job.prompt is not None
    messages = len(job.prompt.fingerprint.messages) * uncached // max(1, job.size_tokens)
    is_coalesced = server.caps.splits_batches and messages >= MANY_MESSAGES and attempt.has_prefilled
    return messages // 2 * max(costs.call_seconds, costs.step_seconds or 0) if is_coalesced else 0.0
