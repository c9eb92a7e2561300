"""Sits between the proxy and a real server, records the calls, and plants faults that the server cannot have."""

import asyncio
import threading
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from proxy.addresses import free_port
from proxy.headers import for_client, for_upstream
from proxy.llama import sse


@dataclass
class Seen:
    target: str
    headers: dict
    raw: bytes

    @property
    def body(self):
        return sse.json_object(self.raw)


class Tap:
    """`hook` is awaited with each call. It may wait, change `raw`, or return a response of its own."""

    def __init__(self, server, port=None):
        self.server, self.calls, self.hook = server, [], None
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._loop = asyncio.new_event_loop()

    def seen(self, part):
        return [call for call in self.calls if part in call.target]

    def cut_connections(self):
        def cut():
            for connection in self._runner.server.connections:
                connection.force_close()

        self._loop.call_soon_threadsafe(cut)

    def __enter__(self):
        self._loop.run_until_complete(self._start())
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result(10)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self):
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True), auto_decompress=False)
        application = web.Application(client_max_size=2**28)
        application.router.add_route("*", "/{path:.*}", self._relay)
        self._runner = web.AppRunner(application, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()

    async def _stop(self):
        await self._runner.cleanup()
        await self._session.close()

    async def _relay(self, request):
        call = Seen(request.path_qs, request.headers, await request.read())
        self.calls.append(call)
        if self.hook is not None and (response := await self.hook(call)) is not None:
            return response
        url, headers = self.server.url + call.target, for_upstream(request.headers)
        response = web.StreamResponse()
        try:
            async with self._session.request(request.method, url, headers=headers, data=call.raw or None) as reply:
                response = web.StreamResponse(status=reply.status, headers=for_client(reply.headers))
                await response.prepare(request)
                async for chunk in reply.content.iter_any():
                    await response.write(chunk)
        except (aiohttp.ClientError, ConnectionError):
            if request.transport is not None:
                request.transport.abort()
        return response
