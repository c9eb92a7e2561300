"""The routes that find, resume and stop a stream. For a stream that the proxy does not keep, the server answers."""

import re

import msgspec
from aiohttp import web

from proxy.http.downstream import Downstream
from proxy.http.resumable import Recordings
from proxy.http.server_headers import fleet_headers
from proxy.upstream.fleet import Fleet

LOOKUP = "/v1/streams/lookup"
_MAX_LOOKUP_BYTES = 2**20
_STREAM = re.compile(r"/v1/stream(?:/(?P<name>.+))?")  # b9864 has the name in the path


class _Lookup(msgspec.Struct):
    conversation_ids: list[str] = []


async def serve(request: web.BaseRequest, body: bytes, fleet: Fleet, kept: Recordings, reply: Downstream) -> bool:
    """Answers a request to find, resume or stop a stream that the proxy has recorded, and returns True.

    Returns False if the server must answer instead. Only the API key that began a stream finds it.
    """
    owner = fleet.owner_of(request.headers)
    if request.method == "POST" and request.path == LOOKUP and len(body) <= _MAX_LOOKUP_BYTES:
        try:
            found = kept.look_up(owner, msgspec.json.decode(body, type=_Lookup).conversation_ids)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
            return False
        if found:
            await reply.send_json(200, await fleet_headers(fleet, request), found)
        return bool(found)
    if (match := _STREAM.fullmatch(request.path)) is None or request.method not in ("GET", "DELETE"):
        return False
    name = match["name"] or request.query.get("conv_id", "")
    if (recording := kept.get(owner, name)) is None:
        return False
    if request.method == "DELETE":
        kept.stop(owner, name)
        await reply.open(204, await fleet_headers(fleet, request))
        return True
    offset = request.query.get("from") or "0"
    if not re.fullmatch(r"[0-9]{1,19}", offset) or int(offset) < recording.dropped_bytes:
        why = "Stream offset lost, please restart" if offset.isdecimal() else "Invalid 'from' offset"
        error = {"error": {"code": 400, "message": why, "type": "invalid_request_error"}}
        await reply.send_json(400, await fleet_headers(fleet, request), error)
        return True
    await reply.open(200, await fleet_headers(fleet, request) | {"Content-Type": "text/event-stream"})
    await recording.replay(int(offset), reply)
    return True
