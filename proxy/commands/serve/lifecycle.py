"""The proxy's life: start, run, drain, save, stop."""

import asyncio
import contextlib
import gc
import socket
import threading
from pathlib import Path
from typing import Any

from aiohttp import web

from policies.events import DrainEnded
from policies.views import Loss, LossKind
from proxy import system
from proxy.addresses import url_of
from proxy.http.app import App
from proxy.http.idle_connections import IdleConnections
from proxy.llama.client import Llama, bearer, open_session
from proxy.llama.secret_path import SecretPath
from proxy.settings import Front, Settings
from proxy.storage.history import History
from proxy.storage.store import Store
from proxy.telemetry.logs import log
from proxy.upstream.driver import Driver
from proxy.upstream.fleet import Fleet
from proxy.upstream.managed import ManagedServer
from proxy.upstream.tokenizer import LocalTokenizer

_FIRST_CONTACT_S = 2.0
_LAST_WORDS_S = 1.0
_MAX_HEADER_BYTES = 32768


class CannotListen(Exception):
    """The address is taken, or is not this machine's."""


async def run(settings: Settings, managed: ManagedServer | None) -> None:
    stop, hurry = asyncio.Event(), asyncio.Event()
    system.on_stop_signals(lambda: (hurry if stop.is_set() else stop).set())
    store, tokenizer = Store(settings.slot_dir), LocalTokenizer(settings.tokenizer)
    threading.Thread(target=tokenizer.load, daemon=True).start()
    async with contextlib.AsyncExitStack() as stack:
        driver = Driver(settings, store)
        driver.tell(await store.open())
        stack.push_async_callback(store.close)
        stack.callback(driver.labels.close)
        session = await stack.enter_async_context(open_session())
        secret = managed.secret if managed else SecretPath()
        history = History(settings.slot_dir)
        stack.push_async_callback(history.close)
        app = App(Fleet(session, settings, driver, tokenizer, secret), history)
        tasks: list[asyncio.Task[object]] = [asyncio.create_task(stop.wait())]
        stack.push_async_callback(_cancel, tasks)
        if managed is None:
            contacts = [asyncio.create_task(upstream.get_ready()) for upstream in app.fleet.upstreams]
            await asyncio.wait(contacts, timeout=_FIRST_CONTACT_S)
        else:
            app.fleet.upstreams[0].manage(managed.restart, managed.is_settled)
        gc.freeze()  # what has been imported stays for good, so the garbage collector need not walk it again
        addresses = await _listen(app, stack)
        if managed is not None:
            llama = Llama(session, managed.url, bearer(settings.upstream_api_key), secret=secret)
            tasks.append(asyncio.create_task(managed.run(llama, app.fleet.upstreams[0].note_death)))
        watchers = [asyncio.create_task(upstream.watch()) for upstream in app.fleet.upstreams]
        stack.callback(asyncio.create_task(_announce(app, addresses, managed)).cancel)
        tasks += [*watchers, asyncio.create_task(store.watch(driver.tell))]
        for ended in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            ended.result()
        await _cancel(list(watchers))
        parting = [asyncio.create_task(_part(app)), asyncio.create_task(hurry.wait())]
        await asyncio.wait(parting, return_when=asyncio.FIRST_COMPLETED)
        await _cancel(list(parting))
        for upstream in app.fleet.upstreams:
            upstream.close(Loss(LossKind.SHUTDOWN, "the proxy is shutting down"))


async def _announce(app: App, addresses: list[str], managed: ManagedServer | None) -> None:
    """Waits until the proxy is ready, and then logs the addresses that clients should use.

    They come last in the start-up output, so that nobody takes the server's private port for the address to use.
    """
    await app.wait_until_tested()
    if managed is not None:
        await managed.output.show_all()
    for address in addresses:
        log.info("ready", url=f"{address}/v1", page=f"{address}/usher/")


async def _listen(app: App, stack: contextlib.AsyncExitStack) -> list[str]:
    """Starts listening for clients on each configured host or Unix socket, and returns the base URLs.

    Each URL ends in the API's path prefix, if there is one. Raises CannotListen if an address cannot be used.
    """
    # Idle connections may take a quarter of the descriptors, since each running request takes two.
    idle = IdleConnections(app.fleet.settings.client_timeout, system.raise_open_file_limit() // 4)
    runner = web.AppRunner(
        app.web_application(idle.middleware),
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=_LAST_WORDS_S,
        max_line_size=_MAX_HEADER_BYTES,
        max_field_size=_MAX_HEADER_BYTES,
    )
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    front, accept, loop = app.fleet.settings.front, runner.server, asyncio.get_running_loop()
    assert accept is not None
    addresses = []
    for host in front.hosts:
        try:
            if host.endswith(".sock"):
                listener = await loop.create_unix_server(lambda: idle.watch(accept()), host, ssl=front.tls)
                stack.callback(Path(host).unlink, missing_ok=True)
                address = f"unix:{host}"
            else:
                bound = _bound_socket(host, front) if host == "::" and len(front.hosts) == 1 else None
                where: dict[str, Any] = (
                    {"sock": bound} if bound else {"host": host, "port": front.port, "reuse_port": front.reuses_port}
                )
                listener = await loop.create_server(lambda: idle.watch(accept()), ssl=front.tls, backlog=1024, **where)
                address = url_of(host, listener.sockets[0].getsockname()[1], "https" if front.tls else "http")
        except OSError as error:
            raise CannotListen(f"cannot listen on {host}:{front.port}: {error.strerror}") from None
        stack.callback(listener.close)
        log.info("listening", url=f"{address}{front.prefix}/v1", page=f"{address}{front.prefix}/usher/")
        addresses.append(address + front.prefix)
    return addresses


def _bound_socket(host: str, front: Front) -> socket.socket | None:
    """Returns a listening socket on `::` that also takes IPv4, as llama-server's does when `::` is its only host.

    Returns None unless the proxy listens in the server's place, as it does under `usher run`.
    """
    if not front.is_drop_in:
        return None
    return socket.create_server(
        (host, front.port), family=socket.AF_INET6, reuse_port=front.reuses_port, dualstack_ipv6=True
    )


async def _part(app: App) -> None:
    settings = app.fleet.settings
    app.is_draining = True
    log.info("draining", requests=len(app.in_progress), at_most_s=settings.drain_timeout + settings.save_timeout)
    if app.in_progress:
        await asyncio.wait(app.in_progress, timeout=settings.drain_timeout)
    app.fleet.driver.tell(DrainEnded())
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(app.fleet.driver.has_stopped.wait(), settings.save_timeout)


async def _cancel(tasks: list["asyncio.Task[object]"]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
