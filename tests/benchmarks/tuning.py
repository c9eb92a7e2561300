"""`python -m tests.benchmarks.tuning`: how good the commands are that `usher tune` prints.

On the real server, each command is judged by the time of a scripted session whose text the tuner has never seen.
"""

import itertools
import json
import random
import re
import statistics
import subprocess
import sysconfig
import tempfile
import time
from functools import cache
from pathlib import Path

import click

from proxy.addresses import free_port
from proxy.commands.local.downloads import conda_server
from tests.benchmarks.output import print_markdown
from tests.rig.builds import DEFAULT_BUILD, server_path
from tests.rig.models import model_path
from tests.rig.processes import READY, USHER, Proxy, Server
from tests.rig.talk import CHAT
from tests.tuning.stand_in import CONTEXT, HARDWARE, Run

NGRAMS = "--spec-type ngram-simple --spec-ngram-simple-size-n {} --spec-ngram-simple-size-m {}"
POOR = ("-t 1 -ub 16", "-t 4", "--spec-type draft-simple -md {model}")
# Beside the defaults, which are two threads, a ubatch of 512 and flash attention.
_VALUES = ("", "-ub 128"), ("", "-fa off"), ("", NGRAMS.format(8, 15))
GRID = [*(" ".join(flags).strip() for flags in itertools.product(*_VALUES) if any(flags)), NGRAMS.format(12, 48)]
# For each turn of a session: the lines of code that come in, and the reply's sentences, copied lines and new lines.
WORKLOADS = {"agent": (3, 60, 6, 12, 8), "copying": (10, 6, 0, 6, 0), "thinking": (10, 4, 3, 0, 0)}


def base_command(flags=""):
    model = str(model_path("smol-q8"))
    flags = f"-c 4096 -np 1 --chat-template chatml {flags.format(model=model)}"
    return [str(server_path(DEFAULT_BUILD)), "-m", model, *flags.split()]


@cache
def library():
    """Returns the lines of code and the sentences of some of Python's own modules."""
    names = ("argparse", "difflib", "statistics", "tarfile", "inspect", "doctest")
    text = "".join(Path(sysconfig.get_path("stdlib"), f"{name}.py").read_text() for name in names)
    sentences = re.findall(r"[A-Z][a-z ,]{60,110}\.", re.sub(r"\s+#?\s*", " ", text))
    return [line for line in text.splitlines() if line.strip() and "#" not in line], list(dict.fromkeys(sentences))


def play(endpoint, workload, seed):
    """Makes the model say each scripted reply, and returns the session's seconds."""
    turns, read, thought, copied, written = WORKLOADS[workload]
    (lines, sentences), rng, messages, began = library(), random.Random(seed), [], time.perf_counter()
    thoughts = iter(rng.sample(sentences, turns * thought))
    for _ in range(turns):
        result, new = (lines[(at := rng.randrange(len(lines) - count)) : at + count] for count in (read, written))
        reply = "\n".join([*itertools.islice(thoughts, thought), *result[:copied], *new]).strip()
        messages.append({"role": "user", "content": "\n".join(result)})
        # A reasoning budget of 0 forces the message. The thoughts are taken to open with the prompt's last token.
        forcing = {"reasoning_budget_message": reply, "reasoning_budget_start_tag": "\n", "reasoning_budget_tokens": 0}
        forcing |= {"reasoning_budget_end_tags": ["<|im_end|>"]}
        body = {"messages": messages, "max_tokens": 600} | forcing
        said = endpoint.post(CHAT, body, timeout=600).json()["choices"][0]["message"]
        assert said["content"].strip().endswith(reply[-30:]), said
        messages.append(said)
    return time.perf_counter() - began


def session_seconds(command, workload="agent", seed=1):
    with tempfile.TemporaryDirectory() as folder:
        port = free_port()
        with Server([*command, "--port", str(port)], port, Path(folder, "log")) as server:
            return play(server, workload, seed)


def in_turns(commands, workload="agent", repeats=1):
    """Returns each command's mean seconds. They take turns, so that a machine whose speed drifts moves all alike."""
    rounds = [[session_seconds(command, workload, 1 + seed) for command in commands] for seed in range(repeats)]
    return [statistics.fmean(each) for each in zip(*rounds, strict=True)]


def tuned(flags, minutes, folder=None):
    with tempfile.TemporaryDirectory() as empty:
        options = ["--minutes", str(minutes), "--slot-dir", folder or empty, "--json", path := f"{empty}/result.json"]
        subprocess.run([USHER, "tune", *options, *base_command(flags)], check=True, stdout=2)
        return json.loads(Path(path).read_text())


def changes(result):
    return ", ".join(change["flags"] for change in result["changes"]) or "nothing"


@click.group()
def main():
    pass


@main.command()
def bench():
    """Rank the grid's flags without speculation by llama-bench, which only the build from conda-forge has."""
    options = "-t 1,2 -ub 128,512 -fa 0,1 -p 0 -n 0 -pg 256,32 -r 1 --no-warmup -o json".split()  # noqa: SIM905
    command = [conda_server().with_name("llama-bench"), "-m", model_path("smol-q8"), *options]
    rows = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    best = min(rows, key=lambda row: row["avg_ns"])
    click.echo(f"-t {best['n_threads']} -ub {best['n_ubatch']} -fa {'on' if best['flash_attn'] else 'off'}")


@main.command()
def grid():
    """Time the server's defaults and a grid of flags."""
    times = in_turns([base_command(flags) for flags in ("", *GRID)])
    rows = zip(("the defaults", *GRID), times, strict=True)
    print_markdown(["Flags", "Seconds", "Of the defaults"], ([f, f"{s:.1f}", f"{s / times[0]:.2f}"] for f, s in rows))


@main.command()
@click.option("--best", required=True, help="The grid's best flags.")
@click.option("--only", type=int, multiple=True, help="The number of a poor command, from 0.")
@click.option("--repeats", default=1, help="The sessions that are timed for each command.")
def poor(best, only, repeats):
    """Tune each poor command for four minutes."""
    rows = []
    for flags in [POOR[number] for number in only] or POOR:
        result = tuned(flags, 4)
        before, after, at_best = in_turns([base_command(flags), result["command"], base_command(best)], repeats=repeats)
        over_best = f"{after / at_best:.2f}"
        rows.append([flags, changes(result), result["wait_ratio"], f"{before:.1f}", f"{after / before:.2f}", over_best])
    print_markdown(["Command", "Changed", "wait_ratio", "Seconds before", "Measured", "Over the grid's best"], rows)


@main.command()
@click.option("--best", required=True, help="The grid's best flags.")
@click.option("--runs", default=10)
@click.option("--minutes", default=1.5)
def steady(best, runs, minutes):
    """Tune the best command again and again."""
    print_markdown(["Run", "Changed"], [[run, changes(tuned(best, minutes))] for run in range(runs)])


@main.command()
@click.option("--flags", default="", help="The grid's best flags without speculation.")
@click.option("--minutes", default=4.0)
@click.option("--only", type=click.Choice(["copying", "thinking"]), multiple=True)
def text(flags, minutes, only):
    """Record a workload through the proxy, tune by it, and time other sessions of its kind."""
    rows = []
    for workload in only or ("copying", "thinking"):
        with tempfile.TemporaryDirectory() as folder:
            port = free_port()
            command = [USHER, "serve", "--listen", str(port), "--slot-dir", folder, "--", *base_command(flags)]
            with Proxy(command, port, Path(folder, "log"), READY) as proxy:
                for seed in (99, 98):
                    play(proxy, workload, seed)
            result = tuned(flags, minutes, folder)
        drafters = [base_command(f"{flags} {each}") for each in ("", NGRAMS.format(8, 15), NGRAMS.format(12, 48))]
        plain, *others = in_turns(drafters + [result["command"]] * bool(result["changes"]), workload)
        rows.append([workload, changes(result), result["wait_ratio"], *(f"{each / plain:.2f}" for each in others)])
    print_markdown(["Workload", "Changed", "wait_ratio", "Grid: 8, 15", "Grid: 12, 48", "Measured"], rows)


@main.command()
@click.option("--seeds", default=10)
@click.option("--first-seed", default=100)
@click.option("--noise", default=0.03)
def simulated(seeds, first_seed, noise):
    """Tune the server's defaults on the stand-in, for each machine."""
    rows = []
    for name, hardware in HARDWARE.items():
        minutes = 120 if name == "cpu-experts" else 30  # it takes a quarter of an hour to fill its context once
        with tempfile.TemporaryDirectory() as folder:
            numbers = range(first_seed, first_seed + seeds)
            runs = [Run(hardware, Path(folder), seed=seed, minutes=minutes, noise=noise).tune() for seed in numbers]
        run, by_bench = runs[0], runs[0].by_llama_bench()
        defaults, best, waits = run.wait(run.original), run.wait(run.planted_best()), [r.wait(r.winner) for r in runs]
        bench = f"{run.wait(by_bench) / defaults:.2f}" + (
            "" if hardware.fits(by_bench, CONTEXT) else ", fails when full"
        )
        found = f"{statistics.median(waits) / defaults:.2f} ({max(waits) / defaults:.2f})"
        counts = sum(wait <= 1.05 * best for wait in waits), sum(not hardware.fits(r.winner, CONTEXT) for r in runs)
        rows.append([name, minutes, f"{best / defaults:.2f}", bench, found, *(f"{n} of {seeds}" for n in counts)])
    headings = ["Planted best", "By llama-bench", "usher tune (worst)", "Within 5%", "Fail when full"]
    print_markdown(["Machine", "Minutes", *headings], rows)


if __name__ == "__main__":
    main()
