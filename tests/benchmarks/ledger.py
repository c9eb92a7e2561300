"""`python -m tests.benchmarks.ledger`"""

import tempfile
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import click

from tests.benchmarks.output import json_option, print_markdown, save_json
from tests.rig.processes import Rig
from tests.search.generator import day_of
from tests.search.miniatures import miniature_of
from tests.search.real import BUILD, Arm


@dataclass(frozen=True)
class TimedDay:
    seed: int
    direct_s: list[float]  # for each request
    proxied_s: list[float]
    booked_s: float

    @property
    def measured_s(self) -> float:
        return sum(self.direct_s) - sum(self.proxied_s)


def play(seed: int) -> TimedDay:
    """Plays one of the search's days directly and through the proxy. The order alternates, to cancel a drift."""
    miniature, seconds = replace(miniature_of(day_of(seed, False)), is_slow=True), {}
    with tempfile.TemporaryDirectory() as folder, closing(Rig(BUILD, Path(folder))) as rig:
        for is_proxied in (False, True) if seed % 2 else (True, False):
            arm = Arm(rig, miniature, is_proxied=is_proxied)
            arm.play(miniature.script)
            seconds[is_proxied] = [played.seconds for played in arm.played.values()]
            if is_proxied:
                booked_s = arm.front.status()["ledger"]["net_s"]
            arm.front.kill()
    return TimedDay(seed, seconds[False], seconds[True], booked_s)


@click.command()
@click.option("--first-seed", default=8000, show_default=True)
@click.option("--days", default=20, show_default=True)
@json_option("ledger")
def main(first_seed: int, days: int, json_path: Path) -> None:
    """The ledger's net against the measured difference from a direct run, over random days on a real server."""
    played = [play(seed) for seed in range(first_seed, first_seed + days)]
    rows = [(day.seed, sum(day.direct_s), day.measured_s, day.booked_s) for day in played]
    rows.append(("all", *(sum(column) for column in list(zip(*rows, strict=True))[1:])))
    headings = ["Day", "Direct's wait", "Measured gain", "The ledger's net"]
    print_markdown(headings, ([day, *(f"{each:.2f} s" for each in seconds)] for day, *seconds in rows))
    save_json(json_path, {"build": BUILD}, played)


if __name__ == "__main__":
    main()
