"""What prefills and transfers cost on one server, in seconds, learned from its own timings."""

import math
from dataclasses import dataclass, field

MIN_GAIN_TOKENS = 16  # below this, the calls around a transfer cost more than the prefill
_FIXED_TOKENS = 1024  # a transfer's fixed cost, such as a recurrent state, counted as this many tokens
_FORGET_TRANSFER_S = 900  # after this, a slow transfer is given another try
_PAUSE_AFTER_FAILURE_S = 20
_TURNS_AFTER_RESTORE = 4  # replies expected to suffer from a draft model's lost state


def _blend(old: float | None, new: float) -> float:
    return new if old is None else 0.7 * old + 0.3 * new


@dataclass(slots=True)
class TransferSpeed:
    _seconds_per_token: float = 0.0
    _measured_at: float = 0.0
    _paused_until: float = 0.0

    def observe(self, tokens: int, seconds: float, now: float) -> None:
        """One slow transfer is believed at once; fast ones win trust back gradually."""
        rate = seconds / (tokens + _FIXED_TOKENS)
        self._seconds_per_token = max(rate, _blend(self._rate(now), rate))
        self._measured_at = now

    def seconds(self, tokens: int, now: float) -> float:
        return math.inf if now < self._paused_until else self._rate(now) * (tokens + _FIXED_TOKENS)

    def observe_failure(self, now: float) -> None:
        self._paused_until = now + _PAUSE_AFTER_FAILURE_S

    def _rate(self, now: float) -> float:
        return self._seconds_per_token if now - self._measured_at < _FORGET_TRANSFER_S else 0.0


@dataclass(slots=True)
class Costs:
    save: TransferSpeed = field(default_factory=TransferSpeed)
    restore: TransferSpeed = field(default_factory=TransferSpeed)
    seconds_per_prompt_token: float | None = None
    reply_tokens: float | None = None
    reply_seconds: float | None = None
    turn_seconds: float | None = None
    _draft_speedup: dict[bool, float] = field(default_factory=dict)  # by whether the slot was restored

    def observe_prefill(self, tokens: int, seconds: float) -> None:
        if tokens >= 8 * MIN_GAIN_TOKENS and seconds > 0:
            self.seconds_per_prompt_token = _blend(self.seconds_per_prompt_token, seconds / tokens)

    def observe_reply(self, tokens: int, seconds: float, accepted_drafts: int | None, restored: bool) -> None:
        self.reply_tokens = _blend(self.reply_tokens, tokens)
        self.reply_seconds = _blend(self.reply_seconds, seconds)
        if accepted_drafts is not None and tokens > 1:
            speedup = tokens / max(1, tokens - accepted_drafts)
            self._draft_speedup[restored] = _blend(self._draft_speedup.get(restored), speedup)

    def observe_turn(self, seconds: float) -> None:
        self.turn_seconds = _blend(self.turn_seconds, seconds)

    def prefill_seconds(self, tokens: int) -> float:
        return tokens * (self.seconds_per_prompt_token or 0.001)

    def restore_pays(self, size_tokens: int, gain_tokens: int, now: float, also_s: float = 0.0) -> bool:
        cost = also_s + self.restore.seconds(size_tokens, now) + self._lost_draft_seconds()
        return gain_tokens >= MIN_GAIN_TOKENS and cost < self.prefill_seconds(gain_tokens)

    def save_pays(self, size_tokens: int, gain_tokens: int, now: float, uses: float = 1.0) -> bool:
        """`uses` is how many restores of the snapshot to expect."""
        return self.restore_pays(size_tokens, gain_tokens, now, also_s=self.save.seconds(size_tokens, now) / uses)

    def _lost_draft_seconds(self) -> float:
        slowdown = self._draft_speedup.get(False, 1.0) / self._draft_speedup.get(True, 1.0)
        return max(0.0, slowdown - 1) * (self.reply_seconds or 0.0) * _TURNS_AFTER_RESTORE
