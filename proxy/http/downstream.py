"""Writes the reply to one client, with deadlines and keep-alives. A reply that is cut never looks complete."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

import orjson
from aiohttp import web

from proxy import clock
from proxy.errors import ClientGone
from proxy.headers import for_client

EARLY_HEADERS_S = 3.0  # until then, an error can still come with its own status


class Downstream:
    def __init__(self, request: web.BaseRequest, timeout_s: float) -> None:
        self._request = request
        self._timeout_s = timeout_s
        self._written_at = 0.0
        self._ends_event = True
        self._opening = asyncio.Lock()
        self.is_open = self.is_resumable = False
        self.response = web.StreamResponse()
        self.own_headers: Callable[[], Mapping[str, str]] = dict
        self.has_content = False  # once this is set, the request cannot be tried again

    @property
    def is_between_events(self) -> bool:
        return self.response.content_type == "text/event-stream" and self._ends_event

    async def open(self, status: int, headers: Mapping[str, str]) -> None:
        async with self._opening:
            if not self.is_open:
                self.response.set_status(status)
                self.response.headers.extend(for_client(headers))
                self.response.headers.update(self.own_headers())
                if self.response.headers.get("Content-Type", "").startswith("text/event-stream"):
                    self.response.headers.setdefault("X-Accel-Buffering", "no")  # or nginx holds the events back
                    self.response.headers.popall("Content-Length", None)  # the proxy may add to a stream
                self._written_at, self.is_open = clock.now(), True
                await self._in_time(partial(self.response.prepare, self._request))

    async def write(self, data: bytes) -> None:
        self.has_content = True
        self._ends_event = data.endswith(b"\n\n")
        self._written_at = clock.now()
        await self._write(data)

    async def write_comment(self, data: bytes) -> None:
        await self._write(data)

    async def send(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        sized = for_client(headers)
        sized["Content-Length"] = str(len(body))
        await self.open(status, sized)
        await self.write(body)

    async def send_json(self, status: int, headers: Mapping[str, str], body: object) -> None:
        await self.send(status, {"Content-Type": "application/json", **headers}, orjson.dumps(body))

    async def end(self) -> None:
        await self._in_time(self.response.write_eof)

    def cut(self) -> None:
        """Closes the connection without ending the body, so that no client takes what it got for a whole answer."""
        if self._request.transport is not None:
            self._request.transport.close()

    async def keep_alive(
        self,
        interval_s: float,
        event: Callable[[], bytes],
        early_headers: Callable[[], Awaitable[Mapping[str, str] | None]],
    ) -> None:
        """Keeps a client's stream alive by writing `event()` after each `interval_s` of silence, until cancelled.

        If the reply has not begun after a few seconds, its headers are sent early. `early_headers` gives those headers,
        or None while the server might still refuse the request.
        """
        await asyncio.sleep(first_s := min(interval_s, EARLY_HEADERS_S))
        try:
            while True:
                if not self.is_open and (headers := await early_headers()) is not None:
                    await self.open(200, {**headers, "Content-Type": "text/event-stream"})
                due_s = self._written_at + interval_s - clock.now()
                if self.is_open and due_s <= 0:
                    self._written_at = clock.now()
                    if self.is_between_events:
                        await self.write_comment(event())
                await asyncio.sleep(due_s if due_s > 0 else interval_s if self.is_open else first_s)
        except ClientGone:
            return

    async def _write(self, data: bytes) -> None:
        await self._in_time(partial(self.response.write, data))

    async def _in_time(self, write: Callable[[], Awaitable[object]]) -> None:
        try:
            async with asyncio.timeout(self._timeout_s):
                await write()
        except (TimeoutError, ConnectionError):
            if self._request.transport is not None:
                self._request.transport.abort()
            raise ClientGone from None
