"""The cap on the bytes that snapshots write in a day."""

from collections import deque
from collections.abc import Iterable

from policies.records import BUDGET_PERIOD_S


class WriteBudget:
    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._own: list[tuple[float, int]] = []  # the time and size of each write of this run
        self._writes: deque[tuple[float, int]] = deque()  # the writes of all runs, oldest first
        self._spent_bytes = 0
        self._wanted_bytes = 1  # the size of the last save, if that was refused

    def load(self, others: Iterable[tuple[float, int]]) -> None:
        """Replaces the record of other proxy processes' snapshot writes, which count toward the daily limit too.

        `others` holds the time and size of each write.
        """
        self._writes = deque(sorted([*self._own, *others]))
        self._spent_bytes = sum(size_bytes for _, size_bytes in self._writes)

    def spend(self, size_bytes: int, now: float) -> None:
        self._own = [*(each for each in self._own if each[0] > now - BUDGET_PERIOD_S), (now, size_bytes)]
        self._writes.append((now, size_bytes))
        self._spent_bytes += size_bytes

    def spent_bytes(self, now: float) -> int:
        while self._writes and self._writes[0][0] <= now - BUDGET_PERIOD_S:
            self._spent_bytes -= self._writes.popleft()[1]
        return self._spent_bytes

    def allows(self, size_bytes: int, now: float) -> bool:
        """True if a snapshot of this size can be written within the daily limit on bytes written.

        After a refusal, `is_spent` is true until a write of that size fits, unless the size exceeds the whole limit.
        """
        fits = self.spent_bytes(now) + size_bytes <= self.limit_bytes
        self._wanted_bytes = size_bytes if not fits and size_bytes <= self.limit_bytes else 1
        return fits

    def is_spent(self, now: float) -> bool:
        return self.spent_bytes(now) + self._wanted_bytes > self.limit_bytes
