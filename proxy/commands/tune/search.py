"""Races the options of one setting at a time against the best setup so far.

A run affords a few dozen trials, which is too few for a general optimiser to learn what is known here: that the
settings hardly depend on each other. An option gets another trial only while it may still win.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

from proxy.commands.tune.lab import Lab, now
from proxy.commands.tune.options import LARGEST_UBATCH
from proxy.commands.tune.setups import Setup
from proxy.commands.tune.trial import Size, Trial
from proxy.commands.tune.work import Prompts, Work

_LEAST_GAIN = 0.02  # for one change, as the logarithm of a ratio
_MOST_TRIALS = 4  # of one option
_PRIOR_NOISE, _PRIOR_TRIALS = 0.04, 2  # of one trial's wait, until repeats show it
_SURE, _PLAUSIBLE = 2.0, 1.0  # in standard errors
_RESIZE_FACTOR = 2
_RECENT_TRIALS = 2
_HOPELESS_FACTOR = 1.3  # a value that has been so much slower is not tried again beside other settings


class _Standing(NamedTuple):
    setup: Setup
    gain: float  # over the best so far, as the logarithm of a ratio
    error: float
    trials: int


class Search:
    def __init__(self, lab: Lab, work: Work, trial_s: float, say: Callable[[str], None]) -> None:
        self._lab, self._work, self._prompts, self._trial_s, self._say = lab, work, Prompts(work), trial_s, say
        self.best = lab.options.original
        self._is_allowed: Callable[[Setup], bool] = lambda _: True
        self.noise = _PRIOR_NOISE  # of one trial's wait, as repeats have shown it
        self.size = lab.latest(self.best).size
        self.untried = set(lab.options.names)  # the settings that have options for which there was no time
        # What each value of a setting does to the wait, as a factor against the original's value.
        self.factors = {name: {getattr(self.best, name): 1.0} for name in lab.options.names}

    @property
    def open_settings(self) -> list[str]:
        """The names of the server settings that a longer tuning run might still improve.

        They are those with untried values, and on a GPU the ubatch size if the timed prefills were too short to judge a
        larger one.
        """
        is_limited = (
            self.size.long <= self.best.ubatch < min(LARGEST_UBATCH, self._lab.options.model.context_tokens // 4)
        )
        return sorted(self.untried | ({"ubatch"} if is_limited and self._lab.options.machine.has_gpu else set()))

    def ratio(self, setup: Setup) -> float:
        """Estimates the time that requests take under a set of server flags, as a ratio to that under the user's own.

        It multiplies the factors that were measured for each setting's value.
        """
        return math.prod(factors[getattr(setup, name)] for name, factors in self.factors.items())

    async def run(self, ends_at: Callable[[], float], is_allowed: Callable[[Setup], bool] = lambda _: True) -> None:
        """Searches for faster server flags, one setting at a time, and keeps the fastest set found in `best`.

        It goes through the settings in rounds, until nothing is left to try or the time is up. Each round allows a
        candidate value one more timed run, up to a limit.
        """
        self._is_allowed = is_allowed
        for allowed in (*range(1, _MOST_TRIALS), *[_MOST_TRIALS] * _MOST_TRIALS):
            for name in self._lab.options.names:
                while await self._race(name, allowed, ends_at) and name in ("draft", "placement"):
                    pass  # the options of these lie around the present value, so a new value has new ones

    async def _race(self, name: str, allowed: int, ends_at: Callable[[], float]) -> bool:
        """Times the values of the server setting `name` that may still be faster than the best flags so far.

        A value that is clearly faster becomes part of the best flags. Returns whether that has happened.
        """

        def has_time(trials: int) -> bool:
            return now() + trials * self._expected_s < ends_at()

        await self._fit_size(has_time)
        options = [*filter(self._is_allowed, self._lab.options.around(self.best, name, self.size.long))]
        standings = {each.setup.timed_as: each for each in self._standings(options)}
        due = [
            s.setup for s in standings.values() if s.trials < allowed and s.gain + _PLAUSIBLE * s.error > _LEAST_GAIN
        ]
        due += {each.timed_as: each for each in options if each.timed_as not in standings}.values()
        known, hopeless = self.factors[name], _HOPELESS_FACTOR * self.factors[name][getattr(self.best, name)]
        due = [s for s in due if s.timed_as not in self._lab.dropped and known.get(getattr(s, name), 0) < hopeless]
        recent = {each.setup.timed_as for each in self._lab.trials[-_RECENT_TRIALS:] if each.size == self.size}
        if due and has_time(2):
            if self.best.timed_as not in recent:  # the machine's speed drifts
                due.insert(len(due) // 2, self.best)
            for setup in due:
                if has_time(1):
                    await self._time(setup)
        timed = {*self._lab.dropped, *(trial.setup.timed_as for trial in self._lab.trials)}
        if all(each.timed_as in timed or getattr(each, name) in known for each in options):
            self.untried.discard(name)
        while (leader := self._leader(name, options)) and leader.gain > _LEAST_GAIN:
            if leader.gain > _SURE * leader.error:
                self.best = leader.setup
                flags, ratio = self.best.describe(name), self.ratio(self.best)
                self._say(f"{flags} looks faster. Best so far: {ratio:.2f} of the wait")
                return True
            if leader.trials > allowed or leader.trials >= _MOST_TRIALS or not has_time(2):
                break
            await self._time(leader.setup)
            await self._time(self.best)
        return False

    @property
    def _expected_s(self) -> float:
        return max(self._lab.seconds[self._lab.latest(self.best)], self._trial_s / 2)

    async def _fit_size(self, has_time: Callable[[int], bool]) -> None:
        """Lengthens the prefills and replies with which server flags are timed, if time allows at least doubling them.

        The best flags so far are then timed again. A smaller change is not made, since runs of different lengths are
        not compared.
        """
        while has_time(3):
            wanted = self._lab.size_for(self.best, self._trial_s)
            if wanted.long < _RESIZE_FACTOR * self.size.long and wanted.reply < _RESIZE_FACTOR * self.size.reply:
                return
            self.size = Size(*(max(pair) for pair in zip(wanted, self.size, strict=True)))
            await self._time(self.best)

    async def _time(self, setup: Setup) -> None:
        expected_s = max(self._expected_s, self._lab.planned_seconds(self.best, self.size))
        names = setup.changes_from(self.best)
        self._say(f"Timing {setup.describe(names[0]) if names else 'the best so far'}")
        if await self._lab.time(setup, self.size, self._prompts, expected_s) is None and setup == self.best:
            self.best = self._lab.options.original  # a setup that fails only now and then is no use either

    def _leader(self, name: str, options: list[Setup]) -> _Standing | None:
        """Returns the timed candidate for the server setting `name` that most beats the best flags so far, or None.

        It also records each candidate value's effect on the time, as a factor against the user's own value.
        """
        standings = self._standings([each for each in options if each.changes_from(self.best) == [name]])
        factors, original = self.factors[name], getattr(self._lab.options.original, name)
        for each in standings:
            if (value := getattr(each.setup, name)) != original:
                factors[value] = factors[getattr(self.best, name)] * math.exp(-each.gain)
        return max(standings, key=lambda each: each.gain, default=None)

    def _standings(self, options: list[Setup]) -> list[_Standing]:
        """Returns each candidate set of server flags with its gain in speed over the best so far, the worst first.

        Each gain comes with its standard error. Only candidates that have been timed at the present prefill and reply
        lengths are included. It also updates the estimate of the timing noise.
        """
        costs, groups = self._lab.costs, defaultdict[Setup, list[Trial]](list)
        for trial in self._lab.trials:
            if trial.size == self.size and trial.setup.timed_as not in self._lab.dropped:
                groups[trial.setup.timed_as].append(trial)

        def waits(setup: Setup) -> list[float]:
            return [math.log(costs.wait(trial, setup, self._work)) for trial in groups.get(setup.timed_as, ())]

        def doubt(setup: Setup, other: Setup) -> float:
            return costs.doubt(groups[setup.timed_as][-1], other, self._work)

        repeats = [waits(trials[0].setup) for trials in groups.values()]
        squares = sum((wait - fmean(group)) ** 2 for group in repeats for wait in group)
        freedom = sum(len(group) - 1 for group in repeats) + _PRIOR_TRIALS
        self.noise, best = math.sqrt((squares + _PRIOR_TRIALS * _PRIOR_NOISE**2) / freedom), waits(self.best)

        def standing(setup: Setup, own: list[float]) -> _Standing:
            of_slopes = doubt(setup, self.best) / math.exp(fmean(own)), doubt(self.best, setup) / math.exp(fmean(best))
            error = math.hypot(self.noise * math.sqrt(1 / len(own) + 1 / len(best)), *of_slopes)
            return _Standing(setup, fmean(best) - fmean(own), error, len(own))

        found = [standing(setup, own) for setup in options if best and (own := waits(setup))]
        return sorted(found, key=lambda each: each.gain)
