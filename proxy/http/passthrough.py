"""Passes on every route that the proxy does not steer. A request that takes or changes slots waits until it is safe."""

import contextlib
import re
import unicodedata
from collections.abc import Callable, Mapping

import aiohttp
from aiohttp import web

from policies.calls import Answered
from policies.commands import Send
from policies.events import Request
from policies.records import NAME_PREFIX
from proxy import headers
from proxy.errors import Code, ProxyError
from proxy.http import bodies, slot_routes
from proxy.http.downstream import Downstream
from proxy.http.incoming import target_of
from proxy.http.server_headers import fleet_headers
from proxy.llama.client import NO_REUSE, Llama
from proxy.settings import Settings
from proxy.telemetry.trace import Trace
from proxy.upstream.connection import Connection
from proxy.upstream.fleet import Fleet, RoutedClient
from proxy.upstream.upstream import Upstream

_Reply = tuple[int, Mapping[str, str], bytes]
_TAKES_SLOTS = re.compile(r"(/v1)?/(embeddings?|rerank(ing)?|audio/transcriptions|systemone)")
_IS_THE_ROUTERS_OWN = re.compile(r"/|(/v1)?/(health|models.*)")
_SLOT_ACTION = re.compile(r"/slots/.*", re.DOTALL)
_CONTROL = "/v1/chat/completions/control"
_SLOT_ID = re.compile(r"/slots/(\d{1,6})")


async def relay(
    request: web.BaseRequest,
    body: bytes,
    upstream: Upstream,
    downstream: Downstream,
    see: Callable[..., None] | None = None,
) -> int:
    """Passes a request to a server unchanged, copies the reply to the client, and returns the reply's HTTP status.

    The caller must end the reply.
    """
    async with _opened(request, body, upstream.llama, keeps_stream=downstream.is_resumable) as response:
        await downstream.open(response.status, response.headers)
        async for chunk in response.content.iter_any():
            if see is not None:
                see(chunk, is_stream=response.content_type == "text/event-stream")
            await downstream.write(chunk)
        return response.status


def _opened(
    request: web.BaseRequest, body: bytes, llama: Llama, *, keeps_stream: bool = False
) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
    sent = headers.for_upstream(request.headers)
    sent.update(NO_REUSE)
    if keeps_stream:
        sent.popall(headers.RESUME_HEADER)
    return llama.open(request.method, target_of(request), sent, body or None)


async def pass_through(
    request: web.BaseRequest, body: bytes, share: bodies.Share, fleet: Fleet, downstream: Downstream
) -> None:
    path, is_post = request.path, request.method == "POST"
    credentials = headers.credentials_of(request.headers)
    model = bodies.named_model(body) if is_post else request.query.get("model", "")
    if request.method == "GET" and path in ("/models", "/v1/models") and len(fleet.upstreams) > 1:
        await downstream.send_json(200, await fleet_headers(fleet, request), await fleet.models(credentials))
    elif is_post and fleet.settings.closes_slot_routes and _SLOT_ACTION.fullmatch(path):
        upstream = fleet.any_for(model)
        async with upstream.keeping_loaded(model, request.query):
            await slot_routes.refuse(request, body, upstream.llama, downstream)
    elif is_post and (_TAKES_SLOTS.fullmatch(path) or _SLOT_ACTION.fullmatch(path) or path == "/lora-adapters"):
        upstreams = await fleet.serving(model, credentials)
        wanted = await _request_for(request, body, share, fleet.settings)
        # Adapters change on every server. Work that any server can do goes to one of them.
        for only in upstreams if wanted.changes_adapters else [upstreams[0] if wanted.width else None]:
            await fleet.run(
                wanted, client := _SlotUser(request, body, model, fleet, only), [only] if only else upstreams
            )
            if client.reply[0] != 200:
                break
        await downstream.send(*client.reply)
    else:
        writer = _writer_of(bodies.named_reply(body), fleet) if path == _CONTROL else None
        upstream = writer or fleet.any_for(model)
        async with upstream.keeping_loaded("" if _IS_THE_ROUTERS_OWN.fullmatch(path) else model, request.query):
            await relay(request, body, upstream, downstream)
    await downstream.end()


def _writer_of(reply_id: str, fleet: Fleet) -> Upstream | None:
    """Returns the server that is streaming the reply with this id, or None if there is none.

    The proxy's own records are searched, since asking each server in turn would wake those that sleep.
    """
    urls = {trace.upstream for trace in fleet.driver.journal.running.values() if trace.reply_id == reply_id}
    return next((upstream for upstream in fleet.upstreams if upstream.url in urls), None)


async def _request_for(request: web.BaseRequest, body: bytes, share: bodies.Share, settings: Settings) -> Request:
    if request.path == "/lora-adapters":
        return Request(generates=False, changes_adapters=True)
    if not _SLOT_ACTION.fullmatch(request.path):
        return Request(generates=False, width=0, bound_tokens=len(body))
    if (slot := _SLOT_ID.fullmatch(request.path)) is None:
        raise ProxyError(Code.BAD_REQUEST, "the slot id must be a number")
    if request.content_type.startswith("multipart/"):
        raise ProxyError(Code.BAD_REQUEST, "the request body must be a JSON object")
    name = str((await bodies.parse_object(body, settings, share)).get("filename", "")) if body.strip() else ""
    if unicodedata.normalize("NFKC", name).casefold().startswith(NAME_PREFIX):
        raise ProxyError(Code.FORBIDDEN, f"file names that start with {NAME_PREFIX} are the proxy's own")
    return Request(generates=False, client_slot=int(slot[1]))


class _SlotUser(RoutedClient):
    """A request that takes or changes slots outside the generation routes, such as an embedding or a slot action.

    Its whole reply is read before any is sent on, so that a slow client holds no slot.
    """

    reply: _Reply

    def __init__(self, request: web.BaseRequest, body: bytes, model: str, fleet: Fleet, only: Upstream | None) -> None:
        super().__init__(Trace("other"), model, request.query)
        self._request, self._body, self._fleet, self._only = request, body, fleet, only

    async def upstreams(self) -> list[Upstream]:
        serving = await self._fleet.serving(self.model, headers.credentials_of(self._request.headers))
        return [self._only] if self._only else serving

    async def only_relay(self, upstream: Upstream) -> None:
        await self._fetch(upstream.llama)

    async def forward(self, command: Send, connection: Connection) -> Answered:
        await self._fetch(connection.llama)
        return Answered()

    async def count(self, connection: Connection) -> int:
        """Counts the tokens of the request's whole JSON body, as an upper bound on the tokens of the texts in it."""
        return len(await connection.llama.tokenize(self._body.decode(errors="replace")))

    async def _fetch(self, llama: Llama) -> None:
        async with _opened(self._request, self._body, llama) as response:
            self.reply = response.status, response.headers, await response.read()
