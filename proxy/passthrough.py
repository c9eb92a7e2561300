"""Every route that the proxy does not steer. Those that take or change slots still wait until that is safe."""

import contextlib
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import replace

import aiohttp
from aiohttp import web

from policies.contents import Scope
from policies.turns import Outcome, Turn
from proxy import bodies, headers
from proxy.downstream import Downstream
from proxy.errors import Code, Displaced, ProxyError, StationClosed
from proxy.executor import Executor
from proxy.fleet import Fleet
from proxy.incoming import target_of
from proxy.llama import NO_REUSE, Unreachable
from proxy.settings import Settings
from proxy.station import Station
from proxy.store import NAME_PREFIX
from proxy.trace import Trace
from proxy.upstream import Upstream

_Reply = tuple[int, Mapping[str, str], bytes]
_TAKES_SLOTS = re.compile(r"(/v1)?/(embeddings?|rerank(ing)?|audio/transcriptions|systemone)")
_IS_THE_ROUTERS_OWN = re.compile(r"/|(/v1)?/(health|models.*)")
_SLOT_ACTION = re.compile(r"/slots/.*", re.DOTALL)
_SLOT_ID = re.compile(r"/slots/(\d{1,6})")


async def relay(request: web.BaseRequest, body: bytes, upstream: Upstream, downstream: Downstream) -> int:
    """Returns the status. The caller ends the reply."""
    async with _opened(request, body, upstream, keeps_stream=downstream.is_resumable) as response:
        await downstream.open(response.status, response.headers)
        async for chunk in response.content.iter_any():
            await downstream.write(chunk)
        return response.status


def _opened(
    request: web.BaseRequest, body: bytes, upstream: Upstream, *, keeps_stream: bool = False
) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
    sent = headers.for_upstream(request.headers)
    sent.update(NO_REUSE)
    if keeps_stream:
        sent.popall(headers.RESUME_HEADER)
    return upstream.llama.open(request.method, target_of(request), sent, body or None)


async def pass_through(
    request: web.BaseRequest, body: bytes, share: bodies.Share, fleet: Fleet, downstream: Downstream
) -> None:
    path, is_post = request.path, request.method == "POST"
    credentials = headers.credentials_of(request.headers)
    model = bodies.named_model(body) if is_post else request.query.get("model", "")
    if request.method == "GET" and path in ("/models", "/v1/models") and len(fleet.upstreams) > 1:
        await downstream.send_json(200, {}, await fleet.models(credentials))
    elif is_post and (_TAKES_SLOTS.fullmatch(path) or _SLOT_ACTION.fullmatch(path) or path == "/lora-adapters"):
        upstreams = await fleet.serving(model, credentials)
        turn = await _turn_for(request, body, share, fleet.settings)
        await downstream.send(*await _on_upstreams(request, body, upstreams, model, turn))
    else:
        upstream = fleet.any_for(model)
        async with upstream.keeping_loaded("" if _IS_THE_ROUTERS_OWN.fullmatch(path) else model, request.query):
            await relay(request, body, upstream, downstream)
    await downstream.end()


async def _turn_for(request: web.BaseRequest, body: bytes, share: bodies.Share, settings: Settings) -> Turn:
    if request.path == "/lora-adapters":
        return Turn(needs_whole_server=True)
    if not _SLOT_ACTION.fullmatch(request.path):
        return Turn(width=0, bound_tokens=len(body))
    if (slot := _SLOT_ID.fullmatch(request.path)) is None:
        raise ProxyError(Code.BAD_REQUEST, "the slot id must be a number")
    if request.content_type.startswith("multipart/"):
        raise ProxyError(Code.BAD_REQUEST, "the request body must be a JSON object")
    name = str((await bodies.parse_object(body, settings, share)).get("filename", "")) if body.strip() else ""
    if unicodedata.normalize("NFKC", name).casefold().startswith(NAME_PREFIX):
        raise ProxyError(Code.FORBIDDEN, f"file names that start with {NAME_PREFIX} are the proxy's own")
    return Turn(client_slot=int(slot[1]))


async def _on_upstreams(
    request: web.BaseRequest, body: bytes, upstreams: list[Upstream], model: str, wanted: Turn
) -> _Reply:
    """Adapters change on every server. Work that any server can do goes to the first one that lives."""
    reply = None
    for upstream in upstreams:
        turn = replace(wanted, waits_for=[])
        try:
            async with upstream.keeping_loaded(model, request.query):
                if (station := await upstream.station(model, request.query)) is None:
                    reply = await _fetch(request, body, upstream)
                else:
                    reply = await _in_turn(request, body, upstream, station, turn)
        except (Unreachable, StationClosed):
            upstream.doubt()
            if turn.width or upstream is upstreams[-1]:
                raise
        if reply is not None and not (turn.needs_whole_server and reply[0] == 200):
            break
    assert reply is not None
    return reply


async def _fetch(request: web.BaseRequest, body: bytes, upstream: Upstream) -> _Reply:
    """The whole reply, so that a slow client holds no slot."""
    async with _opened(request, body, upstream) as response:
        return response.status, response.headers, await response.read()


async def _in_turn(request: web.BaseRequest, body: bytes, upstream: Upstream, station: Station, turn: Turn) -> _Reply:
    async def count() -> int:
        """Its texts have no more tokens than the JSON around them."""
        return len(await station.connection.llama.tokenize(body.decode(errors="replace")))

    async with station.guard() as guard:
        while True:
            with contextlib.suppress(Displaced):
                async with station.lease(turn, count=count if turn.bound_tokens else None) as lease:
                    await station.look_before_sending()
                    if turn.needs_whole_server:
                        await _forget_cached(station)
                        guard.is_answering = True
                        try:
                            return await _fetch(request, body, upstream)
                        finally:
                            station.close(Code.UPSTREAM_DOWN, "the server's adapters have changed")
                    pins = turn.client_slot is not None
                    async with station.call(lease, pins=pins, floats=not pins, width=turn.width):
                        lease.outcome = Outcome()
                        return await _fetch(request, body, upstream)


async def _forget_cached(station: Station) -> None:
    """The server would go on using what it cached under the old adapter scales."""
    for slot in station.state.table.slots:
        if not slot.content.is_empty and station.state.traits.has_adapters:
            with station.chore_on(slot) as chore:
                await Executor(station, chore, Scope(), Trace("chore")).scrub(erase_first=True)
