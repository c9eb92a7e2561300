"""Warms a request's slot, one step at a time. When a step fails, the request is still forwarded."""

from functools import partial

from policies import learning, pool
from policies.preparation import needs_rendering, next_step
from policies.snapshots import Kind, Match
from policies.steps import Forward, Prefill, Probe, Restore, Save, Scrub
from policies.turns import Lease
from proxy import clock, metrics
from proxy.calibration import calibrate
from proxy.errors import Displaced, PoolOverflow
from proxy.executor import Executor, judge_restore
from proxy.llama import Refused
from proxy.logs import log, warn_once
from proxy.own_prefill import OwnPrefill
from proxy.station import Station
from proxy.trace import Phase, Trace

_RESTORE_RETRIES = 2


class Warming:
    def __init__(self, station: Station, lease: Lease, trace: Trace, own_prefill: OwnPrefill) -> None:
        self._station, self._lease, self._trace, self._own_prefill = station, lease, trace, own_prefill
        self._state, self._connection = station.state, station.connection
        self._executor = Executor(station, lease, lease.turn.scope, trace)

    async def run(self) -> None:
        station, state, lease, turn = self._station, self._state, self._lease, self._lease.turn
        await station.look_before_sending()
        if turn.prompt is not None and needs_rendering(turn, state):
            await self._connection.renderer.fill(turn.prompt)
        if turn.tokens is not None and lease.position * 2 < len(turn.tokens) and state.traits.uses_snapshots:
            await station.wait_for_arrivals()
        while not lease.is_displaced:
            step = next_step(lease, state, clock.now())
            if isinstance(step, Forward):
                lease.is_preparing = False
                return
            try:
                await self._take(step)
            except Refused as refusal:
                if PoolOverflow.MESSAGE in refusal.message:
                    raise PoolOverflow from None
                log.warning("step failed", step=type(step).__name__.lower(), status=refusal.status)
                turn.is_unaided, lease.may_save = True, False
            station.settle()
        raise Displaced

    async def _take(self, step: Probe | Scrub | Restore | Prefill | Save) -> None:
        lease, executor = self._lease, self._executor
        lease.has_just_scrubbed = False
        match step:
            case Probe():
                lease.may_probe = False
                await calibrate(executor)
            case Scrub():
                await executor.scrub()
                lease.has_just_scrubbed = True
            case Restore(match):
                await self._restore(match)
            case Prefill():
                await self._prefill(step)
            case Save(kind):
                assert lease.turn.tokens is not None
                held = executor.slot.content.held_tokens
                lease.may_save = await executor.save(kind, lease.turn.tokens)
                self._own_prefill.count(executor.slot.content.held_tokens - held, 0.0)
                if kind is Kind.CONVERSATION and lease.turn.conversation and lease.turn.prompt:
                    executor.drop_superseded(lease.turn.conversation, lease.turn.prompt)

    async def _prefill(self, step: Prefill) -> None:
        lease, turn = self._lease, self._lease.turn
        assert turn.tokens is not None
        is_uncached, turn.must_recompute = turn.must_recompute, False
        start = 0 if is_uncached else lease.position
        lease.prefills += 1
        lease.position = max(lease.position, step.end)
        if lease.slot is not None:
            lease.slot.content.tokens, lease.slot.content.prompt = lease.slot.content.known_tokens, None
        show = partial(self._own_prefill.show, len(turn.tokens))
        result = await self._executor.prefill(turn.tokens, step, start, is_uncached=is_uncached, on_progress=show)
        self._own_prefill.count(result.prefilled_tokens, result.seconds)
        judge_restore(lease, result.reused_tokens, self._station, self._trace)
        if lease.slot is not None:
            lease.slot.content.prompt = turn.prompt
        elif not self._state.traits.picks_slots:
            raise Displaced

    async def _restore(self, match: Match) -> None:
        lease, state, snapshot, store = self._lease, self._state, match.snapshot, self._connection.store
        self._trace.step(f"restore {match.reusable_tokens}")
        self._trace.enter(Phase.RESTORE)
        restored = None
        try:
            restored = await self._executor.load(snapshot)
        except Refused:
            # A restore does not purge idle slots as a prefill would, so the file may be fine.
            lease.turn.refused_restores += 1
            may_lack_room = state.traits.shares_pool is not False and pool.is_overfull(state)
            if may_lack_room and lease.turn.refused_restores <= _RESTORE_RETRIES:
                state.traits.shares_pool = True
                raise Displaced from None
        if restored is None:
            metrics.transfers.labels("restore", "failed").inc()
            self._trace.restore_failed = True
            store.drop(snapshot)
            await self._executor.scrub()
            lease.has_just_scrubbed = True
            return
        state.costs.restore.observe(restored.tokens, restored.seconds, clock.now())
        if restored.seconds > max(1.0, state.costs.prefill_seconds(restored.tokens)):
            why = f"one of {restored.tokens} tokens took {restored.seconds:.1f} s, longer than their prefill"
            warn_once("restores are slow", self._connection.label, upstream=self._connection.label, why=why)
        learning.observe_restore(lease, match, state, clock.now())
        store.note_use(snapshot)
        lease.may_restore = False
