"""Models the same server as it would be with no proxy ("the server alone"), from the clients' requests only."""

from dataclasses import dataclass

from policies.cache.capabilities import Capabilities
from policies.cache.model import Query, ServerModel, Start
from policies.cache.slot_cache import Ending, Prompt, Seat, SlotCache


@dataclass(slots=True, eq=False)
class Turn:
    """One request as the server would have handled it without the proxy."""

    query: Query
    start: Start | None = None  # None while it waits for a slot
    moved_tokens: int = 0  # tokens moved between slots and the RAM cache before it could start
    is_answered: bool = False
    # False if it started from a state that cannot be simulated: one that was cancelled, or that outgrew the context.
    is_exact: bool = True


class Baseline:
    def __init__(self, caps: Capabilities) -> None:
        self._caps, self._model = caps, ServerModel(caps)
        self._seats = [Seat() for _ in range(caps.info.slot_count)]
        self._running: dict[Turn, Seat] = {}
        self._deferred: list[Turn] = []

    def has_in_a_slot(self, cache: SlotCache) -> bool:
        """True if the server, had it run without the proxy, would still have this cached prompt in an idle slot."""
        return cache.prompt is not None and any(seat.cache.is_of(cache.prompt.fingerprint) for seat in self._idle())

    def has(self, cache: SlotCache) -> bool:
        """True if the server, had it run without the proxy, would still have this prompt in an idle slot or in RAM."""
        is_in_ram = cache.prompt is not None and any(each.is_of(cache.prompt.fingerprint) for each in self._model.ram)
        return is_in_ram or self.has_in_a_slot(cache)

    def arrive(self, turn: Turn) -> None:
        if idle := self._idle():
            self._launch(turn, idle)
        else:
            self._deferred.append(turn)

    def start_of(self, turn: Turn) -> Start:
        """Returns the cached state that an answered request would have started from, had there been no proxy.

        If the request is still queued in this simulation of the server, it overtakes the others and gets the least
        recently used slot.
        """
        if turn.start is None:
            self._deferred.remove(turn)
            self._launch(turn, [min(self._seats, key=lambda seat: seat.used_at)])
        assert turn.start is not None
        return turn.start

    def answer(self, turn: Turn, prompt: Prompt, reused: int, reply: int | None) -> None:
        """Records what a request would have left in its slot, had the server run without the proxy.

        `reply` is the reply's length in tokens, or None if the request was cancelled before its first token.
        """
        cache, ending = self._running[turn].cache, Ending.CUT_SHORT if reply is None else Ending.REPLY
        self._model.compute(cache, turn.query, reused, ending, reply or 0)
        cache.prompt, turn.is_answered = prompt, True

    def leave(self, turn: Turn, now: float) -> None:
        """Frees a request's slot. If it ends with no answer, an unknown part of its prompt stays in that slot."""
        if (seat := self._running.pop(turn, None)) is None:
            self._deferred.remove(turn)
            return
        seat.used_at = now
        if turn.start is not None and not turn.is_answered:
            self._model.compute(seat.cache, turn.query, turn.start.reused, Ending.CUT_SHORT)
        if self._deferred:
            self.arrive(self._deferred.pop(0))

    def _launch(self, turn: Turn, idle: list[Seat]) -> None:
        seat = self._running[turn] = self._model.pick(turn.query, idle)
        turn.start = self._model.launch(turn.query, seat, is_pinned=False)
        is_shifted = seat.cache.held_tokens >= self._caps.info.context_tokens
        turn.is_exact = seat.cache.ending is not Ending.CUT_SHORT and not is_shifted
        turn.moved_tokens = turn.start.moved_tokens
        for other in (other for other in idle if other is not seat and self._caps.would_cache_idle_slots):
            entries = set(self._model.ram)
            self._model.store(other.cache)
            turn.moved_tokens += other.cache.held_tokens * (not entries.issuperset(self._model.ram))
            if self._caps.may_share_pool:
                other.cache = SlotCache()

    def _idle(self) -> list[Seat]:
        busy = set(self._running.values())
        return [seat for seat in self._seats if seat not in busy]
