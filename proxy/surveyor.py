"""Asks a server what its slots are doing, as seldom as the slot table allows."""

import asyncio
from collections.abc import Callable

from policies.slots import Findings, SlotTable
from proxy import clock
from proxy.connection import Connection
from proxy.llama import Unreachable

# The server looks for a hang-up only after a second without any result, and each survey is a result.
_AWAITED_DELAYS_S = (0.003, 0.02, 0.1, 1.3)
_TIDY_DELAY_S = 0.2
_WATCH_DELAY_S = 2.0


class Surveyor:
    def __init__(self, connection: Connection, table: SlotTable) -> None:
        self._connection = connection
        self._table = table
        self._waiters: list[asyncio.Future[None]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._planned_at = 0.0
        self._is_due = asyncio.Event()
        self._vain_surveys = 0

    async def fresh(self) -> None:
        """Returns once a survey that was asked from now on has been taken in."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        self._is_due.set()
        await waiter

    def hurry(self) -> None:
        self._vain_surveys = 0

    def plan(self) -> None:
        if self._table.awaits_survey:
            delay_s = _AWAITED_DELAYS_S[min(self._vain_surveys, len(_AWAITED_DELAYS_S) - 1)]
        elif self._table.has_unsurveyed_work:
            delay_s = _TIDY_DELAY_S
        elif self._table.claims:
            delay_s = min(_WATCH_DELAY_S, self._connection.settings.stall_timeout / 3)
        else:
            return  # an idle proxy lets the model sleep
        if self._timer is None or clock.now() + delay_s < self._planned_at:
            self._cancel_timer()
            self._planned_at = clock.now() + delay_s
            self._timer = asyncio.get_running_loop().call_later(delay_s, self._is_due.set)

    async def run(self, absorb: Callable[[Findings, bool], None]) -> None:
        """Until the server fails to answer. `absorb` also learns whether the server has moved since the last survey."""
        last_activity = None
        while True:
            await self._is_due.wait()
            self._is_due.clear()
            self._cancel_timer()
            waiters, self._waiters = self._waiters, []
            survey = self._table.begin_survey(clock.now())
            try:
                readings, activity = await self._connection.read_slots()
            except Unreachable:  # one dropped connection is no dead server
                readings, activity = await self._connection.read_slots()
            findings = self._table.end_survey(survey, readings)
            self._vain_surveys = self._vain_surveys + 1 if self._table.awaits_survey else 0
            absorb(findings, activity != last_activity)
            last_activity = activity
            for waiter in waiters:
                if not waiter.done() and not findings.restarted:
                    waiter.set_result(None)

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
