"""The headers of a reply that the proxy begins in the server's place."""

import asyncio
import contextlib

from aiohttp import web

from proxy.headers import for_client
from proxy.llama.client import Llama, Unreachable
from proxy.upstream.fleet import Fleet

_PATIENCE_S = 1.0
_OF_ONE_REPLY = ("content-length", "content-type", "content-encoding", "date", "etag", "last-modified", "retry-after")


async def server_headers(llama: Llama, request: web.BaseRequest) -> dict[str, str]:
    """Returns the headers that the server, and any gateway before it, would put on every reply to this client.

    A browser could not read a reply without them. So for a request with an `Origin` the call waits as long as it takes,
    and may raise Unreachable. Any other request gets no headers from a slow or lost server.
    """
    origin = {"Origin": request.headers["Origin"]} if "Origin" in request.headers else {}
    try:
        async with (
            asyncio.timeout(None if origin else _PATIENCE_S),
            llama.open("GET", "/health", origin, None) as reply,
        ):
            await reply.read()
    except (TimeoutError, Unreachable):
        if origin:
            raise
        return {}
    return {name: value for name, value in for_client(reply.headers).items() if name.lower() not in _OF_ONE_REPLY}


async def fleet_headers(fleet: Fleet, request: web.BaseRequest) -> dict[str, str]:
    """Returns the headers, such as CORS ones, that llama-server puts on every reply, for a reply of the proxy's own.

    Any one of the servers is asked. The result is empty if that server is unreachable.
    """
    with contextlib.suppress(Unreachable):
        return await server_headers(fleet.any_for("").llama, request)
    return {}
