"""The `usher` command."""

import importlib
import sys
from typing import Any

import click

# Each command's module is loaded on demand, so that `serve` starts without the other commands' imports.
_COMMANDS = {
    "run": "proxy.commands.serve.command",
    "serve": "proxy.commands.serve.command",
    "launch": "proxy.commands.launch",
    "connect": "proxy.commands.connect",
    "status": "proxy.commands.status",
    "snapshots": "proxy.commands.snapshots",
    "doctor": "proxy.commands.doctor.command",
    "tune": "proxy.commands.tune.command",
    "bench": "proxy.commands.bench.command",
    "demo": "proxy.commands.demo",
}


class _LazyGroup(click.Group):
    def main(self, *args: Any, **options: Any) -> Any:
        """Runs the command line, and leaves the arguments of `usher launch` as they were typed.

        On Windows click would expand `*`, `~` and variables in the arguments that are meant for the agent.
        """
        return super().main(*args, windows_expand_args=sys.argv[1:2] != ["launch"], **options)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(_COMMANDS[cmd_name]), cmd_name)
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="llama-usher")
def main() -> None:
    """A reverse proxy between coding agents and llama-server.

    \b
      usher run llama-server -m model.gguf    put it before your own command
      usher launch opencode                   start an agent on it
      usher connect opencode                  or print the agent's configuration
      usher status                            see what it has saved you
      usher tune llama-server -m model.gguf   find faster flags for your work
    """
