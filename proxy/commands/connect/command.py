"""`usher connect`: a coding agent's configuration for the models behind the proxy."""

import shlex

import click
from click.core import ParameterSource

from proxy.commands.connect.asking import ask_proxy, note_small_context, target_options
from proxy.commands.connect.configs import CLIENTS
from proxy.commands.connect.target import note


@click.command()
@click.argument("client", type=click.Choice(list(CLIENTS)))
@target_options
def connect(client: str, url: str, api_key: str | None, model: str | None, context: int | None) -> None:
    """Print a coding agent's configuration for this proxy. No file is written."""
    chosen = CLIENTS[client]
    target = ask_proxy(url, api_key, model, context, lists_models=chosen.lists_models)
    click.echo(chosen.write(target))
    note(chosen.advice.format(options=_typed_options()) + (" It holds your API key." if api_key else ""))
    if chosen.extra:
        advice, write = chosen.extra
        note(f"{advice}\n{write(target)}")
    note_small_context(target)


def _typed_options() -> str:
    """Returns the options that the user typed for the running command, as shell text with a space before each."""
    context = click.get_current_context()
    typed = (name for name in context.params if context.get_parameter_source(name) is ParameterSource.COMMANDLINE)
    pairs = ((f"--{name.replace('_', '-')}", str(context.params[name])) for name in typed if name != "client")
    return "".join(f" {shlex.join(pair)}" for pair in pairs)
