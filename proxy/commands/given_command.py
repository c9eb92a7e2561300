"""The server's command, as `usher run`, `usher serve` and `usher tune` take it."""

import math
import shutil
from pathlib import Path

import click

from proxy.llama.server_command import ServerCommand
from proxy.llama.wrappers import is_wrapper, look_inside, refuse_container, with_name_for_shell


def read_command(words: tuple[str, ...], *, is_plain: bool = False, timeout_s: float = math.inf) -> ServerCommand:
    """Turns the words that the user typed to start llama-server into a command object that knows the server's flags.

    If they start a wrapper script, the script is run until it starts the server, to see those flags, unless `is_plain`
    is set. A program that cannot be found raises a usage error.
    """
    refuse_container(words)
    if (program := shutil.which(words[0])) is None:
        raise click.UsageError(f"cannot find the program {words[0]!r}")
    words = (program if Path(program).suffix else words[0], *words[1:])  # Windows finds a batch file only by its suffix
    words = with_name_for_shell(words)
    return ServerCommand(words, look_inside(words, timeout_s) if not is_plain and is_wrapper(words) else None)
