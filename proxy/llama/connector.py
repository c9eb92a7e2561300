"""Connections to llama-server, which sends even a 204 or a 304 chunked when it passes on another host's reply."""

import re
from functools import partial

import aiohttp
from aiohttp.client_proto import ResponseHandler

_WITHOUT_BODY = re.compile(rb"HTTP/1\.[01] [23]04 ")


class Connector(aiohttp.TCPConnector):
    def __init__(self, idle_s: float) -> None:
        super().__init__(limit=0, keepalive_timeout=idle_s)
        protocol: type[ResponseHandler] = _Replies
        self._factory = partial(protocol, loop=self._loop)  # aiohttp has no public way to choose the protocol


class _Replies(ResponseHandler):
    _ends_with_head = False

    def data_received(self, data: bytes) -> None:
        """Passes received bytes to aiohttp's HTTP parser, and works around a 204 or 304 reply that is sent chunked.

        Such a reply can have no body, so aiohttp takes its stray last chunk for a broken next reply, and drops all that
        it has read in the same call. So that reply's headers are passed alone, and its connection is not reused.
        """
        if self._ends_with_head or _WITHOUT_BODY.match(data):
            self._ends_with_head = True
            self.force_close()
            head, end, rest = data.partition(b"\r\n\r\n")
            if rest:
                super().data_received(head + end)
                data = rest
        super().data_received(data)
