"""`python -m tests.benchmarks.workday`"""

from dataclasses import replace

import click

from proxy.commands.bench.arms import FreshServer
from proxy.commands.bench.compare import Trial, compare, orderly_exit
from proxy.commands.bench.report import format_seconds, raise_on_failures
from proxy.commands.bench.survey import survey
from proxy.commands.bench.workloads import workday
from tests.benchmarks.output import json_option, print_markdown, save_json
from tests.benchmarks.servers import server_command, threads_option
from tests.rig.templates import template_flags

TEMPLATES = {
    "Qwen3.5": template_flags("Qwen3.5-4B"),
    "GLM-4.7, --reasoning-preserve": (*template_flags("GLM-4.7-Flash"), "--reasoning-preserve"),
}


@click.command()
@threads_option
@json_option("workday")
def main(threads, json_path):
    """One person at one slot, under a template that drops earlier thoughts and under one that keeps them."""
    with orderly_exit():
        trials = []
        for name, flags in TEMPLATES.items():
            arms = FreshServer(server_command("b11434", "hybrid-tags", threads, "-np", "1", *map(str, flags)))
            with arms.direct() as stage:
                day = replace(workday(), name=name, voice=survey(stage, ["workday"], 0).voice)
            trials += [Trial(day, "direct", arms.direct), Trial(day, "usher", arms.proxied)]
        rows = compare(trials)
        print_markdown(
            [
                "Template",
                "Arm",
                "Waited for / new",
                "The same, user messages",
                "Prefilled",
                "First token",
                "p95",
                "Total",
            ],
            (
                [
                    *(row.workload, row.arm, f"{row.waited_over_new:.2f}", f"{row.user_waited_over_new:.2f}"),
                    f"{row.prefilled:,}",
                    *map(format_seconds, (row.ttft_p50_seconds, row.ttft_p95_seconds, row.total_seconds)),
                ]
                for row in rows
            ),
        )
        save_json(json_path, {"threads": threads}, rows)
        raise_on_failures(rows)


if __name__ == "__main__":
    main()
