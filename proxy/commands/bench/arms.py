"""The processes that each arm of a comparison runs against. An arm starts them afresh for every workload."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from proxy.addresses import free_port
from proxy.commands.local.service import Service, ServiceError
from proxy.llama.client import ServerError
from proxy.llama.server_command import PrivateAddress, spelled_for_server


@dataclass(frozen=True)
class Stage:
    url: str  # where the agents connect
    server_url: str  # where the server's counters are read
    restart: Callable[[], None] | None = None
    api_key: str | None = None


Arm = Callable[[], AbstractContextManager[Stage]]


@dataclass(frozen=True)
class ProxyOptions:
    api_key: str | None = None
    slot_dir: Path | None = None
    ubatch: int | None = None


@dataclass(frozen=True)
class RunningServer:
    """Somebody else's server: it cannot be restarted, and its caches cannot be emptied."""

    url: str
    options: ProxyOptions

    @contextmanager
    def direct(self) -> Iterator[Stage]:
        yield Stage(self.url, self.url, api_key=self.options.api_key)

    @contextmanager
    def proxied(self) -> Iterator[Stage]:
        with scratch_folder() as folder:
            proxy = proxy_service(self.url, folder, self.options)
            with running(proxy):
                yield Stage(proxy.url, self.url, api_key=self.options.api_key)


@dataclass(frozen=True)
class FreshServer:
    command: Sequence[str]
    options: ProxyOptions = ProxyOptions()

    @contextmanager
    def direct(self) -> Iterator[Stage]:
        with scratch_folder() as folder:
            server = server_service(self.command, folder)
            with running(server) as restart:
                yield Stage(server.url, server.url, restart, self.options.api_key)

    @contextmanager
    def proxied(self) -> Iterator[Stage]:
        # Snapshots go in a folder of their own, so that the arm starts cold and leaves nothing behind.
        with scratch_folder() as folder, scratch_folder(self.options.slot_dir) as slots:
            if (name := spelled_for_server(slots)) is None:
                raise ServiceError(f"the server cannot use {slots}, whose name is not ASCII; pass another --slot-dir")
            command = ["--", *self.command, "--metrics", "--slot-save-path", name]
            proxy = proxy_service(None, folder, replace(self.options, slot_dir=None), *command)
            with running(proxy) as restart:
                yield Stage(proxy.url, proxy.url, restart, self.options.api_key)


def server_service(command: Sequence[str], folder: Path) -> Service:
    address = PrivateAddress()
    words = [*command, "--metrics", *address.words]
    return Service(words, address.port, folder / "server.log", env=address.environment())


def proxy_service(upstream: str | None, folder: Path, options: ProxyOptions, *flags: str) -> Service:
    """Builds the child process that runs `usher serve` on a free port, and returns it without starting it.

    Without an `upstream` URL, `flags` must end in the command that starts llama-server.
    """
    port = free_port()
    # -P: a folder named `proxy` in the working directory is not ours.
    command = [sys.executable, "-P", "-m", "proxy", "serve", "--listen", f"127.0.0.1:{port}"]
    if upstream:
        command += ["--upstream", upstream]
    if options.slot_dir:
        command += ["--slot-dir", str(options.slot_dir)]
    if options.ubatch:
        command += ["--ubatch", str(options.ubatch)]
    key = {"USHER_UPSTREAM_API_KEY": options.api_key} if options.api_key else {}  # kept out of `ps`
    return Service([*command, *flags], port, folder / "proxy.log", "/usher/ready?tested", os.environ | key)


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="usher-bench-", dir=parent) as name:
        yield Path(name)


@contextmanager
def running(*services: Service) -> Iterator[Callable[[], None]]:
    """Runs child processes for the length of a `with` block, and yields a function that restarts them all.

    They are started in the given order, and stopped in reverse.
    """
    with ExitStack() as started:

        def restart() -> None:
            started.close()
            for service in services:
                started.callback(service.stop)  # first, so that an interrupted start leaves no process
                service.start()

        restart()
        try:
            yield restart
        except ServerError:
            _raise_if_any_ended(services)  # an ended process explains more, and its log is about to be deleted
            raise
        _raise_if_any_ended(services)


def _raise_if_any_ended(services: Sequence[Service]) -> None:
    for service in services:
        if service.process and (status := service.process.poll()) is not None:
            last_lines = "\n".join(service.log.read_text(errors="replace").splitlines()[-25:])
            raise ServiceError(f"the {service.log.stem} ended with status {status}. The end of its log:\n{last_lines}")
