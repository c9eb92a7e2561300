"""The seconds that each kind of move has gained or lost against the server alone, for each model and client."""

from collections import deque
from dataclasses import dataclass, field

from cachetools import LRUCache

from policies.views import LedgerLine, Move, Party

# With several clients, one request's save or eviction is another's gain, so these moves are judged together.
TRADES = frozenset(Move) - {Move.PACE, Move.BET, Move.ASIDE}
_MAX_ACCOUNTS = 1024
_LOSSES = 3  # a move is judged by so many losses, and by its gains between them
_MARGIN = 1.25  # amounts are estimates, so losses must outweigh gains by this factor
_BALANCE_S = 60.0  # the cap on the balance of trades, so that old gains excuse no more loss than this
_DOUBT_S = 1.0  # a trade is booked in two halves, so a small debt may be about to be repaid
_FIRST_REST_S, _LONGEST_REST_S = 900.0, 4 * 3600.0


@dataclass(slots=True)
class _Account:
    gained_s: float = 0.0
    lost_s: float = 0.0
    latest: deque[float] = field(default_factory=lambda: deque(maxlen=2 * _LOSSES))
    rests_until: float = 0.0
    next_rest_s: float = _FIRST_REST_S

    @property
    def is_losing(self) -> bool:
        """True if the last few time losses of one kind of proxy action outweigh its gains since the first of them."""
        losses = [index for index, seconds in enumerate(self.latest) if seconds <= 0]
        judged = list(self.latest)[losses[-_LOSSES] :] if len(losses) >= _LOSSES else [1.0]
        return sum(seconds * (_MARGIN if seconds > 0 else 1) for seconds in judged) <= 0


class Ledger:
    def __init__(self) -> None:
        self._accounts = LRUCache[tuple[str, Party, Move], _Account](_MAX_ACCOUNTS)
        self._balances = LRUCache[str, float](_MAX_ACCOUNTS)  # the recent net seconds of all trades, by model

    def book(
        self, model: str, party: Party, move: Move, seconds: float, now: float, *, counts: bool, is_sequel: bool = False
    ) -> float | None:
        """Records the seconds that one kind of proxy action, such as a restore, gained or lost for a model and client.

        If repeated losses now suspend that kind of action, returns for how many seconds, and otherwise None. Only an
        amount with `counts` set can suspend it. `is_sequel` marks a late cost of the action's last use, which is judged
        together with what that use gained.
        """
        account = self._accounts.setdefault((model, party, move), _Account())
        account.gained_s += max(0.0, seconds)
        account.lost_s += max(0.0, -seconds)
        if move in TRADES:
            self._balances[model] = max(-_BALANCE_S, min(_BALANCE_S, self._balances.get(model, 0.0) + seconds))
        if not counts or move is Move.SCRUB:  # a scrub never steps back: a right answer matters more than a wait
            return None
        # Gains in a row are merged into one entry, so that many small gains do not push a large loss out of `latest`.
        is_run = seconds > 0 and account.latest and account.latest[-1] > 0
        account.latest.append(seconds + account.latest.pop() if is_run or (is_sequel and account.latest) else seconds)
        if not account.is_losing:
            # A late gain ends the rest at once, since a save's gain comes only with its restore.
            account.rests_until, account.next_rest_s = 0.0, _FIRST_REST_S
        if seconds > 0 or not account.is_losing or now < account.rests_until:
            return None
        rest_s, account.next_rest_s = account.next_rest_s, min(2 * account.next_rest_s, _LONGEST_REST_S)
        account.rests_until = now + rest_s
        return rest_s

    def is_behind(self, model: str) -> bool:
        """True if the proxy's actions that can help one client at another's cost have lately lost time on this model.

        Those actions, such as saves and restores, are listed in `TRADES`, and their gains and losses are added up.
        """
        return self._balances.get(model, 0.0) < -_DOUBT_S

    def has_stepped_back(self, model: str, party: Party, move: Move, now: float) -> bool:
        return (account := self._accounts.get((model, party, move))) is not None and now < account.rests_until

    def lines(self, model: str, now: float) -> tuple[LedgerLine, ...]:
        return tuple(
            LedgerLine(
                move, party.name, each.gained_s, each.lost_s, each.rests_until if now < each.rests_until else None
            )
            for (own, party, move), each in list(self._accounts.items())
            if own == model
        )
