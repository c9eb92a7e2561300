"""The rig's builds and models as server commands."""

import click

from tests.rig.builds import server_path
from tests.rig.models import model_path

threads_option = click.option(
    "--threads", type=click.IntRange(min=1), default=1, show_default=True, help="Of each llama-server."
)


def server_command(build: str, model: str, threads: int, *flags: str) -> list[str]:
    context = [] if "-c" in flags else ["-c", "32768"]
    return [str(server_path(build)), "-m", str(model_path(model)), "--jinja", "-t", str(threads), *context, *flags]
