"""The scheduler against a simulated server, over random arrivals, delays, cancels and failures."""

import heapq
import itertools
import random
from dataclasses import dataclass

import pytest

from policies.contents import Content
from policies.conversations import Conversations
from policies.profiles import Hints
from policies.prompts import Landmarks, chat_prompt
from policies.scheduler import MAX_OVERTAKEN, Scheduler
from policies.slots import LATE_START_S, Call, Reading, SlotTable
from policies.snapshots import Catalog
from policies.state import ServerState
from policies.tokens import pack
from policies.traits import Rewind, Traits
from policies.turns import Chore, Lease, Outcome, Turn


@dataclass(eq=False)
class Job:
    claim: object
    pin: int | None
    width: int
    is_stream: bool
    is_abandoned: bool = False


class World:
    """Every message between proxy and server takes a random time, so each side acts on stale news."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now, self.events, self.order = 0.0, [], itertools.count()
        count = self.random.randint(1, 4)
        self.running, self.task_ids, self.last_claim = [None] * count, [None] * count, [None] * count
        self.deferred = []
        traits = Traits(count, self.random.choice([1500, 10**6]), 512, rewind=Rewind.ANYWHERE)
        traits.clears_idle_slots = self.random.choice([None, False, False, True])
        traits.can_save, traits.namespace = self.random.random() < 0.6, "model"
        traits.window_tokens, traits.pins_use_ram_cache = self.random.choice([0, 0, 256]), self.random.random() < 0.5
        traits.shares_pool = self.random.choice([None, True, False])
        self.table = SlotTable(self.readings())
        self.state = ServerState(self.table, traits, Catalog())
        self.scheduler = Scheduler(self.state)
        self.conversations = Conversations(100)
        self.calls_left, self.jobs, self.prepared = {}, {}, {}
        self.is_surveying = False
        self.arrived = self.ended = self.pins = 0
        for _ in range(40):
            self.after(self.random.uniform(0, 20), self.arrive)

    def after(self, delay_s, action, *arguments):
        heapq.heappush(self.events, (self.now + delay_s, next(self.order), action, arguments))

    def soon(self, action, *arguments):
        self.after(self.random.expovariate(30), action, *arguments)

    def run(self):
        while self.events:
            self.now, _, action, arguments = heapq.heappop(self.events)
            assert self.now < 2000, "no progress"
            action(*arguments)
            self.settle()

    # The server

    def readings(self):
        return [Reading(job is not None, task) for job, task in zip(self.running, self.task_ids, strict=True)]

    def receive(self, job):
        if job.pin is not None:
            self.pins += 1
            assert self.running[job.pin] is None, "a pin met a busy slot"
            if self.prepared.get(job.claim) == job.pin:
                assert self.last_claim[job.pin] is job.claim, "another request ran between two steps"
        idle = [i for i, other in enumerate(self.running) if other is None and i != job.pin]
        own = [] if job.pin is None else [job.pin]
        if len(idle) + len(own) < job.width:
            assert job.pin is None or job.width > 1
            if not job.is_abandoned:
                self.deferred.append(job)
            return
        for slot in own + self.random.sample(idle, job.width - len(own)):
            self.running[slot], self.task_ids[slot], self.last_claim[slot] = job, next(self.order), job.claim
        if job.is_stream:
            self.soon(self.hear_start, job)
        self.after(self.random.choice([0.001, 0.3, 2]), self.complete, job)

    def complete(self, job):
        self.running = [None if other is job else other for other in self.running]
        self.soon(self.hear_end, job)
        waiting, self.deferred = self.deferred, []
        for other in waiting:
            if not other.is_abandoned:
                self.receive(other)

    # The proxy

    def arrive(self):
        self.arrived += 1
        name, kind = self.random.randrange(7), self.random.random()
        turn = Turn(width=0)
        if kind > 0.05:
            prompt = chat_prompt({"messages": [{"role": "user", "content": str(name)}]})
            prompt.tokens, prompt.landmarks = (
                pack([name % 2] * 300 + [name] * 300),
                Landmarks(300, 0, 300, 300, 599, 599),
            )
            conversation, change = self.conversations.recognise("", prompt.outline, Hints(), "", self.now)
            turn = Turn(conversation, prompt, change, can_be_pinned=kind > 0.3)
            turn.client_slot = self.random.randrange(9) if kind > 0.9 else None
            turn.width = min(2, len(self.running)) if 0.8 < kind < 0.87 else 1
        self.state.queue.append(turn)
        if self.random.random() < 0.25:
            self.after(self.random.expovariate(2), self.cancel, turn)

    def settle(self):
        waiting = {turn: turn.overtaken for turn in self.state.queue}
        for claim in self.scheduler.dispatch(self.now):
            self.calls_left[claim] = self.random.randint(1, 3) if claim.slot else 1
            self.next_call(claim)
        assert all(turn.overtaken <= MAX_OVERTAKEN for turn in waiting)
        holders = [slot.holder for slot in self.table.slots if slot.holder]
        assert len(holders) == len(set(holders)) and all(claim in self.table.claims for claim in holders)
        for claim in self.table.admit_calls():
            self.send(claim)
            self.after(0, lambda: None)
        if self.table.awaits_survey and not self.is_surveying:
            self.is_surveying = True
            self.after(0.05, lambda: self.soon(self.answer_survey, self.table.begin_survey(self.now)))

    def next_call(self, claim):
        self.calls_left[claim] -= 1
        turn = claim.turn if isinstance(claim, Lease) else Turn()
        is_last = not self.calls_left[claim]
        pins = turn.client_slot is not None or (claim.slot is not None and (turn.can_be_pinned or not is_last))
        width = turn.width if is_last else 1
        self.table.ask_to_send(claim, Call(pins, not pins or width != 1, width))

    def send(self, claim):
        call = claim.call
        if not call.is_sent:
            self.table.call_ended(claim, self.now, clean=True)
            self.finish(claim, again=True)
            return
        job = self.jobs[claim] = Job(
            claim, claim.slot.id if call.pins else None, call.width or 1, self.random.random() < 0.6
        )
        if isinstance(claim, Lease):
            claim.outcome = Outcome(600, 0)
        self.after(min(self.random.expovariate(10), LATE_START_S * 0.9), self.receive, job)

    def hear_start(self, job):
        if self.jobs.get(job.claim) is job:
            self.table.call_started(job.claim)

    def hear_end(self, job):
        claim = job.claim
        if self.jobs.get(claim) is job:
            del self.jobs[claim]
            self.table.call_started(claim)
            self.table.call_ended(claim, self.now, clean=True)
            self.prepared[claim] = job.pin
            self.next_call(claim) if self.calls_left[claim] else self.finish(claim)

    def cancel(self, turn):
        """Also stands for a connection that breaks: either way the server may work on."""
        if turn in self.state.queue:
            self.state.queue.remove(turn)
            self.leave(turn)
        for lease in [lease for lease in self.state.leases() if lease.turn is turn and not lease.is_over]:
            if job := self.jobs.pop(lease, None):
                job.is_abandoned = True
            self.table.call_ended(lease, self.now, clean=False)
            self.finish(lease)

    def finish(self, claim, again=False):
        if isinstance(claim, Chore) and claim.slot is not None:
            claim.slot.content.parked = max(claim.park, claim.slot.content.parked)
            if claim.erase:
                self.state.replace(claim.slot, Content())
        self.scheduler.finish(claim, self.now)
        if isinstance(claim, Lease):
            self.state.queue.insert(0, claim.turn) if again else self.leave(claim.turn)

    def leave(self, turn):
        self.ended += 1
        if turn.conversation:
            turn.conversation.is_running = False

    def answer_survey(self, survey):
        self.soon(self.absorb, survey, self.readings())

    def absorb(self, survey, readings):
        self.is_surveying = False
        findings = self.table.end_survey(survey, readings)
        assert not findings.restarted and not findings.foreign_work
        self.scheduler.absorb(findings, self.now)


@pytest.mark.parametrize("batch", range(4))
def test_no_pin_meets_a_busy_slot_nobody_starves_and_nothing_leaks(batch):
    pins = 0
    for seed in range(batch * 100, batch * 100 + 100):
        world = World(seed)
        try:
            world.run()
            assert world.ended == world.arrived
            assert not world.state.queue and not world.table.claims
            assert len(world.table.free_slots()) == len(world.running)
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
        pins += world.pins
    assert pins > 2000
