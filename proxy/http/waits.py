"""Where the waiting of a period went, as the status shows it."""

from datetime import date, timedelta
from enum import StrEnum

from policies.prompts.fingerprint import Json
from proxy.storage.history import Totals
from proxy.telemetry.trace import WAITED, WaitPart

_TUNABLE_SHARE = 2 / 3
_TUNABLE_S = 600  # less waiting than this says little about the work, and would not repay a search


class Period(StrEnum):
    TODAY = "today"
    WEEK = "week"
    LAST_WEEK = "last-week"
    MONTH = "month"

    def days(self, today: date) -> tuple[date, date]:
        """Returns the first and the last day. Last week runs from Monday to Sunday, and the others end today."""
        if self is Period.LAST_WEEK:
            sunday = today - timedelta(today.isoweekday())
            return sunday - timedelta(6), sunday
        return today - timedelta({Period.TODAY: 0, Period.WEEK: 6, Period.MONTH: 29}[self]), today


def remaining_wait(totals: Totals) -> Json:
    """Splits the server's time by what it was spent on. No cache shortens replies and tool results, but flags can."""
    parts = {str(part): round(totals[WAITED].get(part, 0.0), 3) for part in WaitPart}
    seconds, tunable_s = sum(parts.values()), parts[WaitPart.REPLIES] + parts[WaitPart.TOOL_RESULTS]
    is_worth_tuning = tunable_s >= max(_TUNABLE_S, _TUNABLE_SHARE * seconds)
    return {"seconds": round(seconds, 3), "parts": parts, "is_worth_tuning": is_worth_tuning}
