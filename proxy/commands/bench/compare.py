"""Runs workloads on arms behind a progress bar, and reduces the results to rows."""

import math
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from statistics import fmean, median, median_low

import click
import psutil
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from proxy.commands.bench.arms import Arm
from proxy.commands.bench.measure import Result, percentile, run_workload
from proxy.commands.bench.meter import BenchError
from proxy.commands.bench.script import Workload
from proxy.commands.local.service import ServiceError
from proxy.llama.client import ServerError


@dataclass(frozen=True)
class Trial:
    workload: Workload
    arm_name: str
    arm: Arm


@dataclass(frozen=True)
class Row:
    """One workload on one arm. Figures are medians over the runs; `requests` and `failures` cover them all."""

    workload: str
    arm: str
    runs: int
    requests: int
    failures: list[str]
    prefilled: int
    waited: int
    floor: int
    over_floor: float
    decode_calls: int
    ttft_p50_seconds: float
    ttft_p95_seconds: float
    worst_gap_seconds: float
    total_seconds: float  # without pauses
    ttft_mean_seconds: float = math.nan
    user_ttft_p50_seconds: float = math.nan  # after user messages, without the first
    waited_over_new: float = math.nan  # tokens waited for per new token; only where replies are really generated
    user_waited_over_new: float = math.nan  # the same for user messages alone


def compare(trials: Sequence[Trial]) -> list[Row]:
    """Runs each benchmark workload in its setup, such as direct or through the proxy, and returns rows of results.

    Runs with the same workload name and the same setup name are repeats, and share one row.
    """
    results: dict[tuple[str, str], list[Result]] = {}
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, refresh_per_second=2) as progress:
        bar = progress.add_task("", total=sum(len(trial.workload.turns) for trial in trials))
        for number, trial in enumerate(trials, 1):
            description = f"{trial.workload.name}, {trial.arm_name}"
            progress.update(bar, description=description)
            if not console.is_terminal:
                console.print(f"{number}/{len(trials)} {description}")
            with trial.arm() as stage:
                result = run_workload(
                    trial.workload,
                    stage.url,
                    stage.server_url,
                    restart=stage.restart,
                    api_key=stage.api_key,
                    on_reply=lambda _: progress.advance(bar),
                )
            results.setdefault((trial.workload.name, trial.arm_name), []).append(result)
    return [summarize(workload, arm, runs) for (workload, arm), runs in results.items()]


def compare_in_turns(parts: Sequence[Workload], arms: Mapping[str, Arm], pause_s: float) -> list[Row]:
    """Plays each part of one conversation on every setup before the next part, and returns a row for each setup.

    A machine whose speed drifts, as a laptop's does when it gets hot, then slows all setups alike. The pause between
    two parts follows the last setup, so only that one should work in the background.
    """
    results: dict[str, list[Result]] = {name: [] for name in arms}
    with ExitStack() as running:
        stages = {name: running.enter_context(arm()) for name, arm in arms.items()}
        for number, part in enumerate(parts, 1):
            time.sleep(pause_s * (number > 1))
            click.echo(f"{number}/{len(parts)} {part.name}, {' and '.join(arms)}", err=True)
            for name, stage in stages.items():
                results[name].append(run_workload(part, stage.url, stage.server_url, api_key=stage.api_key))
    return [summarize(parts[0].name, name, [Result.joined(each)]) for name, each in results.items()]


def summarize(workload: str, arm: str, runs: Sequence[Result]) -> Row:
    def middle(figure: Callable[[Result], float]) -> float:
        return median(map(figure, runs))

    return Row(
        workload,
        arm,
        runs=len(runs),
        requests=sum(len(run.replies) for run in runs),
        failures=[failure for run in runs for failure in run.failures],
        prefilled=median_low(run.prefilled for run in runs),
        waited=median_low(run.waited for run in runs),
        floor=median_low(run.floor for run in runs),
        over_floor=median_low(run.over_floor for run in runs),
        decode_calls=median_low(run.decode_calls for run in runs),
        ttft_p50_seconds=middle(lambda run: percentile(run.ttfts, 50)),
        ttft_p95_seconds=middle(lambda run: percentile(run.ttfts, 95)),
        ttft_mean_seconds=middle(lambda run: fmean(run.ttfts or [math.nan])),
        user_ttft_p50_seconds=middle(lambda run: percentile(run.user_ttfts, 50)),
        worst_gap_seconds=middle(lambda run: run.worst_gap),
        total_seconds=middle(lambda run: run.seconds),
        waited_over_new=middle(lambda run: run.over_new()),
        user_waited_over_new=middle(lambda run: run.over_new("user")),
    )


@contextmanager
def orderly_exit() -> Iterator[None]:
    """Wraps a command so that failures end in a message and not a traceback, and SIGTERM stops its children too."""

    def terminate(number: int, _: object) -> None:
        signal.signal(number, lambda *_: None)  # a second one must not cut the clean-up short
        sys.exit(128 + number)

    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    except (BenchError, ServerError, ServiceError, OSError) as error:
        raise click.ClickException(str(error)) from None
    except (SystemExit, KeyboardInterrupt):
        for child in psutil.Process().children():  # a signal can come before a started process has been noted
            child.kill()
            child.wait()
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
