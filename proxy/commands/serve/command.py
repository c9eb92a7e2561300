"""`usher serve`."""

import contextlib
import resource
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import uvloop
from click.core import ParameterSource

from policies.prompts.profiles import built_in_profiles
from proxy.commands import options
from proxy.commands.serve import lifecycle
from proxy.folders import cache_dir
from proxy.llama.server_command import ServerCommand
from proxy.settings import Settings
from proxy.telemetry import logs
from proxy.upstream.managed import ManagedServer, ServerFailed

_COUNT = click.IntRange(min=1)
_SECONDS = click.FloatRange(min=0)
_TIMEOUT = click.FloatRange(min=0, min_open=True)
_FOLDER = click.Path(file_okay=False, path_type=Path)


def _option(flag: str, explanation: str, **more: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    variable = "USHER_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, envvar=variable, show_envvar=True, help=explanation, **more)


@click.command()
@_option(
    "--upstream",
    "llama-server's URL. Repeat it for several.",
    type=options.URL,
    multiple=True,
    default=[options.DEFAULT_UPSTREAM],
)
@_option("--listen", "Where agents connect.", type=options.ADDRESS, default=options.DEFAULT_LISTEN)
@_option("--upstream-api-key", "The key for the proxy's own calls. Never lent to a client.", metavar="KEY")
@_option("--ubatch", "The server's --ubatch-size.", type=_COUNT, default=512, metavar="N")
@_option(
    "--tokenizer", "A tokenizer.json or a Hugging Face repository, to count tokens locally.", metavar="PATH_OR_HUB_REPO"
)
@_option("--slot-dir", "The server's --slot-save-path, so that snapshots survive restarts.", type=_FOLDER)
@_option("--slot-dir-size", "Disk space for snapshots.", type=options.SIZE, default="20GiB")
@_option("--write-budget", "What snapshots may write in 24 hours.", type=options.SIZE, default="100GiB")
@_option("--without", "A feature to turn off. Repeatable.", type=options.FEATURE, multiple=True)
@_option("--profile", "A client profile to add. Repeatable.", type=options.PROFILE, multiple=True)
@_option("--keep-alive", "Seconds between keep-alives on a silent stream; 0 for none.", type=_SECONDS, default=10)
@_option("--show-prompt-text", "Show the text around a cache miss in /usher/status.", is_flag=True)
@_option("--max-body-size", "The largest request body, also after decompression.", type=options.SIZE, default="64MiB")
@_option("--max-buffered", "Requests and replies held in memory, in all.", type=options.SIZE, default="1GiB")
@_option("--max-nesting", "The deepest JSON.", type=click.IntRange(8, 250), default=200)
@_option("--max-queue", "Requests that may wait for a slot, per model.", type=click.IntRange(min=0), default=512)
@_option("--max-conversations", "Conversations remembered.", type=_COUNT, default=4096)
@_option("--client-timeout", "Seconds that a client may stop reading or sending.", type=_TIMEOUT, default=60)
@_option("--stall-timeout", "Seconds that a server with work may make no progress.", type=_TIMEOUT, default=600)
@_option("--drain-timeout", "Seconds for running requests to end on SIGTERM.", type=_SECONDS, default=30)
@_option("--save-timeout", "Seconds for saving warm conversations after that.", type=_SECONDS, default=20)
@click.argument("server_command", nargs=-1, metavar="[-- llama-server ARGS...]")
def serve(server_command: tuple[str, ...], **values: Any) -> None:
    """Run the proxy, in front of a llama-server or with one that it starts."""
    settings = Settings(**values)
    settings = replace(
        settings, upstream=tuple(dict.fromkeys(settings.upstream)), profile=(*settings.profile, *built_in_profiles())
    )
    managed = None
    if server_command:
        settings, managed = _manage(settings, server_command)
    _refuse_loop(settings)
    if settings.slot_dir is not None:
        _make_private_folder(settings.slot_dir)
    _raise_open_file_limit()
    logs.configure()
    try:
        uvloop.run(lifecycle.run(settings, managed))
    except (ServerFailed, lifecycle.CannotListen) as error:
        raise click.ClickException(str(error)) from None


def _manage(settings: Settings, words: tuple[str, ...]) -> tuple[Settings, ManagedServer]:
    source = click.get_current_context().get_parameter_source
    if source("upstream") is ParameterSource.COMMANDLINE:
        raise click.UsageError("give either --upstream or a server command, not both")
    if shutil.which(words[0]) is None:
        raise click.UsageError(f"cannot find the program {words[0]!r}")
    command = ServerCommand(words)
    given = command.settings
    save_path = given.get("--slot-save-path")
    slot_dir = settings.slot_dir or (Path(save_path) if save_path else cache_dir() / "slots")
    managed = ManagedServer(command, slot_dir)
    return replace(
        settings,
        upstream=(managed.url,),
        slot_dir=slot_dir,
        server=given,
        ubatch=given.ubatch if source("ubatch") is ParameterSource.DEFAULT else settings.ubatch,
        upstream_api_key=settings.upstream_api_key or (given.get("--api-key") or "").partition(",")[0] or None,
    ), managed


def _refuse_loop(settings: Settings) -> None:
    host, port = settings.listen
    own = {
        f"http://{name}:{port}"
        for name in ((host, "127.0.0.1", "localhost") if host in ("127.0.0.1", "localhost", "0.0.0.0") else (host,))
    }
    if own & set(settings.upstream):
        raise click.UsageError("--upstream is the proxy's own address (--listen)")


def _make_private_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise click.UsageError(f"cannot make --slot-dir {folder}: {error.strerror}") from None


def _raise_open_file_limit() -> None:
    """Each stream takes two sockets, and macOS allows 256 by default."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 10240)), hard))
