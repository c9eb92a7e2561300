"""`python -m tests.benchmarks.peers`"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import click

from proxy.commands.bench.arms import Arm, FreshServer, Stage, running, scratch_folder, server_service
from proxy.commands.bench.compare import Trial, compare, orderly_exit
from proxy.commands.bench.plot import write_plot
from proxy.commands.bench.report import raise_on_failures
from proxy.commands.bench.workloads import NAMES, standard
from tests.benchmarks import fronts
from tests.benchmarks.output import json_option, print_comparison, repeats_option, save_json
from tests.benchmarks.servers import server_command, threads_option
from tests.rig.builds import BUILDS

MODEL = "hybrid"
SLOTS = 4  # what llama-server has with no flags
PLOTTED = ("swarm", "beside", "restart")
README_PLOT = Path(__file__).parents[2] / "docs" / "benchmark.png"


@contextmanager
def behind(front: fronts.Front, command: Sequence[str]) -> Iterator[Stage]:
    with scratch_folder() as folder:
        flags = ["-np", "1", "--slot-save-path", str(folder)] if front is fronts.hearth else []
        server = server_service([*command, *flags], folder)
        peer = front(server.url, folder)
        with running(server, peer):
            yield Stage(peer.url, server.url)


@click.command()
@click.option("--build", type=click.Choice(BUILDS), default=BUILDS[-1], show_default=True)
@click.option("--workload", "names", type=click.Choice(NAMES[1:]), multiple=True, default=PLOTTED)
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), default=README_PLOT)
@threads_option
@repeats_option
@json_option("peers")
def main(build: str, names: tuple[str, ...], plot: Path, threads: int, repeats: int, json_path: Path) -> None:
    """Workloads directly and through usher, and the swarm through other proxies too."""
    with orderly_exit():
        for name in ("nginx", *fronts.REQUIREMENTS):
            fronts.program(name)
        command = server_command(build, MODEL, threads)
        arms: dict[str, Arm] = {
            "direct": FreshServer(command).direct,
            "direct, --cache-ram 0": FreshServer([*command, "--cache-ram", "0"]).direct,
            "nginx": partial(behind, fronts.nginx, command),
            "vllm-router": partial(behind, fronts.vllm_router, command),
            "hearth-llm (one slot)": partial(behind, fronts.hearth, command),
            "usher": FreshServer(command).proxied,
        }
        trials = [
            Trial(workload, name, arm)
            for workload in standard(names, SLOTS)
            for name, arm in arms.items()
            if workload.name == "swarm" or name in ("direct", "usher")
        ]
        # Whole rounds are repeated, so that a slow spell of the machine does not fall on one arm.
        rows = compare(trials * repeats)
        print_comparison(rows)
        peers = list(fronts.REQUIREMENTS.values())
        save_json(json_path, {"build": build, "model": MODEL, "threads": threads, "peers": peers}, rows)
        if names == PLOTTED:
            title = f"llama-server {build} on a CPU, a small random-weight model of Qwen3.5's architecture."
            write_plot(plot, rows, title)
        raise_on_failures(rows)


if __name__ == "__main__":
    main()
