"""Streams that a healthy llama-server does not send."""

import pytest
from aiohttp import web

from proxy.commands.bench.client import Client, open_session
from proxy.commands.bench.workloads import long_history, prefill_beside_stream
from proxy.llama import sse
from proxy.llama.client import Llama

KEEP_ALIVES = b": ping\n\n" + sse.encode({"choices": [{"delta": {}}]})
TOKEN = sse.encode({"choices": [{"delta": {"content": "a"}}]})
END = sse.encode({"choices": [{"delta": {}, "finish_reason": "length"}]}) + b"data: [DONE]\n\n"


@pytest.fixture
def play(aiohttp_server):
    async def play(workload, stream):
        async def answer(_):
            return web.Response(body=stream, content_type="text/event-stream")

        app = web.Application()
        app.router.add_post("/v1/chat/completions", answer)
        server = await aiohttp_server(app)
        async with open_session() as session:
            client = Client(Llama(session, f"http://127.0.0.1:{server.port}"))
            await client.play(workload.script)
        return client.replies

    return play


@pytest.mark.parametrize(
    ("stream", "tokens", "error"),
    [
        (KEEP_ALIVES + TOKEN + TOKEN + END, 2, None),
        (KEEP_ALIVES + END, 1, None),
        (TOKEN, 1, "the stream was cut short"),
        (TOKEN + sse.encode({"error": {"message": "no room"}}), 1, "error in the stream: no room"),
    ],
    ids=["keep-alives", "empty answer", "cut", "error event"],
)
async def test_only_tokens_are_timed_and_a_broken_stream_is_a_failure(play, stream, tokens, error):
    [reply] = await play(long_history(pairs=1), stream)
    assert (len(reply.token_times), reply.error) == (tokens, error)


async def test_a_stream_that_did_not_outlast_the_prefill_is_a_failure(play):
    prompt, stream = await play(prefill_beside_stream(prompt_tokens=50), TOKEN + END)
    assert prompt.error is None
    assert "ended before" in stream.error
