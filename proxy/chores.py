"""Work on idle slots: saving them, making room in a shared pool, and the probe at start-up."""

import contextlib

from policies import pool, recovery, trust
from policies.contents import Content, Parked, Scope
from policies.parking import parking_plan
from policies.steps import Prefill, Save
from policies.turns import Chore
from proxy import clock, metrics
from proxy.calibration import calibrate
from proxy.connection import Connection
from proxy.errors import Displaced, NonFinite, StationClosed
from proxy.executor import Executor, RewindTooCostly
from proxy.llama import ServerError
from proxy.logs import log
from proxy.recovery import recover
from proxy.station import Station
from proxy.trace import Trace

_REWIND_SLACK_TOKENS = 64


async def run_chore(station: Station, chore: Chore) -> None:
    if chore.slot is None:
        return
    content, connection = chore.slot.content, station.connection
    slot_id, held_tokens = chore.slot.id, content.held_tokens
    trace = _start_trace(connection, slot_id)
    trace.conversation = content.conversation.id if content.conversation else None
    executor = Executor(station, chore, content.scope or Scope(), trace)
    result = "failed"
    try:
        await station.look_before_sending()
        if chore.recover:
            await recover(executor)
        if chore.measure:
            await _measure(executor)
        if chore.park and executor.slot.content is content and station.state.traits.uses_snapshots:
            await _park(executor, content, chore.park)
        if chore.erase:
            trace.step("erase")
            if content.conversation is not None and not content.conversation.is_finished:
                station.state.evictions[content.conversation.role] += 1
            await (executor.erase() if station.state.traits.can_save else executor.overwrite())
        result = "done"
    except RewindTooCostly:
        if chore.slot is not None:
            station.state.replace(chore.slot, Content(is_known=False))
    except NonFinite:
        metrics.non_finite.labels("confirmed").inc()
        log.error("non-finite logits", upstream=connection.label, slot=slot_id)
        recovery.observe_fault(chore.slot, held_tokens, station.state)
    except (ServerError, Displaced, StationClosed):
        pass  # costs a prefill; a survey notices if the server is gone
    finally:
        content.parked = max(content.parked, chore.park)
        if chore.measure and station.state.census is not None:
            station.state.census.unconfirmed.pop(slot_id, None)
        connection.journal.finish(trace, result)


async def probe_at_start(station: Station) -> None:
    """Only in empty slots. Beside a lone warm slot it waits, since a server that clears idle slots would clear that."""
    state = station.state
    empty = [slot for slot in state.table.free_slots() if slot.content.is_empty]
    if not state.traits.needs_probe or not empty or len(empty) == state.traits.slot_count - 1:
        return
    trace = _start_trace(station.connection, empty[0].id)
    with contextlib.ExitStack() as stack, contextlib.suppress(ServerError, Displaced):  # a cold request tries again
        stack.callback(station.connection.journal.finish, trace, "done")
        first, *second = (
            Executor(station, stack.enter_context(station.chore_on(s)), Scope(), trace) for s in empty[:2]
        )
        await calibrate(first)
        if second and state.traits.can_save:
            await second[0].scrub()
            state.traits.clears_idle_slots = await first.erase() == 0
            state.traits.shares_pool = state.traits.clears_idle_slots or state.traits.shares_pool


def _start_trace(connection: Connection, slot_id: int) -> Trace:
    trace = connection.journal.start("chore")
    trace.upstream, trace.model, trace.slot = connection.llama.url, connection.llama.model, slot_id
    return trace


async def _measure(executor: Executor) -> None:
    """Builds that do not report a slot's size tell it when they save the slot."""
    state, connection = executor.state, executor.connection
    if state.census is not None and executor.slot.id in state.census.unconfirmed:
        executor.trace.step("measure")
        saved = await executor.save_scratch()
        connection.store.take_scratch(connection.shelf, saved.size_bytes)
        pool.observe_size(executor.slot, saved.tokens, state)


async def _park(executor: Executor, content: Content, depth: Parked) -> None:
    state, prompt = executor.state, content.prompt
    if prompt is None:
        return
    await executor.connection.renderer.fill(prompt)
    if prompt.tokens is None or prompt.landmarks is None or executor.slot.content is not content:
        return
    for step in parking_plan(content, depth, state, clock.now()):
        if isinstance(step, Prefill):
            if not trust.may_reuse(content, executor.scope, prompt.tokens[: step.end], state.traits):
                break
            start = content.checkpoint_before(step.end) if state.traits.needs_checkpoints else step.end - 1
            await executor.prefill(prompt.tokens, step, start, min_reuse=start - _REWIND_SLACK_TOKENS)
        elif isinstance(step, Save) and not (content.is_sound and await executor.save(step.kind, prompt.tokens)):
            return
    if content.conversation is not None:
        executor.drop_superseded(content.conversation, prompt)
