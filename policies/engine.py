"""The only entry point to the policies: events go in, commands come out, and views show the state."""

import itertools
import math
from collections.abc import Callable
from typing import Any

from policies import commands, events
from policies.cache.capabilities import Capabilities
from policies.cache.catalog import Catalog
from policies.cache.ledger import Ledger
from policies.cache.slot_cache import Prompt, Scope
from policies.conversations.misses import Before
from policies.conversations.registry import Conversations
from policies.scheduling import accounting, polling, progress
from policies.scheduling.balancing import expected_wait
from policies.scheduling.describing import describe_job, describe_server
from policies.scheduling.endings import Endings, Limits
from policies.scheduling.runner import Runner, Ticketed
from policies.state.jobs import Attempt, Goal, Job, Phase
from policies.state.server import Server
from policies.views import Activity, ConversationView, JobView, Loss, LossKind, ServerView, Totals, Verdict

__all__ = ["Engine", "Limits"]
_SHUTDOWN = Loss(LossKind.SHUTDOWN, "the proxy is shutting down")


class Engine:
    def __init__(self, limits: Limits, run_id: str) -> None:
        """Sets up the proxy's decision engine, which turns events into commands, with no servers or requests yet.

        `run_id` must be unique to this run, since the names of saved slot files are made from it.
        """
        self._out: list[commands.Command] = []
        self._now = 0.0
        self._ids = itertools.count(1)
        self._conversations = Conversations(limits.max_conversations)
        self._catalog = Catalog(limits.snapshot_bytes, limits.write_bytes, run_id, self._out)
        self._ledger = Ledger()
        self._jobs: dict[int, Job] = {}
        self._runners: dict[int, Runner] = {}
        self._tickets: dict[int, tuple[Runner, Ticketed]] = {}
        self._endings = Endings(limits, self._jobs, self._conversations, self._out)
        self._wake_at = math.inf
        self._is_stopping = False

    def handle(self, event: events.Event, now: float) -> list[commands.Command]:
        self._now = now
        for runner in self._runners.values():
            runner.server.tick(now)
        for runner in _HANDLERS[type(event)](self, event):
            runner.advance()
            if runner.server.loss is not None and not runner.server.jobs and not runner.server.table.claims:
                self._runners.pop(runner.server.id, None)
        if self._is_stopping and all(each.has_parted or each.server.loss for each in self._runners.values()):
            self._is_stopping = False
            self._out.append(commands.Stopped())
        if (wake_at := min((each.wake_at for each in self._runners.values()), default=math.inf)) < self._wake_at:
            self._wake_at = wake_at
            self._out.append(commands.WakeAt(wake_at))
        out = self._out.copy()
        self._out.clear()
        return out

    def job(self, id: int) -> JobView | None:
        if (job := self._jobs.get(id)) is None:
            return None
        return describe_job(job, runner.server if (runner := self._runner_of(job)) else None)

    def server(self, id: int) -> ServerView | None:
        runner = self._runners.get(id)
        return describe_server(runner.server) if runner and runner.server.loss is None else None

    def conversations(self, limit: int) -> list[ConversationView]:
        return [
            ConversationView(c.id, c.role, c.parent_id, c.turns, c.prompt_tokens, c.is_running, c.seen_at)
            for c in itertools.islice(self._conversations.newest_first(), limit)
        ]

    def totals(self, now: float) -> Totals:
        catalog, saved = self._catalog, dict(self._endings.saved)
        written_bytes = catalog.budget.spent_bytes(now)
        return Totals(len(self._conversations), len(catalog.snapshots), catalog.used_bytes, written_bytes, saved)

    # Each handler returns the runners whose jobs may be able to advance after the event.

    def _store_opened(self, event: events.StoreOpened) -> list[Runner]:
        self._catalog.has_folder, self._catalog.is_persistent = event.has_folder, event.is_persistent
        self._catalog.observe_room(event.room_bytes, self._now)
        self._catalog.load(event.snapshots, event.models, self._now)
        self._catalog.budget.load(event.writes)
        return []

    def _store_changed(self, event: events.StoreChanged) -> list[Runner]:
        for name in event.removed:
            self._catalog.drop(name)
        self._catalog.load(event.snapshots, event.models, self._now)
        self._catalog.budget.load(event.writes)
        return []

    def _room_changed(self, event: events.RoomChanged) -> list[Runner]:
        self._catalog.observe_room(event.room_bytes, self._now)
        for runner in self._runners.values():
            runner.server.tick(self._now)
        return []

    def _server_connected(self, event: events.ServerConnected) -> list[Runner]:
        caps = Capabilities(event.info, self._endings.limits.without)
        server = Server(
            event.server, caps, event.readings, self._catalog, self._ledger, self._jobs, self._out, self._now
        )
        self._runners[server.id] = Runner(server, self._endings, self._tickets, self._ids)
        server.is_shutting_down = self._is_stopping
        return [self._runners[server.id]]

    def _server_lost(self, event: events.ServerLost) -> list[Runner]:
        if (runner := self._runners.get(event.server)) is None:
            return []
        runner.close(event.loss)
        return [runner]

    def _slots_polled(self, event: events.SlotsPolled) -> list[Runner]:
        if (runner := self._runners.get(event.server)) is None or runner.server.loss is not None:
            return []
        server = runner.server
        server.progress_at = self._now if event.has_moved else server.progress_at
        if not polling.absorb(event.readings, server):
            runner.close(Loss(LossKind.DOWN, f"llama-server at {server.info.label} has restarted"))
        return [runner]

    def _request_offered(self, event: events.RequestOffered) -> list[Runner]:
        request = event.request
        if (job := self._jobs.get(event.job)) is None:
            job = self._jobs[event.job] = Job(event.job, Goal.SERVE, Phase.ROUTING, request)
            job.arrived_at, job.party = self._now, request.party
            job.show(Activity.QUEUE, self._now)
            if request.fingerprint is not None:
                job.conversation, job.change = self._conversations.recognise(
                    f"{request.owner}/{request.model}", request.fingerprint, request.hints, request.task, self._now
                )
        fresh = [each for each in event.candidates if each.upstream not in job.failed_upstreams]
        job.upstream, job.candidates = self._choose(job, fresh or list(event.candidates)), len(event.candidates)
        if job.conversation is not None:
            job.conversation.home = job.upstream
        self._out.append(commands.Route(job.id, job.upstream))
        return []

    def _request_attached(self, event: events.RequestAttached) -> list[Runner]:
        job, runner = self._jobs[event.job], self._runners.get(event.server)
        if runner is None or runner.server.loss is not None or runner.server.is_shutting_down:
            loss = _SHUTDOWN if runner and runner.server.is_shutting_down else Loss(LossKind.DOWN, "lost llama-server")
            return self._upstream_failed(events.UpstreamFailed(job.id, loss))
        server, request, conversation = runner.server, job.request, job.conversation
        job.enter(Phase.RENDERING)
        job.server, job.counted_tokens, job.waits_for, job.awaited = server.id, None, [], []
        # A server without adapters ignores a list of LoRA scales, but still refuses a value of any other type.
        job.scope = Scope(
            request.owner, "" if request.lora[:1] == "[" and not server.info.has_adapters else request.lora
        )
        if conversation is not None and request.fingerprint is not None:
            job.prompt, own = Prompt(request.fingerprint, request.source), server.slot_of(conversation)
            job.previous, job.follows, conversation.party = (
                self._endings.last_prompts.get(conversation),
                conversation.sent,
                job.party,
            )
            lora_changed = own is not None and own.cache.scope not in (None, job.scope)
            has_restarted = conversation.server not in (None, server.id)
            was_shifted, open_miss = conversation.was_shifted, conversation.open_miss or (None, None)
            job.before = Before(conversation.prompt_tokens, has_restarted, lora_changed, was_shifted, *open_miss)
        if request.generates:
            server.observe_lora(job.scope.lora)
        server.upstream = job.upstream
        accounting.note_arrival(job, server)
        server.admit(job)
        server.rendering.append(job)
        return [runner]

    def _upstream_failed(self, event: events.UpstreamFailed) -> list[Runner]:
        self._endings.conclude(self._jobs[event.job], Verdict.LOST, event.loss, None, self._now)
        return []

    def _request_left(self, event: events.RequestLeft) -> list[Runner]:
        if (job := self._jobs.get(event.job)) is None:
            return []
        if (runner := self._runner_of(job)) is None:
            self._endings.conclude(job, Verdict.LEFT, None, None, self._now)
            return []
        runner.end(job, Verdict.LEFT)
        return [runner]

    def _rendered(self, event: events.Rendered) -> list[Runner]:
        runner, prompt = self._tickets.pop(event.ticket)
        assert isinstance(prompt, Prompt)
        runner.being_rendered.discard(prompt)
        if not event.tokens:
            prompt.source = prompt.tokens = prompt.cut_points = None
        elif prompt.source is not None:
            prompt.tokens, prompt.cut_points = event.tokens, event.cut_points or prompt.cut_points
        return [runner]

    def _counted(self, event: events.Counted) -> list[Runner]:
        runner, job = self._tickets.pop(event.ticket)
        assert isinstance(job, Job)
        if job.server == runner.server.id:
            job.counted_tokens = job.counted_tokens or event.tokens or 0
        return [runner]

    def _call_progressed(self, event: events.CallProgressed) -> list[Runner]:
        runner, attempt = self._attempt(event.ticket)
        return [runner] if progress.note(attempt, event, runner.server) else []

    def _run_suspected(self, event: events.RunSuspected) -> list[Runner]:
        runner, attempt = self._attempt(event.ticket)
        runner.suspect(attempt, event.run)
        return [runner]

    def _call_ended(self, event: events.CallEnded) -> list[Runner]:
        runner, attempt = self._attempt(event.ticket)
        del self._tickets[event.ticket]
        runner.call_ended(attempt, event.result)
        return [runner]

    def _woke(self, _: events.Woke) -> list[Runner]:
        self._wake_at = math.inf
        return [runner for runner in self._runners.values() if runner.wake_at <= self._now]

    def _drain_ended(self, _: events.DrainEnded) -> list[Runner]:
        self._is_stopping = True
        for runner in self._runners.values():
            runner.server.is_shutting_down = True
            for job in [job for job in runner.server.jobs if job.goal is Goal.SERVE]:
                runner.end(job, Verdict.LOST, _SHUTDOWN)
        return list(self._runners.values())

    def _choose(self, job: Job, candidates: list[events.Candidate]) -> int:
        """Returns the id of the server for a request: its conversation's last one, or else that with the least wait."""
        home = job.conversation.home if job.conversation else None
        if len(candidates) == 1 or any(each.upstream == home for each in candidates):
            return candidates[0].upstream if len(candidates) == 1 or home is None else home

        def wait_s(candidate: events.Candidate) -> tuple[bool, float]:
            others = (each for each in self._jobs.values() if each is not job and each.upstream == candidate.upstream)
            arriving = [other.request.fingerprint for other in others if other.current is None]
            if job.request.fingerprint is None:
                return False, len(arriving)
            server = runner.server if (runner := self._runners.get(candidate.server or 0)) else None
            return expected_wait(job.request.fingerprint, server, list(filter(None, arriving)))

        return min(candidates, key=wait_s).upstream

    def _runner_of(self, job: Job) -> Runner | None:
        return self._runners.get(job.server or 0) if job.phase is not Phase.ROUTING else None

    def _attempt(self, ticket: int) -> tuple[Runner, Attempt]:
        runner, attempt = self._tickets[ticket]
        assert isinstance(attempt, Attempt)
        return runner, attempt


_HANDLERS: dict[type, Callable[[Engine, Any], list[Runner]]] = {
    events.StoreOpened: Engine._store_opened,
    events.StoreChanged: Engine._store_changed,
    events.RoomChanged: Engine._room_changed,
    events.ServerConnected: Engine._server_connected,
    events.ServerLost: Engine._server_lost,
    events.SlotsPolled: Engine._slots_polled,
    events.RequestOffered: Engine._request_offered,
    events.RequestAttached: Engine._request_attached,
    events.UpstreamFailed: Engine._upstream_failed,
    events.RequestLeft: Engine._request_left,
    events.Rendered: Engine._rendered,
    events.Counted: Engine._counted,
    events.CallProgressed: Engine._call_progressed,
    events.RunSuspected: Engine._run_suspected,
    events.CallEnded: Engine._call_ended,
    events.Woke: Engine._woke,
    events.DrainEnded: Engine._drain_ended,
}
