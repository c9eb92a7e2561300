"""One whole run: the search, the test of the full context, and the confirmation on work that it has not seen."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import NormalDist, fmean, pvariance

from proxy.commands.tune.lab import Lab, now
from proxy.commands.tune.launcher import Launcher
from proxy.commands.tune.options import Machine
from proxy.commands.tune.search import Search
from proxy.commands.tune.setups import Setup
from proxy.commands.tune.trial import Size, Trial
from proxy.commands.tune.work import Prompts, Work
from proxy.llama.server_command import ServerCommand

_TRIALS = 45  # that a run's time is divided into
_CONFIRMING_SHARE, _FILLING_SHARE = 0.22, 0.4  # of the run's time
_LEAST_PAIRS, _ENOUGH_PAIRS, _MOST_PAIRS = 2, 4, 10
_BORROWED_PAIRS = 2
_PRECISE = 0.03  # the half-width of an interval that more pairs need not narrow
_WORTHWHILE_RATIO = 0.96
_TAKING_MEMORY = ("ubatch", "flash_attention", "placement", "draft")


@dataclass(frozen=True, slots=True)
class Result:
    command: Sequence[str]
    wait_ratio: float = 1.0
    interval: tuple[float, float] | None = None  # with 95% confidence; None if no confirmation has run
    changes: Sequence[tuple[str, float]] = ()  # each with the factor that the search found for it
    holds_context: bool = True  # False if the run ended before that was tested
    unproven: Sequence[str] = ()  # changes whose gain the confirmation found to be within the noise
    untried: Sequence[str] = ()  # the settings for which there was no time
    dropped: Sequence[tuple[str, str]] = ()
    work: str = ""
    trials: int = 0


@dataclass(slots=True)
class Tuner:
    """Runs the whole search for faster server flags.

    `result` gives the best so far at any moment, so a run can be cancelled.
    """

    launcher: Launcher
    command: ServerCommand
    machine: Machine
    folder: Path
    say: Callable[[str], None]
    _lab: Lab | None = None
    _search: Search | None = None
    _fitting: list[Setup] = field(default_factory=list)  # known to hold the full context
    _too_large: list[Setup] = field(default_factory=list)
    _unfilled: set[str] = field(default_factory=set)  # settings whose better value there was no time to test
    _dropped: list[tuple[str, str]] = field(default_factory=list)
    _pairs: list[tuple[Trial, Trial]] = field(default_factory=list)  # of the original and the winner

    @property
    def has_begun(self) -> bool:
        return self._search is not None

    async def run(self, ends_at: float) -> None:
        """Searches for faster server flags, tests that they hold a full context, and confirms the gain on unseen text.

        It plans to be done by the time `ends_at`. Raises Dropped if the user's own command fails.
        """
        self.say("Starting your command")
        lab = self._lab = await Lab.open(self.launcher, self.command, self.machine, self.folder)
        lab.on_drop, seconds = self._note_drop, ends_at - now()
        self._fitting.append(lab.options.original)
        self.say(f"Judging by {lab.work.source}")
        search = self._search = Search(lab, lab.work.half(0), seconds / _TRIALS, self.say)

        def confirming_at() -> float:
            pair_s = sum(
                lab.planned_seconds(*each) for each in _confirming_sizes(lab, search, seconds / _TRIALS).items()
            )
            return ends_at - min(seconds / 2, max(_CONFIRMING_SHARE * seconds, _ENOUGH_PAIRS * pair_s))

        def filling_at() -> float:
            fill_s = 0 if self._is_known_to_fit(search.best) else 1.2 * lab.fill_seconds(lab.latest(search.best))
            fills = min(2, int(_FILLING_SHARE * seconds / fill_s)) if fill_s else 0
            return confirming_at() - fills * fill_s

        await search.run(filling_at)
        await self._settle(lab, search, (confirming_at() + ends_at) / 2)
        await search.run(confirming_at, self._is_known_to_fit)  # in the time that the test of the context has left
        if search.best != lab.options.original:
            await self._confirm(lab, search, seconds / _TRIALS, ends_at)

    def result(self) -> Result:
        if (lab := self._lab) is None or (search := self._search) is None:
            return Result(self.command.words)
        best, original = search.best, lab.options.original
        names = best.changes_from(original)
        changes = [(best.describe(name), search.factors[name][getattr(best, name)]) for name in names]
        ratio, interval = search.ratio(best), None
        if len(self._pairs) >= _LEAST_PAIRS:
            ratio, interval = self._confirmed_ratio(lab, search)
        rest = sorted({*search.open_settings, *self._unfilled}), self._dropped, lab.work.source, len(lab.trials)
        if not names or (interval and (ratio > _WORTHWHILE_RATIO or interval[1] >= 1)):
            return Result(self.command.words, 1.0, interval, (), True, [flags for flags, _ in changes], *rest)
        words = lab.options.command_for(best).words
        return Result(words, ratio, interval, changes, self._is_known_to_fit(best), (), *rest)

    async def _settle(self, lab: Lab, search: Search, ends_at: float) -> None:
        """Chooses as the winner the fastest set of server flags that has the memory for a full context.

        A set that is not known to fit is tested by filling the context, and the next fastest is tried while there is
        time. If none passes, the user's own flags win.
        """
        timed = lab.latest(search.best)
        for setup in sorted(self._variants(lab, search), key=search.ratio):
            if any(failed.needs_no_more_than(setup) for failed in self._too_large):
                continue
            search.best = setup
            if self._is_known_to_fit(setup):
                return
            if now() + (fill_s := lab.fill_seconds(timed)) > ends_at:
                self._too_large.append(setup)
                self._unfilled.update(set(setup.changes_from(lab.options.original)) & set(_TAKING_MEMORY))
                self._note_drop(
                    setup, f"no time was left to fill its context, which takes {fill_s:.0f} s; raise --minutes"
                )
                continue
            self.say(f"Filling the whole context, which takes about {fill_s:.0f} s")
            if await lab.holds_context(setup, fill_s):
                self._fitting.append(setup)
                return
            self._too_large.append(setup)
        search.best = lab.options.original

    def _variants(self, lab: Lab, search: Search) -> list[Setup]:
        """Lists the fastest set of server flags, and fallbacks for the case that it runs out of memory.

        A fallback has other values, already timed, for the settings that take memory. It needs no more memory or is
        known to fit, and is still faster than the user's own flags.
        """
        best, names = search.best, [name for name in _TAKING_MEMORY if name in search.factors]
        variants = [best]
        for values in itertools.product(*(search.factors[name] for name in names)):
            setup = best
            for name, value in zip(names, values, strict=True):
                setup = setup.with_value(name, value)
            is_smaller = setup.needs_no_more_than(best) or self._is_known_to_fit(setup)
            is_open = setup.timed_as not in lab.dropped and lab.options.is_possible(setup)
            if is_smaller and is_open and search.ratio(best) <= search.ratio(setup) < 1:
                variants.append(setup)
        return variants

    def _is_known_to_fit(self, setup: Setup) -> bool:
        return any(setup.needs_no_more_than(each) for each in self._fitting)

    async def _confirm(self, lab: Lab, search: Search, trial_s: float, ends_at: float) -> None:
        """Times the winning server flags and the user's own alternately, on text that the search did not use.

        It stores the pairs of timings, and stops once their ratio is precise, or at the limit of time or pairs. If the
        winner fails, the user's own flags take its place.
        """
        winner, original, prompts = search.best, lab.options.original, Prompts(lab.work.half(1))
        sizes = _confirming_sizes(lab, search, trial_s)
        pair_s, expected_s = 0.0, max(lab.seconds.values())
        while len(self._pairs) < _MOST_PAIRS and now() + pair_s < ends_at:
            self.say(f"Confirming on other work, pair {len(self._pairs) + 1}")
            began, order = now(), (original, winner)[:: -1 if len(self._pairs) % 2 else 1]
            trials = {setup: await lab.time(setup, sizes[setup], prompts, expected_s) for setup in order}
            if (before := trials[original]) is None or (after := trials[winner]) is None:
                search.best, self._pairs = original, []
                return
            self._pairs.append((before, after))
            pair_s = now() - began
            if len(self._pairs) >= _ENOUGH_PAIRS:
                ratio, (_, high) = self._confirmed_ratio(lab, search)
                if high / ratio < 1 + _PRECISE:
                    return

    def _confirmed_ratio(self, lab: Lab, search: Search) -> tuple[float, tuple[float, float]]:
        """Returns the time under the winning server flags as a ratio to that under the user's own, with a 95% interval.

        The interval comes from a jackknife over the pairs of timed runs, and over the text that the search did not use.
        """

        def log_ratio(pairs: Sequence[tuple[Trial, Trial]], work: Work) -> float:
            costs, original = lab.costs_of([*itertools.chain(*pairs)]), lab.options.original
            return fmean(math.log(costs.wait(b, search.best, work) / costs.wait(a, original, work)) for a, b in pairs)

        pairs, count, unseen = self._pairs, len(self._pairs), lab.work.half(1)
        others = [log_ratio([*pairs[:i], *pairs[i + 1 :]], unseen.without_text(i, count)) for i in range(count)]
        # A few pairs say little about their own spread, so the search's repeats count as some more.
        freedom, squares = count - 1 + _BORROWED_PAIRS, (count - 1) ** 2 * pvariance(others)
        variance = (squares + _BORROWED_PAIRS * 2 * search.noise**2 / count) / freedom
        middle, width = log_ratio(pairs, unseen), _t_quantile(freedom) * math.sqrt(variance)
        return math.exp(middle), (math.exp(middle - width), math.exp(middle + width))

    def _note_drop(self, setup: Setup, why: str) -> None:
        assert self._lab is not None
        flags = ", ".join(map(setup.describe, setup.changes_from(self._lab.options.original)))
        self._dropped.append((flags, why))
        self.say(f"Dropped {flags}: {why}")


def _confirming_sizes(lab: Lab, search: Search, trial_s: float) -> dict[Setup, Size]:
    """Returns the prefill and reply lengths for the final comparison of the best server flags with the user's own.

    Both get the lengths that the search used, unless the user's flags are far slower and need shorter runs.
    """
    original, is_far_slower = lab.options.original, search.ratio(search.best) < 1 / 3
    return {search.best: search.size, original: lab.size_for(original, trial_s) if is_far_slower else search.size}


def _t_quantile(freedom: int) -> float:
    """Returns Student's t for a 95% interval, from its series around the normal distribution. SciPy would be heavy."""
    z = NormalDist().inv_cdf(0.975)
    return z + (z**3 + z) / 4 / freedom + (5 * z**5 + 16 * z**3 + 3 * z) / 96 / freedom**2
