"""No client takes a stream that the proxy ends with an error event for an answer."""

import asyncio

import pytest
from aiohttp import web

from tests.clients.agents import EVERY_CLIENT
from tests.clients.shim import EVENT_STREAM

CAUSE = "the server has failed"
EARLY_HEADERS_S = 3


def error(status):
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return web.json_response({"error": {"code": status, "message": CAUSE, "type": kind}}, status=status)


async def fail_after_early_headers(shim, request, call):
    """The proxy sends its error event, and ends the stream in good order."""
    await asyncio.sleep(EARLY_HEADERS_S + 2)
    return error(500)


async def break_mid_answer(shim, request, call):
    """The proxy sends its error event, and cuts the connection."""
    events = await shim.generate(request, call)
    response = web.StreamResponse(headers=EVENT_STREAM)
    await response.prepare(request)
    await response.write(b"".join(events[: len(events) // 2]))
    await asyncio.sleep(2)
    request.transport.close()
    return response


def failing_with(fault, shim):
    """A client may try again, for minutes. That too shows that it saw the error, so a final refusal ends it."""
    faults = [fault]

    async def respond(request, call):
        if not call.body.get("tools"):
            return await shim.as_generated(request, call)
        return await faults.pop()(shim, request, call) if faults else error(400)

    return respond


@pytest.mark.parametrize("name", EVERY_CLIENT)
def test_error_event_is_not_taken_for_an_answer(name, rig, shim, connect):
    proxy = rig.proxy(shim.url)
    for fault, recorded in ((fail_after_early_headers, "upstream_error"), (break_mid_answer, "upstream_down")):
        shim.respond = failing_with(fault, shim)
        earlier = len(proxy.status()["requests"])

        result = connect(name, proxy).ask("Name a colour.")

        turns = [request["result"] for request in proxy.status()["requests"][earlier:] if request["role"] == "main"]
        assert turns[0] == recorded
        assert result.exit_code != 0, result
        assert any(cause in result.answer + result.messages for cause in (CAUSE, "lost llama-server"))
