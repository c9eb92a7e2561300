"""The `usher tune` command."""

import asyncio
import contextlib
import time
from pathlib import Path

import click
import orjson

from proxy import system
from proxy.commands.given_command import read_command
from proxy.commands.options import FOLDER
from proxy.commands.tune import report
from proxy.commands.tune.lab import now
from proxy.commands.tune.launcher import Dropped, launch, running_server, this_machine
from proxy.commands.tune.tuner import Tuner
from proxy.folders import default_slot_dir
from proxy.llama.wrappers import BadWrapper

_ENDING_S = 2.0  # for Python's start, the last server's end and the report


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--minutes",
    type=click.FloatRange(min=0, max=24 * 60, min_open=True),
    default=30,
    metavar="N",
    help="The time limit.",
)
@click.option(
    "--json", "json_path", type=click.Path(dir_okay=False, writable=True, path_type=Path), help="Write the result too."
)
@click.option("--slot-dir", type=FOLDER, envvar="USHER_SLOT_DIR", help="Where the proxy has recorded your work.")
@click.option("--beside-others", is_flag=True, help="Run although another llama-server does, such as an idle embedder.")
@click.argument("words", nargs=-1, required=True, metavar="COMMAND...")
def tune(
    minutes: float, json_path: Path | None, slot_dir: Path | None, beside_others: bool, words: tuple[str, ...]
) -> None:
    """Find the fastest flags for this machine and your own work.

    \b
      usher tune llama-server -m model.gguf -c 131072

    It tries speculation, batch sizes, threads, flash attention and what lies on the GPU, and prints a command to paste.
    The model, the cache's types, sampling, the template and the context stay. Ctrl-C gives the best so far.
    """
    began = time.monotonic()
    if json_path and not json_path.parent.is_dir():
        raise click.BadParameter(f"the folder {json_path.parent} does not exist", param_hint="--json")
    if slot_dir and not slot_dir.is_dir():
        raise click.BadParameter(f"there is no folder {slot_dir}", param_hint="--slot-dir")
    if not beside_others and (other := running_server()):
        raise click.ClickException(
            f"a llama-server is running already, as process {other.pid}. A search would slow it down, and needs its "
            "memory. Stop it first, or give --beside-others if it stays beside this one anyway."
        )

    def say(text: str) -> None:
        click.echo("{}:{:02} {}".format(*divmod(int(time.monotonic() - began), 60), text), err=True)

    try:
        command = read_command(words, timeout_s=minutes * 60)
        own = command.path("--slot-save-path")
        folder = own if own and own.is_dir() else slot_dir or default_slot_dir()
        tuner = Tuner(launch, command, this_machine(command), folder, say)
        asyncio.run(_run(tuner, minutes * 60 - _ENDING_S - (time.monotonic() - began)))
    except (BadWrapper, OSError) as error:
        raise click.ClickException(str(error)) from None
    except Dropped as error:
        if not tuner.has_begun:
            raise click.ClickException(f"cannot tune this command, since {error}") from None
        say(f"The run ends here, because your own command has failed this time: {error}")
    if not tuner.has_begun:
        raise click.ClickException("the run ended before your command had been timed once. It needs more --minutes.")
    result = tuner.result()
    click.echo("\n".join(["", *report.in_words(result)]))
    if json_path:
        json_path.write_bytes(orjson.dumps(report.as_json(result), option=orjson.OPT_INDENT_2))


async def _run(tuner: Tuner, seconds: float) -> None:
    """Runs the search for faster server flags until it is done, or until a signal or the time limit cuts it short."""
    task = asyncio.create_task(tuner.run(now() + seconds))

    def stop() -> None:
        if not task.cancelling():  # a second signal must not cut the clean-up short
            task.cancel()

    system.on_stop_signals(stop)
    with contextlib.suppress(asyncio.CancelledError, TimeoutError):
        await asyncio.wait_for(task, seconds)
