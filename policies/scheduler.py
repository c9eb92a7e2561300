"""When a request may start. First come, first served, except that a request may pass one that it does not delay."""

from policies import learning, pool, recovery, trust
from policies.contents import Content, Ending, Parked
from policies.conversations import Role
from policies.costs import MIN_GAIN_TOKENS
from policies.parking import is_worth_parking, quiet_parking_delay
from policies.placement import is_live, place
from policies.preparation import pacing_would_cost_reuse
from policies.slots import Findings, Slot
from policies.state import ServerState
from policies.tokens import common_prefix
from policies.turns import Chore, Lease, Reason, Turn

MAX_OVERTAKEN = 2  # after being passed this often, a request holds back all behind it
_MAX_CHORE_ROUNDS = 4


class Scheduler:
    def __init__(self, state: ServerState) -> None:
        self.state = state
        self.table = state.table

    def dispatch(self, now: float) -> list[Lease | Chore]:
        """Reserves slots for all that can start now. The caller runs each, and then calls `finish`."""
        started: list[Lease | Chore] = []
        trust.observe_crowding(self.table, self.state.traits)
        if self.state.poisoned:
            started += self._recoveries()
            if recovery.can_spread(self.state):
                return started
        passed: list[Turn] = []
        for turn in list(self.state.queue) if len(self.table.claims) < len(self.table.slots) else ():
            if turn.needs_whole_server:
                if not self.table.claims and len(self.table.free_slots()) == len(self.table.slots):
                    started.append(self._grant(turn, None, Reason.SERVER))
                break
            free = self.table.free_slots()
            if len(free) <= self._unplaced() or any(lease.turn.needs_whole_server for lease in self.state.leases()):
                break
            if self._waits_for_own_state(turn) or self._waits_for_sibling(turn, now):
                continue
            claims = self._start(turn, free, now)
            started += claims
            if claims and isinstance(claims[0], Lease):
                for earlier in passed:
                    earlier.overtaken += 1
                if any(earlier.overtaken >= MAX_OVERTAKEN for earlier in passed):
                    break
            elif not claims and (turn.client_slot is None or self._named_slot(turn.client_slot).is_free):
                if turn.overtaken >= MAX_OVERTAKEN:
                    break
                passed.append(turn)
        return started

    def finish(self, claim: Lease | Chore, now: float) -> None:
        if isinstance(claim, Lease) and not claim.is_over:
            recovery.observe_end(claim, self.state)
        claim.is_over = True
        if self.table.is_floating(claim):
            return  # a survey must first show where it landed
        if isinstance(claim, Lease):
            if claim.slot is not None and claim.slot.unsure_from is not None:
                claim.slot.abandoned_tokens = pool.most_tokens(claim, self.state)
            learning.observe_answer(claim, self.state, now)
        self.table.release(claim)

    def absorb(self, findings: Findings, now: float) -> None:
        """Takes in what a survey found."""
        for slot in findings.overwritten:
            self.state.replace(slot, Content(is_known=False))
        for claim in findings.landed:
            assert isinstance(claim, Lease)
            learning.observe_landing(claim, self.state)
            if claim.is_over:
                self.finish(claim, now)
        for slot, held_tokens in findings.idle_sizes:
            pool.observe_size(slot, held_tokens, self.state)

    def quiet_chore(self, now: float) -> Chore | float | None:
        """While the server has nothing to do: a slot to save now, or the seconds until there may be one."""
        if self.table.claims or self.state.queue or self.state.poisoned:
            return None
        quiet_s = now - max(slot.used_at for slot in self.table.slots)
        delays = [(quiet_parking_delay(slot.content, self.state, now), slot) for slot in self.table.free_slots()]
        due = min(((delay, slot.id) for delay, slot in delays if delay is not None), default=None)
        if due is None:
            return None
        return due[0] - quiet_s if due[0] > quiet_s else self._chore(self.table.slots[due[1]], park=Parked.TAIL)

    def parting_chore(self, now: float, *, saves: bool) -> Chore | None:
        """At shutdown: the next slot to save, most recently used first, or to erase since nobody will guard it."""
        for slot in sorted(self.table.free_slots(), key=lambda slot: -slot.used_at):
            if slot.content.window_floor and not slot.content.is_empty:
                return self._vacating_chore(slot, now)
            if saves and is_live(slot.content) and is_worth_parking(slot.content, Parked.FULLY, self.state, now):
                return self._chore(slot, park=Parked.FULLY)
        return None

    def _start(self, turn: Turn, free: list[Slot], now: float) -> list[Lease | Chore]:
        """A lease, or chores that must come first, or nothing."""
        own = self.state.slot_of(turn.conversation)
        if turn.client_slot is not None:
            wanted = self._named_slot(turn.client_slot)
            free = [wanted] if wanted in free else []
        elif own is None and turn.overtaken < MAX_OVERTAKEN and not turn.chores:
            free = [slot for slot in free if not self._is_wanted_warm(slot)]
        if not free or pool.must_wait(turn, self.state):
            return []
        if len(self.table.free_slots()) - self._unplaced() < turn.width and self.table.claims:
            return []
        placement = place(turn, free, self.state, now)
        if trust.may_land_anywhere(turn, placement.slot is not None):
            traits = self.state.traits
            hazards = [s for s in self.table.slots if not trust.is_safe_for_any_prompt(s.content, turn, traits)]
            if hazards:
                turn.waits_for = [self._vacating_chore(slot, now) for slot in hazards if slot.is_free]
                return list(turn.waits_for)
        already_running = set(self.table.claims)
        if turn.chores < _MAX_CHORE_ROUNDS and (chores := self._chores_before(turn, placement.slot, now)):
            turn.chores += 1
            turn.waits_for = chores
            return [chore for chore in chores if chore not in already_running]
        return [self._grant(turn, placement.slot, placement.reason)]

    def _recoveries(self) -> list[Chore]:
        """In a shared pool the cleaning waits until nothing runs, since whatever does may write NaN again."""
        ready = [slot for slot in self.state.poisoned if slot.is_free]
        if recovery.can_spread(self.state):
            is_idle = not self.table.claims and len(self.table.free_slots()) == len(self.table.slots)
            ready = ready[:1] if is_idle else []
        chores = [Chore(recover=True) for _ in ready]
        for chore, slot in zip(chores, ready, strict=True):
            self.table.take(chore, slot)
        return chores

    def _named_slot(self, id_slot: int) -> Slot:
        """The server takes an unsigned remainder."""
        return self.table.slots[id_slot % 2**64 % len(self.table.slots)]

    def _chores_before(self, turn: Turn, target: Slot | None, now: float) -> list[Chore]:
        state = self.state
        if not state.traits.uses_snapshots or turn.size_tokens >= state.traits.context_tokens:
            return []
        if target is not None:
            is_own = target is state.slot_of(turn.conversation)
            if is_own and state.census is not None and target.id in state.census.unconfirmed:
                return [self._chore(target, measure=True)]
            if is_own:
                must_park = state.others_are_generating(turn) and pacing_would_cost_reuse(turn, target.content, state)
            else:
                must_park = self._may_return(target.content)
            if must_park and is_worth_parking(target.content, Parked.FULLY, state, now):
                return [self._chore(target, park=Parked.FULLY)]
            if (donor := self._donor(turn, target, now)) is not None:
                return [self._chore(donor, park=Parked.TAIL)]
        chores = []
        erase = bool(state.traits.shares_pool)
        depth = Parked.FULLY if erase else Parked.TAIL
        for slot in pool.slots_at_risk(turn, target, state, now):
            park = self._may_return(slot.content) and is_worth_parking(slot.content, depth, state, now)
            if isinstance(slot.holder, Chore):
                chores.append(slot.holder)
            elif slot.is_free and (park or erase):
                chores.append(self._chore(slot, park=depth if park else Parked.NO, erase=erase))
        return chores

    def _donor(self, turn: Turn, target: Slot, now: float) -> Slot | None:
        """An idle slot that holds more of this prompt than any snapshot does."""
        if turn.tokens is None:
            return None
        have = max(self.state.reusable(turn, target.content), self.state.covered(turn, turn.tokens))
        for slot in self.table.free_slots():
            content = slot.content
            if slot is target or content.scope != turn.scope or content.parked or content.conversation is None:
                continue
            shared = common_prefix(content.known_tokens, turn.tokens)
            if self.state.traits.needs_checkpoints and shared + MIN_GAIN_TOKENS < len(content.known_tokens):
                continue  # rewinding that far would take the state from its owner
            pays = self.state.costs.save_pays(content.held_tokens, shared - have, now)
            if pays and is_worth_parking(content, Parked.TAIL, self.state, now):
                return slot
        return None

    def _waits_for_own_state(self, turn: Turn) -> bool:
        turn.waits_for = [chore for chore in turn.waits_for if not chore.is_over]
        own = self.state.slot_of(turn.conversation)
        if turn.waits_for or (own is not None and not own.is_free and turn.client_slot is None):
            return True
        ending = (lease for lease in self.state.leases() if lease.is_over)
        return turn.conversation is not None and any(lease.turn.conversation is turn.conversation for lease in ending)

    def _waits_for_sibling(self, turn: Turn, now: float) -> bool:
        """Another request is prefilling what this one needs, and will save it at their fork."""
        state = self.state
        if turn.tokens is None or turn.is_unaided or turn.is_probe or not state.traits.uses_snapshots:
            return False
        own = state.slot_of(turn.conversation)
        for leader in state.leases():
            tokens = leader.turn.tokens
            if not leader.is_preparing or not leader.may_save or tokens is None or leader.turn.scope != turn.scope:
                continue
            fork = common_prefix(tokens, turn.tokens)
            if fork < max(leader.position, MIN_GAIN_TOKENS):
                continue
            have = max(state.covered(turn, turn.tokens), state.reusable(turn, own.content) if own else 0)
            if state.costs.save_pays(fork, fork - have, now):
                return True
        return False

    def _grant(self, turn: Turn, slot: Slot | None, reason: Reason) -> Lease:
        own = self.state.slot_of(turn.conversation)
        lease = Lease(turn=turn, reason=reason, faults_before=self.state.faults)
        lease.had_company = len(self.table.free_slots()) < len(self.table.slots) or bool(self.table.claims)
        for other in self.state.leases():
            other.had_company = True
        if own is not None and own.is_free:
            lease.own_slot_id = own.id
            lease.own_slot_was_oldest = all(own.used_at <= other.used_at for other in self.table.free_slots())
        self.state.queue.remove(turn)
        self.table.take(lease, slot)
        trust.observe_crowding(self.table, self.state.traits)
        if slot is not None:
            self.state.seat(turn, slot)
            lease.position = self.state.reusable(turn, slot.content)
        return lease

    def _vacating_chore(self, slot: Slot, now: float) -> Chore:
        park = is_live(slot.content) and is_worth_parking(slot.content, Parked.FULLY, self.state, now)
        return self._chore(slot, park=Parked.FULLY if park else Parked.NO, erase=True)

    def _chore(self, slot: Slot, *, park: Parked = Parked.NO, erase: bool = False, measure: bool = False) -> Chore:
        chore = Chore(park=park, erase=erase, measure=measure)
        self.table.take(chore, slot)
        return chore

    def _is_wanted_warm(self, slot: Slot) -> bool:
        owner = slot.content.conversation
        return owner is not None and owner.is_running and any(turn.conversation is owner for turn in self.state.queue)

    def _unplaced(self) -> int:
        """Slots that the server is about to pick."""
        leases = (lease for lease in self.state.leases() if lease.slot is None and not lease.is_over)
        return sum(max(1, lease.turn.width) for lease in leases if not lease.is_displaced)

    @staticmethod
    def _may_return(content: Content) -> bool:
        """A sub-agent that seems finished can be resumed, or be one whose turns are all the user's."""
        conversation = content.conversation
        return (
            conversation is not None and conversation.role is not Role.SIDE and content.ending is not Ending.CUT_SHORT
        )
