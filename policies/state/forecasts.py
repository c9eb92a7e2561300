"""The prompts that are expected next."""

from dataclasses import dataclass

from cachetools import LRUCache

from policies.cache.slot_cache import Prompt, Scope
from policies.conversations.registry import Conversation
from policies.state.slots import Slot
from policies.views import Move, Party

_MAX_FORECASTS, _MAX_CLIENTS = 16, 256


@dataclass(slots=True, eq=False)
class Forecast:
    """A prompt that is worth prefilling in a pause, up to where its first unknown message begins."""

    prompt: Prompt
    scope: Scope
    party: Party = Party()  # noqa: RUF009  (the client that is credited with the gain or loss)
    conversation: Conversation | None = None  # the work goes into this conversation's slot; if None, an empty slot
    base: Prompt | None = None  # the request whose state the work overwrites
    aside: str = ""  # names a second prompt of the conversation, which is built in a file; see `planning.aside`
    follows_a_stop: bool = False  # its client never asks for the rest of the reply that was stopped
    # How far the work has come.
    parked_from: Slot | None = None  # the slot that its conversation left for the RAM cache, for a second prompt
    stops_at: int = 0  # the token position at which a second prompt's present stint ends and is saved
    is_saved: bool = False  # a save is due once the prompt has been prefilled
    starts_afresh: bool = False  # the slot's state is dropped first, since the draft model has not seen its start
    end: int = 0
    prefilled_tokens: int = 0
    tried_at: float = 0.0  # the start of the last pause in which it got a slot

    @property
    def move(self) -> Move:
        """Returns the kind of optimisation that is credited with the time which prefilling this prompt gains or loses.

        The kind is either prefilling the expected next prompt, or building an alternative prompt in a file.
        """
        return Move.ASIDE if self.aside or self.parked_from else Move.BET

    def used_tokens(self, reused: int) -> int:
        """Returns how many of the tokens that were prefilled for a predicted prompt the real request has reused.

        `reused` is the length of the cached prefix that the real request reused.
        """
        return max(0, self.prefilled_tokens - max(0, self.end - reused))


class Forecasts:
    def __init__(self) -> None:
        self.pending: list[Forecast] = []  # the likeliest first
        self._was_right = LRUCache[Party, bool](_MAX_CLIENTS)

    def add(self, forecasts: list[Forecast]) -> None:
        """Puts new predicted prompts at the front of the list of those to prefill while the server is idle.

        Each conversation keeps only its likeliest next prompt, since another would overwrite it in the same slot. The
        same goes for each of its alternative prompts, such as a request for a summary.
        """
        likeliest: dict[tuple[Conversation | Forecast, str], Forecast] = {}
        for forecast in (*forecasts, *self.pending):
            likeliest.setdefault((forecast.conversation or forecast, forecast.aside), forecast)
        self.pending = list(likeliest.values())[:_MAX_FORECASTS]

    def of(self, conversation: Conversation | None) -> Forecast | None:
        return next((each for each in self.pending if each.conversation is conversation and not each.aside), None)

    def drop(self, conversation: Conversation) -> None:
        """Drops the prompts that were predicted for a conversation, so that they are no longer prefilled.

        Predictions without a conversation, which were made at the server's start, are dropped too.
        """
        self.pending = [each for each in self.pending if each.conversation not in (None, conversation)]

    def settle(self, conversation: Conversation, reused: int) -> tuple[int, int]:
        """Drops a conversation's predicted prompts once its real request has come, and notes if the guess was right.

        Returns how many of the tokens prefilled in advance the request used, and how many were wasted.
        """
        forecast = self.of(conversation)
        self.drop(conversation)
        if forecast is None or not forecast.prefilled_tokens:
            return 0, 0
        used = forecast.used_tokens(reused)
        self._was_right[forecast.party] = forecast.end - reused < forecast.prefilled_tokens / 2
        return used, forecast.prefilled_tokens - used

    def is_doubtful(self, forecast: Forecast) -> bool:
        """True if a predicted prompt is in doubt, because its client's last prediction was wrong or there was none."""
        return not self._was_right.get(forecast.party)
