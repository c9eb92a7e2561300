"""Whatever breaks, each request ends in an answer or a clear error, and service resumes by itself."""

import asyncio
import gzip
import signal
import socket

import orjson
import pytest
import requests

from tests.rig.talk import CHAT, Stream, assert_same_as_cold, eventually, talk, together, words
from tests.rig.tap import Tap

pytestmark = pytest.mark.slow


def assert_recovers(proxy):
    eventually(lambda: proxy.get("/usher/ready").ok)
    assert talk("afterwards", 20).send(proxy).text
    eventually(lambda: set(proxy.slot_states()) <= {"empty", "warm", "spare"})


@pytest.mark.parametrize(
    "layout",
    [(), pytest.param(("--cache-ram", "0", "-np", "3", "-kvu"), marks=pytest.mark.extended)],
    ids=["no-flags", "unannounced"],
)
def test_three_requests_that_overflow_a_shared_pool_all_succeed(rig, layout):
    server = rig.server("dense", "-c", "4096", *layout)
    proxy = rig.proxy(server)
    agents = [talk(name, 1760) for name in "abc"]
    options = {"max_tokens": 100, "ignore_eos": True, "stream": not layout}
    answers = together(*(lambda agent=agent: agent.send(proxy, **options) for agent in agents))
    assert [answer.timings["predicted_n"] for answer in answers] == [100] * 3
    assert (proxy.metric("usher_retries_total", cause="pool_overflow") > 0) is bool(layout)


def test_a_large_max_tokens_does_not_serialise_requests(rig):
    _, proxy = rig.pair("dense", "-c", "4096")
    with Stream(proxy, talk("a", 100), max_tokens=4000).read(1), Stream(proxy, talk("b", 100), max_tokens=4000).read(1):
        assert proxy.slot_states().count("busy") == 2


def test_a_divided_pool_is_recognised_and_then_used_in_full(rig):
    _, proxy = rig.pair("dense", "-c", "4096", "-np", "4")
    agents = [talk(name, 400) for name in "abc"]
    for turn in range(2):
        for agent in agents:
            agent.say(words(10, turn)).send(proxy)
    eventually(lambda: proxy.station()["traits"]["shares_pool"] is False)
    assert all(agent.say("more").send(proxy).reason == "warm" for agent in agents)


def test_a_server_killed_while_streaming_and_queueing_comes_back_with_another_model(rig):
    server, proxy = rig.pair("dense", "-np", "1")
    agent = talk("agent", 100)
    agent.send(proxy)
    stream = Stream(proxy, talk("stream", 20)).read(3)

    def kill():
        eventually(lambda: proxy.station()["queued"] == 1)
        server.kill()

    queued, _ = together(lambda: proxy.post(CHAT, agent.say("next").body()), kill)
    assert (queued.status_code, queued.json()["error"]["code"]) == (502, "upstream_down")
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        stream.read()
    assert stream.last["error"]["code"] == "upstream_down"
    server.command = [*rig.server_command("hybrid", *rig.recommended, "-np", "2"), "--port", str(server.port)]
    server.start()
    assert_recovers(proxy)
    assert len(proxy.slot_states()) == 2
    assert_same_as_cold(server, "hybrid", agent.send(proxy))


@pytest.mark.parametrize(
    "moment",
    [
        "action=restore",
        *(pytest.param(each, marks=pytest.mark.extended) for each in ("action=save", '"return_progress"')),
    ],
)
def test_a_server_killed_during_a_step_costs_only_a_retry(rig, moment):
    server = rig.server("hybrid", "-np", "1", *rig.without_ram_cache)

    async def restart_server(call):
        if moment in call.target or moment.encode() in call.raw:
            tap.hook = None
            server.kill()
            server.start()
            raise asyncio.CancelledError  # drops the connection

    with Tap(server) as tap:
        proxy = rig.proxy(tap, "--slot-dir", rig.slot_dir)
        agent = talk("agent", 200)
        agent.send(proxy)
        talk("other", 200).say(words(100, 0)).send(proxy)
        tap.hook = restart_server
        answer = agent.say(words(400, 1)).say("next").send(proxy)
        talk("third", 200).send(proxy)
        assert tap.hook is None
        assert_recovers(proxy)
    assert_same_as_cold(server, "hybrid", answer)


def test_a_server_that_is_stuck_while_healthy_gives_a_504(rig):
    async def hang(call):
        await asyncio.sleep(0 if call.target in ("/health", "/props") else 3)

    with Tap(rig.server("dense", *rig.recommended)) as tap:
        proxy = rig.proxy(tap, "--stall-timeout", "1.5")
        tap.hook = hang
        response = proxy.post(CHAT, talk("a", 20).body())
        assert (response.status_code, response.json()["error"]["code"]) == (504, "upstream_stalled")
        assert proxy.get("/usher/ready").status_code == 503
        tap.hook = None
        assert_recovers(proxy)


def test_a_long_reply_that_is_not_streamed_is_not_taken_for_a_stall(rig):
    _, proxy = rig.pair("dense", proxy_flags=["--stall-timeout", "1.5"])
    with pytest.raises(requests.Timeout):
        proxy.post(CHAT, talk("a", 20).body(max_tokens=20000, ignore_eos=True), timeout=3.5)
    assert proxy.last_request()["result"] == "client_left"


def test_a_client_that_stops_reading_loses_its_slot(rig):
    _, proxy = rig.pair("dense", "-np", "1", proxy_flags=["--client-timeout", "0.5"])
    body = orjson.dumps(talk("a", 20).body(stream=True, max_tokens=20000, ignore_eos=True, n_probs=1000))
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", proxy.port))
        stalled.sendall(
            b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (CHAT.encode(), len(body), body)
        )
        assert eventually(lambda: proxy.events("request"))[0]["result"] == "client_left"
        assert_recovers(proxy)


def test_sigterm_lets_running_requests_end_and_then_cuts_the_rest(rig):
    _, proxy = rig.pair("dense", proxy_flags=["--drain-timeout", "4"])
    short, endless = (
        Stream(proxy, talk("short", 200), max_tokens=40).read(1),
        Stream(proxy, talk("endless", 20)).read(1),
    )
    proxy.process.send_signal(signal.SIGTERM)
    eventually(lambda: proxy.get("/usher/ready").status_code == 503)
    assert proxy.post(CHAT, talk("late", 20).body()).json()["error"]["code"] == "shutting_down"
    assert short.read().last["choices"][0]["finish_reason"] == "length"
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        endless.read()
    assert endless.last["error"]["code"] == "shutting_down"
    assert proxy.process.wait(30) == 0


def test_limits_and_bad_input_get_a_quick_clear_refusal(rig):
    limits = ["--max-body-size", "100kB", "--max-buffered", "150kB", "--max-queue", "1", "--max-conversations", "2"]
    _, proxy = rig.pair("dense", "-np", "1", proxy_flags=limits)

    def refusal(data, path=CHAT, **headers):
        response = requests.post(proxy.url + path, data, headers=headers, timeout=20)
        return response.status_code, response.json()["error"]["message"]

    large = orjson.dumps({"padding": "x" * 200_000})
    cases = [
        (refusal(large), 413, "--max-body-size"),
        (refusal(iter([large[:90_000], large[90_000:]])), 413, "--max-body-size"),
        (refusal(gzip.compress(large), **{"Content-Encoding": "gzip"}), 413, "--max-body-size"),
        (refusal(b"not gzip", **{"Content-Encoding": "gzip"}), 400, "encoding"),
        (refusal(b'{"a":' + b"[" * 300 + b"]" * 300 + b"}"), 400, "--max-nesting"),
        (refusal(b'{"a":' + b"[" * 40_000 + b"]" * 40_000 + b"}"), 400, ""),
        (refusal(b'{"messages": [}'), 400, "not valid JSON"),
        (refusal(b""), 400, "not valid JSON"),
        (refusal(bytes(range(1, 256))), 400, "not valid JSON"),
        (refusal("{}".encode("utf-16")), 400, "UTF-16"),
        (refusal(b"[]", "/v1/messages"), 400, "JSON object"),
    ]
    for (status, message), expected_status, cause in cases:
        assert status == expected_status and cause in message, message
    for path in (CHAT, "/v1/responses", "/v1/messages", "/completion"):
        for junk in (None, 7, [None], {}, {"a": 1}, [{"role": 7, "content": {"text": []}, "type": []}]):
            body = dict.fromkeys(("messages", "input", "prompt", "tools", "system", "lora", "model"), junk)
            assert proxy.post(path, body | {"max_tokens": 1}).status_code < 500, (path, junk)

    def overload():
        eventually(lambda: proxy.station()["queued"] == 1)
        found = [proxy.post(CHAT, talk("late", 20).body(padding="x" * size)) for size in (0, 90_000)]
        busy.close()
        return found

    busy = Stream(proxy, talk("busy", 20)).read(1)
    _, (full_queue, full_buffers) = together(lambda: talk("queued", 20).send(proxy, padding="x" * 90_000), overload)
    assert (full_queue.status_code, full_queue.headers["Retry-After"]) == (429, "2")
    assert (full_buffers.status_code, full_buffers.json()["error"]["code"]) == (503, "buffers_full")
    assert proxy.metric("usher_conversations") == 2
    eventually(lambda: proxy.metric("usher_buffered_bytes") == 0)
