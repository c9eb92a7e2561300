"""Saving a conversation that is idle in its slot, so that its next turn can start from a file, and erasing slots."""

from policies.cache.costs import GUESS_S, MIN_GAIN_TOKENS
from policies.cache.memory import NO_CHECKPOINTS
from policies.cache.slot_cache import Ending, Persisted, Prompt, SlotCache
from policies.calls import Erase, Prefill, Save
from policies.conversations.registry import Conversation
from policies.planning import ahead, tiers
from policies.planning.rules import (
    Decision,
    Plan,
    RenderFirst,
    Rule,
    make_reference,
    prefill,
    save_exactly,
    scrub,
    stop_after_failure,
    wait_for_poll,
)
from policies.prompts.tokens import common_prefix, pack
from policies.records import Kind
from policies.state.jobs import Attempt, Job, Step
from policies.state.server import Server
from policies.views import Verdict

_QUIET_MIN_TOKENS = 128
_QUIET_S = 1.0
_QUIET_SAVES = 10  # a save cannot be cancelled, so it waits for a pause this many times as long
_GROWTH = 3  # a crash loses under two thirds of a conversation, and its saves add up to 1.5 times its size
_REWIND_SLACK_TOKENS = 64


def is_worth_persisting(cache: SlotCache, depth: Persisted, server: Server) -> bool:
    """A first guess, before the prompt is rendered."""
    if cache.persisted >= depth or cache.is_approximate or not server.caps.uses_snapshots:
        return False
    if cache.prompt is None or cache.prompt.source is None or server.caps.memory == NO_CHECKPOINTS:
        return False
    return server.save_pays(cache.held_tokens, cache.held_tokens)


def quiet_delay(cache: SlotCache, server: Server) -> float | None:
    """How long the server must have been idle before this slot is saved; None for never."""
    conversation, costs = cache.conversation, server.costs
    if conversation is None or not cache.is_live or not is_worth_persisting(cache, Persisted.TAIL, server):
        return None
    assert cache.scope is not None
    saved = max(conversation.saved_tokens, server.covered(cache.scope, cache.known_tokens))
    unsaved = conversation.prompt_tokens - saved
    if unsaved < max(_QUIET_MIN_TOKENS, (_GROWTH - 1) * saved) or cache.ending is Ending.CUT_SHORT:
        return None
    seconds = costs.save.seconds(cache.held_tokens, server.now)
    if (end := _proven_end(cache.conversation, cache.prompt, server)) is not None:  # rewound, and prefilled again
        seconds += 2 * costs.call_seconds + costs.prefill_seconds(cache.held_tokens - end)
    return max(_QUIET_S, _QUIET_SAVES * seconds)


def loses_reply(cache: SlotCache, server: Server) -> bool:
    """Where a file must end at the cut, the slot is rewound, which gives up a reply that the next turn might reuse."""
    conversation = cache.conversation
    if conversation is None or cache.ending is not Ending.REPLY or server.caps.memory.restores_in_part:
        return False
    is_long = cache.held_tokens - conversation.prompt_tokens > MIN_GAIN_TOKENS
    return is_long and conversation.reply_was_reused is not False


def cuts_to_keep(job: Job, server: Server) -> list[int]:
    """Where the next turn may part from this prompt, last first. An edit is worth a file only if that is quick."""
    cuts, save = job.cut_points, server.costs.save
    assert cuts is not None
    if server.caps.memory.restores_in_part:
        return [cuts.tail]
    if (end := _proven_end(job.conversation, job.prompt, server)) is not None:
        return [end]
    is_quick = save.seconds(cuts.last_user, server.now) < GUESS_S and not server.caps.shares_window_cells
    return sorted({cuts.tail, cuts.next_user_turn, *[cuts.last_user] * is_quick}, reverse=True)


def _proven_end(conversation: Conversation | None, prompt: Prompt | None, server: Server) -> int | None:
    """Where the file of a doubtful guess must end, since one wrong token would make all of it useless."""
    forecast = server.forecasts.pending.get(conversation) if conversation else None
    if (
        forecast is None
        or forecast.prompt is not prompt
        or forecast.record.is_proven
        or server.caps.memory.restores_in_part
    ):
        return None
    base = forecast.base.tokens or pack()
    return min(common_prefix(base, prompt.tokens or pack()), max(0, len(base) - 1))  # a retry needs one token more


def note_done(job: Job, cache: SlotCache) -> None:
    """Also after a failure, which would otherwise be tried again for ever."""
    if not cache.is_empty:
        cache.persisted = max(cache.persisted, Persisted.FULLY if job.erases else job.depth)


def _yield_to_a_request(attempt: Attempt, server: Server) -> Decision | None:
    job = attempt.job
    if job.is_awaited or not server.queue:
        return None
    is_wanted = any(other.conversation is job.conversation for other in server.queue) or not server.table.free_slots()
    return Verdict.DISPLACED if is_wanted else None


def _render(attempt: Attempt, server: Server) -> Decision | None:
    prompt = attempt.job.prompt
    return RenderFirst(prompt, with_cut_points=True) if prompt and prompt.lacks(cut_points=True) else None


def _fetch_from_ram(attempt: Attempt, server: Server) -> Decision | None:
    return tiers.load_from_ram(attempt, server) if server.is_parting and attempt.cache.prompt is None else None


def _keep_a_tool_call(attempt: Attempt, server: Server) -> Decision | None:
    """Going on to the guessed next prompt makes it known what the slot holds, so that the file has the reply too.

    A final answer is rewound instead, since it may be asked for again.
    """
    job, slot = attempt.job, attempt.slot
    forecast = server.forecasts.pending.get(job.conversation) if job.conversation else None
    if slot is None or forecast is None or forecast.base is not job.prompt or attempt.log:
        return None
    if not (forecast.conversation.awaits_tool_result and forecast.record.is_proven and loses_reply(slot.cache, server)):
        return None
    if (guess := forecast.prompt).lacks(cut_points=True):
        return RenderFirst(guess, with_cut_points=True)
    if job.tokens is None or guess.tokens is None or guess.cut_points is None or not ahead.is_right(forecast, slot):
        return None
    start, end = slot.cache.held_tokens, guess.cut_points.tail
    pays = server.save_pays(end, end - server.covered(job.scope, guess.tokens, end))
    if end <= start or not pays or not server.may_reuse(slot.cache, job.scope, guess.tokens, end):
        return None

    def go_on_with_the_guess(_: object) -> None:
        job.prompt = slot.cache.prompt = guess

    call = Prefill(guess.tokens, end, start, logprobs=1, min_reuse=len(job.tokens) - _REWIND_SLACK_TOKENS)
    return [Step(f"prefill {end}", call, "prefill", learn=go_on_with_the_guess)]


def _save_next_cut(attempt: Attempt, server: Server) -> Decision | None:
    job, slot = attempt.job, attempt.slot
    assert slot is not None
    if job.cut_points is None or slot.cache.prompt is not job.prompt or not server.caps.uses_snapshots:
        return None
    cuts = cuts_to_keep(job, server)
    plans = (_saving(cut, attempt, slot.cache, server) for cut in (cuts if job.depth is Persisted.FULLY else cuts[:1]))
    return next(filter(None, plans), None)


def _erase(attempt: Attempt, server: Server) -> Decision | None:
    if not attempt.job.erases or attempt.find("erase") or attempt.find("scrub"):
        return None
    assert attempt.slot is not None
    if (cache := attempt.slot.cache).conversation is not None and cache.is_live:
        server.tally("evictions", cache.conversation.role)
    if attempt.job.keeps_in_ram and cache.conversation is not None:
        server.ram.put(cache, server.key(attempt.job.scope))
        attempt.swapped_tokens = cache.held_tokens
    return [Step("erase", Erase(), "erase")] if server.caps.can_save and not attempt.swapped_tokens else scrub(server)


def _stop_unless_it_must_erase(attempt: Attempt, server: Server) -> Decision | None:
    verdict = stop_after_failure(attempt, server)
    return (verdict is Verdict.FAILED and _erase(attempt, server)) or verdict


RULES: tuple[Rule, ...] = (
    _stop_unless_it_must_erase,
    make_reference,
    _yield_to_a_request,
    wait_for_poll,
    _render,
    _fetch_from_ram,
    _keep_a_tool_call,
    _save_next_cut,
    _erase,
)


def _saving(cut: int, attempt: Attempt, cache: SlotCache, server: Server) -> Plan:
    """A file has no checkpoints, so most models are first rewound to the cut."""
    job, memory = attempt.job, server.caps.memory
    assert job.tokens is not None
    held, has_saved = len(cache.known_tokens), attempt.find(Kind.CONVERSATION) is not None
    end = min(cut, held)
    is_there = cache.is_sound and (memory.restores_in_part or (cache.ending is Ending.EXACT and end == held))
    # A slot that is given up anyway is tried at the cut, where the server may have a checkpoint that is not known.
    point = end if is_there else memory.rewind_point(cache, end)
    is_tried = point <= 1 and job.depth is Persisted.FULLY and cache.has_unlisted_checkpoints
    end = min(end, len(job.tokens) - 2) if is_tried else point  # a reference takes one more token
    if has_saved and (memory.restores_in_part or end + MIN_GAIN_TOKENS > held):
        return []
    if server.caps.has_ram_tier and end * 2 < cache.held_tokens and not server.ram.has_room_for(cache, None):
        return []  # before so deep a rewind the server copies the slot to its RAM cache, and drops others there
    if not server.save_pays(end, end - server.covered(job.scope, job.tokens, cut)):
        return []
    save = Step(f"save {held if is_there else end}", Save(), Kind.CONVERSATION)
    if is_there and not server.caps.shares_window_cells:
        return [save]
    if not server.may_reuse(cache, job.scope, job.tokens, end):
        return []
    rewind = Prefill(job.tokens, end, end - 1, logprobs=1, min_reuse=end - 1 - _REWIND_SLACK_TOKENS)
    return save_exactly(prefill(rewind, "rewind", may_be_held=server.caps.may_abort_at_checkpoint), save, server)
