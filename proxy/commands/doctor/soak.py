"""Repeats the cases that break flaky back ends, and compares each answer with a cold run's."""

import asyncio
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from rich.progress import Progress

from proxy.commands.doctor.answers import Answer
from proxy.commands.doctor.checks.snapshots import saving_obstacle
from proxy.commands.doctor.checkup import STEP_TIMEOUT_S
from proxy.commands.doctor.report import DoctorError, Inconclusive
from proxy.commands.doctor.server import ExaminedServer
from proxy.llama.client import Refused, ServerError, Unreachable

_PREFIX_TOKENS, _TAIL_TOKENS = 80, 12  # older builds make no checkpoint below 64 tokens
_SPLITS = (1, 3, 10, 43, 81)
_PARALLEL_SLOTS = 4
_COLD_ATTEMPTS = 12


@dataclass(frozen=True)
class Failure:
    run: int
    case: str
    kind: str  # non-finite, mismatch, error or crash
    detail: str


@dataclass
class Tally:
    runs: int = 0
    cases: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)
    largest_accepted_difference: float = 0.0

    @property
    def failed_runs(self) -> list[int]:
        return sorted({failure.run for failure in self.failures})


class _Cases:
    """The soak's cases. Each computes the first of `prompts`, or several, in a fragile way, and returns the answers.

    The answers are in the order of `prompts`.
    """

    def __init__(self, server: ExaminedServer) -> None:
        self.server = server
        self.slots = server.slots[:_PARALLEL_SLOTS]
        # The same prompts every time, so that soaks can be compared. Every case starts cold, so no cache interferes.
        rng = random.Random(0)
        self.prefix = rng.choices(server.words, k=_PREFIX_TOKENS)
        self.prompts = [self.prefix + rng.choices(server.words, k=_TAIL_TOKENS) for _ in self.slots]
        self.detour = self.prefix + [word for word in server.words if word != self.prompts[0][_PREFIX_TOKENS]][:3]

    async def rollback(self) -> list[Answer]:
        await self.server.ask(self.detour, self.slots[0], cold=True, generate=4)
        return [await self.server.ask(self.prompts[0], self.slots[0])]

    async def split_batches(self) -> list[Answer]:
        for end in _SPLITS:
            await self.server.prefill(self.prompts[0][:end], self.slots[0], cold=end == _SPLITS[0])
        return [await self.server.ask(self.prompts[0], self.slots[0])]

    async def parallel_slots(self) -> list[Answer]:
        asks = (self.server.ask(p, slot, cold=True) for p, slot in zip(self.prompts, self.slots, strict=True))
        answers = []
        # Every request must end before an error is raised, or the next case would pin a busy slot.
        for result in await asyncio.gather(*asks, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            answers.append(result)
        return answers

    async def save_restore(self) -> list[Answer]:
        await self.server.prefill(self.prefix, self.slots[0], cold=True)
        await self.server.save(self.slots[0])
        await self.server.restore(self.slots[-1])
        return [await self.server.ask(self.prompts[0], self.slots[-1])]


async def soak(server: ExaminedServer, runs: int, tolerance: float, progress: Progress, label: str) -> Tally:
    """Repeats the kinds of request that break flaky back ends `runs` times, and returns a tally of the failures.

    Each answer is compared with the answer to the same prompt computed without any cache. One run is every kind once,
    and a run fails if any kind does.
    """
    bar = progress.add_task(label, total=runs)
    tally, cases = Tally(), _Cases(server)
    routes: dict[str, Callable[[], Awaitable[list[Answer]]]] = {
        "rollback": cases.rollback,
        "split-batches": cases.split_batches,
        "parallel-slots": cases.parallel_slots,
        "save-restore": cases.save_restore,
    }
    try:
        async with asyncio.timeout(STEP_TIMEOUT_S):
            if len(cases.slots) < 2:
                tally.skipped["parallel-slots"] = "it needs two idle slots"
            if obstacle := await saving_obstacle(server):
                tally.skipped["save-restore"] = f"saving answered {obstacle}"
            cold = [await _cold_answer(server, prompt, tolerance) for prompt in cases.prompts]
    except (ServerError, Inconclusive, TimeoutError) as error:
        raise DoctorError(f"The cold run, which the soak compares with, failed: {str(error) or 'no answer'}") from None
    tally.cases = [name for name in routes if name not in tally.skipped]
    reused: Counter[str] = Counter()
    for tally.runs in range(1, runs + 1):
        for name in tally.cases:
            try:
                async with asyncio.timeout(STEP_TIMEOUT_S):
                    answers = await routes[name]()
            except (Refused, Inconclusive) as error:
                tally.failures.append(Failure(tally.runs, name, "error", str(error)))
            except (Unreachable, TimeoutError):
                tally.failures.append(Failure(tally.runs, name, "crash", "the server stopped answering"))
                return tally
            else:
                reused[name] += answers[0].reused_tokens
                _judge(tally, name, answers, cold, tolerance)
        progress.update(bar, advance=1, description=f"{label}: {len(tally.failed_runs)} failed")
    for name in ("rollback", "save-restore"):
        if name in reused and not reused[name]:
            tally.skipped[name] = "the server reused nothing, so this case only repeated a cold run"
    await server.discharge()
    return tally


async def _cold_answer(server: ExaminedServer, prompt: list[int], tolerance: float) -> Answer | None:
    """Computes a prompt without any cache until two answers agree, and returns that answer as a reference.

    Returns None if no two agree within a fixed number of tries. One answer alone could itself be flaky.
    """
    seen: list[Answer] = []
    for _ in range(_COLD_ATTEMPTS):
        try:
            answer = await server.ask(prompt, server.slots[0], cold=True)
        except Refused as refusal:
            if refusal.status < 500:
                raise
            continue
        if answer.is_finite:
            if any(answer.distance(earlier) <= tolerance / 4 for earlier in seen):
                return answer
            seen.append(answer)
    return None


def _judge(tally: Tally, case: str, answers: list[Answer], cold: list[Answer | None], tolerance: float) -> None:
    for answer, expected in zip(answers, cold, strict=False):
        if not answer.is_finite:
            kind, detail = "non-finite", "log-probabilities are not numbers"
        elif expected is None:
            kind, detail = "mismatch", f"no two of {_COLD_ATTEMPTS} cold runs agreed"
        elif (difference := answer.distance(expected)) > tolerance:
            kind, detail = "mismatch", f"log-probabilities differ from a cold run's by {difference:.2f}"
        else:
            tally.largest_accepted_difference = max(tally.largest_accepted_difference, difference)
            continue
        tally.failures.append(Failure(tally.runs, case, kind, detail))
        return
