"""What answers show about a server whose settings are not known, and what things cost on it."""

from dataclasses import replace

from policies.cache import drafts
from policies.cache.costs import BATCH_TOKENS, MIN_GAIN_TOKENS
from policies.cache.slot_cache import SlotCache
from policies.calls import Answered
from policies.records import Acceptance
from policies.state import pool
from policies.state.jobs import Attempt
from policies.state.server import Server
from policies.state.steps import Entry, Purpose
from policies.views import Reason


def judge_restore(attempt: Attempt, reused: int, server: Server) -> None:
    """Records whether loading a cache file worked, going by how many tokens the server reused in the next prompt.

    The server's reply to the restore cannot tell this. A file that was of no use is dropped, unless the server may have
    cleared the slot meanwhile.
    """
    before = attempt.log[-2] if len(attempt.log) > 1 else None
    if before is None or before.step.purpose is not Purpose.RESTORE or before.failure or not before.step.snapshot:
        return
    before.was_useless = reused * 2 < before.step.tokens
    server.tally("transfers", "restore", "useless" if before.was_useless else "done")
    may_have_been_purged = pool.may_be_overfull(server) or (server.caps.shares_window_cells and attempt.had_company)
    if not before.was_useless:
        server.caps.useless_restores.observe(None, server.now)
    elif not may_have_been_purged:
        server.caps.useless_restores.observe("the server did not reuse what it had been given", server.now)
        server.catalog.drop(before.step.snapshot.name)


def observe_swap(entry: Entry, attempt: Attempt, server: Server) -> None:
    """Records how long the server took to move a cache between a slot and its RAM cache, and warns if that is slow.

    The time is measured as the wait between sending a prompt and its start. If other work ran, that wait may also be
    for a batch, so an estimate of that is taken off.
    """
    tokens, seconds = entry.start.moved_tokens if entry.start else 0, (entry.launched_at or entry.at) - entry.at
    doubt_s = attempt.had_company * (1 + 2 * server.costs.prefill_seconds(BATCH_TOKENS))
    if isinstance(entry.result, Answered) and not attempt.job.request.is_stream:
        doubt_s += entry.result.reply_seconds or 0  # the server's own times leave some of its work out
    if tokens > MIN_GAIN_TOKENS and seconds > doubt_s:
        server.costs.swap.observe(tokens, seconds - doubt_s, server.now)
        server.tally("transfer_time", "swap", amount=seconds)
        if not server.swap_pays(tokens):
            server.log("warning", "cache swaps are slow", once="", why=f"one of {tokens} tokens took {seconds:.1f} s")


def observe_answer(answer: Answered, attempt: Attempt, server: Server) -> None:
    if answer.prompt_tokens is None or (reused := answer.reused_tokens) is None:
        return
    job, costs, prefilled, prefill_s = (
        attempt.job,
        server.costs,
        answer.prompt_tokens - reused,
        answer.prefill_seconds or 0,
    )
    judge_restore(attempt, reused, server)
    costs.observe_prefill(prefilled, prefill_s, had_company=attempt.had_company)
    if answer.reply_seconds is not None:
        costs.observe_turn(answer.reply_tokens, prefill_s, answer.reply_seconds)
    if answer.reply_seconds is not None and not attempt.had_company:
        cells = answer.prompt_tokens + job.bill.idle_tokens
        costs.observe_depth(cells, prefilled, prefill_s, answer.reply_tokens, answer.reply_seconds)
    was_warmed = attempt.has_prefilled and attempt.position >= MIN_GAIN_TOKENS and attempt.reason is not Reason.SERVER
    if was_warmed and job.request.can_be_pinned and not pool.may_be_overfull(server):
        server.caps.wasted_prefills.observe(None if reused else "it reuses nothing", server.now)
    is_next_turn = job.extends and not attempt.has_prefilled and reused * 2 > job.before.prompt_tokens > 0
    if is_next_turn and attempt.reason is Reason.SERVER and attempt.own_slot and not attempt.slot_is_a_guess:
        _observe_servers_choice(reused, attempt, server)


def observe_drafts(answer: Answered, cache: SlotCache, server: Server) -> None:
    """Adds a reply's accepted draft tokens to the model's statistics on speculative decoding.

    Replies from a restored cache are counted apart from the others. The counts are stored on disk, since after a
    restart every cache may come from a file.
    """
    model, costs = server.catalog.models.get(server.caps.namespace or ""), server.costs
    if model is not None and server.caps.has_draft_state and answer.accepted_tokens is not None:
        tokens = max(0, answer.reply_tokens - 1)  # the first token comes from the prefill
        reply = Acceptance(tokens, min(tokens, answer.accepted_tokens))
        costs.drafts = drafts.counted(costs.drafts, reply, is_restored=cache.is_restored)
        server.catalog.keep_model(replace(model, drafts=costs.drafts))


def _observe_servers_choice(reused: int, attempt: Attempt, server: Server) -> None:
    """Records whether the server clears idle slots, going by the slot that it chose for a conversation's next turn.

    The server picks the conversation's previous slot if it has kept that slot's cache. If that slot was the least
    recently used, the server picks it either way, which proves nothing.
    """
    is_at_home = attempt.slot is attempt.own_slot
    if attempt.slot and (not attempt.own_slot_was_oldest if is_at_home else reused * 5 > attempt.job.size_tokens):
        server.caps.observe_idle_slot(was_cleared=not is_at_home)
