"""The `usher bench` command."""

import importlib.util
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import click

from proxy.commands.bench import report
from proxy.commands.bench.arms import FreshServer, ProxyOptions, RunningServer
from proxy.commands.bench.compare import Trial, compare, orderly_exit
from proxy.commands.bench.meter import BenchError
from proxy.commands.bench.script import Workload
from proxy.commands.bench.survey import Survey, survey
from proxy.commands.bench.workloads import NAMES, fresh_salt, standard
from proxy.commands.options import KEY, URL, Folder

_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


@click.command(options_metavar="[OPTIONS] [--")
@click.option("--upstream", type=URL, help="A running llama-server with --metrics. Its slots are overwritten.")
@click.option("--upstream-api-key", envvar="USHER_UPSTREAM_API_KEY", type=KEY, help="The server's API key.")
@click.option(
    "--slot-dir",
    envvar="USHER_SLOT_DIR",
    type=Folder(exists=True, file_okay=False, writable=True, path_type=Path),
    help="With --upstream, the server's --slot-save-path. With a command, where to keep temporary snapshots.",
)
@click.option("--ubatch", type=click.IntRange(min=1), metavar="N", help="The ubatch size of the --upstream server.")
@click.option("--workload", "chosen", type=click.Choice(NAMES), multiple=True, help="Run only this one. Repeatable.")
@click.option("--seed", default=0, help="Chooses the words of the prompts.")
@click.option("--json", "json_path", type=_OUTPUT, help="Write the results as JSON.")
@click.option("--plot", "plot_path", type=_OUTPUT, help="Draw the results in a .png, .svg or .pdf file.")
@click.argument("command", nargs=-1, metavar="llama-server ARGS...]")
def bench(
    upstream: str | None,
    upstream_api_key: str | None,
    slot_dir: Path | None,
    ubatch: int | None,
    chosen: tuple[str, ...],
    seed: int,
    json_path: Path | None,
    plot_path: Path | None,
    command: tuple[str, ...],
) -> None:
    """Measure agent workloads directly and through the proxy.

    Given a command, each measurement gets a fresh server: with your flags for the direct arm, and with the
    recommended flags added for the proxy's. Given --upstream, both arms use that server as it is.

    \b
    workday  one person, with tool calls, thoughts, echoed replies and pauses
    swarm    two users, each with a main agent, a title request and six sub-agents
    crowd    twice as many agents as slots
    history  one request with 140 short pairs of messages
    beside   a 6,000-token prompt arrives while another client is streaming
    restart  the next turn of a 3,000-token conversation after a restart
    """
    target = _target(upstream, command, ProxyOptions(upstream_api_key, slot_dir, ubatch))
    _check_outputs(json_path, plot_path)
    with orderly_exit():
        with target.direct() as stage:
            server = survey(stage, chosen or NAMES, seed)
        names = _runnable(server, chosen)
        if upstream:
            click.echo("This overwrites the server's slots. Other clients' work would be counted too.", err=True)
        trials = [
            # A running server keeps what it has cached, so there each arm's prompts open with words of their own.
            Trial(_workload(name, server, seed, fresh_salt() if upstream else ""), arm_name, arm)
            for name in names
            for arm_name, arm in (("direct", target.direct), ("usher", target.proxied))
        ]
        rows = compare(trials)
        report.print_table(rows)
        if json_path:
            setup = {name: value for name, value in asdict(server).items() if name != "voice"}
            report.write_json(json_path, setup | {"seed": seed, "fresh_servers": not upstream}, rows)
        if plot_path:
            from proxy.commands.bench.plot import write_plot

            write_plot(plot_path, rows, f"{server.model}, {server.slots} slots.")
        report.raise_on_failures(rows)


def _workload(name: str, server: Survey, seed: int, salt: str) -> Workload:
    return replace(standard([name], server.slots, seed, salt)[0], voice=server.voice)


def _target(upstream: str | None, command: tuple[str, ...], options: ProxyOptions) -> RunningServer | FreshServer:
    if bool(upstream) == bool(command):
        raise click.UsageError("give either --upstream URL or a command, such as: -- llama-server -m model.gguf")
    if upstream:
        return RunningServer(upstream, options)
    if not shutil.which(command[0]):
        raise click.UsageError(f"{command[0]!r} is not a program on PATH, nor the path of one")
    return FreshServer(command, options)


def _check_outputs(json_path: Path | None, plot_path: Path | None) -> None:
    """Raises a command-line error if the JSON or plot file that was asked for could not be written.

    So the benchmark fails at once, and not after minutes of measuring.
    """
    for option, path in (("--json", json_path), ("--plot", plot_path)):
        if path and not path.parent.is_dir():
            raise click.BadParameter(f"the folder {path.parent} does not exist", param_hint=option)
    if plot_path and plot_path.suffix.lower() not in _PLOT_SUFFIXES:
        raise click.BadParameter(f"the name must end in one of {', '.join(_PLOT_SUFFIXES)}", param_hint="--plot")
    if plot_path and not importlib.util.find_spec("matplotlib"):
        raise click.ClickException("--plot needs matplotlib: install llama-usher with its `bench` extra")


def _runnable(server: Survey, chosen: tuple[str, ...]) -> list[str]:
    """Returns the names of the workloads to run.

    A workload that cannot run is skipped. That is an error if it was asked for by name, or if no other is left.
    """
    names = [name for name in dict.fromkeys(chosen or NAMES) if name not in server.obstacles]
    reasons = [f"{name}: {reason}" for name, reason in server.obstacles.items()]
    if reasons and (chosen or not names):
        raise BenchError("\n".join(f"cannot run {reason}" for reason in reasons))
    for reason in reasons:
        click.echo(f"Skipping {reason}.", err=True)
    return names
