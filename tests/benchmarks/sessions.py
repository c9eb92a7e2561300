"""`python -m tests.benchmarks.sessions TRACES`"""

import itertools
import statistics
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import click

from tests.benchmarks.output import json_option, print_markdown, save_json
from tests.sim import arms, traces
from tests.sim.chat import TEMPLATES
from tests.sim.setups import MACHINES, Setup

CONTEXT = 262_144  # for each person
KINDS = ("first turn", "user message", "tool result", "changed history", "sub-agent")


@dataclass
class Result:
    machine: str
    slots: int
    template: str
    people: int
    arm: str
    first_token_s: dict = field(default_factory=lambda: defaultdict(list))
    waited_tokens: int = 0
    new_tokens: int = 0
    final_bytes: int = 0
    bytes_written: int = 0
    worst_pause_s: float = 0.0
    failed: int = 0
    session_seconds: list = field(default_factory=list)  # for each group of people: the time that they waited
    tallies: dict = field(default_factory=lambda: defaultdict(float))


def replay(sessions, case):
    """Each group of people has a fresh server."""
    result = Result(*case)
    setup = Setup(MACHINES[result.machine], slots=1 if result.slots == 1 else None, context=CONTEXT)
    if result.slots > 1:
        setup = Setup(setup.machine, context=CONTEXT * result.people)
    for start in range(0, len(sessions), result.people):
        front = getattr(arms, result.arm)(setup)
        group = sessions[start : start + result.people]
        front.clock.finish(*(traces.session(front, trace, TEMPLATES[result.template]) for trace in group))
        front.clock.run(at_most_s=arms.SETTLE_S)
        _add(result, front, setup)
    return result


def _add(result, front, setup):
    final = {}
    for ask in front.asks:
        result.failed += ask.error is not None
        if ask.error is None:
            assert not ask.task.is_wrong
            result.first_token_s[ask.kind].append(ask.first_token_s)
            result.waited_tokens += ask.waited_tokens
            result.new_tokens += ask.new_tokens
            result.worst_pause_s = max(result.worst_pause_s, ask.task.worst_gap_s)
            final[ask.hints.conversation] = max(len(ask.chat.tokens), final.get(ask.hints.conversation, 0))
    result.final_bytes += sum(size * setup.machine.token_bytes + setup.machine.fixed_bytes for size in final.values())
    result.bytes_written += front.count("bytes written")
    result.session_seconds.append(arms.waited_s(front))
    for name, amount in getattr(front, "tallies", {}).items():
        result.tallies[name] += amount


def _quantiles(seconds):
    if not seconds:
        return "-"
    high = statistics.quantiles(seconds * 2 if len(seconds) == 1 else seconds, n=10, method="inclusive")[-1]
    return f"{statistics.median(seconds):.2f} / {high:.1f}"


def _ahead(tallies):
    prefilled, used, wasted = (tallies[f"ahead_tokens {result}"] for result in ("prefilled", "used", "wasted"))
    return f"{wasted / prefilled:.1%}, {(prefilled - used - wasted) / prefilled:.1%}" if prefilled else "-"


def _row(result, direct):
    ratios = [ours / theirs for ours, theirs in zip(result.session_seconds, direct.session_seconds, strict=True)]
    return [
        *(result.machine, result.slots, result.template, result.people, result.arm),
        *(_quantiles(result.first_token_s[kind]) for kind in KINDS),
        f"{result.waited_tokens / result.new_tokens:.2f}",
        f"{sum(result.session_seconds) / 3600:.1f} h ({sum(result.session_seconds) / sum(direct.session_seconds):.1%})",
        f"{max(ratios):.1%}",
        f"{sum(ratio > 1.02 for ratio in ratios)} of {len(ratios)}",
        f"{result.worst_pause_s:.1f} s",
        f"{result.bytes_written / 1e9:.0f} GB ({result.bytes_written / result.final_bytes:.1f})",
        _ahead(result.tallies),
        result.failed,
    ]


@click.command()
@click.argument("path", metavar="TRACES", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--machine", "machines", type=click.Choice(list(MACHINES)), multiple=True, default=list(MACHINES))
@click.option("--slots", type=click.Choice([1, 4]), multiple=True, default=[1, 4])
@click.option("--template", "templates", type=click.Choice(["rewriting", "keeping"]), multiple=True)
@click.option("--people", type=click.IntRange(min=1), multiple=True, default=[1, 4])
@click.option("--sessions", "count", type=click.IntRange(min=1), help="Only the first so many.")
@json_option("sessions")
def main(path, machines, slots, templates, people, count, json_path):
    """Replays recorded sessions in the simulator, directly and through the engine. TRACES has one session a line."""
    try:
        sessions = traces.read(path)[:count]
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="TRACES") from None
    cases = itertools.product(machines, slots, templates or ("rewriting", "keeping"), people, ("direct", "usher"))
    with ProcessPoolExecutor() as pool:
        results = list(pool.map(partial(replay, sessions), cases))
    if not all(result.new_tokens for result in results):
        raise click.ClickException(f"no request of these sessions fits a context of {CONTEXT:,} tokens")
    click.echo(f"Simulated, over {len(sessions)} sessions. First tokens are in seconds: median / 90th percentile.\n")
    print_markdown(
        [
            *("Machine", "Slots", "Template", "People", "Arm", *(kind.capitalize() for kind in KINDS)),
            *("Waited for / new", "Total", "Worst session", "Over 102%", "Worst pause", "Written (/ final size)"),
            *("Ahead: missed, never asked for", "Failed"),
        ],
        (_row(result, results[index - index % 2]) for index, result in enumerate(results)),
    )
    save_json(json_path, {"simulated": True, "traces": path.name, "sessions": len(sessions)}, results)


if __name__ == "__main__":
    main()
