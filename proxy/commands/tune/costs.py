"""The cost model: from short trials to the wait for a whole work.

A token costs what it costs at depth 0, plus a slope for each earlier token that attention runs over. Work is far deeper
than a trial, so one trial's slope would be mostly noise. Setups that compute attention alike therefore share theirs.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from statistics import fmean
from typing import NamedTuple

from proxy.commands.tune.setups import Setup
from proxy.commands.tune.trial import Call, Step, Trial, Turn, is_ngram_step
from proxy.commands.tune.work import Work

_PRIOR_NOISE, _PRIOR_TRIALS = 0.05, 4  # the noise of one timing, as a share, until the slopes of repeats show it
_SLOPE_SPREAD = 0.5  # how far the slopes of different setups are expected to lie apart, as a share
_LEAST_FLAT_SHARE = 0.2  # of a timing, which no slope may explain away


class _Point(NamedTuple):
    depth: float
    seconds: float  # of one prefilled token, or of one pass of a reply


class _Slope(NamedTuple):
    value: float
    weight: float  # the variance of one timing's share, over the variance of this value


class Costs:
    def __init__(self, trials: Sequence[Trial], others: Sequence[Trial], *, has_gpu: bool) -> None:
        """Fits a model of the server's prefill and generation times to timed runs under different sets of flags.

        Only `trials` decide how the sets differ. The `others` only help to estimate what all sets have in common: how
        much slower a token gets as the context grows.
        """
        self._prefill_slope = _Slopes(trials, others, lambda turn, _: _prefill_point(turn.prefill), has_gpu=has_gpu)
        self._reply_slope = _Slopes(trials, others, _reply_point, has_gpu=has_gpu)
        self._passes_per_token: dict[Hashable, float] = {}
        for key, group in _grouped(trials, _speculation).items():
            steps = [s for each in group for turn in (each.shallow, each.deep) for s in _usual_steps(turn, each.setup)]
            self._passes_per_token[key] = sum(s.passes for s in steps) / sum(s.tokens for s in steps)
        self.wait = functools.cache(self._wait)  # a search asks for the same waits again and again

    def _wait(self, trial: Trial, setup: Setup, work: Work) -> float:
        """Estimates the total seconds that all requests in `work` would take under the server flags `setup`.

        The estimate comes from one timed run, `trial`, whose flags have the same costs as `setup`.
        """
        short, long = self._flat_calls(trial)
        prefill_s = sum(count * _flat_seconds(size, short, long) for size, count in work.prefill_sizes.items())
        prefill_s += self._prefill_slope(setup) * work.prefill_cells
        return prefill_s + work.reply_tokens * self._reply_token_seconds(trial, setup, work)

    def doubt(self, trial: Trial, other: Setup, work: Work) -> float:
        """Returns the error, in seconds, of extrapolating a short timed run to the long contexts of `work`.

        It is the standard error of the estimated total time, without the part that the flags `other` have too and that
        cancels in a comparison. Repeats of a run all use the same estimate of how tokens slow down with context, so
        this error does not show in their spread.
        """
        reply_cells = work.reply_tokens * abs(work.reply_depth - fmean((trial.shallow.depth, trial.deep.depth)))
        prefill_s = self._prefill_slope.error(trial.setup, other) * work.prefill_cells
        return math.hypot(prefill_s, self._reply_slope.error(trial.setup, other) * reply_cells)

    def prefill_seconds(self, trial: Trial, tokens: int) -> float:
        """Estimates the seconds to prefill `tokens` tokens into an empty slot, under the flags of a timed run."""
        return _flat_seconds(tokens, *self._flat_calls(trial)) + self._prefill_slope(trial.setup) * tokens**2 / 2

    def token_seconds(self, trial: Trial, depth: float) -> float:
        """Estimates the seconds to generate one token after `depth` tokens of context, under the flags of a timed run.

        The estimate is for a token that n-gram speculation does not draft.
        """
        return self._pass_seconds(trial, depth) * self._passes_per_token[_speculation(trial.setup)]

    def _flat_calls(self, trial: Trial) -> tuple[Call, Call]:
        """Returns a timed run's short and long prefill, with the estimated time of attention subtracted from each.

        The run's two short prefills are averaged into one.
        """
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
    """Estimates, for a set of server flags, the seconds that each token of context adds to the time of a later token.

    A way of computing attention that has few or short trials borrows from the estimate of all the others. On a CPU,
    threads speed up attention as they do a long prefill, so there the slope is kept as a share of that prefill's time.
    """

    def __init__(
        self, trials: Sequence[Trial], others: Sequence[Trial], point: Callable[[Turn, Setup], _Point], *, has_gpu: bool
    ) -> None:
        def unit(trial: Trial) -> float:
            return 1.0 if has_gpu else trial.long.seconds / trial.long.tokens

        def measured(trial: Trial) -> _Slope:
            shallow, deep = point(trial.shallow, trial.setup), point(trial.deep, trial.setup)
            span = max(1, deep.depth - shallow.depth) * unit(trial)
            return _Slope((deep.seconds - shallow.seconds) / span, span**2 / (shallow.seconds**2 + deep.seconds**2))

        kernels = {key: [*map(measured, group)] for key, group in _grouped(trials, _kernel).items()}
        self._own = {key: _pooled(slopes) for key, slopes in kernels.items()}
        squares = sum(s.weight * (s.value - self._own[key].value) ** 2 for key in kernels for s in kernels[key])
        freedom = len(trials) - len(kernels) + _PRIOR_TRIALS
        self._noise = math.sqrt((squares + _PRIOR_TRIALS * _PRIOR_NOISE**2) / freedom)
        self._overall = _pooled([*self._own.values(), *map(measured, others)]).value
        self._unit_noise = 0.0 if has_gpu else self._noise
        self._units: dict[Hashable, list[float]] = {}
        for key, group in _grouped(trials, _processor).items():
            longest = max(trial.size.long for trial in group)
            self._units[key] = [unit(trial) for trial in group if trial.size.long == longest]

    def __call__(self, setup: Setup) -> float:
        return max(0.0, self._in_units(setup).value) * fmean(self._units[_processor(setup)])

    def error(self, setup: Setup, other: Setup) -> float:
        """Returns the standard error of the estimated seconds that a token of context adds under the flags `setup`.

        Any part of the error that the flags `other` have too is left out, since it cancels when the two are compared.
        """
        units = self._units[_processor(setup)]
        of_kernel = self._noise / math.sqrt(self._in_units(setup).weight) * fmean(units)
        of_unit = self._unit_noise / math.sqrt(len(units)) * self(setup)
        is_same_kernel, is_same_processor = _kernel(setup) == _kernel(other), _processor(setup) == _processor(other)
        return math.hypot(0 if is_same_kernel else of_kernel, 0 if is_same_processor else of_unit)

    def _in_units(self, setup: Setup) -> _Slope:
        own = self._own[_kernel(setup)]
        if self._overall <= 0:
            return own._replace(value=0.0)
        return _pooled([own, _Slope(self._overall, (self._noise / (_SLOPE_SPREAD * self._overall)) ** 2)])


def _pooled(slopes: Sequence[_Slope]) -> _Slope:
    weight = sum(each.weight for each in slopes)
    return _Slope(sum(each.value * each.weight for each in slopes) / weight, weight)


def _grouped(trials: Sequence[Trial], key: Callable[[Setup], Hashable]) -> dict[Hashable, list[Trial]]:
    groups: dict[Hashable, list[Trial]] = defaultdict(list)
    for trial in trials:
        groups[key(trial.setup)].append(trial)
    return groups


def _kernel(setup: Setup) -> Hashable:
    """Returns a key that is equal for sets of server flags that compute attention in the same way and place.

    The key is the flash attention setting and the number of layers on the GPU.
    """
    return setup.flash_attention, setup.placement.get("--n-gpu-layers")


def _processor(setup: Setup) -> Hashable:
    """Returns a key that is equal for sets of server flags that prefill at about the same speed on a CPU.

    The key includes whether a draft model is used, since its prefill takes time too.
    """
    return _kernel(setup), setup.threads, setup.batch_threads, bool(setup.draft)


def _flat_seconds(tokens: int, short: Call, long: Call) -> float:
    """Estimates the seconds to prefill `tokens` tokens, from the times of one short and one long prefill.

    A straight line through the two accounts for the fixed cost of a request. Beyond the long one the time is
    proportional to the tokens, since batches only repeat.
    """
    if tokens >= long.tokens or long.tokens <= short.tokens:
        return long.seconds * tokens / long.tokens
    rate = max(0.0, long.seconds - short.seconds) / (long.tokens - short.tokens)
    return max(short.seconds + rate * (tokens - short.tokens), short.seconds * min(1, tokens / short.tokens))


def _speculation(setup: Setup) -> Hashable:
    """Returns a key that is equal for sets of server flags whose draft model yields as many tokens per forward pass.

    The key includes whether n-gram speculation runs beside the draft model, since that takes the easy tokens from it.
    """
    return setup.draft, bool(setup.draft and setup.ngrams)


def _usual_steps(turn: Turn, setup: Setup) -> list[Step]:
    return [step for step in turn.steps if not is_ngram_step(step, setup)] or turn.steps


def _prefill_point(call: Call) -> _Point:
    return _Point(call.depth, call.seconds / call.tokens)


def _reply_point(turn: Turn, setup: Setup) -> _Point:
    steps = _usual_steps(turn, setup)
    return _Point(turn.depth, sum(step.seconds for step in steps) / sum(step.passes for step in steps))
