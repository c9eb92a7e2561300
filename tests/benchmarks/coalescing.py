"""`python -m tests.benchmarks.coalescing`"""

from dataclasses import replace
from pathlib import Path

import click

from proxy.commands.bench.arms import FreshServer
from proxy.commands.bench.compare import Trial, compare, orderly_exit
from proxy.commands.bench.report import raise_on_failures
from proxy.commands.bench.workloads import long_history
from tests.benchmarks.output import json_option, print_comparison, repeats_option, save_json
from tests.benchmarks.servers import server_command, threads_option

BUILDS = ("b9864", "b11434")  # the first ends a batch at every user message
FLAGS = ("-c", "8192", "-b", "2048", "-ub", "2048")
HISTORIES = {"hybrid": long_history(), "smol": long_history(message_tokens=4)}


@click.command()
@click.option("--model", "models", type=click.Choice(list(HISTORIES)), multiple=True, default=list(HISTORIES))
@threads_option
@repeats_option
@json_option("coalescing")
def main(models: tuple[str, ...], threads: int, repeats: int, json_path: Path) -> None:
    """A cold history of 140 short pairs, directly and through usher."""
    with orderly_exit():
        trials = []
        for model in models:
            for build in BUILDS:
                arms = FreshServer(server_command(build, model, threads, *FLAGS))
                workload = replace(HISTORIES[model], name=f"{model} on {build}")
                trials += [Trial(workload, "direct", arms.direct), Trial(workload, "usher", arms.proxied)]
        rows = compare(trials * repeats)
        print_comparison(rows)
        save_json(json_path, {"flags": FLAGS, "threads": threads}, rows)
        raise_on_failures(rows)


if __name__ == "__main__":
    main()
