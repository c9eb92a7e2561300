"""Settles a call at the moment when it is sent: its slot, its file, and whether it may reuse anything."""

from dataclasses import replace

from policies.calls import Call, CheckLogits, Failed, Failure, Forward, Prefill, Restore, Save
from policies.planning import delays
from policies.state.jobs import Attempt, Goal
from policies.state.server import Server
from policies.state.slots import CallState
from policies.state.steps import Entry, Purpose, Step
from policies.views import Activity

_ACTIVITIES = {Save: Activity.SAVE, Prefill: Activity.PREFILL, Forward: Activity.PREFILL}


def call_state(step: Step, attempt: Attempt, server: Server) -> CallState:
    request, may_pin = attempt.job.request, attempt.slot is not None and not server.caps.picks_slots
    if isinstance(step.call, Forward):
        pins = request.client_slot is not None or (may_pin and request.can_be_pinned and attempt.job.prompt is not None)
        return CallState(pins, not pins or request.width != 1, request.width)
    pins = may_pin or not (isinstance(step.call, Prefill) and step.call.is_for_client)
    return CallState(pins, not pins)


def open_entry(step: Step, attempt: Attempt, server: Server) -> Entry:
    """Fills in the last details of a call that is about to go to the server, and adds it to its job's list of calls.

    Returns the new entry of that list. If the call cannot be made, the entry holds a failure.
    """
    assert attempt.call is not None
    entry = Entry(step, server.now, server.table.tick, attempt.slot if attempt.call.pins else None, attempt.position)
    entry.call_s = delays.call_seconds(server)
    call = _finalised(step.call, entry, attempt, server)
    if isinstance(call, Failed):
        entry.result = call
    else:
        entry.step = replace(step, call=call)
    attempt.log.append(entry)
    if not isinstance(call, CheckLogits):
        is_scrub = step.purpose in (Purpose.SCRUB, Purpose.SWAP)
        activity = Activity.RESTORE if is_scrub else _ACTIVITIES.get(type(call), Activity.RESTORE)
        is_ahead = attempt.job.goal is Goal.WARM and activity is Activity.PREFILL
        attempt.job.show(Activity.AHEAD if is_ahead else activity, server.now)
    return entry


def _finalised(call: Call, entry: Entry, attempt: Attempt, server: Server) -> Call | Failed:
    slot, job, catalog = entry.slot, attempt.job, server.catalog
    if isinstance(call, Forward):
        return _forward(call, entry, attempt, server)
    if isinstance(call, Prefill) and not entry.step.is_experiment:
        attempt.position = max(attempt.position, call.end)
        entry.is_trusted = call.is_cached and (
            slot is None or server.may_reuse(slot.cache, job.scope, call.tokens, call.end)
        )
        if slot is not None and not entry.is_trusted:
            server.forget(slot)
            return replace(call, is_cached=False)
    elif isinstance(call, Save) and not call.is_scratch:
        assert slot is not None
        fixed, per_token = server.caps.state_bytes
        expected = int(fixed + per_token * slot.cache.held_tokens) + catalog.extra_bytes
        name = catalog.reserve(server.location, expected, server.now) if slot.cache.is_sound else None
        window = server.caps.pads_window * (server.caps.window_tokens or 0)
        saving = name and Save(name, server.location.is_visible, pads_window=window, expected_bytes=expected)
        return saving or Failed(Failure.BAD_FILE)
    elif isinstance(call, Restore) and call.name != server.location.scratch_name:
        if call.name not in catalog.snapshots:
            return Failed(Failure.BAD_FILE)
        catalog.reading[call.name] += 1
    return call


def _forward(call: Forward, entry: Entry, attempt: Attempt, server: Server) -> Forward:
    """Returns the call that forwards a client's request, with its final choices on the slot and the cache.

    They say whether it gets an `id_slot`, may reuse the cache, and may shift cached tokens under `--cache-reuse`. If
    the cached state could give a wrong answer, the request goes uncached as a last resort, where its API format allows
    that.
    """
    job, slot = attempt.job, entry.slot
    if slot is None:
        is_safe = not server.caps.distrusts_ram_cache  # unsafe slots were emptied before the request got its turn
    else:
        is_safe = entry.is_trusted = server.may_answer_from(slot.cache, job)
        if not is_safe:
            server.forget(slot)
    # After NaN, a prompt that cannot be rendered has had no uncached prefill, so the request itself goes uncached.
    is_safe = is_safe and not job.must_recompute
    is_cached = is_safe or not job.request.can_be_pinned or not job.request.generates
    adds_slot = slot is not None and job.request.client_slot is None
    return replace(call, adds_slot=adds_slot, is_cached=is_cached, may_shift=_may_shift(attempt, server))


def _may_shift(attempt: Attempt, server: Server) -> bool:
    """True if the server may be allowed to shift cached tokens for a request, as `--cache-reuse` does.

    It is False if the server would shift another cached state than it would with no proxy, and so give another answer.
    """
    job, turn = attempt.job, attempt.job.bill.turn
    if attempt.slot is None or turn is None or not attempt.cache.is_known:
        return True
    start = server.model.start(server.query(job), attempt.cache)
    source = start.source
    if source.prompt is None and source.is_restored:  # `--cache-reuse` may be set without the proxy knowing
        return start.shared + 1 >= source.held_tokens
    is_as_alone = source.prompt is not None and turn.start is not None and source.prompt is turn.start.source.prompt
    return is_as_alone or not server.caps.may_shift or source.is_empty
