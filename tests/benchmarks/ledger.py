"""`python -m tests.benchmarks.ledger`"""

import math
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import click

from tests.benchmarks.output import json_option, print_markdown, save_json
from tests.rig.processes import Rig
from tests.search.generator import day_of
from tests.search.miniatures import miniature_of
from tests.search.real import BUILD, Arm, Played, is_settling

_ALIKE_TOKENS = 16


@dataclass(frozen=True)
class TimedDay:
    seed: int
    direct_s: float
    whole_gain_s: float
    steady_gain_s: float
    booked_s: float


def steady_gain_seconds(direct: Played, proxied: Played) -> float:
    """Returns how much sooner a request ended through the proxy, without the server's time for work that both share.

    That work is the reply, and a prefill of about the same length. Its times differ mostly by the machine's noise.
    """
    alone, behind = direct.heard.timings, proxied.heard.timings
    is_alike = abs(alone.get("prompt_n", 0) - behind.get("prompt_n", 0)) <= _ALIKE_TOKENS
    shared = ["predicted_ms", *["prompt_ms"] * is_alike]
    return direct.seconds - proxied.seconds - sum(alone.get(key, 0) - behind.get(key, 0) for key in shared) / 1000


def stretches(script: list) -> Iterator[list]:
    """Splits a day after each pause in which the proxy finishes its idle work."""
    ends = [at + 1 for at, item in enumerate(script) if is_settling(item)]
    return (script[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True))


def play(seed: int) -> TimedDay:
    """Plays one of the search's days directly and through the proxy.

    The two servers take turns from pause to pause, so that a drift in the machine's speed slows both alike. They also
    take turns to go first, since a machine is slower just after it has been idle.
    """
    miniature = replace(miniature_of(day_of(seed, False)), is_slow=True)
    with tempfile.TemporaryDirectory() as folder, closing(Rig(BUILD, Path(folder))) as rig:
        arms = [Arm(rig, miniature, is_proxied=is_proxied) for is_proxied in (False, True)]
        for number, stretch in enumerate(stretches(miniature.script), seed):
            for arm in reversed(arms) if number % 2 else arms:
                arm.play(stretch)
        booked_s = arms[1].front.status()["ledger"]["net_s"]
        for arm in arms:
            arm.front.kill()
    direct, proxied = (arm.played.values() for arm in arms)
    direct_s, proxied_s = (sum(each.seconds for each in played) for played in (direct, proxied))
    return TimedDay(seed, direct_s, direct_s - proxied_s, sum(map(steady_gain_seconds, direct, proxied)), booked_s)


@click.command()
@click.option("--first-seed", default=8000, show_default=True)
@click.option("--days", type=click.IntRange(min=2), default=20, show_default=True)
@json_option("ledger")
def main(first_seed: int, days: int, json_path: Path) -> None:
    """The ledger's net against the measured difference from a direct run, over random days on a real server."""
    played = [play(seed) for seed in range(first_seed, first_seed + days)]
    rows = [astuple(day) for day in played]
    rows.append(("all", *(sum(column) for column in list(zip(*rows, strict=True))[1:])))
    errors = ([getattr(day, name) - day.booked_s for day in played] for name in ("whole_gain_s", "steady_gain_s"))
    headings = ["Day", "Direct's wait", "Whole gain", "Without shared work", "The ledger's net"]
    print_markdown(headings, ([day, *(f"{each:.2f} s" for each in seconds)] for day, *seconds in rows))
    whole_s, steady_s = (statistics.stdev(each) * math.sqrt(days) for each in errors)
    click.echo(f"The ledger's distance from the two gains has standard errors of {whole_s:.1f} s and {steady_s:.1f} s.")
    save_json(json_path, {"build": BUILD}, played)


if __name__ == "__main__":
    main()
