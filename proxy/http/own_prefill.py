"""Shows a client the prefill that the proxy made for its request, as the server would have shown its own."""

import asyncio
import contextlib
from collections.abc import Callable

import orjson

from policies.prompts.fingerprint import Json
from proxy import clock
from proxy.errors import ClientGone
from proxy.http.downstream import EARLY_HEADERS_S
from proxy.http.incoming import Incoming
from proxy.http.server_headers import server_headers
from proxy.llama import sse
from proxy.llama.client import Llama, ServerError


class OwnPrefill:
    def __init__(self, incoming: Incoming) -> None:
        self._incoming = incoming
        self._tokens, self._seconds = 0, 0.0
        self._cached: int | None = None  # the tokens that the proxy's first prefill request found cached
        self._started_at = 0.0
        self._held = -1
        self._unsent: list[bytes] = []
        self._sending: asyncio.Task[None] | None = None
        self._is_accepted = asyncio.Event()
        self._may_open_at = clock.now() + EARLY_HEADERS_S

    def count(self, tokens: int, seconds: float) -> None:
        self._tokens += max(0, tokens)
        self._seconds += seconds

    def show(self, llama: Llama, total: int, reused: int, held: int) -> None:
        """Sends the progress of the proxy's prefill to a streaming client that asked for `return_progress`.

        The events are sent in the background, since a slow client must not hold the prefill up.
        """
        incoming, is_first = self._incoming, self._cached is None
        if not incoming.is_stream or incoming.fields.get("return_progress") is not True or held == self._held:
            return
        if self._cached is None:
            self._cached, self._started_at = reused, clock.now()
        self._held = held
        progress = {"total": total, "cache": min(reused, self._cached), "processed": held, "time_ms": self._waited_ms()}
        if event := incoming.dialect.progress_event(progress, is_first=is_first):
            self._unsent.append(event)
            if self._sending is None or self._sending.done():
                self._sending = asyncio.create_task(self._send(llama))

    async def flush(self) -> None:
        """Waits until all events about the progress of the proxy's own prefill have been sent to the client.

        Call it once the server has accepted the request, and before the server's own events are relayed.
        """
        if self._sending is not None:
            self._is_accepted.set()
            await self._sending

    def stop(self) -> None:
        if self._sending is not None:
            self._sending.cancel()

    def add_to(self, data: bytes) -> bytes:
        """Returns a server's event or whole reply, with the proxy's prefill for this request added to its statistics.

        The server reports those tokens as cached. They are counted as prefilled instead, and their time is added.
        """
        if not self._tokens:
            return data
        data = _edit(data, b"timings", self._edit_timings)
        data = _edit(data, b"prompt_progress", self._edit_progress)
        if self._incoming.dialect.name == "messages":
            return _edit(data, b"usage", lambda usage: self._move(usage, "cache_read_input_tokens", "input_tokens"))
        for name in (b"prompt_tokens_details", b"input_tokens_details"):
            data = _edit(data, name, lambda details: self._move(details, "cached_tokens", None))
        return data

    def _move(self, counts: Json, cached: str, prefilled: str | None) -> None:
        moved = min(self._tokens, max(0, counts[cached]))
        counts[cached] -= moved
        if prefilled is not None:
            counts[prefilled] += moved

    def _edit_timings(self, timings: Json) -> None:
        self._move(timings, "cache_n", "prompt_n")
        milliseconds = timings["prompt_ms"] = round(timings["prompt_ms"] + 1e3 * self._seconds, 3)
        if milliseconds > 0 and timings["prompt_n"] > 0:
            timings["prompt_per_token_ms"] = milliseconds / timings["prompt_n"]
            timings["prompt_per_second"] = 1e3 * timings["prompt_n"] / milliseconds

    def _edit_progress(self, progress: Json) -> None:
        self._move(progress, "cache", None)
        progress["time_ms"] = max(progress["time_ms"], self._waited_ms())

    def _waited_ms(self) -> int:
        return int(1e3 * (clock.now() - self._started_at)) if self._started_at else 0

    async def _send(self, llama: Llama) -> None:
        downstream = self._incoming.downstream
        with contextlib.suppress(ClientGone, ServerError):
            if not downstream.is_open:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._is_accepted.wait(), self._may_open_at - clock.now())
                headers = await server_headers(llama, self._incoming.request)
                await downstream.open(200, headers | {"Content-Type": "text/event-stream"})
            while self._unsent:
                await downstream.write_comment(self._unsent.pop(0))


def _edit(data: bytes, name: bytes, change: Callable[[Json], None]) -> bytes:
    """Returns the JSON bytes `data` with `change` applied to the last object whose key is `name`.

    Every other byte is left alone. The object must hold only numbers.
    """
    if (key := data.rfind(b'"%b":{' % name)) < 0:
        return data
    start = key + len(name) + 3
    end = data.find(b"}", start) + 1
    counts = sse.json_object(data[start:end])
    try:
        change(counts)
    except (KeyError, TypeError):
        return data
    return data[:start] + orjson.dumps(counts) + data[end:]
