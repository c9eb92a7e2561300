"""Runs trials one at a time, and keeps their results and the reasons for which setups were dropped."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Self

from proxy.commands.tune import own_work
from proxy.commands.tune.answers import PROBE_TOKENS, Answers
from proxy.commands.tune.costs import Costs
from proxy.commands.tune.launcher import Dropped, Launcher
from proxy.commands.tune.options import Machine, Model, Options
from proxy.commands.tune.setups import Setup
from proxy.commands.tune.trial import Size, Trial, fill_context, run_trial
from proxy.commands.tune.work import Prompts, Work
from proxy.llama.client import Llama, typed
from proxy.llama.gguf_header import model_number, sliding_window
from proxy.llama.replies import Props
from proxy.llama.server_command import ServerCommand

SMALLEST = Size(64, 16, 4)
_MIN_CONTEXT_TOKENS = 1024
_SPARE_TOKENS = 512  # of the context, for the probe and for the passage that is copied
_LONGEST_SHORT_TOKENS = 256  # about a usual tool result
_LONGEST_REPLY_TOKENS = 400
_LONG_SHARE, _REPLY_SHARE = 0.4, 0.15  # of a trial's time
_PATIENCE, _GRACE_S = 3, 5  # a setup may take so many times the expected time, and so much more


def now() -> float:
    return asyncio.get_running_loop().time()


class Lab:
    def __init__(self, launcher: Launcher, options: Options, answers: Answers, work: Work, sample: Work) -> None:
        self._launcher, self.options, self._answers, self.work, self._sample = launcher, options, answers, work, sample
        self.start_s = 0.0  # how long the last server took to start
        self.trials: list[Trial] = []
        self.seconds: dict[Trial, float] = {}  # how long each trial took, with its start
        self.dropped: dict[Setup, str] = {}
        self._costs: Costs | None = None
        self.on_drop: Callable[[Setup, str], None] = lambda *_: None

    @classmethod
    async def open(cls, launcher: Launcher, command: ServerCommand, machine: Machine, folder: Path) -> Self:
        """Starts the user's own server command once, and returns the object that times other flags against it.

        This first run learns the context size, the next-token probabilities and the speed, and gathers the requests to
        judge by. Raises Dropped if the command fails.
        """
        began = now()
        async with launcher(command) as llama:
            start_s, props = now() - began, typed(await llama.get("/props"), Props)
            model = _model(props, command)
            work, sample = await own_work.gather(llama, props, model.context_tokens, folder)
            answers = await Answers.record(llama, Prompts(sample).take(PROBE_TOKENS))
            lab = cls(launcher, Options(command, machine, model), answers, work, sample)
            lab.start_s, began = start_s, now()
            lab._keep(await run_trial(llama, lab.options.original, SMALLEST, answers.probe, Prompts(sample)), began)
        return lab

    @property
    def costs(self) -> Costs:
        """The model that estimates prefill and generation times, fitted to all timed runs so far."""
        self._costs = self._costs or self.costs_of(self.trials)
        return self._costs

    def costs_of(self, trials: Sequence[Trial]) -> Costs:
        others = [each for each in self.trials if each not in trials]
        return Costs(trials, others, has_gpu=self.options.machine.has_gpu)

    def latest(self, setup: Setup) -> Trial:
        """Returns the latest timed run of a set of server flags, or of the most similar set if this one has none."""
        return min(reversed(self.trials), key=lambda trial: len(trial.setup.timed_as.changes_from(setup.timed_as)))

    def size_for(self, setup: Setup, seconds: float) -> Size:
        """Returns the largest prefill and reply lengths, in tokens, with which a timed run takes about `seconds`.

        The estimate needs an earlier run of the server flags `setup`.
        """
        trial, costs, room = self.latest(setup), self.costs, (self.options.model.context_tokens - _SPARE_TOKENS) // 2
        # A trial that is short beside its start and its checks would save little time, and would miss large batches.
        seconds = max(seconds - self.start_s, 2 * (self.start_s + 3 * costs.prefill_seconds(trial, PROBE_TOKENS)))
        sizes = (base << shift for shift in range(12) for base in (SMALLEST.long, SMALLEST.long * 3 // 2))
        fitting = (
            size for size in sizes if size <= room and costs.prefill_seconds(trial, size) <= _LONG_SHARE * seconds
        )
        long = max(fitting, default=SMALLEST.long)
        reply = min(
            int(_REPLY_SHARE * seconds / costs.token_seconds(trial, long / 2)), _LONGEST_REPLY_TOKENS, room // 4
        )
        return Size(long, min(long // 4, _LONGEST_SHORT_TOKENS), max(reply, SMALLEST.reply))

    def planned_seconds(self, setup: Setup, size: Size) -> float:
        """Estimates the seconds of a timed run with these prefill and reply lengths, including the server's start.

        The estimate needs an earlier run of the server flags `setup`.
        """
        trial, costs = self.latest(setup), self.costs
        prefills = (PROBE_TOKENS, size.short, size.long, size.short, size.short)
        prefill_s = sum(costs.prefill_seconds(trial, tokens) for tokens in prefills)
        return self.start_s + prefill_s + 2 * size.reply * costs.token_seconds(trial, size.long)

    def fill_seconds(self, trial: Trial) -> float:
        return self.start_s + self.costs.prefill_seconds(trial, self.options.model.context_tokens)

    async def time(self, setup: Setup, size: Size, prompts: Prompts, expected_s: float) -> Trial | None:
        """Starts a fresh server with the flags `setup`, times a few prefills and replies, and returns the timings.

        They are stored too. Returns None, and rules those flags out, if the server fails, takes too long or changes the
        answers.
        """
        began = now()
        async with self._trying(setup, expected_s):
            async with self._launcher(self.options.command_for(setup)) as llama:
                self.start_s = now() - began
                await self._check(llama)
                trial = await run_trial(llama, setup, size, self._answers.probe, prompts)
            return self._keep(trial, began)
        return None

    async def holds_context(self, setup: Setup, expected_s: float) -> bool:
        async with self._trying(setup, expected_s, "at the full context, "):
            async with self._launcher(self.options.command_for(setup)) as llama:
                await fill_context(llama, self.options.model.context_tokens, Prompts(self._sample))
            return True
        return False

    async def _check(self, llama: Llama) -> None:
        model, found = self.options.model, _model(typed(await llama.get("/props"), Props), self.options.command)
        if (found.slots, found.context_tokens) != (model.slots, model.context_tokens):
            raise Dropped(f"a conversation gets {found.context_tokens:,} tokens, and not {model.context_tokens:,}")
        await self._answers.check(llama)

    def _keep(self, trial: Trial, began: float) -> Trial:
        self.trials.append(trial)
        self._costs = None
        self.seconds[trial] = now() - began
        return trial

    @contextlib.asynccontextmanager
    async def _trying(self, setup: Setup, expected_s: float, when: str = "") -> AsyncIterator[None]:
        """Wraps a test of a set of server flags, and rules those flags out if the test fails or takes too long.

        The error is then swallowed. The user's own flags have no time limit, and their failure is raised, which ends
        the tuning.
        """
        is_original, limit_s = setup == self.options.original, _PATIENCE * expected_s + _GRACE_S
        try:
            async with asyncio.timeout(None if is_original else limit_s):
                yield
        except (Dropped, TimeoutError) as error:
            if is_original:
                raise
            why = str(error) or f"it hangs or is far slower: it was not done after {limit_s:.0f} s"
            self.dropped[setup.timed_as] = when + why
            self.on_drop(setup, when + why)


def _model(props: Props, command: ServerCommand) -> Model:
    if props.role == "router":
        raise Dropped(
            "it starts a router. Tune the command of one model, with -m or -hf, and put its flags in a preset"
        )
    context_tokens = props.default_generation_settings.n_ctx if props.default_generation_settings else 0
    if context_tokens < _MIN_CONTEXT_TOKENS:
        raise Dropped(f"a conversation gets {context_tokens:,} tokens, and a trial needs {_MIN_CONTEXT_TOKENS:,}")
    file = command.folder / (props.model_path or "")
    has_mtp, has_window = bool(model_number(file, "nextn_predict_layers")), sliding_window(file) != 0
    return Model(props.total_slots or 1, context_tokens, model_number(file, "block_count"), has_mtp, has_window)
