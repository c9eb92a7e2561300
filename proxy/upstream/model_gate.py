"""Keeps a router from unloading a model between two calls of one turn.

A router that is full unloads a model as soon as no call to it is open. So a request for a further model waits here,
as it would have waited at the router while the others' requests were open.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator


class ModelGate:
    def __init__(self) -> None:
        self.in_use: set[str] = set()
        self._waiting: dict[str, asyncio.Event] = {}  # in order of arrival
        self._users: Counter[str] = Counter()

    @contextlib.asynccontextmanager
    async def using(self, model: str, limit: int, *, waits: bool) -> AsyncIterator[None]:
        """Marks a model as in use for the `async with` block, after waiting until fewer than `limit` others are in use.

        `limit` is how many models the router (a llama-server with several) keeps loaded, so the wait keeps it from
        unloading one in use. `waits` is False for a request that cannot cause a load, and such a request does not wait.
        """
        self._users[model] += 1
        try:
            if not waits and model not in self._waiting:
                self.in_use.add(model)
            elif waits and model not in self.in_use:
                admitted = self._waiting.setdefault(model, asyncio.Event())
                self._admit(limit)
                await admitted.wait()
            yield
        finally:
            self._users[model] -= 1
            if not self._users[model]:
                del self._users[model]
                self.in_use.discard(model)
                self._waiting.pop(model, None)
                self._admit(limit)

    def _admit(self, limit: int) -> None:
        for model in list(self._waiting)[: max(0, limit - len(self.in_use))]:
            self.in_use.add(model)
            self._waiting.pop(model).set()
