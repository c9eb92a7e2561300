"""The `usher demo` command: a real server, a small real model, and the same agents with and without the proxy."""

import importlib.util
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import click
from rich import box
from rich.console import Console
from rich.table import Table

from proxy.commands.bench.arms import FreshServer
from proxy.commands.bench.compare import Row, Trial, compare, orderly_exit
from proxy.commands.bench.report import FLOOR_NOTE, format_seconds, raise_on_failures
from proxy.commands.bench.workloads import swarm
from proxy.commands.local.downloads import conda_server

_EXTRA_MODULES = ("gguf", "huggingface_hub", "numpy", "rattler", "safetensors")
_SLOW_BUILD = """On x86 this build uses no AVX, and is so slow on short turns that the proxy can lose time.
Put your own llama-server on PATH to compare with that."""
_NEXT_STEPS = """
To use it with your own model and agent:

  usher run llama-server -m model.gguf

Clients keep the address that they have. `usher connect opencode` prints a configuration for a new one.
To measure your own hardware: usher bench -- llama-server -m model.gguf"""


@click.command()
def demo() -> None:
    """Compare a small agent workload with and without the proxy.

    Uses the llama-server on PATH, or else downloads conda-forge's, and downloads SmolLM2-135M (270 MB).
    """
    if missing := [name for name in _EXTRA_MODULES if not importlib.util.find_spec(name)]:
        raise click.ClickException(f"the demo needs {', '.join(missing)}: install llama-usher with its `demo` extra")
    from proxy.commands.local.smol import smol_model

    with orderly_exit():
        if (server := shutil.which("llama-server")) is None:
            server = _fetch("llama-server from conda-forge", conda_server)
            click.echo(_SLOW_BUILD)
        model = _fetch("SmolLM2-135M", smol_model)
        click.echo(f"Server: {server}\nModel:  {model}\n")
        click.echo("A main agent gets a title and runs three sub-agents: first directly, then through usher.")
        # Small, because two cores prefill only 80 to 200 tokens a second.
        workload = swarm(users=1, waves=1, turns=3, main_tokens=300, shared_tokens=1500, turn_tokens=30, tools=False)
        arms = FreshServer([server, "-m", model, "--jinja", "-c", "8192"])
        rows = compare([Trial(workload, "direct", arms.direct), Trial(workload, "usher", arms.proxied)])
        _print_side_by_side(rows)
        raise_on_failures(rows)
    click.echo(_NEXT_STEPS)


def _fetch(what: str, get: Callable[[], Path]) -> str:
    click.echo(f"Getting {what} (kept for next time)...", err=True)
    try:
        return str(get())
    except Exception as error:  # the two download libraries share no base class for their errors
        raise click.ClickException(f"could not get {what}: {error}") from None


def _print_side_by_side(rows: Sequence[Row]) -> None:
    table = Table("", box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_column(row.arm, justify="right")
    table.add_row("Tokens prefilled", *(f"{row.prefilled:,}" for row in rows))
    table.add_row(f"Times the floor of {rows[0].floor:,}", *(f"{row.over_floor:.2f}" for row in rows))
    table.add_row("Median time to first token", *(format_seconds(row.ttft_p50_seconds) for row in rows))
    table.add_row("p95 time to first token", *(format_seconds(row.ttft_p95_seconds) for row in rows))
    table.add_row("Whole workload", *(format_seconds(row.total_seconds) for row in rows))
    Console().print(table, FLOOR_NOTE)
