"""Saving a conversation that is idle in its slot, so that its next turn can start from a file, and clearing slots."""

from dataclasses import replace

from policies.cache import memory, references
from policies.cache.costs import GUESS_S, MIN_GAIN_TOKENS
from policies.cache.slot_cache import Depth, Ending, Scope, SlotCache
from policies.calls import Prefill, Save
from policies.planning.probes import ask_for_reference
from policies.planning.rules import (
    ERASE,
    FILLER,
    SWAP,
    Decision,
    Plan,
    RenderFirst,
    Rule,
    make_reference,
    save_exactly,
    scrub,
    stop_after_failure,
    wait_for_poll,
)
from policies.prompts.fingerprint import CHECKPOINT_DISTANCE
from policies.prompts.tokens import common_prefix, pack
from policies.records import Kind
from policies.state.jobs import Attempt, Job
from policies.state.server import Server
from policies.state.steps import Purpose, Step
from policies.views import Verdict

_QUIET_MIN_TOKENS = 128
_QUIET_S = 1.0
_QUIET_SAVES = 10  # a save cannot be cancelled, so it waits for a pause this many times as long
# Save again once a conversation has grown by this factor. A crash then loses under two thirds of it, and its saves add
# up to 1.5 times its size.
_GROWTH = 3
# The factor where any other request ends the state: a router unloads its model, or the RAM cache cannot take it.
_EXPOSED_GROWTH = 1.25
_REWIND_SLACK_TOKENS = 64


def is_worth_saving(cache: SlotCache, depth: Depth, server: Server) -> bool:
    """True if saving a slot's cache to a file is possible, has not been tried yet, and is likely to save time later.

    This is a first guess, made before the cache's prompt is tokenized.
    """
    if cache.save_tried >= depth or cache.is_approximate or not server.caps.uses_snapshots or cache.prompt is None:
        return False
    can_be_cut = server.caps.memory is not memory.NO_CHECKPOINTS or cache.ending is Ending.EXACT
    return can_be_cut and cache.prompt.source is not None and server.save_pays(cache.held_tokens, cache.held_tokens)


def quiet_delay(cache: SlotCache, server: Server) -> float | None:
    """Returns how many seconds the server must be idle before a slot's cache is saved to a file, or None.

    None means that no save is due. A save is due once the conversation has grown enough since its last file, or before
    its cache is computed anew.
    """
    if not cache.is_live or cache.ending is Ending.CUT_SHORT or not is_worth_saving(cache, Depth.TAIL, server):
        return None
    saved = server.covered(cache.scope or Scope(), cache.known_tokens)
    is_exposed = server.info.is_in_router or (server.info.slot_count == 1 and cache in server.model.would_drop(cache))
    growth, unsaved = _EXPOSED_GROWTH if is_exposed else _GROWTH, cache.held_tokens - cache.reply_tokens - saved
    if unsaved >= max(_QUIET_MIN_TOKENS, (growth - 1) * saved):
        return max(_QUIET_S, _QUIET_SAVES * server.costs.save.seconds(cache.held_tokens, server.now))
    # Before a state is prefilled again, a file must hold it for a request that comes meanwhile.
    return long_pause(cache, server) if server.has_worse_drafts(cache) and not server.is_saved(cache) else None


def long_pause(cache: SlotCache, server: Server) -> float:
    """Returns after how many idle seconds the server is likely to stay idle long enough to recompute a slot's cache."""
    return max(_QUIET_S, server.costs.prefill_seconds(cache.held_tokens) / 2)


def cuts_to_keep(job: Job, server: Server) -> list[int]:
    """Returns the token positions at which a conversation's cache is worth saving to a file, the highest first.

    These are the places where a later prompt may start to differ from this one. The position for an edit of the last
    user message is included only if its save is quick.
    """
    cuts, forecast = job.cut_points, server.forecasts.of(job.conversation)
    assert cuts is not None and job.tokens is not None
    if server.caps.memory.restores_in_part:
        return [cuts.tail]
    wanted = {cuts.tail, cuts.next_user_turn, (cuts.preamble + 1) * server.is_shutting_down}
    if server.costs.save.seconds(cuts.last_user, server.now) < GUESS_S and not server.caps.shares_window_cells:
        wanted.add(cuts.last_user + 1)
    if forecast and forecast.prompt is job.prompt and forecast.base and server.forecasts.is_doubtful(forecast):
        base = forecast.base.tokens or job.tokens  # one wrong token would make the file of the guess useless
        wanted.add(min(common_prefix(base, job.tokens), len(base) - 1))
    return sorted(wanted, reverse=True)


def _stop_unless_it_must_clear(attempt: Attempt, server: Server) -> Decision | None:
    verdict = stop_after_failure(attempt, server)
    return (verdict is Verdict.FAILED and _clear(attempt, server)) or verdict


def _render(attempt: Attempt, server: Server) -> Decision | None:
    prompt = attempt.job.prompt
    return RenderFirst(prompt, with_cut_points=True) if prompt and prompt.lacks(cut_points=True) else None


def _fetch_from_ram(attempt: Attempt, server: Server) -> Decision | None:
    """Returns the next steps that bring a conversation from the server's RAM cache into a slot, to save it at shutdown.

    The server loads the conversation when it is sent the prompt up to where the file must end. Returns None if there is
    nothing to load.
    """
    job = attempt.job
    entry = next((entry for entry in server.model.ram if entry.prompt is job.prompt), None)
    if entry is None or job.cut_points is None or attempt.find(Purpose.REWIND) or attempt.cache.prompt is job.prompt:
        return None
    if server.start(job, attempt.cache).source is not entry:
        return None if attempt.log else [ERASE, SWAP]
    return _rewinding(_cut_for(entry, job.cut_points.tail, server), attempt, server)


def _save_next_cut(attempt: Attempt, server: Server) -> Decision | None:
    job = attempt.job
    if job.cut_points is None or attempt.cache.prompt is not job.prompt or not server.caps.uses_snapshots:
        return None
    cuts = cuts_to_keep(job, server)
    plans = (_saving(cut, attempt, server) for cut in (cuts if job.saving.depth is Depth.FULLY else cuts[:1]))
    return next(filter(None, plans), None)


def _take_back_the_checkpoints(attempt: Attempt, server: Server) -> Decision | None:
    """Returns a step that removes the rollback checkpoint that an idle-time save added to a slot; None if not needed.

    The step rolls the slot back to the checkpoint from which the save started. It is needed only with a draft model,
    where each checkpoint is so large that it could keep the slot out of the server's RAM cache.
    """
    job, rewind, caps = attempt.job, attempt.find(Purpose.REWIND, succeeded=True), server.caps
    if rewind is None or job.saving.gives_up or not caps.has_draft_state or attempt.find(Purpose.SECURE):
        return None
    call = rewind.step.call
    assert isinstance(call, Prefill)
    tokens = call.tokens[: call.start] + pack([FILLER]) * CHECKPOINT_DISTANCE
    step = Step(Purpose.SECURE, Prefill(tokens, len(tokens), call.start, logprobs=1))
    return [step] if caps.memory is memory.CHECKPOINTS else None


def _note_the_reference_from_its_file(attempt: Attempt, server: Server) -> Decision | None:
    """Returns the shutdown's steps that restore one cache file and note the log-probabilities of the token after it.

    The next start repeats these very steps, to test that the server still computes the same. They overwrite the slot,
    which is of no more use by then. Returns None if they are not needed or cannot run now.
    """
    snapshot = references.reference_of(server.catalog.in_namespace(server.caps.namespace))
    is_last = server.is_shutting_down and attempt.job.saving.depth is Depth.FULLY and not attempt.find(Purpose.PROBE)
    if snapshot is None or snapshot.reference is None or snapshot.reference.is_alike or not is_last:
        return None
    *restoring, asking = ask_for_reference(snapshot, server)
    plan = [*restoring, replace(asking, snapshot=snapshot), *scrub(server, erase_first=True)]
    return plan if server.has_pool_to_itself else None


def _clear(attempt: Attempt, server: Server) -> Decision | None:
    """Plans the server calls that empty a slot, for a background job that is to free it. Returns None for other jobs.

    It also returns None once the job has tried. If the slot's conversation may come back and was not saved to a file,
    it first goes to the server's RAM cache, as it would with no proxy.
    """
    cache = attempt.cache
    if not attempt.job.saving.erases or attempt.find(Purpose.ERASE) or attempt.find(Purpose.SCRUB):
        return None
    is_of_use = not server.is_worthless(cache) and not attempt.find(Purpose.SAVE, succeeded=True)
    swaps = is_of_use and server.caps.has_ram_tier and server.swap_pays(cache.held_tokens)
    return [*[SWAP] * swaps, ERASE] if server.caps.can_save else scrub(server)


RULES: tuple[Rule, ...] = (
    _stop_unless_it_must_clear,
    make_reference,
    wait_for_poll,
    _render,
    _fetch_from_ram,
    _save_next_cut,
    _take_back_the_checkpoints,
    _note_the_reference_from_its_file,
    _clear,
)


def _saving(cut: int, attempt: Attempt, server: Server) -> Plan:
    """Returns the steps that save a slot's cache to a file, up to a token position; no steps if that would not pay.

    A file cannot hold the checkpoints that most models need to roll back, so their slot is first rolled back to that
    position.
    """
    job, cache, caps = attempt.job, attempt.cache, server.caps
    assert job.tokens is not None
    held = len(cache.known_tokens)
    is_whole = cache.ending is Ending.EXACT and cut >= held == common_prefix(cache.known_tokens, job.tokens)
    is_there = cache.is_sound and (caps.memory.restores_in_part or is_whole) and not caps.shares_window_cells
    end = held if is_there else _cut_for(cache, min(cut, held), server)
    if attempt.find(Purpose.SAVE) and (caps.memory.restores_in_part or end + MIN_GAIN_TOKENS > held):
        return []
    # Files outlast a restart only with a reference, which an earlier save may have had no room to make.
    lacks_reference = (
        server.is_shutting_down and references.reference_of(server.catalog.in_namespace(caps.namespace)) is None
    )
    saved = 0 if lacks_reference and not attempt.find(Purpose.SAVE) else server.covered(job.scope, job.tokens, cut)
    if not server.save_pays(end, min(end, cut) - saved):
        return []
    if caps.has_ram_tier and end * 2 < cache.held_tokens and not (server.is_shutting_down or server.fits_ram(cache)):
        return []  # before so deep a rewind the server copies the slot to its RAM cache, and drops other entries
    rewind = [] if is_there else _rewinding(end, attempt, server)
    kind = Kind.SHARED if job.cut_points and end <= job.cut_points.preamble + 1 else Kind.CONVERSATION
    return save_exactly(rewind, Step(Purpose.SAVE, Save(), end, kind), server) if rewind or is_there else []


def _cut_for(cache: SlotCache, cut: int, server: Server) -> int:
    """Returns the highest token position, up to `cut`, to which a cache can be rolled back by computing one token."""
    return server.model.reusable(cache, cut - 1, cut) + 1


def _rewinding(end: int, attempt: Attempt, server: Server) -> Plan:
    job = attempt.job
    assert job.tokens is not None
    call = Prefill(job.tokens, end, end - 1, logprobs=1, min_reuse=end - 1 - _REWIND_SLACK_TOKENS)
    return [Step(Purpose.REWIND, call)] if server.may_reuse(attempt.cache, job.scope, job.tokens, end) else []
