"""The one owner of a loaded model's slot state. It feeds events to the scheduler and wakes whoever may go on."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from policies import pool
from policies.scheduler import Scheduler
from policies.slots import Call, Claim, Findings, Slot
from policies.state import ServerState
from policies.turns import Chore, Lease, Turn
from proxy import clock, metrics
from proxy.connection import Connection
from proxy.errors import Code, Displaced, ProxyError, StationClosed
from proxy.llama import Refused, ServerError
from proxy.logs import log, warn_once
from proxy.surveyor import Surveyor

_QUIET_CHECK_S = 0.25
_SIBLING_WAIT_S = 0.25

Counter = Callable[[], Coroutine[Any, Any, int | None]]


@dataclass(slots=True, eq=False)
class Guard:
    timeout: asyncio.Timeout
    error: StationClosed | None = None
    is_answering: bool = False  # its reply is under way, and needs the station no more


class Station:
    def __init__(
        self,
        connection: Connection,
        state: ServerState,
        run_chore: Callable[["Station", Chore], Coroutine[Any, Any, None]],
        distrust: Callable[["Station", str], None],
    ) -> None:
        self.connection = connection
        self.state = state
        self.scheduler = Scheduler(state)
        self.closed: StationClosed | None = None
        self.progress_at = clock.now()
        self._table = state.table
        self._run_chore = run_chore
        self.distrust = partial(distrust, self)  # takes the server out of service
        self._grants: dict[Turn, asyncio.Future[Lease]] = {}
        self._counters: dict[Turn, Counter] = {}
        self._gates: dict[Claim, asyncio.Future[None]] = {}
        self._guards: set[Guard] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._quiet_timer: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()
        self._rendering: set[object] = set()
        self.surveyor = Surveyor(connection, state.table)
        self._spawn(self._survey())
        self._stall_watch = asyncio.create_task(self._watch_for_stall())
        self.settle()

    @property
    def is_in_use(self) -> bool:
        return bool(self._guards or self._table.claims)

    @property
    def stalled_seconds(self) -> float:
        return clock.now() - self.progress_at if self.is_in_use else 0.0

    @contextlib.asynccontextmanager
    async def guard(self) -> AsyncIterator[Guard]:
        """Whatever waits inside ends with StationClosed when the station closes."""
        self._ensure_open()
        if not self._guards:
            self.progress_at = clock.now()
        guard = Guard(asyncio.timeout(None))
        try:
            async with guard.timeout:
                self._guards.add(guard)
                yield guard
        except TimeoutError:
            if guard.error is None:
                raise
            raise guard.error from None
        finally:
            self._guards.discard(guard)
            self._end_stall_watch()

    @contextlib.asynccontextmanager
    async def lease(self, turn: Turn, *, is_retry: bool = False, count: Counter | None = None) -> AsyncIterator[Lease]:
        """`count` gives the prompt's tokens. It is called only if a shared pool may be too small."""
        self._ensure_open()
        if count is not None:
            self._counters[turn] = count
        queue, limit = self.state.queue, self.connection.settings.max_queue
        grant = self._grants[turn] = asyncio.get_running_loop().create_future()
        queue.insert(0 if is_retry else len(queue), turn)
        try:
            self.settle()
            if not grant.done() and len(queue) > limit and not is_retry:
                raise ProxyError(Code.QUEUE_FULL, f"{limit} requests are waiting for a slot already (--max-queue)")
            yield await asyncio.shield(grant)  # cancelling the future itself could lose a slot just granted
        finally:
            self._counters.pop(turn, None)
            if grant.done():
                self.scheduler.finish(grant.result(), clock.now())
            else:
                del self._grants[turn]
                queue.remove(turn)
            self.settle()

    @contextlib.asynccontextmanager
    async def call(
        self, claim: Claim, *, pins: bool = True, floats: bool = False, width: int = 1
    ) -> AsyncIterator[Call]:
        """Waits until a request is safe to send. The server must have finished it when the block ends normally."""
        self._ensure_open()
        call = Call(pins, floats, width)
        gate = self._gates[claim] = asyncio.get_running_loop().create_future()
        self._table.ask_to_send(claim, call)
        clean = False
        try:
            self._open_gates()
            await asyncio.shield(gate)
            if not call.is_sent:
                raise Displaced
            yield call
            clean = True
        except Refused:
            clean = True
            raise
        finally:
            self._gates.pop(claim, None)
            self._table.call_ended(claim, clock.now(), clean=clean)
            if clean:
                self.progress_at = clock.now()
            if not clean or floats:
                self.surveyor.hurry()
            self.settle()

    @contextlib.contextmanager
    def chore_on(self, slot: Slot) -> Iterator[Chore]:
        if not slot.is_free:
            raise Displaced
        chore = Chore()
        self._table.take(chore, slot)
        try:
            yield chore
        finally:
            self._table.release(chore)
            self.settle()

    @contextlib.contextmanager
    def rendering(self) -> Iterator[None]:
        """A new conversation is about to join the queue."""
        token = object()
        self._rendering.add(token)
        try:
            yield
        finally:
            self._rendering.discard(token)
            self._changed.set()

    async def wait_for_arrivals(self) -> None:
        """Siblings arrive milliseconds apart, and a prefill must know them to stop at their fork."""
        if arriving := set(self._rendering):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SIBLING_WAIT_S):
                    await self.until(lambda: arriving.isdisjoint(self._rendering))

    def started(self, claim: Claim) -> None:
        """The server has given the claim's request a slot."""
        self.progress_at = clock.now()
        if claim.call is not None and not claim.call.has_started:
            self.surveyor.hurry()
        self._table.call_started(claim)
        self.settle()

    async def look_before_sending(self) -> None:
        """Someone may have bypassed the proxy. Older builds answer only between batches, so a prefill excuses it."""
        self._ensure_open()
        prefilling = (
            each for each in self.state.leases() if each.call and each.call.is_sent and not each.has_first_token
        )
        if self.state.has_foreign_work or not any(_is_long_prefill(each, self.state) for each in prefilling):
            await self.surveyor.fresh()

    def notify(self) -> None:
        """For a change that matters only to `until`."""
        self._changed.set()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._ensure_open()
            self._changed.clear()
            await self._changed.wait()

    async def located(self, claim: Claim) -> None:
        await self.until(lambda: not self._table.is_floating(claim))

    async def stopped(self, claim: Claim) -> None:
        """Returns once the server has stopped working on the claim's last call, even a cancelled one."""
        await self.located(claim)
        await self.until(lambda: claim.slot is None or claim.slot.unsure_from is None)

    def settle(self) -> None:
        """Call after any change of state."""
        if self.closed is not None:
            return
        now = clock.now()
        for claim in self.scheduler.dispatch(now):
            if isinstance(claim, Lease):
                self._grants.pop(claim.turn).set_result(claim)
            else:
                self._spawn(self.do_chore(claim))
        for turn in pool.uncounted(self.state):
            if counter := self._counters.pop(turn, None):
                self._spawn(self._count(turn, counter))
        self._open_gates()
        self._changed.set()
        while self.state.evictions:
            role, count = self.state.evictions.popitem()
            metrics.evictions.labels(role).inc(count)
        for advice in self.state.traits.advice():
            label = self.connection.label
            warn_once("better server flags", f"{label} {advice.id}", upstream=label, flags=advice.flags, why=advice.why)
        if not self._table.claims and self._quiet_timer is None:
            self._quiet_timer = asyncio.get_running_loop().call_later(_QUIET_CHECK_S, self._use_quiet_time)

    async def do_chore(self, chore: Chore) -> None:
        if not self._guards:
            self.progress_at = clock.now()
        try:
            await self._run_chore(self, chore)
        finally:
            self.scheduler.finish(chore, clock.now())
            self.settle()

    def close(self, code: Code, message: str) -> None:
        if self.closed is not None:
            return
        self.closed = StationClosed(code, message)
        self.connection.closed_at = clock.now() if self._table.claims else 0.0
        self.interrupt(code, message)
        self._changed.set()
        for task in self._tasks:
            task.cancel()
        if self._quiet_timer is not None:
            self._quiet_timer.cancel()
        self._end_stall_watch()

    def interrupt(self, code: Code, message: str) -> None:
        ends_answers = code in (Code.UPSTREAM_STALLED, Code.SHUTTING_DOWN)
        for guard in self._guards:
            if guard.error is None and (ends_answers or not guard.is_answering):
                guard.error = StationClosed(code, message)
                guard.timeout.reschedule(0)

    def _ensure_open(self) -> None:
        if self.closed is not None:
            raise StationClosed(self.closed.code, str(self.closed))

    def _open_gates(self) -> None:
        if self.closed is not None:
            return
        for claim in self._table.admit_calls():
            self._gates.pop(claim).set_result(None)
        self.surveyor.plan()

    def _use_quiet_time(self) -> None:
        self._quiet_timer = None
        chore = self.scheduler.quiet_chore(clock.now())
        if isinstance(chore, Chore):
            self._spawn(self.do_chore(chore))
        elif chore is not None:
            self._quiet_timer = asyncio.get_running_loop().call_later(min(chore, 1.0), self._use_quiet_time)

    def _absorb(self, findings: Findings, is_active: bool) -> None:
        label = self.connection.label
        if findings.restarted:
            self.close(Code.UPSTREAM_DOWN, f"llama-server at {label} has restarted")
            return
        if findings.foreign_work:
            self.state.has_foreign_work = True
            metrics.foreign_work.inc()
            why = "it runs requests that this proxy did not send; two proxies must never share one server"
            warn_once("server is used by others", label, upstream=label, why=why)
        if is_active:
            self.progress_at = clock.now()
        self.scheduler.absorb(findings, clock.now())
        self.settle()

    async def _count(self, turn: Turn, count: Counter) -> None:
        with contextlib.suppress(ServerError):
            turn.counted_tokens = await count()
        self.settle()

    async def _survey(self) -> None:
        try:
            await self.surveyor.run(self._absorb)
        except ServerError as error:
            self.close(Code.UPSTREAM_DOWN, f"lost llama-server ({error})")

    async def _watch_for_stall(self) -> None:
        stall_s, label = self.connection.settings.stall_timeout, self.connection.label
        while (left_s := stall_s - self.stalled_seconds) > 0:
            await asyncio.sleep(left_s)
        log.error("server is stuck", upstream=label, seconds=stall_s)
        message = f"llama-server at {label} made no progress for {stall_s:g} s (--stall-timeout)"
        self.interrupt(Code.UPSTREAM_STALLED, message)
        if self.closed is None:
            self.close(Code.UPSTREAM_STALLED, message)
            self.distrust("it stopped making progress")

    def _end_stall_watch(self) -> None:
        """It outlives the station while replies that were spared still run."""
        if self.closed is not None and not self._guards:
            self._stall_watch.cancel()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception() is not None:
            log.error("internal error", exc_info=task.exception())
            self.close(Code.UPSTREAM_DOWN, "the proxy lost track of the server's slots")


def _is_long_prefill(lease: Lease, state: ServerState) -> bool:
    tokens = lease.turn.tokens
    return tokens is not None and len(tokens) - lease.position > state.traits.ubatch // 4
