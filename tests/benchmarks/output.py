"""Markdown tables, and the options that every benchmark has."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from proxy.commands.bench.compare import Row
from proxy.commands.bench.report import by_workload, format_seconds, write_json
from proxy.folders import cache_dir

Command = TypeVar("Command", bound=Callable[..., Any])

repeats_option = click.option(
    "--repeats", type=click.IntRange(min=1), default=1, show_default=True, help="Runs of each row; medians are given."
)


def json_option(benchmark: str) -> Callable[[Command], Command]:
    default = cache_dir() / "benchmarks" / f"{benchmark}.json"
    return click.option("--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), default=default)


def save_json(path: Path, setup: dict[str, Any], results: Sequence[object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, setup, results)
    click.echo(f"Wrote {path}", err=True)


def print_markdown(headings: Sequence[str], lines: Iterable[Sequence[object]]) -> None:
    for cells in (headings, ["---"] * len(headings), *lines):
        click.echo(f"| {' | '.join(map(str, cells))} |")
    click.echo()


def print_comparison(rows: Sequence[Row]) -> None:
    """Each time is also given as a share of the first arm's, which carries over to other machines."""
    times = {"p95 first token": "ttft_p95_seconds", "Worst gap": "worst_gap_seconds", "Total": "total_seconds"}

    def time(row: Row, first: Row, field: str) -> str:
        seconds, reference = getattr(row, field), getattr(first, field)
        return f"{format_seconds(seconds)} ({seconds / reference:.0%})" if reference else format_seconds(seconds)

    print_markdown(
        ["Workload", "Arm", "Prefilled", "Waited for / floor", "Decode calls", *times, "Failed"],
        (
            [
                *(row.workload, row.arm, f"{row.prefilled:,}", f"{row.over_floor:.2f}", row.decode_calls),
                *(time(row, group[0], field) for field in times.values()),
                len(row.failures),
            ]
            for group in by_workload(rows).values()
            for row in group
        ),
    )
