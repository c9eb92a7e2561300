"""`python -m tests.benchmarks.floor`"""

from dataclasses import replace
from itertools import product
from pathlib import Path

import click

import tests.rig
from proxy.commands.bench.arms import FreshServer
from proxy.commands.bench.compare import Trial, compare, orderly_exit
from proxy.commands.bench.report import by_workload, raise_on_failures
from proxy.commands.bench.script import Workload
from proxy.commands.bench.workloads import swarm
from tests.benchmarks.output import json_option, print_markdown, repeats_option, save_json
from tests.benchmarks.servers import server_command, threads_option
from tests.rig.builds import BUILDS

MODELS = ("dense", "hybrid", "swa")
THINKING_TEMPLATE = Path(tests.rig.__file__).with_name("thinking.jinja")
# The workload and the server's flags, on top of the recommended ones.
CASES: dict[str, tuple[Workload, list[str]]] = {
    "shared-pool": (swarm(), []),
    "divided-pool": (swarm(), ["-np", "4"]),
    "user-turns": (swarm(tools=False), []),
    "no-headers": (swarm(headers=False), []),
    "small-pool": (swarm(), ["-c", "8192"]),  # a conversation takes 1,600 to 2,800 tokens
    "thinking-tags": (swarm(), ["--chat-template-file", str(THINKING_TEMPLATE)]),
}


@click.command()
@click.option("--build", "builds", type=click.Choice(BUILDS), multiple=True, default=BUILDS)
@click.option("--model", "models", type=click.Choice(MODELS), multiple=True, default=MODELS)
@click.option("--case", "cases", type=click.Choice(list(CASES)), multiple=True, default=list(CASES))
@threads_option
@repeats_option
@json_option("floor")
def main(
    builds: tuple[str, ...],
    models: tuple[str, ...],
    cases: tuple[str, ...],
    threads: int,
    repeats: int,
    json_path: Path,
) -> None:
    """Tokens prefilled over the floor, for the swarm through usher with the recommended flags."""
    with orderly_exit():
        trials = []
        for case, build, model in product(cases, builds, models):
            workload, flags = CASES[case]
            arm = FreshServer(server_command(build, model, threads, *flags)).proxied
            trials.append(Trial(replace(workload, name=case), f"{build} {model}", arm))
        rows = compare(trials * repeats)
        groups = by_workload(rows)
        print_markdown(
            ["Prefilled / floor", *(row.arm for row in groups[cases[0]])],
            (
                [case, *("failed" if row.failures else f"{row.over_floor:.3f}" for row in group)]
                for case, group in groups.items()
            ),
        )
        save_json(json_path, {"threads": threads}, rows)
        raise_on_failures(rows)


if __name__ == "__main__":
    main()
