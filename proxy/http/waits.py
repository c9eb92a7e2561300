"""What the proxy has gained and lost in a period, and where the remaining wait went, as the status shows it."""

from datetime import date, timedelta
from enum import StrEnum

from policies.prompts.fingerprint import Json
from policies.views import RENDERING, Move
from proxy.storage.history import Totals
from proxy.telemetry.trace import GAINED, LOST, WAITED, WaitPart

_TUNABLE_SHARE = 2 / 3
_TUNABLE_S = 600  # less waiting than this says little about the work, and would not repay a search
_TITLES = {
    Move.BET: "Work ahead",
    Move.ASIDE: "Second prompts",
    Move.RESTORE: "Restoring snapshots",
    Move.SAVE: "Saving snapshots",
    Move.PIN: "Choosing slots",
    Move.KEEP: "Keeping idle slots",
    Move.HOLD: "Ordering requests",
    Move.EXTEND: "Prefilling in parts",
    Move.PACE: "Pacing",
    Move.SCRUB: "Guarding answers",
    RENDERING: "Reading prompts",
}


class Period(StrEnum):
    TODAY = "today"
    WEEK = "week"
    LAST_WEEK = "last-week"
    MONTH = "month"

    @property
    def in_words(self) -> str:
        return {Period.WEEK: "in the last 7 days", Period.MONTH: "in the last 30 days"}.get(
            self, self.replace("-", " ")
        )

    def days(self, today: date) -> tuple[date, date]:
        """Returns the first and the last day of this reporting period.

        "last-week" runs from Monday to Sunday, and the other periods end today.
        """
        if self is Period.LAST_WEEK:
            sunday = today - timedelta(today.isoweekday())
            return sunday - timedelta(6), sunday
        return today - timedelta({Period.TODAY: 0, Period.WEEK: 6, Period.MONTH: 29}[self]), today


def ledger(totals: Totals, period: Period, today: date, *, is_persistent: bool) -> Json:
    """Returns the seconds that the proxy gained and lost in a period, in all and by feature, for the status page.

    Both are measured against what the server would have done with no proxy.
    """

    def line(gained_s: float, lost_s: float) -> Json:
        return {"gained_s": round(gained_s, 3), "lost_s": round(lost_s, 3), "net_s": round(gained_s - lost_s, 3)}

    gained, lost, (first, last) = totals[GAINED], totals[LOST], period.days(today)
    features = [
        {"name": str(name), "title": title} | line(gained.get(name, 0.0), lost.get(name, 0.0))
        for name, title in _TITLES.items()
        if name in gained or name in lost
    ]
    when = {"period": str(period), "in_words": period.in_words, "first_day": first, "last_day": last}
    return when | line(sum(gained.values()), sum(lost.values())) | {"features": features, "persistent": is_persistent}


def remaining_wait(totals: Totals) -> Json:
    """Returns how long clients waited for the server, split by cause, and whether `usher tune` is worth running.

    Tuning is worth it if most of a long wait went to generating replies and to prefilling tool results. No cache
    shortens those, but server flags can.
    """
    parts = {str(part): round(totals[WAITED].get(part, 0.0), 3) for part in WaitPart}
    seconds, tunable_s = sum(parts.values()), parts[WaitPart.REPLIES] + parts[WaitPart.TOOL_RESULTS]
    is_worth_tuning = tunable_s >= max(_TUNABLE_S, _TUNABLE_SHARE * seconds)
    return {"seconds": round(seconds, 3), "parts": parts, "is_worth_tuning": is_worth_tuning}
