"""The cost model: from short trials to the wait for a whole work.

A token costs what it costs at depth 0, plus a slope for each earlier token that attention runs over. Work is far deeper
than a trial, so one trial's slope would be mostly noise. Setups that compute attention alike therefore share theirs.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from statistics import fmean
from typing import NamedTuple

from proxy.commands.tune.setups import Setup
from proxy.commands.tune.trial import Call, Step, Trial, Turn, is_ngram_step
from proxy.commands.tune.work import Work

_TIMING_NOISE = 0.05  # of one timing, as a share; it only weighs slopes against each other
_SLOPE_SPREAD = 0.5  # how far the slopes of different setups are expected to lie apart, as a share
_LEAST_FLAT_SHARE = 0.2  # of a timing, which no slope may explain away


class _Point(NamedTuple):
    depth: float
    seconds: float  # of one prefilled token, or of one pass of a reply


class Costs:
    def __init__(self, trials: Sequence[Trial], others: Sequence[Trial], *, has_gpu: bool) -> None:
        """Only `trials` decide how setups differ. The `others` help to find the slope that all setups share."""
        self._prefill_slope = _Slopes(trials, others, lambda turn, _: _prefill_point(turn.prefill), has_gpu=has_gpu)
        self._reply_slope = _Slopes(trials, others, _reply_point, has_gpu=has_gpu)
        self._steps: dict[Hashable, list[Step]] = defaultdict(list)
        for trial in trials:
            for turn in (trial.shallow, trial.deep):
                self._steps[_speculation(trial.setup)] += _usual_steps(turn, trial.setup)

    def wait(self, trial: Trial, setup: Setup, work: Work) -> float:
        """Estimates the seconds of all the work under a setup, from one trial that is timed as that setup."""
        short, long = self._flat_calls(trial)
        prefill_s = sum(count * _flat_seconds(size, short, long) for size, count in work.prefill_sizes.items())
        prefill_s += self._prefill_slope(setup) * work.prefill_cells
        return prefill_s + work.reply_tokens * self._reply_token_seconds(trial, setup, work)

    def prefill_seconds(self, trial: Trial, tokens: int) -> float:
        """Estimates the time to prefill so many tokens into an empty slot."""
        return _flat_seconds(tokens, *self._flat_calls(trial)) + self._prefill_slope(trial.setup) * tokens**2 / 2

    def token_seconds(self, trial: Trial, depth: float) -> float:
        """Estimates the time of a token of a reply that no n-gram drafts."""
        steps = self._steps[_speculation(trial.setup)]
        return self._pass_seconds(trial, depth) * sum(s.passes for s in steps) / sum(s.tokens for s in steps)

    def _flat_calls(self, trial: Trial) -> tuple[Call, Call]:
        """Returns the trial's short and long prefill as they would be without attention."""
        slope = self._prefill_slope(trial.setup)
        first, second, long = (
            call._replace(
                seconds=max(call.seconds - slope * call.tokens * call.depth, _LEAST_FLAT_SHARE * call.seconds)
            )
            for call in (trial.shallow.prefill, trial.deep.prefill, trial.long)
        )
        return Call((first.tokens + second.tokens) // 2, 0, (first.seconds + second.seconds) / 2), long

    def _pass_seconds(self, trial: Trial, depth: float) -> float:
        points = [_reply_point(turn, trial.setup) for turn in (trial.shallow, trial.deep)]
        seconds, beyond = fmean(each.seconds for each in points), depth - fmean(each.depth for each in points)
        drafted = fmean(step.drafted / step.passes for step in _usual_steps(trial.deep, trial.setup))
        slope = self._reply_slope(trial.setup) + drafted * self._prefill_slope(trial.setup)
        return max(seconds + slope * beyond, _LEAST_FLAT_SHARE * seconds)

    def _reply_token_seconds(self, trial: Trial, setup: Setup, work: Work) -> float:
        token_s = self.token_seconds(trial, work.reply_depth)
        drafts = [step for step in (*trial.deep.steps, *trial.copying) if is_ngram_step(step, trial.setup)]
        if setup.ngrams is None or not drafts:
            return token_s
        counts, pass_s = work.drafted(setup.ngrams), self._pass_seconds(trial, trial.deep.depth)
        deeper_s = self._prefill_slope(setup) * max(0, work.reply_depth - trial.deep.depth)

        def drafted_token_seconds(steps: list[Step]) -> float:
            return max(0, sum(s.seconds - pass_s for s in steps)) / sum(s.drafted for s in steps) + deeper_s

        seconds = counts.undrafted * token_s + counts.drafts * self._pass_seconds(trial, work.reply_depth)
        seconds += counts.in_accepted * drafted_token_seconds([s for s in drafts if s.tokens > s.drafted] or drafts)
        seconds += counts.in_rejected * drafted_token_seconds([s for s in drafts if s.tokens <= s.drafted] or drafts)
        return seconds / max(1, counts.tokens)


class _Slopes:
    """The seconds that one more token of depth adds. A kernel with few or short trials leans on all the others.

    On a CPU, threads speed up attention as they do a long prefill, so there the slope is kept as a share of that.
    """

    def __init__(
        self, trials: Sequence[Trial], others: Sequence[Trial], point: Callable[[Turn, Setup], _Point], *, has_gpu: bool
    ) -> None:
        self._weights: dict[Hashable, float] = defaultdict(float)
        self._sums: dict[Hashable, float] = defaultdict(float)
        self._units: dict[Hashable, list[float]] = defaultdict(list)
        for key, trial in (*((_kernel(each.setup), each) for each in trials), *((None, each) for each in others)):
            shallow, deep = point(trial.shallow, trial.setup), point(trial.deep, trial.setup)
            unit = 1.0 if has_gpu else trial.long.seconds / trial.long.tokens
            span = max(1, deep.depth - shallow.depth) * unit
            weight = (span / _TIMING_NOISE) ** 2 / (shallow.seconds**2 + deep.seconds**2)
            self._weights[key] += weight
            self._sums[key] += weight * (deep.seconds - shallow.seconds) / span
            if key is not None and trial.size.long >= max(t.size.long for t in trials if _runs_alike(t, trial)):
                self._units[_processor(trial.setup)].append(unit)
        self._overall = sum(self._sums.values()) / sum(self._weights.values())

    def __call__(self, setup: Setup) -> float:
        if self._overall <= 0:
            return 0.0
        prior, kernel = 1 / (_SLOPE_SPREAD * self._overall) ** 2, _kernel(setup)
        slope = (self._sums[kernel] + prior * self._overall) / (self._weights[kernel] + prior)
        return max(0.0, slope) * fmean(self._units[_processor(setup)])


def _kernel(setup: Setup) -> Hashable:
    """Setups with the same value compute attention in the same way, and in the same place."""
    return setup.flash_attention, setup.placement.get("--n-gpu-layers")


def _processor(setup: Setup) -> Hashable:
    """Setups with the same value prefill at about the same speed on a CPU. A draft model's prefill is counted too."""
    return _kernel(setup), setup.threads, setup.batch_threads, bool(setup.draft)


def _runs_alike(one: Trial, other: Trial) -> bool:
    return _processor(one.setup) == _processor(other.setup)


def _flat_seconds(tokens: int, short: Call, long: Call) -> float:
    """Draws a line through both calls, which shows a call's fixed cost. Beyond the long one, batches only repeat."""
    if tokens >= long.tokens or long.tokens <= short.tokens:
        return long.seconds * tokens / long.tokens
    rate = max(0.0, long.seconds - short.seconds) / (long.tokens - short.tokens)
    return max(short.seconds + rate * (tokens - short.tokens), short.seconds * min(1, tokens / short.tokens))


def _speculation(setup: Setup) -> Hashable:
    """Trials with the same value share their tokens per pass. N-grams take the easy tokens from another drafter."""
    return setup.draft, bool(setup.draft and setup.ngrams)


def _usual_steps(turn: Turn, setup: Setup) -> list[Step]:
    return [step for step in turn.steps if not is_ngram_step(step, setup)] or turn.steps


def _prefill_point(call: Call) -> _Point:
    return _Point(call.depth, call.seconds / call.tokens)


def _reply_point(turn: Turn, setup: Setup) -> _Point:
    steps = _usual_steps(turn, setup)
    return _Point(turn.depth, sum(step.seconds for step in steps) / sum(step.passes for step in steps))
