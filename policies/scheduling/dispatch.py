"""When a job may start. First come, first served, except that a request may pass one that it does not delay."""

import math
from collections.abc import Iterator

from policies.cache import trust
from policies.cache.costs import MIN_GAIN_TOKENS
from policies.cache.slot_cache import Depth, Scope, SlotCache
from policies.commands import JobStarted
from policies.conversations.registry import Change, ChangeKind
from policies.planning import gate, rendering
from policies.planning.calibrate import can_wait_for_a_pause
from policies.planning.persist import is_worth_saving
from policies.planning.stops import may_save
from policies.planning.tiers import may_land_anywhere
from policies.scheduling import precedence, room
from policies.scheduling.placement import place
from policies.state import pool
from policies.state.jobs import Attempt, Goal, Job, Phase, Saving
from policies.state.server import Server
from policies.state.slots import Slot
from policies.views import Move, Reason

MAX_OVERTAKEN = 2  # after being passed this often, a request holds back all behind it
_MAX_ROUNDS_OF_WAITING = 4
_SIBLING_PATIENCE = 20  # a sibling waits up to this many times a prefill's estimate, which can be far off at first


class Dispatcher:
    def __init__(self, server: Server, ids: Iterator[int]) -> None:
        """Sets up the scheduler that assigns one server's slots to queued requests and to background jobs.

        `ids` yields the ids for background jobs.
        """
        self._server, self._table, self._ids = server, server.table, ids
        self.wake_at = math.inf  # when a request stops waiting for its own slot, or for its turn
        self.unrendered: list[Job] = []  # requests that could start, once their tokens are known

    def dispatch(self) -> None:
        """Goes through the queue in order, and gives a server slot to each request that can start now.

        It also starts the background jobs that clear the way, such as saving a slot or cleaning one that holds NaN.
        """
        server, table = self._server, self._table
        self.wake_at, self.unrendered = math.inf, []
        pool.observe_crowding(server)
        if server.poisoned and self._start_recovery():
            return
        if any(job.is_idle_work for job in self._running()) or any(slot.had_idle_work for slot in table.slots):
            return  # the server is busy with the idle work's call anyway, and that slot may be the best one
        passed: list[Job] = []
        for job in list(server.queue) if len(table.claims) < len(table.slots) else ():
            free = table.free_slots()
            if job.request.changes_adapters and not table.claims and len(free) == len(table.slots):
                self._grant(job, None, Reason.SERVER)
            if len(free) <= self._unplaced() or any(each.request.changes_adapters for each in (job, *self._running())):
                break
            if self._holds(job, precedence.held_until(job, server)):
                job.bill.was_held = True
                continue
            job.waits_for = [other for other in job.waits_for if other.phase is not Phase.DONE]
            if not job.waits_for and (self._waits_for_own_state(job) or self._waits_for_sibling(job)):
                continue
            if len(free) - self._unplaced() == 1 and any(o.id < job.id and not o.is_minor for o in server.rendering):
                break  # the last slot is kept for an earlier request that is still being rendered
            if not job.waits_for:
                self._try_to_start(job, free)
            if job.phase is Phase.PREPARING:
                for earlier in passed:
                    earlier.overtaken += 1
            elif job.request.client_slot is None or self._named_slot(job).is_free or pool.must_wait(job, server):
                passed.append(job)
            if any(earlier.overtaken >= MAX_OVERTAKEN for earlier in passed):
                break
        for slot, saving in room.slots_in_the_way(server).items():
            self.persist(slot, saving)

    def calibrate_at_start(self) -> None:
        """Starts the proxy's short test of the model on a newly connected server, if it is needed and a slot is empty.

        The test does not start if exactly one slot holds something, since the server might clear that slot. A server in
        router mode loads a model only for a request, so there `_calibration_before` decides.
        """
        caps, empty = self._server.caps, [slot for slot in self._table.free_slots() if slot.cache.is_empty]
        is_harmless = caps.clears_idle_slots is False or len(empty) != len(self._table.slots) - 1
        if caps.needs_calibration and empty and is_harmless and not caps.info.is_in_router:
            self.begin(self.new_job(Goal.CALIBRATE), empty[0])

    def _start_recovery(self) -> bool:
        """Starts background jobs that clean the free slots whose cache holds NaN. Returns True if all else must wait.

        That is so where the slots may share one KV cache. There the cleaning first waits for all running work, which
        could write NaN again.
        """
        table, is_shared = self._table, self._server.caps.may_mix_slots
        ready = [slot for slot in self._server.poisoned if slot.is_free]
        if is_shared:
            ready = ready[:1] if not table.claims and len(table.free_slots()) == len(table.slots) else []
        for slot in ready:
            self.begin(self.new_job(Goal.RECOVER), slot)
        return is_shared

    def _try_to_start(self, job: Job, free: list[Slot]) -> None:
        """Gives a queued request a free slot, or first starts the background jobs that it needs, such as saves.

        It does nothing if the request must go on waiting, and only notes the request if its tokens are needed first.
        """
        server = self._server
        if job.request.client_slot is not None:
            free = [slot for slot in free if slot is self._named_slot(job)]
        elif server.slot_of(job.conversation) is None and job.overtaken < MAX_OVERTAKEN and not job.awaited:
            free = [slot for slot in free if not self._is_wanted_warm(slot)]
        lacks_slots = len(self._table.free_slots()) - self._unplaced() < job.request.width and self._table.claims
        if not free or lacks_slots or pool.must_wait(job, server):
            return
        if rendering.before_queueing(job, server):  # the job has lost its warm slot while it waited
            self.unrendered.append(job)
            return
        placement = place(job, free, server)
        hazards = self._hazards(job, placement.slot) if may_land_anywhere(job, placement.slot is not None) else []
        job.waits_for = self._calibration_before(job, placement.slot)
        job.waits_for = job.waits_for or [self.vacate(slot) for slot in hazards if slot.is_free]
        if not job.waits_for and not hazards and len(job.awaited) < _MAX_ROUNDS_OF_WAITING:
            job.waits_for = self._saves_before(job, placement.slot)
        if job.waits_for:
            job.awaited.append(job.waits_for[0].goal)
        elif not hazards:
            self._grant(job, placement.slot, placement.reason)

    def _hazards(self, job: Job, target: Slot | None) -> list[Slot]:
        """Returns the slots whose cached state could give a request a wrong answer if the server placed it there.

        They include those whose sliding window may be overwritten once the slot `target` is prefilled beside them.
        """
        caps = self._server.caps
        crowds = caps.may_overwrite_window and target is not None
        return [
            slot
            for slot in self._table.slots
            if not trust.is_safe_for_any_prompt(slot.cache, job.scope, caps)
            or (crowds and slot is not target and slot.cache.held_tokens > 1)
        ]

    def _calibration_before(self, job: Job, target: Slot | None) -> list[Job]:
        """Starts or finds the proxy's short test of the model, if a request must wait for that test.

        Returns a list with the test's job, or an empty list. A test that is still needed runs in a slot that a request
        with nothing cached is about to overwrite anyway, or before any request if the server may run a sliding-window
        model with `--swa-full`.
        """
        server, caps = self._server, self._server.caps
        if not caps.needs_calibration or target is None or job.prompt is None or Goal.CALIBRATE in job.awaited:
            return []
        if can_wait_for_a_pause(job, server):
            return []
        is_cold = job.cut_points is not None and server.start(job, target.cache).reused < MIN_GAIN_TOKENS
        if not caps.may_keep_whole_window and not (is_cold and job.request.client_slot is None):
            return []
        running = [other for other in self._running() if other.goal is Goal.CALIBRATE]
        return running or [self.begin(self.new_job(Goal.CALIBRATE), target)]

    def _saves_before(self, job: Job, target: Slot | None) -> list[Job]:
        """Starts saving or clearing the slots that a request would displace, and returns the jobs to wait for.

        If a slot is being saved already, the job that holds that slot is among them.
        """
        wanted = room.savings_before(job, target, self._server)
        if any(saving.depth for saving in wanted.values()):
            job.bill.delayed_by = job.bill.delayed_by or (Move.SAVE, job.party)
        return [
            slot.holder.job if isinstance(slot.holder, Attempt) else self.persist(slot, saving)
            for slot, saving in wanted.items()
            if slot.is_free or slot.holder is not None
        ]

    def _waits_for_own_state(self, job: Job) -> bool:
        own = self._server.slot_of(job.conversation)
        if own is not None and not own.is_free and job.request.client_slot is None:
            # A busy server can take long to notice that the last request has left.
            is_abandoned = own.holder is None and own.abandoned_tokens > 0
            until = own.left_at + self._server.costs.prefill_seconds(job.size_tokens) if is_abandoned else math.inf
            if self._server.now < until:
                self.wake_at = min(self.wake_at, until)
                return True
        ending = (attempt.job.conversation for attempt in self._server.serving() if attempt.verdict is not None)
        return job.conversation is not None and job.conversation in ending

    def _waits_for_sibling(self, job: Job) -> bool:
        """True if a request should wait for another one that is prefilling a prefix which both prompts share.

        The other request will save that prefix to a file, for this one to restore. The wait has a deadline.
        """
        server, costs = self._server, self._server.costs
        if job.tokens is None or job.is_unaided or not server.caps.uses_snapshots:
            return False
        own = server.slot_of(job.conversation)
        for leader in server.serving():
            is_preparing = leader.job.phase is Phase.PREPARING and leader.verdict is None
            if not is_preparing or leader.job.tokens is None or leader.job.scope != job.scope or not may_save(leader):
                continue
            if (fork := leader.job.fork_from(job)) < max(leader.position, MIN_GAIN_TOKENS):
                continue
            have = max(server.covered(job.scope, job.tokens), server.start(job, own.cache).reused if own else 0)
            deadline = leader.granted_at + _SIBLING_PATIENCE * (1 + costs.prefill_seconds(fork))
            also_s = costs.call_seconds + costs.lost_draft_seconds
            if server.save_pays(fork, fork - have, also_s=also_s) and self._holds(job, deadline):
                return True
        return False

    def _holds(self, job: Job, deadline: float) -> bool:
        if is_held := self._server.now < gate.hold_until(job, deadline, self._server):
            self.wake_at = min(self.wake_at, deadline)
        return is_held

    def _grant(self, job: Job, slot: Slot | None, reason: Reason) -> None:
        server, table = self._server, self._table
        attempt = Attempt(job=job, server=server.id, reason=reason, granted_at=server.now, granted_tick=table.tick)
        attempt.faults_before, attempt.was_guarded = server.faults, server.caps.is_guarded
        attempt.had_company = len(table.free_slots()) < len(table.slots) or bool(table.claims)
        for other in table.claims:
            other.had_company = True
        if (own := server.slot_of(job.conversation)) is not None and own.is_free:
            attempt.own_slot = own
            attempt.own_slot_was_oldest = all(own.used_at <= other.used_at for other in table.free_slots())
        job.attempts.append(attempt)
        job.enter(Phase.PREPARING)
        job.show(None, server.now)
        table.take(attempt, slot)
        if job.goal in (Goal.SERVE, Goal.CHECK):
            server.queue.remove(job)
        if job.goal is Goal.SERVE and job.request.generates:
            server.tally("placements", reason)
        if slot is not None:
            pool.observe_crowding(server)
            attempt.position = server.start(job, slot.cache).reused
            pending = server.forecasts.pending
            moves = (each.move for each in pending if each.parked_from is slot or each.prompt is slot.cache.prompt)
            job.bill.swapped_by = next(moves, None)
            for each in (each for each in pending if each.parked_from is slot and job.goal is Goal.SERVE):
                # The parked conversation now has no better claim to the slot than after any eviction.
                each.parked_from = None
        if server.caps.shares_pool and server.caps.would_cache_idle_slots:
            job.bill.idle_tokens = sum(other.cache.held_tokens for other in table.free_slots()) * (slot is not None)

    def vacate(self, slot: Slot) -> Job:
        saves = slot.cache.is_live and is_worth_saving(slot.cache, Depth.FULLY, self._server)
        return self.persist(slot, Saving(Depth.FULLY if saves else Depth.NONE, erases=True))

    def persist(self, slot: Slot, saving: Saving, cache: SlotCache | None = None) -> Job:
        """Starts and returns a background job that saves a slot's state to a file, or clears the slot, or both.

        If `cache` is given, that entry of the server's RAM cache is saved instead, by way of the slot.
        """
        cache, job = cache or slot.cache, self.new_job(Goal.PERSIST)
        job.saving, job.scope, job.change = saving, cache.scope or Scope(), Change(ChangeKind.EXTENDED)
        job.conversation, job.prompt = cache.conversation, cache.prompt if saving.depth else None
        job.party = cache.conversation.party if cache.conversation else job.party
        return self.begin(job, slot)

    def new_job(self, goal: Goal) -> Job:
        return Job(next(self._ids), goal, Phase.QUEUED)

    def begin(self, job: Job, slot: Slot, reason: Reason = Reason.SPARE) -> Job:
        job.server = self._server.id
        self._server.admit(job)
        self._server.out.append(JobStarted(job.id, self._server.id))
        self._grant(job, slot, reason)
        return job

    def _running(self) -> Iterator[Job]:
        return (attempt.job for attempt in self._table.claims)

    def _named_slot(self, job: Job) -> Slot:
        """Returns the slot that the client asked for. Like the server, it takes the id modulo the slots, unsigned."""
        return self._table.slots[(job.request.client_slot or 0) % 2**64 % len(self._table.slots)]

    def _is_wanted_warm(self, slot: Slot) -> bool:
        owner = slot.cache.conversation
        return (
            owner is not None
            and owner.is_running
            and any(job.conversation is owner and not job.is_minor for job in self._server.queue)
        )

    def _unplaced(self) -> int:
        """Returns how many slots to keep free for admitted requests whose slot the server itself has yet to pick."""
        unplaced = (each for each in self._server.serving() if each.slot is None and each.verdict is None)
        return sum(max(1, attempt.job.request.width) for attempt in unplaced if not attempt.is_displaced)
