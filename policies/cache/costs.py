"""What prefills and transfers cost on one server, in seconds, learned from its own timings."""

import math
import statistics
from collections import deque
from dataclasses import dataclass, field

from policies.cache.drafts import lost_share
from policies.records import Drafts

BATCH_TOKENS = 2048  # the default of --batch-size
GUESS_S = 0.2  # the longest that a request waits for a save that may never be read
MIN_GAIN_TOKENS = 16  # below this, the calls around a transfer cost more than the prefill
_FORGET_TRANSFER_S = 900  # after this, a slow transfer is given another try
_PAUSE_AFTER_FAILURE_S = 20
_OVERHEAD_BYTES = 2**20  # starting a save takes about as long as writing this many bytes
_NOISE_S = 0.1  # one call's time can be off by this much on a busy machine
# These prefills are too long to be computed the way a reply's tokens are, even where the server splits them.
_SHORT_PREFILL_TOKENS = range(68, 512)
_ASSUMED_DOUBLING_CELLS = 65536  # the depth at which a token's time is taken to double, until that is measured
_MIN_SPREAD_CELLS = 2048
_RESTORED_REPLIES = 8  # the replies expected after a restore, before a pause is long enough to prefill it again


def _blend(old: float | None, new: float, weight: float = 0.3) -> float:
    return new if old is None else old + weight * (new - old)


@dataclass(slots=True)
class TransferSpeed:
    fixed_tokens: float = 1024  # the fixed cost, such as a recurrent state, counted as this many tokens
    usual_rate: float = 0.0  # seconds per token, used when nothing has been measured lately
    _latest_rate: float = 0.0
    _measured_at: float = 0.0

    def observe(self, tokens: int, seconds: float, now: float) -> None:
        """Updates the estimated speed of saving, restoring or swapping a slot's state, from one measured time.

        One slow measurement raises the expected time at once; fast ones lower it gradually.
        """
        rate = seconds / (tokens + self.fixed_tokens)
        self._latest_rate = max(rate, _blend(self._rate(now), rate))
        self._measured_at = now

    def seconds(self, tokens: int, now: float) -> float:
        return self._rate(now) * (tokens + self.fixed_tokens)

    def _rate(self, now: float) -> float:
        return self._latest_rate if now - self._measured_at < _FORGET_TRANSFER_S else self.usual_rate


@dataclass(slots=True)
class DepthCost:
    """How a token's time grows with the number of tokens in the KV cache, which attention runs over."""

    _samples: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=32))

    def observe(self, cells: int, seconds_per_token: float) -> None:
        self._samples.append((cells, seconds_per_token))

    def added_seconds(self, cells: int, usual_seconds_per_token: float) -> float:
        """Returns how many seconds longer each token takes to compute when the KV cache holds `cells` more tokens.

        A fixed slope is assumed until there are enough timings at clearly different context lengths.
        """
        depths, seconds = [each[0] for each in self._samples], [each[1] for each in self._samples]
        if len(depths) < 4 or max(depths) - min(depths) < _MIN_SPREAD_CELLS:
            return usual_seconds_per_token * cells / _ASSUMED_DOUBLING_CELLS
        return max(0.0, statistics.linear_regression(depths, seconds).slope) * cells


@dataclass(slots=True)
class Costs:
    save: TransferSpeed = field(default_factory=TransferSpeed)
    restore: TransferSpeed = field(default_factory=TransferSpeed)
    swap: TransferSpeed = field(default_factory=TransferSpeed)  # transfers between a slot and the server's RAM cache
    prefill_depth: DepthCost = field(default_factory=DepthCost)
    reply_depth: DepthCost = field(default_factory=DepthCost)
    seconds_per_prompt_token: float | None = None
    assumed_seconds_per_prompt_token: float = 0.001  # used until a long prefill has been timed
    reply_tokens: float | None = None
    turn_seconds: float | None = None
    step_seconds: float | None = None  # the time of one token of a reply
    drafts: Drafts = field(default_factory=Drafts)
    _short_prefill: tuple[int, float] = (0, 0.0)  # the tokens and seconds of the cheapest short prefill
    _saves_from: float = -math.inf  # after a failed save, none is tried until then
    _token_bytes: float = 1.0
    _was_timed_alone: bool = False  # until a prefill has been timed with no other work, the rate is an upper bound

    @property
    def call_seconds(self) -> float:
        """Returns the fixed seconds that the server takes for each batch, whatever its size; 0 if too small to measure.

        With a mixture-of-experts model's experts on the CPU, this can be whole seconds.
        """
        return self._excess_s if self._excess_s > _NOISE_S else 0.0

    @property
    def lost_draft_seconds(self) -> float:
        """Returns the seconds that restoring a snapshot is expected to add to later replies under speculative decoding.

        A snapshot lacks the draft model's cache, so fewer draft tokens are accepted afterwards.
        """
        return lost_share(self.drafts) * _RESTORED_REPLIES * (self.reply_tokens or 0) * (self.step_seconds or 0)

    @property
    def _excess_s(self) -> float:
        tokens, seconds = self._short_prefill
        return seconds - self.prefill_seconds(tokens)

    def observe_sizes(self, fixed_bytes: float, token_bytes: float) -> None:
        self.save.usual_rate *= max(1.0, token_bytes) / self._token_bytes  # the time per byte stays the same
        self._token_bytes = max(1.0, token_bytes)
        self.save.fixed_tokens = (fixed_bytes + _OVERHEAD_BYTES) / self._token_bytes
        for speed in (self.restore, self.swap):
            speed.fixed_tokens = max(speed.fixed_tokens, self.save.fixed_tokens)

    def observe_first_save(self, size_bytes: int, seconds: float, empty_s: float) -> None:
        """Sets the usual speed of saves from the time that it took to save a short prompt.

        `empty_s` is the time to save an empty slot, which is all overhead.
        """
        self.save.usual_rate = max(seconds - empty_s, seconds / 4) / size_bytes * self._token_bytes

    def observe_failed_save(self, now: float) -> None:
        self._saves_from = now + _PAUSE_AFTER_FAILURE_S

    def observe_prefill(self, tokens: int, seconds: float, *, had_company: bool = False) -> None:
        """Updates the estimated time per prompt token and fixed time per server call, from one timed prefill.

        `had_company` says that other requests ran at the same time. Other work only ever adds time, so the fixed time
        comes from the cheapest short prefill.
        """
        if seconds <= 0 or tokens <= 0:
            return
        short_tokens, short_s = self._short_prefill
        is_cheaper = not short_tokens or seconds - self.prefill_seconds(tokens) < self._excess_s
        # Two calls of different sizes separate the time per token from the time per call, without assuming either.
        is_paired = self.call_seconds > 0 and tokens >= 2 * short_tokens
        rate = (seconds - short_s) / (tokens - short_tokens) if is_paired else (seconds - self.call_seconds) / tokens
        rate = max(rate, seconds / 4 / tokens)
        if tokens >= 8 * MIN_GAIN_TOKENS and not (had_company and rate > (self.seconds_per_prompt_token or math.inf)):
            known = self.seconds_per_prompt_token if self._was_timed_alone else None
            self.seconds_per_prompt_token = _blend(known, rate, tokens / (tokens + BATCH_TOKENS))
            self._was_timed_alone |= not had_company
        if tokens in _SHORT_PREFILL_TOKENS and is_cheaper:
            self._short_prefill = tokens, seconds

    def observe_turn(self, reply_tokens: int, prefill_s: float, reply_s: float) -> None:
        if reply_tokens > 1:
            self.step_seconds = _blend(self.step_seconds, reply_s / (reply_tokens - 1))
        self.reply_tokens = _blend(self.reply_tokens, reply_tokens)
        self.turn_seconds = _blend(self.turn_seconds, prefill_s + reply_s)

    def observe_depth(self, cells: int, prefilled: int, prefill_s: float, reply_tokens: int, reply_s: float) -> None:
        """Records one request's time per prompt token and per reply token, to learn how a longer context slows them.

        The request must have run alone. `cells` is the number of tokens in the KV cache at the end of its prompt.
        """
        if prefilled >= 8 * MIN_GAIN_TOKENS:
            self.prefill_depth.observe(cells - prefilled // 2, max(0.0, prefill_s - self.call_seconds) / prefilled)
        if reply_tokens >= MIN_GAIN_TOKENS:
            self.reply_depth.observe(cells, reply_s / reply_tokens)

    def attention_seconds(self, cells: int, prompt_tokens: int, reply_tokens: float) -> float:
        """Returns the seconds that a request loses because idle slots keep `cells` tokens in the shared KV cache."""
        prefill_s = prompt_tokens * self.prefill_depth.added_seconds(cells, self.prefill_seconds(1))
        return prefill_s + reply_tokens * self.reply_depth.added_seconds(cells, self.step_seconds or 0.0)

    def prefill_seconds(self, tokens: int) -> float:
        return tokens * (self.seconds_per_prompt_token or self.assumed_seconds_per_prompt_token)

    def small_batch_seconds(self, tokens: int, seconds: float, unshortened_tokens: int) -> float:
        """Returns what a prefill that was shortened to `tokens`, and took `seconds`, lost by being a small batch.

        The server computes a small batch the way it does a reply. On some builds that takes as long as a batch of ten
        times the tokens, so shortening a prefill can gain much less than the count of tokens suggests.
        """
        excess_s = seconds - self.prefill_seconds(tokens) - self.call_seconds
        return excess_s if tokens < _SHORT_PREFILL_TOKENS.start <= unshortened_tokens and excess_s > _NOISE_S else 0.0

    def swap_seconds(self, tokens: int, now: float) -> float:
        """Returns the expected seconds to copy so many tokens' state between a slot and the server's RAM cache.

        Until such a copy has been timed, the time of a save to a file is used.
        """
        return (self.swap.seconds(tokens, now) or self.save.seconds(tokens, now)) if tokens else 0.0

    def restore_seconds(self, tokens: int, now: float) -> float:
        """Returns the expected seconds to load a snapshot into a slot, including the call that empties the slot first.

        Until a restore has been timed, it is taken to cost half a save.
        """
        return (self.restore.seconds(tokens, now) or self.save.seconds(tokens, now) / 2) + (self.step_seconds or 0)

    def restore_pays(self, size_tokens: int, gain_tokens: int, now: float, also_s: float = 0.0) -> bool:
        cost = also_s + self.restore_seconds(size_tokens, now)
        return gain_tokens >= MIN_GAIN_TOKENS and cost < self.prefill_seconds(gain_tokens)

    def save_pays(self, size_tokens: int, gain_tokens: int, now: float, uses: float = 1.0, also_s: float = 0.0) -> bool:
        """True if saving a snapshot and restoring it later costs less time than the prefills that this avoids.

        `uses` is how many restores of the snapshot to expect. The result is False for a while after a failed save.
        """
        seconds = (also_s + self.save.seconds(size_tokens, now)) / uses
        return now >= self._saves_from and self.restore_pays(size_tokens, gain_tokens, now, seconds)
