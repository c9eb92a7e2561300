"""Who may use which slot, and when a call may be sent.

A request pinned to a busy slot makes llama-server swap that slot's state under the running stream. So:

- A slot is free only if no claim holds it and it is known to be idle. After a cancel, or work that the proxy did not
  send, only a poll of `/slots` makes it known again.
- An unpinned request can land on any idle slot. No pin is sent until a poll has shown where it landed, and it is not
  sent itself until every earlier pin is known to have started.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from policies.cache.slot_cache import Seat, SlotCache
from policies.events import Reading

LATE_START_S = 1.5  # a request that was cancelled before it started can still start this much later


@dataclass(slots=True, eq=False)
class Slot(Seat):
    id: int
    holder: "Claim | None" = None
    unsure_from: float | None = 0.0  # a poll sent after this time can show the slot idle; None if it is known idle
    may_start_late: bool = False  # a call pinned to it was cancelled before it started
    task_id: int | None = None
    has_run: bool = False
    has_unpolled_work: bool = False
    touched_tick: int = 0
    left_at: float = 0.0  # when its last call ended, or was hung up on
    left_stream: bool = False  # its call was a stream, whose hang-up the server soon notices, even while polled
    had_idle_work: bool = False  # work that nobody waited for was hung up on, and may still run here
    busy_tokens: int = 0  # what it held when a poll last showed it busy
    abandoned_tokens: int = 0  # the tokens reserved by a request that has left but may still run here

    @property
    def is_free(self) -> bool:
        return self.holder is None and self.unsure_from is None


@dataclass(slots=True, eq=False)
class CallState:
    """The state of one call, from the request to send it until its end."""

    pins: bool
    is_unpinned: bool  # the call takes slots that the server picks
    width: int = 1  # the number of slots that it takes; 0 if it may go on taking slots until it ends
    is_sent: bool = False
    has_started: bool = False
    has_ended: bool = False
    # After an unclean end, the call has surely started by this time, and may still be running.
    may_run_on_from: float | None = None


@dataclass(eq=False, kw_only=True)
class Claim:
    slot: Slot | None = None
    call: CallState | None = None
    is_displaced: bool = False  # its slot was taken by a request that the server placed
    slot_is_a_guess: bool = False  # several unpinned calls landed at once, so it may be running in another's slot
    landed_as_expected: bool = True


C = TypeVar("C", bound=Claim)


@dataclass(frozen=True, slots=True)
class PendingPoll(Generic[C]):
    asked_at: float
    tick: int
    not_idle: frozenset[int]
    unpinned: tuple[tuple[C, CallState], ...]
    # How many newly busy slots would prove that all unpinned calls have landed; None if no number would.
    awaited_slots: int | None


@dataclass(slots=True)
class Findings(Generic[C]):
    restarted: bool = False
    foreign_work: bool = False
    assigned: list[C] = field(default_factory=list)
    overwritten: list[Slot] = field(default_factory=list)
    idle_sizes: list[tuple[Slot, int]] = field(default_factory=list)


class SlotTable(Generic[C]):
    def __init__(self, readings: Sequence[Reading]) -> None:
        self.slots = [Slot(i) for i in range(len(readings))]
        self.claims: dict[C, None] = {}
        self._waiting: list[tuple[C, CallState]] = []
        self._unpinned: dict[C, CallState] = {}
        self.tick = 0
        for slot, reading in zip(self.slots, readings, strict=True):
            slot.task_id, slot.has_run = reading.task_id, reading.task_id is not None
            slot.unsure_from = 0.0 if reading.is_busy else None
            slot.busy_tokens = (reading.held_tokens or 0) if reading.is_busy else 0
            if reading.is_busy or (slot.has_run and reading.held_tokens != 0):
                slot.cache = SlotCache(is_known=False, held_tokens=reading.held_tokens or 0)

    def free_slots(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.is_free]

    def is_unassigned(self, claim: C) -> bool:
        return claim in self._unpinned

    @property
    def awaits_poll(self) -> bool:
        """True if the proxy needs to read `/slots` before it can be sure which slots are in use.

        That is so if a call without `id_slot` waits to be sent or has not been found in a slot yet, or if it is unsure
        whether a slot has become idle.
        """
        blocks_an_unpinned_call = any(call.is_unpinned for _, call in self._waiting)
        return (
            bool(self._unpinned) or blocks_an_unpinned_call or any(slot.unsure_from is not None for slot in self.slots)
        )

    @property
    def has_unpolled_work(self) -> bool:
        return any(slot.has_unpolled_work and slot.holder is None for slot in self.slots)

    def take(self, claim: C, slot: Slot | None) -> None:
        assert slot is None or slot.is_free
        self.claims[claim] = None
        claim.slot = slot
        if slot is not None:
            slot.holder = claim
            slot.busy_tokens = slot.abandoned_tokens = 0

    def release(self, claim: C) -> None:
        assert claim.call is None and claim not in self._unpinned
        del self.claims[claim]
        self._vacate(claim)

    def move(self, claim: C, slot: Slot) -> None:
        assert claim.call is None and slot.is_free
        self._vacate(claim)
        self.take(claim, slot)

    def ask_to_send(self, claim: C, call: CallState) -> None:
        assert claim.call is None
        claim.call = call
        self._waiting.append((claim, call))

    def admit_calls(self) -> list[C]:
        """Marks the waiting calls to the server that may go out now as sent, and returns their senders' slot claims.

        Calls go in the order of asking, so that neither those with `id_slot` nor those without it starve. A claim that
        has lost its slot is returned too, but its call is not marked as sent.
        """
        admitted = []
        while self._waiting:
            claim, call = self._waiting[0]
            claim.is_displaced |= call.pins and claim.slot is None
            if not claim.is_displaced:
                if self._must_wait(claim, call):
                    break
                call.is_sent = True
                if call.is_unpinned:
                    self._unpinned[claim] = call
                if call.pins:
                    assert claim.slot is not None
                    self._touch(claim.slot)
            self._waiting.pop(0)
            admitted.append(claim)
        return admitted

    def call_started(self, claim: C) -> None:
        assert claim.call is not None
        claim.call.has_started = True
        if claim.call.pins and claim.slot is not None:
            claim.slot.has_run = True

    def call_ended(self, claim: C, now: float, *, clean: bool) -> None:
        """Records that a call to the server has ended, or removes it from the waiting calls if it was never sent.

        `clean` means that the server said it is done. Otherwise the slot may still be working, so it does not count as
        idle until a poll of `/slots` shows that.
        """
        call, claim.call = claim.call, None
        assert call is not None
        call.has_ended = True
        if not call.is_sent:
            self._waiting = [entry for entry in self._waiting if entry[0] is not claim]
            return
        if not clean:
            call.may_run_on_from = now if call.has_started else now + LATE_START_S
        if claim.slot is not None and (call.pins or claim not in self._unpinned):
            self._touch(claim.slot)
            claim.slot.used_at = claim.slot.left_at = now
            if not clean or claim.slot_is_a_guess:
                claim.slot.unsure_from = call.may_run_on_from or now
                claim.slot.may_start_late = not clean and not call.has_started

    def begin_poll(self, now: float) -> PendingPoll[C]:
        self.tick += 1
        not_idle = frozenset(s.id for s in self.slots if s.unsure_from is not None or self._is_running(s))
        awaited = _awaited_slots(list(self._unpinned.values()), now)
        return PendingPoll(now, self.tick, not_idle, tuple(self._unpinned.items()), awaited)

    def end_poll(self, poll: PendingPoll[C], readings: Sequence[Reading]) -> Findings[C]:
        if len(readings) != len(self.slots) or self._went_back_in_time(poll, readings):
            return Findings(restarted=True)
        findings: Findings[C] = Findings()
        explained = self._locate(poll, readings, findings)
        for slot, reading in zip(self.slots, readings, strict=True):
            if slot.touched_tick > poll.tick:
                continue
            slot.busy_tokens = (reading.held_tokens or 0) if reading.is_busy else 0
            if self._is_running(slot):
                assert slot.holder is not None and slot.holder.call is not None
                slot.holder.call.has_started |= reading.is_busy
                if reading.is_busy and not self._unpinned:
                    slot.task_id = reading.task_id
            elif slot not in explained and not self._unpinned:
                self._settle(slot, reading, poll, findings)
        return findings

    def _locate(self, poll: PendingPoll[C], readings: Sequence[Reading], findings: Findings[C]) -> set[Slot]:
        """Works out from a poll of `/slots` which slots the server chose for the calls sent without `id_slot`.

        It assigns those slots to the calls and returns them, or an empty set if the poll cannot tell yet. Task ids only
        grow, and no call with `id_slot` is sent meanwhile, so the newest tasks are these calls.
        """
        if not poll.unpinned or poll.unpinned != tuple(self._unpinned.items()):
            return set()
        calls = [call for _, call in poll.unpinned]
        newly_busy = sum(reading.is_busy and i not in poll.not_idle for i, reading in enumerate(readings))
        if poll.awaited_slots is None or newly_busy < poll.awaited_slots:
            return set()
        changed = [slot for slot in self.slots if self._may_have_been_taken(slot, readings[slot.id], calls)]
        changed.sort(key=lambda slot: readings[slot.id].task_id or 0)
        newest = changed[-sum(call.width for call in calls) :] if all(call.width for call in calls) else changed
        self._unpinned.clear()
        for slot in newest:
            self._displace(slot, keep={claim for claim, _ in poll.unpinned})
            slot.task_id, slot.has_run, slot.used_at = readings[slot.id].task_id, True, poll.asked_at
            slot.has_unpolled_work = False
            slot.unsure_from = poll.asked_at if readings[slot.id].is_busy else None
        for claim, call in poll.unpinned:
            if not call.pins and claim.slot not in newest:
                self._vacate(claim)
        # A call that was steered to one of these slots is taken to be there. The others are matched by order, as a
        # guess.
        strays = [claim for claim, _ in poll.unpinned if claim.slot is None]
        unassigned = [slot for slot in newest if slot.holder is None]
        for claim, call in poll.unpinned:
            call.has_started = True
            if claim.slot is None and unassigned and call.width:
                claim.slot = unassigned.pop(0)
                claim.slot.holder = claim
            claim.slot_is_a_guess = len(calls) > 1
            claim.landed_as_expected = claim not in strays or len(calls) == 1
            if claim.slot is not None and not call.has_ended:
                claim.slot.unsure_from = None
            findings.assigned.append(claim)
        findings.overwritten += unassigned
        return set(newest)

    def _may_have_been_taken(self, slot: Slot, reading: Reading, calls: list[CallState]) -> bool:
        if reading.task_id == slot.task_id:
            return False
        # If all unpinned calls have ended cleanly, a busy slot with a running call is busy with that call.
        is_over = all(call.has_ended and call.may_run_on_from is None for call in calls)
        return not (is_over and reading.is_busy and self._is_running(slot))

    def _settle(self, slot: Slot, reading: Reading, poll: PendingPoll[C], findings: Findings[C]) -> None:
        was_idle = slot.id not in poll.not_idle
        is_new_task = reading.task_id != slot.task_id and not slot.has_unpolled_work
        if is_new_task or (was_idle and reading.is_busy):
            findings.foreign_work = True
            findings.overwritten.append(slot)
        is_asking = slot.holder is not None and slot.holder.call is not None
        if is_new_task or (reading.is_busy and (was_idle or is_asking)):
            self._displace(slot, keep=set())
        if slot.unsure_from is not None and slot.unsure_from > poll.asked_at:
            return
        if slot.unsure_from is not None:
            slot.used_at = max(slot.used_at, poll.asked_at)  # the slot may have run until now
        slot.unsure_from, slot.may_start_late = (poll.asked_at if reading.is_busy else None), False
        if not reading.is_busy:
            slot.abandoned_tokens, slot.had_idle_work = 0, False
        if not reading.is_busy and reading.held_tokens is not None:
            findings.idle_sizes.append((slot, reading.held_tokens))
        slot.task_id, slot.has_unpolled_work = reading.task_id, False
        slot.has_run |= reading.task_id is not None

    def _went_back_in_time(self, poll: PendingPoll[C], readings: Sequence[Reading]) -> bool:
        return any(
            slot.has_run and slot.touched_tick < poll.tick and slot.id not in poll.not_idle and r.task_id is None
            for slot, r in zip(self.slots, readings, strict=True)
        )

    def _displace(self, slot: Slot, keep: set[Claim]) -> None:
        if slot.holder is not None and slot.holder not in keep:
            slot.holder.is_displaced = True
            self._vacate(slot.holder)

    def _vacate(self, claim: Claim) -> None:
        if claim.slot is not None:
            claim.slot.holder = None
            claim.slot = None

    def _touch(self, slot: Slot) -> None:
        self.tick += 1
        slot.touched_tick, slot.has_unpolled_work = self.tick, True

    def _is_running(self, slot: Slot) -> bool:
        claim = slot.holder
        if claim is None or claim.call is None or not claim.call.is_sent:
            return False
        return claim.call.pins or claim not in self._unpinned

    def _must_wait(self, claim: C, call: CallState) -> bool:
        if claim in self._unpinned:
            return True
        if call.pins and (self._unpinned or (claim.slot is not None and claim.slot.unsure_from is not None)):
            return True
        if not call.is_unpinned:
            return False
        pins = (other.call for other in self.claims if other.call and other.call.is_sent and other.call.pins)
        return any(not pin.has_started for pin in pins) or any(slot.may_start_late for slot in self.slots)


def _awaited_slots(calls: list[CallState], now: float) -> int | None:
    pending = [call for call in calls if not _has_landed(call, now)]
    if any(call.has_ended or not call.width for call in pending):
        return None
    may_be_busy = [call for call in calls if not call.has_ended or call.may_run_on_from is not None]
    if pending and not all(call.width for call in may_be_busy):
        return None
    return sum(call.width for call in may_be_busy) if pending else 0


def _has_landed(call: CallState, now: float) -> bool:
    if call.has_ended:
        return call.may_run_on_from is None or call.may_run_on_from <= now
    return call.has_started and call.width > 0
