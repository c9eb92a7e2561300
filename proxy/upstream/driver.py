"""The engine's only caller: it passes events in, and carries out the commands that come back."""

import asyncio
import contextlib
import uuid
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar, assert_never

from prometheus_client import Histogram

from policies import commands, events
from policies.calls import Failure, Forward
from policies.engine import Engine, Limits
from policies.prompts.echo import Guess
from policies.views import JobView, Loss, LossKind, Verdict
from proxy import clock
from proxy.llama.client import ServerError, Unreachable
from proxy.settings import Settings
from proxy.storage.labels import Labels
from proxy.storage.store import Store
from proxy.telemetry import metrics
from proxy.telemetry.logs import is_news, log
from proxy.telemetry.trace import Journal, Trace
from proxy.upstream.calls import Caller
from proxy.upstream.connection import Connection
from proxy.upstream.requester import Client

_Result = TypeVar("_Result")
_LOST_TRACK = Loss(LossKind.DOWN, "the proxy lost track of the server's slots")


@dataclass(slots=True)
class _Job:
    trace: Trace
    client: Client | None = None  # None for background work
    upstream: int = 0
    finish: "asyncio.Future[commands.Finish] | None" = None


class Driver:
    def __init__(self, settings: Settings, store: Store) -> None:
        s = settings
        limits = Limits(
            len(s.upstream),
            s.max_queue,
            s.max_conversations,
            s.stall_timeout,
            s.slot_dir_size,
            s.write_budget,
            s.without,
        )
        self._engine = Engine(limits, uuid.uuid4().hex[:24])
        self.store, self.journal = store, Journal()
        self.labels = Labels(store)
        self.server, self.conversations = self._engine.server, self._engine.conversations
        self.totals = self._engine.totals
        self.has_stopped = asyncio.Event()
        self._events: deque[events.Event] = deque()
        self._jobs: dict[int, _Job] = {}
        self._connections: dict[int, Connection] = {}
        self._calls: dict[int, tuple[asyncio.Task[Any], Client | None]] = {}  # by ticket
        self._questions: dict[asyncio.Task[Any], int] = {}  # polls, renderings and counts, with their server
        self._timer: asyncio.TimerHandle | None = None
        self._polled = asyncio.Event()

    def tell(self, event: events.Event) -> None:
        """Passes an event to the engine that makes the proxy's decisions, and carries out the commands it returns.

        An event that comes up while a command is being carried out is queued, and is handled afterwards.
        """
        self._events.append(event)
        while self._events[0] is event:
            try:
                for command in self._engine.handle(event, clock.now()):
                    self._carry_out(command)
            except Exception:
                log.exception("internal error")
                if not isinstance(event, events.ServerLost):
                    self._events += (events.ServerLost(server, _LOST_TRACK) for server in self._connections)
            self._events.popleft()
            if not self._events:
                return
            event = self._events[0]

    async def connect(self, connection: Connection, event: events.ServerConnected) -> None:
        self._connections[connection.id] = connection
        self.tell(event)
        await connection.is_settled.wait()

    def route(self, offer: events.RequestOffered, trace: Trace, client: Client) -> int:
        """Asks the scheduling engine which server should take a request, and returns that server's index.

        The engine tracks the request from then on, so in the end the caller must send it `RequestLeft`.
        """
        job = self._jobs[offer.job] = _Job(trace, client)
        self.tell(offer)
        return job.upstream

    async def finish_of(self, event: events.RequestAttached | events.UpstreamFailed) -> commands.Finish:
        finish = self._jobs[event.job].finish = asyncio.Future[commands.Finish]()
        self.tell(event)
        return await finish

    def view(self, trace: Trace) -> JobView:
        if not trace.is_relayed:
            trace.job = self._engine.job(trace.id) or trace.job
        return trace.job

    def refresh_traces(self) -> None:
        for id, job in self._jobs.items():
            if not job.trace.is_relayed:
                job.trace.job = self._engine.job(id) or job.trace.job

    async def wait_until_assigned(self, trace: Trace, timeout_s: float) -> None:
        """Waits up to `timeout_s` until a poll has shown which slot the server picked for this request."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self.view(trace).is_unassigned:
                    self._polled.clear()
                    await self._polled.wait()

    def _carry_out(self, command: commands.Command) -> None:
        match command:
            case commands.Tally(name, labels, amount):
                metric = getattr(metrics, name).labels(*labels) if labels else getattr(metrics, name)
                (metric.observe if isinstance(metric, Histogram) else metric.inc)(amount)
            case commands.Route(job, upstream):
                self._jobs[job].upstream = upstream
            case commands.Send():
                self._send(command)
            case commands.Poll(server):
                self._ask(server, _poll(self._connections[server]), self._tell_poll)
            case commands.Render(ticket, server):
                rendering = _render(command, self._connections[server], self._client(command.job))
                self._ask(server, rendering, lambda event: self.tell(event or events.Rendered(ticket, None)))
            case commands.Count(ticket, server, job):
                client = self._client(job)
                assert client is not None
                counting = client.count(self._connections[server])
                self._ask(server, counting, lambda tokens: self.tell(events.Counted(ticket, tokens)))
            case commands.Cancel(ticket):
                self._calls[ticket][0].cancel()
            case commands.ClearRun(ticket, run):
                if (client := self._calls[ticket][1]) is not None:
                    client.clear_run(run)
            case commands.WakeAt(time):
                if self._timer is not None:
                    self._timer.cancel()
                self._timer = asyncio.get_running_loop().call_later(time - clock.now(), self.tell, events.Woke())
            case commands.JobStarted(job, server):
                trace, llama = self.journal.start("chore"), self._connections[server].llama
                trace.upstream, trace.model = llama.url, llama.model
                self._jobs[job] = _Job(trace)
            case commands.Finish():
                self._finish(command)
            case commands.ServerReady(server):
                self._connections[server].is_settled.set()
            case commands.CloseServer():
                self._close(command)
            case commands.Stopped():
                self.has_stopped.set()
            case commands.KeepFile(snapshot):
                self.store.keep(snapshot)
            case commands.DeleteFile(name):
                self.store.delete(name)
            case commands.KeepModel(model):
                self.store.keep_model(model)
            case commands.KeepWrite(at, size_bytes):
                self.store.keep_write(at, size_bytes)
            case commands.Log(level, event, fields, once):
                if once is None or is_news(event, once):
                    getattr(log, level)(event, **fields)
            case _:
                assert_never(command)

    def _client(self, job: int | None) -> Client | None:
        return self._jobs[job].client if job is not None and job in self._jobs else None

    def _send(self, command: commands.Send) -> None:
        caller = Caller(command, self._connections[command.server], self.store, self._client(command.job), self.tell)

        def ended(task: asyncio.Task[Any]) -> None:
            """Reports to the scheduling engine the result or failure of a finished task that sent work to a server.

            This is a callback, since a task that is cancelled before it starts runs none of its own code.
            """
            has_failed = task.cancelled() or (error := task.exception()) is not None
            if has_failed and not task.cancelled() and error is not None:
                self._abort(command, error)
            del self._calls[command.ticket]
            result = caller.cut_short(Failure.CANCELLED) if has_failed else task.result()
            self.tell(events.CallEnded(command.ticket, result))

        task = asyncio.create_task(caller.run())
        task.add_done_callback(ended)
        self._calls[command.ticket] = task, caller.client

    def _abort(self, command: commands.Send, error: BaseException) -> None:
        """Handles an unexpected exception in a task that was sending the server work, such as a prefill or a save.

        If the task was forwarding a client's request, the error is raised in that request's handler, which answers the
        client. After an error in any other task the server counts as lost.
        """
        if not isinstance(command.call, Forward):
            log.error("internal error", exc_info=error)
            self.tell(events.ServerLost(command.server, _LOST_TRACK))
            return
        if (job := self._jobs.get(command.job)) and job.finish is not None and not job.finish.done():
            job.finish.set_exception(error)
        self.tell(events.RequestLeft(command.job))  # a cancelled handler would tell the engine only later

    def _ask(self, server: int, work: Coroutine[Any, Any, _Result], then: Callable[[_Result | None], None]) -> None:
        """Starts `work`, a query to a server, in the background, and later calls `then` with its result.

        `then` gets None if the query fails or is cancelled.
        """

        def ended(task: asyncio.Task[_Result]) -> None:
            del self._questions[task]
            if not task.cancelled() and not isinstance(task.exception(), ServerError | None):
                log.error("internal error", exc_info=task.exception())
            then(None if task.cancelled() or task.exception() else task.result())

        task = asyncio.create_task(work)
        task.add_done_callback(ended)
        self._questions[task] = server

    def _tell_poll(self, event: events.Event | None) -> None:
        if event is not None:
            self.tell(event)
        self._polled.set()

    def _finish(self, command: commands.Finish) -> None:
        job = self._jobs[command.job] if command.verdict is Verdict.REROUTED else self._jobs.pop(command.job)
        if not job.trace.is_relayed:
            job.trace.job = command.view
        if job.client is None:
            self.journal.finish(job.trace, "done" if command.verdict in (Verdict.DONE, Verdict.LEFT) else "failed")
        elif job.finish is not None and not job.finish.done():
            job.finish.set_result(command)

    def _close(self, command: commands.CloseServer) -> None:
        connection = self._connections.pop(command.server)
        connection.is_closed, connection.busy_until = True, command.busy_until
        connection.is_settled.set()
        for task in [task for task, server in self._questions.items() if server == command.server]:
            task.cancel()
        if command.fault is not None:
            connection.on_fault(command.fault)


async def _poll(connection: Connection) -> events.SlotsPolled | events.ServerLost:
    try:
        with contextlib.suppress(Unreachable):  # one dropped connection is no dead server
            return events.SlotsPolled(connection.id, *await connection.read_slots())
        return events.SlotsPolled(connection.id, *await connection.read_slots())
    except ServerError as error:
        return events.ServerLost(connection.id, Loss(LossKind.DOWN, f"lost llama-server ({error})"))


async def _render(command: commands.Render, connection: Connection, client: Client | None) -> events.Rendered | None:
    if isinstance(command.source, Guess):
        return events.Rendered(command.ticket, *await connection.renderer.render_guess(command.source))
    assert isinstance(command.source, dict)
    fingerprint = command.fingerprint if command.with_cut_points else None
    tokens, cut_points = await connection.renderer.render(command.source, fingerprint)
    is_right = client is None or await client.accepts_rendering(tokens, connection)
    return events.Rendered(command.ticket, tokens, cut_points) if is_right else None
