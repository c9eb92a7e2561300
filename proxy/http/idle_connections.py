"""Closes client connections that hold a descriptor without making a request. aiohttp would wait for ever."""

import asyncio
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.typedefs import Middleware
from aiohttp.web_protocol import RequestHandler


class IdleConnections:
    def __init__(self, timeout_s: float, limit: int) -> None:
        self._timeout_s, self._limit = timeout_s, limit
        self._timers: dict[RequestHandler, asyncio.TimerHandle] = {}  # oldest first

    def watch(self, connection: RequestHandler) -> RequestHandler:
        """Starts a timer that closes a client's connection unless a request's headers arrive within `timeout_s`.

        If `limit` idle connections have such a timer already, the oldest is closed. Returns the connection.
        """
        if len(self._timers) >= self._limit:
            self._close(next(iter(self._timers)))
        self._timers[connection] = asyncio.get_running_loop().call_later(self._timeout_s, self._close, connection)
        return connection

    @property
    def middleware(self) -> Middleware:
        @web.middleware
        async def spare(
            request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
        ) -> web.StreamResponse:
            self._forget(request.protocol)
            try:
                return await handler(request)
            finally:
                if request.transport is not None:
                    self.watch(request.protocol)

        return spare

    def _close(self, connection: RequestHandler) -> None:
        self._forget(connection)
        # The close is deferred, because a connection that has only just been accepted has no transport to close yet.
        asyncio.get_running_loop().call_soon(connection.force_close)

    def _forget(self, connection: RequestHandler) -> None:
        if timer := self._timers.pop(connection, None):
            timer.cancel()
