"""The prompts that conversations are expected to send next, and how well each client's have been guessed."""

from dataclasses import dataclass, field

from policies.cache.slot_cache import Prompt, Scope
from policies.conversations.registry import Conversation

_MAX_FORECASTS, _MAX_CLIENTS = 16, 256
_MISSES = 3  # in a row, before guessing stops
_RETRY_EVERY = 16  # replies, after that


@dataclass(slots=True)
class Record:
    """Of one client."""

    is_proven: bool = False  # its last reply came back as it was guessed
    misses: int = 0
    skipped: int = 0
    echoes_exactly: dict[bool, bool] = field(default_factory=dict)  # as last seen, by whether the reply called a tool
    goes_back: bool = False  # it has asked again for a reply, or edited its last message


@dataclass(slots=True, eq=False)
class Forecast:
    conversation: Conversation
    scope: Scope
    record: Record
    base: Prompt  # what was last asked
    prompt: Prompt  # its `tail` is the end of what is sure
    reply_end: int = 0  # of what the slot held after the reply; 0 if unknown
    end: int = 0  # of what has been prefilled for it
    prefilled_tokens: int = 0
    left: object = None  # the tokens that its slot held when the work was done
    returned_at: float = 0.0  # the start of the last pause in which it was brought back to a slot

    @property
    def echoes_exactly(self) -> bool:
        return self.record.echoes_exactly.get(self.conversation.awaits_tool_result, False)

    def observe_echo(self, reused_reply: bool) -> None:
        self.record.echoes_exactly[self.conversation.awaits_tool_result] = reused_reply


class Forecasts:
    def __init__(self) -> None:
        self.pending: dict[Conversation, Forecast] = {}  # oldest first
        self._records: dict[str, Record] = {}

    def add(self, conversation: Conversation, client: str, scope: Scope, base: Prompt, source: object) -> int:
        """Returns the tokens that were wasted on one that had to go."""
        record = self._records[client] = self._records.pop(client, Record())
        if len(self._records) > _MAX_CLIENTS:
            del self._records[next(iter(self._records))]
        if record.misses >= _MISSES:
            record.skipped = (record.skipped + 1) % _RETRY_EVERY
            if record.skipped:
                return 0
        self.pending[conversation] = Forecast(conversation, scope, record, base, Prompt(base.fingerprint, source))
        return self.settle(next(iter(self.pending)), 0)[1] if len(self.pending) > _MAX_FORECASTS else 0

    def settle(self, conversation: Conversation, reused: int, *, goes_back: bool = False) -> tuple[int, int]:
        """The next request has come, and found `reused` tokens ready. Returns the tokens used and those wasted."""
        if (forecast := self.pending.pop(conversation, None)) is None:
            return 0, 0
        forecast.record.goes_back |= goes_back
        if not forecast.prefilled_tokens:
            return 0, 0
        used = 0 if goes_back else max(0, forecast.prefilled_tokens - max(0, forecast.end - reused))
        forecast.record.misses = 0 if 2 * used >= forecast.prefilled_tokens else forecast.record.misses + 1
        forecast.record.is_proven = not forecast.record.misses
        return used, forecast.prefilled_tokens - used
