"""The `usher demo` command: a real server, a small real model, and the same agents with and without the proxy."""

import importlib.util
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import click
from rich import box
from rich.console import Console
from rich.table import Column, Table

from proxy.commands.bench.arms import FreshServer
from proxy.commands.bench.compare import Row, Trial, compare, compare_in_turns, orderly_exit
from proxy.commands.bench.report import by_workload, format_seconds, raise_on_failures
from proxy.commands.bench.workloads import swarm, tasks
from proxy.commands.local.downloads import conda_server

_EXTRA_MODULES = ("gguf", "huggingface_hub", "numpy", "rattler", "safetensors")
_READING_S = 10
_PLAN = f"""Each of two workloads runs on the server alone, and through usher. That takes about three minutes.
  A person gives an agent four tasks, and reads for {_READING_S} s after each. Thoughts are dropped, as with Qwen.
  A main agent gets a title and runs three sub-agents, which share a system prompt."""
# Each workload's heading, and the figures that are shown for it.
_ROWS = {
    "tasks": (
        "A person",
        {
            "First token after a message, median": "user_ttft_p50_seconds",
            "Tokens waited for": "waited",
            "Whole wait": "total_seconds",
        },
    ),
    "swarm": (
        "Sub-agents",
        {"First token, mean": "ttft_mean_seconds", "Tokens waited for": "waited", "Whole wait": "total_seconds"},
    ),
}
_NEXT_STEPS = """
To use it with your own model and agent:

  usher run llama-server -m model.gguf

Clients keep the address that they have. `usher launch opencode` starts an agent on it.
To measure your own hardware: usher bench -- llama-server -m model.gguf"""


@click.command()
def demo() -> None:
    """Compare a small agent workload with and without the proxy.

    Uses the llama-server on PATH, or else installs conda-forge's (1 GB on disk). Downloads SmolLM2-135M (270 MB).
    """
    if missing := [name for name in _EXTRA_MODULES if not importlib.util.find_spec(name)]:
        raise click.ClickException(f"the demo needs {', '.join(missing)}: install llama-usher with its `demo` extra")
    from proxy.commands.local.smol import smol_model

    with orderly_exit():
        if (server := shutil.which("llama-server")) is None:
            server = _fetch("llama-server from conda-forge", conda_server)
        model = _fetch("SmolLM2-135M", smol_model)
        click.echo(f"Server: {server}\nModel:  {model}\n")
        click.echo(_PLAN)
        # They are small, because two cores prefill only about 200 tokens a second.
        agents = swarm(users=1, waves=1, turns=2, main_tokens=300, shared_tokens=1500, turn_tokens=120, tools=False)
        server_arms = FreshServer([server, "-m", model, "--jinja", "-c", "8192"])
        arms = {"server alone": server_arms.direct, "through usher": server_arms.proxied}
        rows = compare_in_turns(tasks(), arms, _READING_S)
        rows += compare([Trial(agents, name, arm) for name, arm in arms.items()])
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
    columns = (Column(name, justify="right") for name in ("server alone", "through usher", "share"))
    table = Table("", *columns, box=box.SIMPLE_HEAD)
    for workload, (direct, proxied) in by_workload(rows).items():
        heading, figures = _ROWS[workload]
        table.add_row(heading, style="bold")
        for name, field in figures.items():
            before, after = getattr(direct, field), getattr(proxied, field)
            shown = (format_seconds(each) if field.endswith("seconds") else f"{each:,}" for each in (before, after))
            table.add_row(f"  {name}", *shown, f"{after / before:.0%}" if before else "-")
    Console().print(table)
