"""Checks API keys with the server, which alone says which are good. A request always goes up with its client's key."""

from collections.abc import Mapping
from typing import Any

from cachetools import LRUCache

from proxy import clock
from proxy.headers import key_digest
from proxy.llama.client import Llama, Refused, bearer
from proxy.telemetry.logs import warn_once

DENIED = (401, 403)  # a gateway may say either
_TRUSTED_S = 10.0
_MAX_KEYS = 1024
_KEY_FILE_HINT = "if the key comes from an --api-key-file, save that without a BOM or CRLF: the server keeps both"


class Access:
    def __init__(self, anonymous: Llama, own_key: str | None) -> None:
        self._anonymous = anonymous
        self._own = bearer(own_key)
        self._accepted_at: LRUCache[str, float] = LRUCache(_MAX_KEYS)
        if own_key:
            self._accepted_at[key_digest(self._own)] = 0.0
        self.is_needed = False
        self.is_known = False  # the server has shown whether it wants a key
        self.llama = anonymous  # makes the proxy's own calls, with its own key or else one that a client proved good

    @property
    def is_usable(self) -> bool:
        return not self.is_needed or bool(self.llama.credentials)

    async def read_props(self) -> Any:
        """Returns the server's `/props`, and finds out on the way whether the server wants a key."""
        attempts = [self.llama.credentials, self._own] if self.is_needed else [{}, self._own]
        for credentials in attempts[:1] if attempts[0] == attempts[1] else attempts:
            try:
                props = await self._anonymous.using(credentials).get("/props")
            except Refused as refusal:
                if refusal.status not in DENIED:
                    self.is_known |= refusal.status < 500
                    raise
                unauthorized = refusal
                self.is_needed = self.is_known = True
                if credentials and credentials == self._own:
                    self._accepted_at.pop(key_digest(credentials), None)
                    url = self._anonymous.url
                    warn_once("upstream refuses --upstream-api-key", url, upstream=url, why=_KEY_FILE_HINT)
            else:
                self.llama, self.is_needed, self.is_known = self._anonymous.using(credentials), bool(credentials), True
                return props
        self.llama = self._anonymous
        raise unauthorized

    async def check(self, credentials: Mapping[str, str]) -> None:
        """Checks an API key with the server, and raises the server's refusal unless it accepts the key or wants none.

        A key that was accepted is not checked again for some seconds.
        """
        digest = key_digest(credentials) if self.is_needed else None
        if digest is None or clock.now() - self._accepted_at.get(digest, 0.0) < _TRUSTED_S:
            return
        try:
            await self._try(credentials)
        except Refused as refusal:
            if refusal.status in DENIED:
                self._accepted_at.pop(digest, None)
            raise
        self._accepted_at[digest] = clock.now()
        if not self.llama.credentials:
            self.llama = self._anonymous.using(credentials)

    async def _try(self, credentials: Mapping[str, str]) -> None:
        llama = self._anonymous.using(credentials)
        try:
            await llama.get_when_awake("/props")
        except Refused as refusal:
            # Another kind of server lacks `/props`. Its list of models tests the key only if that list needs a key.
            if refusal.status not in (400, 404) or not await self._guards_models():
                raise
            await llama.get_soon("/v1/models")

    async def _guards_models(self) -> bool:
        try:
            await self._anonymous.get_soon("/v1/models")
        except Refused as refusal:
            return refusal.status in DENIED
        return False

    def was_accepted(self, credentials: Mapping[str, str]) -> bool:
        """Tells whether the server has ever accepted this key, and has not refused it since.

        The proxy's own key counts as accepted until the server refuses it.
        """
        return key_digest(credentials) in self._accepted_at

    def expire(self) -> None:
        """Marks every accepted API key to be checked again at its next use, after the server has gone down.

        The server may come back with other keys, or with none.
        """
        self._accepted_at.update(dict.fromkeys(self._accepted_at, 0.0))
        self.llama = self._anonymous
