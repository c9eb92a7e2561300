"""Streams that outlive their connection, as llama-server's own web page asks for with `X-Conversation-Id`.

The proxy keeps them itself. The server would know a stream only once it is forwarded, and its byte offsets would miss
all that the proxy adds.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from aiohttp import web

from policies.prompts.fingerprint import Json
from proxy import clock
from proxy.errors import ClientGone
from proxy.http.bodies import Budget
from proxy.http.downstream import Downstream
from proxy.llama import sse

# The server has the same two limits.
_KEPT_BYTES = 4 * 2**20
_KEPT_S = 300


class Recording(Downstream):
    """A reply that, while `is_resumable`, is kept for later readers and goes on when its first client has left."""

    def __init__(self, request: web.BaseRequest, timeout_s: float, budget: Budget) -> None:
        super().__init__(request, timeout_s)
        self._budget = budget
        self._kept = bytearray()
        self._grew = asyncio.Event()
        self._has_left = False
        self.dropped_bytes = 0
        self.started_at, self.ended_at = clock.now(), 0.0
        self.task: asyncio.Task[object] | None = None

    async def send(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        """Sends the client a whole reply at once, such as an error that came before its stream began.

        An error is also recorded as a stream event, for clients that resume the stream later.
        """
        if status != 200 and self.is_resumable:
            self._keep(sse.encode(sse.json_object(body)))
        await super().send(status, headers, body)

    def leave(self) -> None:
        self._has_left = True

    def finish(self) -> None:
        self.ended_at = self.ended_at or clock.now()
        self._grew.set()

    def describe(self, name: str) -> Json:
        return {
            "conversation_id": name,
            "is_done": bool(self.ended_at),
            "total_bytes": self.dropped_bytes + len(self._kept),
            "started_at": int(self.started_at),
            "completed_at": int(self.ended_at),
        }

    async def replay(self, offset: int, reader: Downstream) -> None:
        while offset >= self.dropped_bytes:
            if data := bytes(self._kept[offset - self.dropped_bytes :]):
                offset += len(data)
                await reader.write(data)
            elif self.ended_at:
                return
            else:
                self._grew.clear()
                await self._grew.wait()

    def discard(self) -> None:
        """Stops recording a resumable stream, and gives its recorded bytes back to the memory budget.

        Clients that are reading the recording may still finish.
        """
        self._budget.used -= len(self._kept)
        self.is_resumable = False

    async def _write(self, data: bytes) -> None:
        if self.response.status == 200 and self.is_resumable:
            self._keep(data)
        await super()._write(data)

    async def _in_time(self, write: Callable[[], Awaitable[object]]) -> None:
        try:
            if self._has_left:
                raise ClientGone
            await super()._in_time(write)
        except ClientGone:
            self.leave()
            if not self.is_resumable:
                raise

    def _keep(self, data: bytes) -> None:
        room = _KEPT_BYTES if self._budget.used < self._budget.limit else max(len(self._kept), len(data))
        self._kept += data
        excess = max(0, len(self._kept) - room)
        del self._kept[:excess]
        self.dropped_bytes += excess
        self._budget.used += len(data) - excess
        self._grew.set()


class Recordings:
    """All resumable streams, by the API key that began each and by its name."""

    def __init__(self) -> None:
        self._all: dict[tuple[str, str], Recording] = {}
        self._expiries: dict[tuple[str, str], asyncio.TimerHandle] = {}

    def get(self, owner: str, name: str) -> Recording | None:
        return self._all.get((owner, name))

    def look_up(self, owner: str, names: list[str]) -> list[Json]:
        """Returns the state (size, times, whether done) of each recorded stream that has this owner and one of `names`.

        The owner is the hash of an API key. A name also matches its variants `NAME::MODEL`.
        """
        asked = set(names)
        own = ((name, recording) for (key, name), recording in self._all.items() if key == owner)
        return [recording.describe(name) for name, recording in own if asked & {name, name.partition("::")[0]}]

    def forget_oldest(self) -> bool:
        """Frees memory by dropping the recorded stream that finished first, and returns False if none has finished."""
        for key in self._expiries:
            self.forget(*key)
            return True
        return False

    def add(self, owner: str, name: str, recording: Recording) -> None:
        """Registers a stream's recording under its owner and name, so that a client can resume the stream later.

        The recording is dropped some minutes after the stream ends. Call this from the task that writes the recording.
        """

        def on_end(_: object) -> None:
            recording.finish()
            if self.get(owner, name) is recording:
                kept_s = _KEPT_S if recording.response.status == 200 else 0
                self._expiries[owner, name] = asyncio.get_running_loop().call_later(kept_s, self.forget, owner, name)

        self._all[owner, name], recording.is_resumable = recording, True
        recording.task = asyncio.current_task()
        assert recording.task is not None
        recording.task.add_done_callback(on_end)

    def stop(self, owner: str, name: str) -> None:
        if (recording := self.get(owner, name)) and recording.task is not None:
            recording.task.cancel()
        self.forget(owner, name)

    def forget(self, owner: str, name: str) -> None:
        if expiry := self._expiries.pop((owner, name), None):
            expiry.cancel()
        if recording := self._all.pop((owner, name), None):
            recording.discard()
