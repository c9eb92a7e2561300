"""Keeps `POST /slots/ID` as closed as the user's own command has it.

The proxy adds `--slot-save-path` for itself. That must not let a client write files, or replace a slot's state.
"""

import re
from urllib.parse import quote

import orjson
from aiohttp import web
from yarl import URL

from proxy import headers
from proxy.http.downstream import Downstream
from proxy.llama.client import NO_REUSE, Llama, Refused

_ESCAPE = re.compile(rb"%u(?P<wide>[0-9a-fA-F]{4})|%(?P<byte>[0-9a-fA-F]{2})")
_ROUTE = re.compile(r"/slots/[^/]*/?")
_NO_SUCH_SLOT, _NO_SUCH_ROUTE = "/slots/none", "/slots/none/none"
_MESSAGE = "This server does not support slots action. Start it with `--slot-save-path`"
_NOT_SUPPORTED = orjson.dumps({"error": {"code": 501, "message": _MESSAGE, "type": "not_supported_error"}})


def in_plain_spelling(request: web.Request, api_prefix: str) -> web.Request:
    """Returns the request with its path's escapes decoded as llama-server would, if the path is under `/slots/`.

    The server also decodes `%uXXXX`, so the proxy would otherwise miss such a route. Other requests are unchanged.
    """
    raw = request.rel_url.raw_path
    if "%" not in raw:
        return request
    path = quote(_ESCAPE.sub(_unescape, raw.encode(errors="surrogateescape")))
    if not path.startswith(f"{quote(api_prefix)}/slots/"):
        return request
    return request.clone(rel_url=URL.build(path=path, query_string=request.rel_url.raw_query_string, encoded=True))


async def refuse(request: web.BaseRequest, body: bytes, llama: Llama, downstream: Downstream) -> None:
    """Refuses a client's request to save, restore or erase a slot, as a server without `--slot-save-path` would.

    The request is sent to the server for a slot that cannot exist. So the server still judges the API key and a
    router's model, and sets its own headers. Only its complaint about the slot is replaced, which comes right after its
    test for the flag.
    """
    path = _NO_SUCH_SLOT if _ROUTE.fullmatch(request.rel_url.raw_path) else _NO_SUCH_ROUTE
    sent = headers.for_upstream(request.headers)
    sent.popall("Accept-Encoding", None)
    sent.update(NO_REUSE)
    async with llama.open("POST", f"{path}?{request.rel_url.raw_query_string}", sent, body or None) as response:
        answer = Refused(response.status, await response.read(), response.headers)
    if answer.message == "Invalid slot ID":
        answer = Refused(501, _NOT_SUPPORTED, answer.headers)
    await downstream.send(answer.status, answer.headers, answer.body)


def _unescape(match: re.Match[bytes]) -> bytes:
    if match["byte"]:
        return bytes([int(match["byte"], 16)])
    return chr(int(match["wide"], 16)).encode(errors="ignore")  # the server drops a surrogate too
