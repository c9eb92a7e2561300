"""`python -m tests.benchmarks.ledger`"""

import math
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import click

from tests.benchmarks.output import json_option, print_markdown, save_json
from tests.rig.processes import Rig
from tests.search.generator import day_of
from tests.search.miniatures import miniature_of
from tests.search.real import BUILD, Arm, is_settling


@dataclass(frozen=True)
class TimedDay:
    seed: int
    direct_s: list[float]  # for each request
    proxied_s: list[float]
    booked_s: float

    @property
    def measured_s(self) -> float:
        return sum(self.direct_s) - sum(self.proxied_s)


def stretches(script: list) -> Iterator[list]:
    """Splits a day after each pause in which the proxy finishes its idle work."""
    ends = [at + 1 for at, item in enumerate(script) if is_settling(item)]
    return (script[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True))


def play(seed: int) -> TimedDay:
    """Plays one of the search's days directly and through the proxy.

    The two servers take turns from pause to pause, so that a drift in the machine's speed slows both alike.
    """
    miniature = replace(miniature_of(day_of(seed, False)), is_slow=True)
    with tempfile.TemporaryDirectory() as folder, closing(Rig(BUILD, Path(folder))) as rig:
        arms = [Arm(rig, miniature, is_proxied=is_proxied) for is_proxied in (False, True)]
        for stretch in stretches(miniature.script):
            for arm in arms:
                arm.play(stretch)
        booked_s = arms[1].front.status()["ledger"]["net_s"]
        for arm in arms:
            arm.front.kill()
    direct_s, proxied_s = ([played.seconds for played in arm.played.values()] for arm in arms)
    return TimedDay(seed, direct_s, proxied_s, booked_s)


@click.command()
@click.option("--first-seed", default=8000, show_default=True)
@click.option("--days", type=click.IntRange(min=2), default=20, show_default=True)
@json_option("ledger")
def main(first_seed: int, days: int, json_path: Path) -> None:
    """The ledger's net against the measured difference from a direct run, over random days on a real server."""
    played = [play(seed) for seed in range(first_seed, first_seed + days)]
    rows = [(day.seed, sum(day.direct_s), day.measured_s, day.booked_s) for day in played]
    rows.append(("all", *(sum(column) for column in list(zip(*rows, strict=True))[1:])))
    headings = ["Day", "Direct's wait", "Measured gain", "The ledger's net"]
    print_markdown(headings, ([day, *(f"{each:.2f} s" for each in seconds)] for day, *seconds in rows))
    error_s = statistics.stdev(day.booked_s - day.measured_s for day in played) * math.sqrt(days)
    click.echo(f"The difference between the two totals has a standard error of {error_s:.2f} s.")
    save_json(json_path, {"build": BUILD}, played)


if __name__ == "__main__":
    main()
