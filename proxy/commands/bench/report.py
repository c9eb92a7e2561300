"""Results for people and for programs."""

import math
import os
import platform
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import orjson
from rich import box
from rich.console import Console
from rich.table import Table

from proxy.commands.bench.compare import Row
from proxy.commands.bench.meter import BenchError
from proxy.llama.client import Json

_FIGURES = (
    "Tokens\nwaited for",
    "Over\nfloor",
    "All\nprefill",
    "Decode\ncalls",
    "p95 first\ntoken",
    "Worst\ngap",
    "Total",
)
FLOOR_NOTE = "The floor is the fewest tokens that any cache would wait for. `All prefill` includes the work in pauses."


def by_workload(rows: Sequence[Row]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.workload, []).append(row)
    return groups


def format_seconds(seconds: float) -> str:
    """Formats a time in seconds, or returns a dash for 0 or NaN, where there was nothing to time."""
    return "-" if math.isnan(seconds) or not seconds else f"{seconds:.{2 if seconds < 10 else 1}f} s"


def print_table(rows: Sequence[Row]) -> None:
    table = Table("Workload", "Arm", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in _FIGURES:
        table.add_column(heading, justify="right")
    for group in by_workload(rows).values():
        for row in group:
            times = map(format_seconds, (row.ttft_p95_seconds, row.worst_gap_seconds, row.total_seconds))
            counts = f"{row.waited:,}", f"{row.over_floor:.2f}", f"{row.prefilled:,}", str(row.decode_calls)
            table.add_row(row.workload if row is group[0] else "", row.arm, *counts, *times)
        table.add_section()
    Console().print(table, FLOOR_NOTE)
    for row in (row for row in rows if not math.isnan(row.waited_over_new)):
        Console().print(
            f"{row.workload}, {row.arm}: waited for {row.waited_over_new:.2f} times the new tokens, "
            f"and after a user message for {row.user_waited_over_new:.2f} times.",
            highlight=False,
        )


def raise_on_failures(rows: Sequence[Row]) -> None:
    lines = [
        f"  {row.workload}, {row.arm}: {len(row.failures)} of {row.requests}, the first with: {row.failures[0]}"
        for row in rows
        if row.failures
    ]
    if lines:
        raise BenchError("\n".join(["requests failed, so the figures of these rows are not comparable:", *lines]))


def write_json(path: Path, setup: Json, results: Sequence[object]) -> None:
    machine = {"system": platform.system(), "architecture": platform.machine(), "cpus": os.cpu_count()}
    report = {"usher": version("llama-usher"), "machine": machine, "setup": setup, "results": list(results)}
    path.write_bytes(orjson.dumps(report, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
