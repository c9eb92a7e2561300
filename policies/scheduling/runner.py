"""Moves one server's jobs on: asks each job's planner, sends its calls, and takes in their results."""

import math
from collections.abc import Iterator
from typing import Literal

from policies.cache.advice import advice
from policies.cache.slot_cache import Prompt
from policies.calls import Answered, Erase, Failed, Failure, Forward, Prefilled, Restore, Result, Save
from policies.commands import Cancel, CloseServer, Count, Render, Send, ServerReady
from policies.events import Request
from policies.planning import ahead, aside, calibrate, check, gate, learning, persist, recover, rendering, serve
from policies.planning.forecasting import forecasts_after
from policies.planning.rules import Decision, RenderFirst, Rule, Wait
from policies.scheduling import accounting, exclusion, polling, precedence, progress, sending
from policies.scheduling.dispatch import Dispatcher
from policies.scheduling.endings import Endings
from policies.scheduling.idle import IdleWork
from policies.state import pool
from policies.state.jobs import Attempt, Goal, Job, Phase
from policies.state.server import Server
from policies.state.slots import LATE_START_S
from policies.views import Loss, LossKind, Verdict

_PLANNERS: dict[tuple[Goal, Phase], tuple[Rule, ...]] = {
    (Goal.SERVE, Phase.PREPARING): serve.RULES,
    (Goal.SERVE, Phase.CHECKING): check.AFTER_REPLY,
    (Goal.CHECK, Phase.PREPARING): check.DURING_REPLY,
    (Goal.PERSIST, Phase.PREPARING): persist.RULES,
    (Goal.WARM, Phase.PREPARING): ahead.RULES,
}
_PROCEDURES = {Goal.CALIBRATE: calibrate.calibrate, Goal.RECOVER: recover.recover}
Ticketed = Attempt | Prompt | Job  # what waits for a call, a rendering or a count


class Runner:
    def __init__(
        self, server: Server, endings: Endings, tickets: dict[int, tuple["Runner", Ticketed]], ids: Iterator[int]
    ) -> None:
        self.server, self._table, self._endings, self._tickets, self._ids = server, server.table, endings, tickets, ids
        self._dispatcher = Dispatcher(server, (-number for number in ids))
        self._idle_work = IdleWork(server, self._dispatcher)
        self.being_rendered: set[Prompt] = set()
        self.wake_at = math.inf
        self.is_ready = self.has_parted = False
        self._advice: set[str] = set()
        self._dispatcher.calibrate_at_start()

    def advance(self) -> None:
        """Runs one server's scheduler until none of its requests or background jobs can make more progress now.

        It sets `wake_at` to the time when it must run again. Call it after every event for this server.
        """
        server, waits = self.server, list[Wait]()
        while server.loss is None:
            for attempt in list(self._table.claims):
                self._take_in(attempt)
            self._queue_what_is_rendered()
            self._dispatcher.dispatch()
            for job in self._dispatcher.unrendered:
                for each in rendering.before_queueing(job, server):
                    self._render(each, job)
            waits, moved = [], False
            for attempt in list(self._table.claims):
                outcome = self._move(attempt)
                moved |= outcome is True
                waits += [outcome] if isinstance(outcome, Wait) else []
            moved |= self._send_admitted_calls()
            if server.fault is not None:
                self._put_out_of_service(LossKind.FAULTY, f"is out of service: {server.fault}")
            elif not moved and not self._start_background_job(waits):
                break
        if server.loss is None:
            self._count_what_may_fit()
            self._report()
            is_urgent = any(wait.for_poll for wait in waits)
            waits.append(Wait(self._dispatcher.wake_at))
            waits.append(Wait(polling.plan(server, self._endings.limits.stall_timeout_s, is_urgent=is_urgent)))
        else:
            for attempt in list(self._table.claims):
                self._wind_up(attempt)
        self.wake_at = min([self._watch_for_stall(), *(wait.until for wait in waits)])

    def close(self, loss: Loss) -> None:
        """Takes a server out of use, and ends its requests and background jobs as lost.

        A reply that is under way goes on, unless the server is stuck or the proxy is shutting down.
        """
        server, is_first = self.server, self.server.loss is None
        server.loss = loss
        if is_first:
            busy_until = server.now + LATE_START_S if self._table.claims else 0.0
            server.out.append(CloseServer(server.id, loss, busy_until, server.fault))
        for job in list(server.jobs):
            attempt = job.current
            is_under_way = attempt is not None and attempt.has_first_token and not self._table.is_unassigned(attempt)
            is_spared = job.phase is Phase.ANSWERING and (is_under_way or job.request.changes_adapters)
            if not is_spared or loss.kind in (LossKind.STALLED, LossKind.SHUTDOWN):
                self.end(job, Verdict.LOST, loss)

    def end(self, job: Job, verdict: Verdict, loss: Loss | None = None) -> None:
        """Ends a request or background job with the given outcome, at any stage, and cancels its call to the server.

        A save, restore or erase cannot be cancelled, so its slot stays reserved until that call is over.
        """
        if job.phase is Phase.DONE:  # a check ends with the reply that it checks
            return
        if (attempt := job.current) is None:
            self._endings.conclude(job, verdict, loss, self.server)
            return
        if attempt.verdict is None or verdict is Verdict.LEFT:
            attempt.verdict, attempt.loss = verdict, loss
        attempt.plan.clear()
        if attempt.check is not None and attempt.check.phase is not Phase.DONE:
            self.end(attempt.check, Verdict.LEFT)
        call = attempt.log[-1].step.call if attempt.ticket is not None else None
        if attempt.ticket is None and attempt.call is not None:
            self._table.call_ended(attempt, self.server.now, clean=True)  # the call was never sent
        elif attempt.ticket is not None and (self.server.loss or not isinstance(call, Save | Restore | Erase)):
            self.server.out.append(Cancel(attempt.ticket))
        # While the job's reply is being relayed, an error must not be written beside it, so the job ends with the call.
        if not isinstance(call, Forward) or verdict is Verdict.LEFT:
            self._conclude(attempt)

    def call_ended(self, attempt: Attempt, result: Result) -> None:
        server, entry, job = self.server, attempt.log[-1], attempt.job
        entry.result, attempt.ticket = result, None
        if isinstance(result, Prefilled | Answered):
            progress.note_computed(attempt, result, server)
        is_clean = not isinstance(result, Failed) or result.kind.is_clean
        assert attempt.call is not None
        server.vain_polls = 0 if attempt.call.is_unpinned or not is_clean else server.vain_polls
        server.progress_at = server.now if is_clean else server.progress_at
        self._table.call_ended(attempt, server.now, clean=is_clean)
        if isinstance(call := entry.step.call, Restore):
            server.catalog.stop_reading(call.name)
        attempt.has_unread_result = True
        if entry.failure is Failure.OVERFLOW or (isinstance(result, Answered) and result.overflowed):
            server.caps.observe_pool(is_shared=True)
        if isinstance(call, Forward):
            self._endings.note_reply(attempt, server)
            if job.current is attempt and attempt.verdict is None:
                job.enter(Phase.CHECKING)
                check.note_neighbours(attempt, server)
        if job.current is attempt and (attempt.verdict is not None or entry.failure is Failure.LOST):
            assert isinstance(result, Failed) or attempt.verdict is not None
            message = f"lost llama-server ({getattr(result, 'message', '')})"
            self.end(job, attempt.verdict or Verdict.LOST, Loss(LossKind.DOWN, message))
        if entry.failure is Failure.MODEL_CHANGED:
            self.close(Loss(LossKind.DOWN, f"the model at {server.info.label} has changed"))
        elif job.request.changes_adapters and isinstance(call, Forward):
            if job.current is attempt:
                self.end(job, Verdict.DONE)
            self.close(Loss(LossKind.DOWN, "the server's adapters have changed"))

    def suspect(self, attempt: Attempt, run: int) -> None:
        """Queues a background check of whether repetitive output in a streamed reply comes from NaN logits.

        The check replays the reply in another slot. If one is under way already, no second one is queued.
        """
        if attempt.check is not None:
            attempt.check.run = run
        if attempt.verdict is not None or (attempt.check is not None and attempt.check.phase is not Phase.DONE):
            return
        server, request = self.server, Request(max_tokens=1)
        job = attempt.check = Job(-next(self._ids), Goal.CHECK, Phase.QUEUED, request, attempt.job.scope)
        job.server = server.id
        job.subject, job.run, job.counted_tokens = attempt, run, attempt.job.size_tokens + attempt.log[-1].reply_tokens
        check.note_neighbours(attempt, server)
        server.admit(job)
        server.queue.insert(0, job)
        if server.loss is not None:
            self.end(job, Verdict.FAILED)

    def _take_in(self, attempt: Attempt) -> None:
        """Processes the result of a job's finished call to the server, and frees the job's slot if its try is over.

        This runs before any scheduling decision, so that no decision meets a slot that only seems to be taken.
        """
        if attempt.call is None and not self._table.is_unassigned(attempt):
            if attempt.has_unread_result:
                self._read_result(attempt)
            if attempt.verdict is not None:
                self._release(attempt)

    def _move(self, attempt: Attempt) -> Wait | bool:
        """Takes a running job one step further: plans its next calls to the server, asks to send one, or stops the job.

        Returns whether anything changed, or else a `Wait` that says what the job waits for.
        """
        server, job, is_unassigned = self.server, attempt.job, self._table.is_unassigned(attempt)
        if attempt.call is not None:
            is_suspect = attempt.check is not None and attempt.check.phase is not Phase.DONE
            if is_suspect and attempt.verdict is None and check.ran_beside_fault(attempt, server):
                self.end(job, Verdict.NON_FINITE)
                return True
            is_bet = job.goal is Goal.WARM or job.is_in_pause
            if stops := (ahead.must_hang_up if is_bet else precedence.must_give_way)(attempt, server):
                self.end(job, Verdict.LEFT if is_bet else Verdict.DISPLACED)
            return stops
        if attempt.verdict is not None:
            return not is_unassigned
        if job.phase is Phase.PREPARING and (is_unassigned or attempt.is_displaced):
            return attempt.is_displaced and self._decided(attempt, Verdict.DISPLACED)
        if job.is_idle_work and (any(server.requests()) or server.is_shutting_down):
            return self._decided(attempt, Verdict.LEFT)
        if attempt.plan:
            return exclusion.wait_for_turn(attempt, server) or self._ask_to_send(attempt)
        if job.phase is Phase.PREPARING and attempt.slot is not None and not server.caps.picks_slots:
            attempt.position = server.start(job, attempt.slot.cache).reused
        if procedure := aside.build if job.forecast and job.forecast.aside else _PROCEDURES.get(job.goal):
            steps = attempt.procedure = attempt.procedure or procedure(attempt, server)
            return self._decided(attempt, gate.decide([lambda *_: next(steps, None)], attempt, server))
        return self._decided(attempt, gate.decide(_PLANNERS[job.goal, job.phase], attempt, server))

    def _decided(self, attempt: Attempt, decision: Decision) -> Wait | bool:
        if isinstance(decision, RenderFirst):
            self._render(decision, attempt.job)
            return False
        if isinstance(decision, Verdict):
            self.end(attempt.job, decision)
        elif isinstance(decision, list):
            attempt.plan = decision
        return decision if isinstance(decision, Wait) else True

    def _ask_to_send(self, attempt: Attempt) -> bool:
        step = attempt.plan[0]
        if step.slot is not None and step.slot is not attempt.slot:
            if not step.slot.is_free:
                self.end(attempt.job, Verdict.DISPLACED)
                return True
            self._table.move(attempt, step.slot)
        if isinstance(step.call, Forward):
            attempt.job.enter(Phase.ANSWERING)
        self._table.ask_to_send(attempt, sending.call_state(step, attempt, self.server))
        return True

    def _send_admitted_calls(self) -> bool:
        server = self.server
        for attempt in (admitted := self._table.admit_calls()):
            assert attempt.call is not None
            if not attempt.call.is_sent:
                self._table.call_ended(attempt, server.now, clean=True)
                attempt.plan.clear()
                if attempt.job.phase is not Phase.CHECKING or attempt.slot is not None:
                    self.end(attempt.job, Verdict.DISPLACED)
                continue
            entry = sending.open_entry(attempt.plan.pop(0), attempt, server)
            if entry.result is not None:
                self._table.call_ended(attempt, server.now, clean=True)
                attempt.has_unread_result = True
                continue
            if entry.slot is not None:
                learning.observe_sent(entry, attempt, entry.slot, server)
            attempt.ticket, job, step = self._ticket(attempt), attempt.job, entry.step
            slot, lora = entry.slot.id if entry.slot else None, job.scope.lora if step.lora is None else step.lora
            server.out.append(Send(attempt.ticket, server.id, (job.subject or attempt).job.id, slot, step.call, lora))
        return bool(admitted)

    def _read_result(self, attempt: Attempt) -> None:
        attempt.has_unread_result, entry = False, attempt.log[-1]
        if attempt.verdict is not Verdict.NON_FINITE or isinstance(entry.step.call, Save):
            learning.observe(entry, attempt, self.server)
        pool.observe_crowding(self.server)
        if entry.failure or (entry.found_nan and not entry.step.is_experiment):
            attempt.plan.clear()
        if isinstance(entry.result, Failed) and entry.is_refused_aid and attempt.job.goal is Goal.SERVE:
            self.server.log("warning", "step failed", step=entry.step.label.split()[0], status=entry.result.status)

    def _conclude(self, attempt: Attempt) -> None:
        """Acts on the outcome of one try at a job: the job is tried again, is sent to another server, or ends."""
        job, verdict = attempt.job, attempt.verdict
        assert verdict is not None
        if verdict is Verdict.NON_FINITE:
            recover.condemn(attempt, self.server)
        if job.goal is Goal.SERVE:
            check.leave_doubt(attempt, self.server)
        self._endings.conclude(job, verdict, attempt.loss, self.server)
        if job.subject is not None and verdict is Verdict.NON_FINITE and job.subject.verdict is None:
            self.end(job.subject.job, verdict)

    def _release(self, attempt: Attempt) -> None:
        server, job, slot = self.server, attempt.job, attempt.slot
        if slot is not None and slot.unsure_from is not None:
            slot.abandoned_tokens = pool.most_tokens(attempt, server)
            slot.left_stream = job.request.is_stream or not attempt.forwarded
        if slot is not None:
            slot.had_idle_work = job.is_idle_work and slot.unsure_from is not None
        if slot is not None and attempt.verdict not in (Verdict.DISPLACED, Verdict.LEFT):
            learning.observe_end(attempt, slot, server)
        if job.forecast and job.conversation and (tokens := sum(entry.prefilled_tokens for entry in attempt.log)):
            whole = attempt.verdict is not Verdict.LEFT
            server.log("info", "worked ahead", conversation=job.conversation.id, tokens=tokens, whole=whole)
        if job.goal is Goal.RECOVER:
            server.poisoned = {
                s: n for s, n in server.poisoned.items() if not server.caps.may_mix_slots and s is not slot
            }
        attempt.neighbours = []
        self._table.release(attempt)

    def _wind_up(self, attempt: Attempt) -> None:
        """Ends and forgets a job that still holds a slot on a server that is gone, once its last call has returned.

        Nothing more is sent to that server, and it is not polled.
        """
        if attempt.call is not None:
            return
        if attempt.has_unread_result and isinstance(call := attempt.log[-1].step.call, Save):
            self.server.catalog.abandon(call.name, call.is_indexed)
        if attempt.verdict is None:
            is_plain = not check.is_suspicious(attempt, self.server) and not attempt.log[-1].failure
            self.end(attempt.job, Verdict.DONE if is_plain else Verdict.LOST, self.server.loss)
        self._table.claims.pop(attempt)

    def _queue_what_is_rendered(self) -> None:
        server = self.server
        for job in [job for job in server.rendering if job.prompt not in self.being_rendered]:
            for each in (wanted := rendering.before_queueing(job, server)):
                self._render(each, job)
            if wanted:
                continue
            accounting.begin(job, server)
            server.rendering.remove(job)
            job.enter(Phase.QUEUED)
            later = (i for i, other in enumerate(server.queue) if other.id > job.id and not other.attempts)
            server.queue.insert(next(later, len(server.queue)), job)
            if len(server.queue) > self._endings.limits.max_queue:
                self._dispatcher.dispatch()
                if job.phase is Phase.QUEUED and len(server.queue) > self._endings.limits.max_queue:
                    self.end(job, Verdict.QUEUE_FULL)

    def _start_background_job(self, waits: list[Wait]) -> bool:
        if self._table.claims:
            return False
        if self.server.is_shutting_down:
            self.has_parted = not self._idle_work.persist_for_shutdown()
        elif isinstance(wanted := self._idle_work.start_next(), RenderFirst):
            self._render(wanted, None)
        else:
            waits.append(Wait(wanted))
        return bool(self._table.claims)

    def _count_what_may_fit(self) -> None:
        """Asks for exact token counts of the waiting and running prompts while a request waits for KV cache room.

        The slots may share one KV cache, and exact counts in place of upper bounds may show that the request fits.
        """
        server, slot_count = self.server, len(self._table.slots)
        has_slot = server.caps.may_share_pool and len(self._table.claims) < slot_count
        waiting = [job for job in server.queue[:slot_count] if has_slot and pool.must_wait(job, server)]
        for job in (*(attempt.job for attempt in server.serving()), *waiting) if waiting else ():
            if job.tokens is not None or job.counted_tokens is not None or job.phase is Phase.DONE:
                continue
            if job.prompt is not None and job.prompt.source is not None:
                self._render(RenderFirst(job.prompt, with_cut_points=False), job)
            elif job.request.bound_tokens:
                job.counted_tokens = 0
                server.out.append(Count(self._ticket(job), server.id, job.id))

    def _render(self, wanted: RenderFirst, job: Job | None) -> None:
        prompt = wanted.prompt
        if prompt not in self.being_rendered:
            self.being_rendered.add(prompt)
            owner = job.id if job and prompt is job.prompt and job.goal is Goal.SERVE else None
            command = Render(
                self._ticket(prompt), self.server.id, prompt.source, prompt.fingerprint, wanted.with_cut_points, owner
            )
            self.server.out.append(command)

    def _ticket(self, subject: Ticketed) -> int:
        self._tickets[ticket := next(self._ids)] = self, subject
        return ticket

    def _report(self) -> None:
        server = self.server
        for each in advice(server.caps, has_queued=server.has_queued):
            if each.id not in self._advice:
                self._advice.add(each.id)
                level: Literal["info", "warning"] = "info" if each.id == "single-slot" else "warning"
                server.log(level, "better server flags", once=each.id, flags=each.flags, why=each.why)
        if not self.is_ready and not self._table.claims:
            self.is_ready = True
            server.forecasts.add(forecasts_after(None, server))
            server.out.append(ServerReady(server.id))

    def _watch_for_stall(self) -> float:
        """Puts the server out of service if its work has made no progress for too long. Returns when to check again.

        The checks go on after the server is taken out of use, while replies that were allowed to finish still run.
        """
        server, timeout_s = self.server, self._endings.limits.stall_timeout_s
        if not server.jobs and not self._table.claims:
            return math.inf
        if server.now < server.progress_at + timeout_s:
            return server.progress_at + timeout_s
        server.log("error", "server is stuck", seconds=timeout_s)
        server.fault, server.progress_at = "it stopped making progress", server.now
        self._put_out_of_service(LossKind.STALLED, f"made no progress for {timeout_s:g} s (--stall-timeout)")
        return math.inf

    def _put_out_of_service(self, kind: LossKind, what: str) -> None:
        self.close(Loss(kind, f"llama-server at {self.server.info.label} {what}"))
