"""`usher run` and `usher serve`."""

import ssl
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from policies.prompts.profiles import built_in_profiles
from policies.views import Feature
from proxy import system
from proxy.commands import options
from proxy.commands.given_command import read_command
from proxy.commands.serve import lifecycle
from proxy.commands.serve.options import WHAT_IT_DOES, Option, ProxyCommand, group, shared
from proxy.folders import default_slot_dir
from proxy.llama.server_command import ServerCommand, is_server, server_words
from proxy.llama.wrappers import BadWrapper
from proxy.settings import Front, Settings
from proxy.telemetry import logs
from proxy.telemetry.logs import log
from proxy.upstream.managed import ManagedServer, ServerFailed

_ONLY_PRINT = {"--help", "-h", "--usage", "--version", "--list-devices", "--cache-list", "--completion-bash"}
_RUN_HELP = """Run a llama-server command with the proxy in its place.

\b
  usher run llama-server -m model.gguf -c 131072
  usher run --without snapshots llama-server -m model.gguf --port 9000
  usher run ./start-server.sh

The proxy listens where the server would have, with its prefix, its keys and its TLS.
"""
_SERVE_HELP = """Run the proxy on an address of its own.

\b
  usher serve --upstream http://127.0.0.1:8080
  usher serve --upstream gpu1:8080 --upstream gpu2:8080 --listen 0.0.0.0:8081
  usher serve -- llama-server -m model.gguf

It goes before servers that are running already, or starts the command after --.
"""


@click.command(
    cls=ProxyCommand,
    help=_RUN_HELP + WHAT_IT_DOES,
    params=[
        *group("Address", Option("--listen", "Listen here, and not where the server would.", type=options.ADDRESS)),
        *shared(drain_s=1),  # the server itself would stop at once, and llama-swap allows an unload 10 s
    ],
    context_settings={"allow_interspersed_args": False},
)
@click.argument("words", nargs=-1, required=True, metavar="COMMAND...")
def run(words: tuple[str, ...], listen: tuple[str, int] | None, **values: Any) -> None:
    with _explaining_failures():
        _refuse_misplaced_options(words)
        only_prints = bool(_ONLY_PRINT & set(words))
        command = read_command(words, is_plain=only_prints)
        if only_prints:
            sys.exit(subprocess.call(words))
        _start(Settings(upstream=(), front=_front_of(command, listen), **values), command)


@click.command(
    cls=ProxyCommand,
    help=_SERVE_HELP + WHAT_IT_DOES,
    params=[
        *group(
            "Addresses",
            Option(
                "--upstream",
                "llama-server's URL. Repeat it for several.",
                type=options.URL,
                multiple=True,
                show_default="local port 8080, or 9931 if only that is in use",
            ),
            Option(
                "--listen", "Where agents connect.", type=options.ADDRESS, default=f"127.0.0.1:{options.PROXY_PORT}"
            ),
        ),
        *shared(drain_s=30),
    ],
)
@click.argument("words", nargs=-1, metavar="[-- COMMAND...]")
def serve(words: tuple[str, ...], upstream: tuple[str, ...], listen: tuple[str, int], **values: Any) -> None:
    if words and click.get_current_context().get_parameter_source("upstream") is ParameterSource.COMMANDLINE:
        raise click.UsageError("give either --upstream or a server command, not both")
    upstreams = () if words else tuple(dict.fromkeys(upstream or [options.usual_server()]))
    _refuse_loop(upstreams, *listen)
    with _explaining_failures():
        command = read_command(words, is_plain=server_words(words[1:]) is not None) if words else None
        _start(Settings(upstream=upstreams, front=Front(listen[:1], listen[1]), **values), command)


@contextmanager
def _explaining_failures() -> Iterator[None]:
    logs.configure()
    try:
        yield
    except (ServerFailed, BadWrapper, lifecycle.CannotListen) as error:
        raise click.ClickException(str(error)) from None


def _front_of(command: ServerCommand, listen: tuple[str, int] | None) -> Front:
    given = command.settings
    if not (port := (given.get("--port") or str(command.default_port)).strip()).isdecimal() or int(port) > 65535:
        raise click.UsageError(f"the server's --port {port!r} is not a port")
    hosts = tuple(host.strip() for host in command.values("--host")) or ("127.0.0.1",)
    tls = None
    if (key := command.path("--ssl-key-file")) and (certificate := command.path("--ssl-cert-file")):
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            tls.load_cert_chain(certificate, key)
        except OSError as error:
            raise click.UsageError(f"cannot use {certificate} and {key} for TLS: {error.strerror}") from None
    front = Front(hosts, int(port), given.get("--api-prefix") or "", tls, given.get("--reuse-port") == "1", True)
    return replace(front, hosts=listen[:1], port=listen[1]) if listen else front


def _start(settings: Settings, command: ServerCommand | None) -> None:
    settings, managed = replace(settings, profile=(*settings.profile, *built_in_profiles())), None
    if command is not None:
        settings, managed = _manage(settings, command)
    elif settings.slot_dir is not None:
        _make_private_folder(settings.slot_dir)
    system.run(lifecycle.run(settings, managed))


def _manage(settings: Settings, command: ServerCommand) -> tuple[Settings, ManagedServer]:
    given, has_ubatch = command.settings, click.get_current_context().get_parameter_source("ubatch")
    if not settings.front.is_drop_in and (given.get("--port") or given.get("--host")):
        log.warning("the server's --host and --port are replaced", why="`usher run` would listen there")
    if (prefix := given.get("--api-prefix")) and not prefix.startswith("/"):
        raise click.UsageError(f"the server's --api-prefix {prefix!r} must start with /")
    if (key_file := command.path("--api-key-file")) and key_file.is_file() and command.api_key is None:
        why = f"save {key_file} as UTF-8, with one key on each line and no spaces around it"
        log.warning("no usable key in --api-key-file", why=why)
    own = command.path("--slot-save-path")
    slot_dir = own if own and own.is_dir() else settings.slot_dir or own or default_slot_dir()
    if settings.slot_dir and settings.slot_dir.resolve() != slot_dir.resolve():
        log.warning("--slot-dir is not used", why=f"the server's own --slot-save-path is {slot_dir}")
    only_relays = Feature.ALL in settings.without or given.serves_predictions
    if not only_relays:
        _make_private_folder(slot_dir)
        if own is None and command.spelling_of(slot_dir) is None:
            why = f"the server cannot use {slot_dir}, whose name is not ASCII; choose another folder with --slot-dir"
            log.warning("snapshots are off", why=why)
    managed = ManagedServer(command, None if only_relays else slot_dir)
    return replace(
        settings,
        upstream=(managed.url,),
        slot_dir=None if only_relays else slot_dir,
        server=given,
        closes_slot_routes="--slot-save-path" in command.offered_flags and not given.is_set("--slot-save-path"),
        ubatch=given.ubatch if has_ubatch is ParameterSource.DEFAULT else settings.ubatch,
        upstream_api_key=settings.upstream_api_key or command.api_key,
    ), managed


def _refuse_misplaced_options(words: tuple[str, ...]) -> None:
    """Raises a usage error if one of the proxy's options stands among the server's flags.

    The check applies only where the command is the server itself, since a script may have flags of any name.
    """
    own = {each.opts[0] for each in run.params if isinstance(each, Option)}
    own &= {word.partition("=")[0] for word in words}
    if own and is_server(words) and (misplaced := own - ServerCommand(words).offered_flags):
        raise click.UsageError(f"{min(misplaced)} is an option of the proxy, so it goes before {words[0]}")


def _refuse_loop(upstreams: tuple[str, ...], host: str, port: int) -> None:
    names = (host, "127.0.0.1", "localhost") if host in ("127.0.0.1", "localhost", "0.0.0.0") else (host,)
    if {f"http://{name}:{port}" for name in names} & set(upstreams):
        raise click.UsageError("--upstream is the proxy's own address (--listen)")


def _make_private_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise click.UsageError(f"cannot make --slot-dir {folder}: {error.strerror}") from None
