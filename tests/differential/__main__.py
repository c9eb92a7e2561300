"""`python -m tests.differential`"""

import itertools
import tempfile
from pathlib import Path

import click

from tests.differential.session import MODELS, POOLS, RAM_CACHES, run
from tests.rig.builds import BUILDS
from tests.rig.processes import Rig


@click.command()
@click.option("--build", type=click.Choice(BUILDS), default=BUILDS[-1])
@click.option("--model", "models", type=click.Choice(MODELS), multiple=True, default=list(MODELS))
@click.option("--seed", "seeds", type=int, multiple=True, default=[1, 2])
@click.option("--rounds", type=click.IntRange(1, 1000), default=40)
def main(build, models, seeds, rounds):
    """The differential test, on each kind of model, in both pool layouts, with the RAM cache on and off."""
    failures = 0
    for case in itertools.product(models, POOLS, RAM_CACHES, seeds):
        with tempfile.TemporaryDirectory() as folder:
            rig = Rig(build, Path(folder))
            try:
                result = run(rig, *case, rounds)
            finally:
                rig.close()
            tracebacks = sum(log.read_text(errors="replace").count("Traceback") for log in rig.folder.glob("proxy*"))
        click.echo(f"{case}: {result}" + (f", {tracebacks} tracebacks" if tracebacks else ""))
        failures += len(result.wrong) + result.needless_errors + tracebacks
    if failures:
        raise click.ClickException(f"{failures} failures")


main()
