"""Request bodies: reading and parsing them within the limits, and appending the proxy's fields to them."""

import asyncio
import codecs
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from policies.prompts.fingerprint import Json
from proxy.errors import Code, ProxyError
from proxy.settings import Settings

_OBJECT_BYTES, _ARRAY_BYTES, _VALUE_BYTES, _KEY_BYTES = 256, 128, 64, 96  # about what Python needs for each
_PARSED_BYTES = {b"{": _OBJECT_BYTES, b"[": _ARRAY_BYTES, b",": _VALUE_BYTES, b":": _KEY_BYTES}
_PARSED_LIMIT_BYTES = 256 * 2**20
_LARGE_BYTES = 2**20


class _Named(msgspec.Struct):
    model: str = ""


class _Identified(msgspec.Struct):
    id: str = ""


class Budget:
    """Counts and limits the bytes of all requests and replies that are held in memory at one time."""

    def __init__(self, limit: int, reclaim: Callable[[], bool]) -> None:
        """Creates a memory budget of `limit` bytes, which all requests and replies in progress share.

        `reclaim` is called when the budget runs out. It frees something that can be spared, and says whether it found
        any.
        """
        self.limit, self.reclaim = limit, reclaim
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
        while self._budget.used + size > self._budget.limit and self._budget.reclaim():
            pass
        if self._budget.used + size > self._budget.limit:
            limit = self._budget.limit
            raise ProxyError(Code.BUFFERS_FULL, f"the requests in progress fill all {limit} bytes of --max-buffered")
        self._budget.used += size
        self.used += size

    def take_estimate(self, size: int) -> None:
        """Charges an estimated number of bytes to one request's share of the proxy's memory budget.

        The charge is cut so that it never takes the share above half of the budget. That leaves a request that runs
        alone room for its body and its reply. Raises ProxyError if the budget is used up.
        """
        self.take(min(size, max(0, self._budget.limit // 2 - self.used)))


async def read_body(request: web.BaseRequest, settings: Settings, share: Share) -> bytes:
    """Reads and returns a request's body, decompressed, and charges its size to the request's `share` of memory.

    Raises ProxyError if the body is too large, is malformed or stops arriving, or if the memory budget is used up.
    """
    limit = settings.max_body_size
    too_large = f"the request body is larger than {limit} bytes (--max-body-size)"
    if (request.content_length or 0) > limit:
        raise ProxyError(Code.BODY_TOO_LARGE, too_large)
    chunks, size = [], 0
    try:
        while not request.content.at_eof():
            async with asyncio.timeout(settings.client_timeout):
                chunk = await request.content.readany()
            size += len(chunk)
            if size > limit:
                raise ProxyError(Code.BODY_TOO_LARGE, too_large)
            share.take(len(chunk))
            if size > _LARGE_BYTES:
                share.take_estimate(3 * len(chunk))  # for the parsed strings, and two copies on the way to the server
            chunks.append(chunk)
    except TimeoutError:
        raise ProxyError(Code.CLIENT_TIMEOUT, "the request body stopped arriving (--client-timeout)") from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise ProxyError(Code.BAD_REQUEST, "the request body does not match its length or encoding") from None
    return b"".join(chunks)


def json_text(body: bytes) -> bytes:
    """Returns the part of a body that llama-server parses: the server skips a BOM, and stops at a NUL byte."""
    return body.removeprefix(codecs.BOM_UTF8).partition(b"\0")[0]


def is_large(body: bytes) -> bool:
    """True if work on a body belongs in a thread, since on the event loop it would hold up other clients."""
    return len(body) > _LARGE_BYTES


async def parse_object(body: bytes, settings: Settings, share: Share) -> Json:
    """Parses a body as a JSON object. Raises ProxyError if it is malformed, too deep or too large.

    A body of many small values takes far more memory than its bytes. For a large body that memory is counted before the
    parsing. For any other it is counted afterwards, which is much quicker.
    """
    if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in body[:2]:
        raise ProxyError(Code.BAD_REQUEST, "the request body is UTF-16 or binary; it must be JSON in UTF-8")
    if not is_large(text := json_text(body)):
        fields, size = _parse(text, settings.max_nesting)
        share.take_estimate(size)
        return fields
    size = await asyncio.to_thread(_values_bytes, text)
    if not text.isascii() or b"\\u" in text:
        size += 3 * len(text)  # one emoji makes Python store its whole string at four bytes a character
    if size > (limit := min(settings.max_buffered, max(_PARSED_LIMIT_BYTES, 4 * settings.max_body_size))):
        flag = "--max-buffered" if limit == settings.max_buffered else "--max-body-size"
        raise ProxyError(Code.BODY_TOO_LARGE, f"parsing the request body would take over {limit} bytes ({flag})")
    share.take_estimate(size)
    return (await asyncio.to_thread(_parse, text, settings.max_nesting))[0]


def named_model(body: bytes) -> str:
    """Returns the `model` field of a JSON request body, or "" if the field is missing or the body is malformed.

    The body's other values are skipped, and never become Python objects.
    """
    try:
        return msgspec.json.decode(json_text(body), type=_Named).model
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
        return ""


def named_reply(body: bytes) -> str:
    """Returns the `id` field of a JSON request body, or "" if the field is missing or the body is malformed.

    A request to `/v1/chat/completions/control` uses that field to name the running reply that it acts on.
    """
    try:
        return msgspec.json.decode(json_text(body), type=_Identified).id
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
        return ""


def with_fields(body: bytes, fields: Json) -> bytes:
    """Returns a JSON request body with `fields` appended to its object, whose other bytes stay as they are.

    An appended field overrides the client's, since llama-server takes the last of two equal keys.
    """
    if not fields:
        return body
    text = json_text(body)
    return b"".join((memoryview(text)[: text.rindex(b"}")], b",", msgspec.json.encode(fields)[1:]))


def integer(body: Json, *names: str) -> int | None:
    """Returns, as an integer, the first of the fields `names` that is set in a request body.

    Returns None if none is set, or if the first is no number. The number is read as llama-server reads it: a fraction
    is cut off, and the value wraps at 32 bits.
    """
    value = next((body[name] for name in names if body.get(name) is not None), None)
    return (int(value) + 2**31) % 2**32 - 2**31 if isinstance(value, int | float) else None


def _values_bytes(text: bytes) -> int:
    """Estimates how many bytes of memory a JSON text will take once it is parsed, not counting its strings' text."""
    size = 0
    unescaped, is_in_string = text.replace(b"\\\\", b"").replace(b'\\"', b""), False
    for start in range(0, len(unescaped), _LARGE_BYTES):
        pieces = unescaped[start : start + _LARGE_BYTES].split(b'"')
        syntax = b"".join(pieces[is_in_string::2])
        size += sum(syntax.count(mark) * cost for mark, cost in _PARSED_BYTES.items())
        is_in_string ^= len(pieces) % 2 == 0
    return size


def _parse(text: bytes, max_nesting: int) -> tuple[Json, int]:
    """Parses a JSON object, and returns it with an estimate of its bytes in memory, not counting its strings' text."""
    too_deep = f"the request body nests deeper than {max_nesting} levels (--max-nesting)"
    try:
        value = msgspec.json.decode(text)  # orjson would first reserve twelve times the text's size
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ProxyError(Code.BAD_REQUEST, f"the request body is not valid JSON: {error}") from None
    except RecursionError:
        raise ProxyError(Code.BAD_REQUEST, too_deep) from None
    if not isinstance(value, dict):
        raise ProxyError(Code.BAD_REQUEST, "the request body must be a JSON object")
    level: list[Any] = [value]
    size = 0
    for _ in range(max_nesting):
        children = [*chain.from_iterable(parent.values() if type(parent) is dict else parent for parent in level)]
        size += len(level) * _OBJECT_BYTES + len(children) * (_VALUE_BYTES + _KEY_BYTES)
        if not (level := [child for child in children if type(child) is dict or type(child) is list]):
            return value, size
    raise ProxyError(Code.BAD_REQUEST, too_deep)
