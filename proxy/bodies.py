"""Request bodies: reading them within the limits, and the one change that the proxy makes to them."""

import asyncio
import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import orjson
from aiohttp import web
from aiohttp.http import HttpProcessingError

from policies.prompts import Json
from proxy.errors import Code, ProxyError
from proxy.settings import Settings


class Budget:
    """The bytes of all requests and replies that are held in memory at one time."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0

    @contextmanager
    def share(self) -> Iterator["Share"]:
        share = Share(self)
        try:
            yield share
        finally:
            self.used -= share.used


class Share:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.used = 0

    def take(self, size: int) -> None:
        if self._budget.used + size > self._budget.limit:
            limit = self._budget.limit
            raise ProxyError(Code.BUFFERS_FULL, f"the requests in progress fill all {limit} bytes of --max-buffered")
        self._budget.used += size
        self.used += size


async def read_body(request: web.BaseRequest, settings: Settings, share: Share) -> bytes:
    """Decompressed, if it was compressed."""
    limit = settings.max_body_size
    too_large = ProxyError(Code.BODY_TOO_LARGE, f"the request body is larger than {limit} bytes (--max-body-size)")
    if (request.content_length or 0) > limit:
        raise too_large
    chunks, size = [], 0
    try:
        while not request.content.at_eof():
            async with asyncio.timeout(settings.client_timeout):
                chunk = await request.content.readany()
            size += len(chunk)
            if size > limit:
                raise too_large
            share.take(len(chunk))
            chunks.append(chunk)
    except TimeoutError:
        raise ProxyError(Code.CLIENT_TIMEOUT, "the request body stopped arriving (--client-timeout)") from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise ProxyError(Code.BAD_REQUEST, "the request body does not match its length or encoding") from None
    return b"".join(chunks)


def json_text(body: bytes) -> bytes:
    """llama-server's parser skips a BOM, and stops at a NUL byte."""
    return body.removeprefix(codecs.BOM_UTF8).partition(b"\0")[0]


def parse_object(body: bytes, max_nesting: int) -> Json:
    if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in body[:2]:
        raise ProxyError(Code.BAD_REQUEST, "the request body is UTF-16 or binary; it must be JSON in UTF-8")
    try:
        value = orjson.loads(json_text(body))
    except orjson.JSONDecodeError as error:
        raise ProxyError(Code.BAD_REQUEST, f"the request body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ProxyError(Code.BAD_REQUEST, "the request body must be a JSON object")
    if _is_deeper(value, max_nesting):
        raise ProxyError(Code.BAD_REQUEST, f"the request body nests deeper than {max_nesting} levels (--max-nesting)")
    return value


def with_slot(body: bytes, slot: int) -> bytes:
    """Appends `id_slot`, and so leaves every other byte alone. Of two equal keys the server takes the last."""
    text = json_text(body)
    return b"".join((memoryview(text)[: text.rindex(b"}")], b',"id_slot":%d}' % slot))


def integer(body: Json, *names: str) -> int | None:
    """The first of these fields that is set, as llama-server reads it: fractions are cut, and 32 bits wrap."""
    value = next((body[name] for name in names if body.get(name) is not None), None)
    return (int(value) + 2**31) % 2**32 - 2**31 if isinstance(value, int | float) else None


def _is_deeper(value: Json, limit: int) -> bool:
    level: list[Any] = [value]
    for _ in range(limit):
        children = (parent.values() if type(parent) is dict else parent for parent in level)
        level = [child for siblings in children for child in siblings if type(child) in (dict, list)]
        if not level:
            return False
    return True
