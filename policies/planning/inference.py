"""What answers show about a server whose settings are not known, and what things cost on it."""

from policies.cache.catalog import Match
from policies.cache.costs import BATCH_TOKENS, MIN_GAIN_TOKENS
from policies.cache.memory import MARKED, Checkpointed, Full
from policies.cache.slot_cache import Ending
from policies.calls import Answered
from policies.state import pool
from policies.state.jobs import Attempt, Entry
from policies.state.server import Server
from policies.views import Reason

_FAR_BACK_TOKENS = 80  # more than any build's distance between a prompt's end and its last checkpoint


def judge_restore(attempt: Attempt, reused: int, server: Server) -> None:
    """By the call after it, since the restore's own reply cannot tell."""
    caps, before = server.caps, attempt.log[-2] if len(attempt.log) > 1 else None
    if before is None or not isinstance(match := before.step.tag, Match) or before.failure:
        return
    has_paid = reused * 2 >= match.reusable_tokens
    server.tally("transfers", "restore", "done" if has_paid else "useless")
    before.was_useless = not has_paid
    if has_paid:
        caps.useless_restores = 0
    elif pool.may_be_overfull(server) or (caps.shares_window_cells and attempt.had_company):
        pass  # it may have been purged since, or have lost its padding
    elif match.reusable_tokens < match.snapshot.held_tokens:
        caps.memory = Checkpointed("to-checkpoints")  # it has a window that is longer than the probe
    else:
        caps.useless_restores += 1
        server.catalog.drop(match.snapshot.name)


def observe_swap(entry: Entry, attempt: Attempt, server: Server) -> None:
    """The server swaps before it starts a call. Beside other work, that wait may also be for a batch."""
    tokens, attempt.swapped_tokens = attempt.swapped_tokens, 0
    seconds = (entry.launched_at or entry.at) - entry.at
    doubt_s = attempt.had_company * (1 + 2 * server.costs.prefill_seconds(BATCH_TOKENS))
    if isinstance(entry.result, Answered):  # it came whole, and the server's own times leave some of its work out
        doubt_s += entry.result.reply_seconds or 0
    if tokens and seconds > doubt_s:
        server.costs.swap.observe(tokens, seconds, server.now)
        server.tally("transfer_time", "swap", amount=seconds)
        if not server.swap_pays(tokens):
            server.log("warning", "cache swaps are slow", once="", why=f"one of {tokens} tokens took {seconds:.1f} s")


def observe_answer(answer: Answered, attempt: Attempt, server: Server) -> None:
    if answer.prompt_tokens is None or (reused := answer.reused_tokens) is None:
        return
    job, caps, costs = attempt.job, server.caps, server.costs
    judge_restore(attempt, reused, server)
    costs.observe_prefill(answer.prompt_tokens - reused, answer.prefill_seconds or 0, had_company=attempt.had_company)
    if answer.reply_seconds is not None:
        costs.observe_turn(answer.reply_tokens, answer.prefill_seconds or 0, answer.reply_seconds)
    was_warmed = attempt.has_prefilled and attempt.position >= MIN_GAIN_TOKENS and attempt.reason is not Reason.SERVER
    if was_warmed and not pool.may_be_overfull(server):
        if job.request.can_be_pinned:
            caps.wasted_prefills = 0 if reused else caps.wasted_prefills + 1
        elif not attempt.had_company:
            caps.missed_steers = 0 if attempt.log[-2].slot in (None, attempt.slot) else caps.missed_steers + 1
    if job.extends and job.before.prompt_tokens and not attempt.has_prefilled and not attempt.slot_is_a_guess:
        _observe_next_turn(reused, attempt, server)


def _observe_next_turn(reused: int, attempt: Attempt, server: Server) -> None:
    job, caps, slot, previous = attempt.job, server.caps, attempt.slot, attempt.job.before.prompt_tokens
    if slot is None or job.conversation is None:
        return
    is_at_home, follows_reply = slot is attempt.own_slot, slot.cache.ending is Ending.REPLY
    if is_at_home and follows_reply and not slot.cache.restored_tokens:
        job.conversation.reply_was_reused = reused > previous
    if attempt.reason is Reason.SERVER and attempt.own_slot is not None and reused * 2 > previous:
        _observe_servers_choice(is_at_home, reused, attempt, server)
    # A guess, until a calibration has named the memory.
    went_back_far = 0 < reused < previous - _FAR_BACK_TOKENS and not job.change.may_drop_thoughts
    is_unexplained = attempt.reason is Reason.WARM and follows_reply and job.tokens is None
    if went_back_far and is_unexplained and (caps.memory.name is None or type(caps.memory) is Full):
        caps.memory = MARKED


def _observe_servers_choice(is_at_home: bool, reused: int, attempt: Attempt, server: Server) -> None:
    """Had its slot been kept, the server would have picked it. The least recently used one it picks either way."""
    caps = server.caps
    if caps.clears_idle_slots is None and not is_at_home and reused * 5 > attempt.job.size_tokens:
        caps.clears_idle_slots = caps.shares_pool = caps.has_ram_cache = True
    elif caps.clears_idle_slots is None and is_at_home and not attempt.own_slot_was_oldest:
        caps.clears_idle_slots = False
