"""The life of `usher serve`: start, run, drain, save, stop."""

import asyncio
import contextlib
import resource
import signal
import threading

from aiohttp import web

from policies.events import DrainEnded
from policies.views import Loss, LossKind
from proxy.http.app import App
from proxy.http.idle_connections import IdleConnections
from proxy.llama.client import Llama, bearer, open_session
from proxy.settings import Settings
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
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, lambda: (hurry if stop.is_set() else stop).set())
    store, tokenizer = Store(settings.slot_dir), LocalTokenizer(settings.tokenizer)
    threading.Thread(target=tokenizer.load, daemon=True).start()
    async with contextlib.AsyncExitStack() as stack:
        driver = Driver(settings, store)
        driver.tell(await store.open())
        stack.push_async_callback(store.close)
        session = await stack.enter_async_context(open_session())
        app = App(Fleet(session, settings, driver, tokenizer))
        tasks: list[asyncio.Task[object]] = [asyncio.create_task(stop.wait())]
        stack.push_async_callback(_cancel, tasks)
        if managed is None:
            contacts = [asyncio.create_task(upstream.get_ready()) for upstream in app.fleet.upstreams]
            await asyncio.wait(contacts, timeout=_FIRST_CONTACT_S)
        await _listen(app, stack)
        if managed is not None:
            app.fleet.upstreams[0].manage(managed.restart, managed.is_settled)
            tasks.append(
                asyncio.create_task(managed.run(Llama(session, managed.url, bearer(settings.upstream_api_key))))
            )
        watchers = [asyncio.create_task(upstream.watch()) for upstream in app.fleet.upstreams]
        tasks += watchers
        for ended in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            ended.result()
        await _cancel(list(watchers))
        parting = [asyncio.create_task(_part(app)), asyncio.create_task(hurry.wait())]
        await asyncio.wait(parting, return_when=asyncio.FIRST_COMPLETED)
        await _cancel(list(parting))
        for upstream in app.fleet.upstreams:
            upstream.close(Loss(LossKind.SHUTDOWN, "the proxy is shutting down"))


async def _listen(app: App, stack: contextlib.AsyncExitStack) -> None:
    # A quarter of the descriptors, since each running request takes two.
    idle = IdleConnections(app.fleet.settings.client_timeout, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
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
    host, port = app.fleet.settings.listen
    accept = runner.server
    assert accept is not None
    try:
        listener = await asyncio.get_running_loop().create_server(
            lambda: idle.watch(accept()), host, port, backlog=1024
        )
    except OSError as error:
        raise CannotListen(f"cannot listen on {host}:{port}: {error.strerror}") from None
    stack.callback(listener.close)
    address = f"http://{f'[{host}]' if ':' in host else host}:{listener.sockets[0].getsockname()[1]}"
    log.info("listening", url=f"{address}/v1", page=f"{address}/usher/")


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
