"""Status, body and errors are the server's own, and waiting clients are kept alive."""

import asyncio
import codecs
import gzip
import http.client
import socket
import time

import orjson
import requests
from aiohttp import web

from tests.rig.talk import CHAT, Stream, eventually, talk, together, words
from tests.rig.tap import Tap


def raw_exchange(endpoint, request):
    with socket.create_connection(("127.0.0.1", endpoint.port), timeout=20) as connection:
        connection.sendall(request)
        response = http.client.HTTPResponse(connection)
        response.begin()
        return response.status, response.read()


def test_answers_errors_and_other_routes_are_the_servers_own(rig):
    (page := rig.folder / "page").mkdir()
    (page / "index.html").write_text("<p>the server's page</p>")
    server, proxy = rig.pair("dense", "-c", "1024", "--path", page)
    assert talk("a", 40).send(proxy, stream=True).text == talk("a", 40).send(server).text != ""
    for path in ("/", "/props", "/no/such%20route?x=%2F", "/health"):
        ours, theirs = proxy.get(path), server.get(path)
        assert (ours.status_code, ours.content) == (theirs.status_code, theirs.content)
    bad_bodies = [
        {"messages": "text"},
        {"messages": [{"role": "user"}]},
        {"messages": [{"role": "user", "content": 7}], "stream": True},
        talk("b", 40).body(tool_choice="never", stream=True),
        talk("too long", 2000).body(),
        talk("too long", 2000).body(stream=True),
    ]
    for body in bad_bodies:
        ours, theirs = proxy.post(CHAT, body), server.post(CHAT, body)
        assert ours.status_code >= 400, str(body)[-200:]
        assert (ours.status_code, ours.json()) == (theirs.status_code, theirs.json())


def test_only_the_slot_is_added_to_a_request(rig):
    with Tap(rig.server("dense", *rig.recommended)) as tap:
        proxy = rig.proxy(tap.url.removeprefix("http://") + "/v1/")
        sent = b'{ "seed": 12345678901234567890123, "messages":[{"role":"user","content":"h\\u00e9"}],"max_tokens":1}'
        response = requests.post(proxy.url + CHAT + "?a=%20b", sent, headers={"X-Mine": "1"}, timeout=20)
        (call,) = tap.seen(CHAT)
        assert call.raw == sent[:-1] + b',"id_slot":%b}' % response.headers["X-Usher-Slot"].encode()
        assert call.headers["X-Mine"] == "1"


def test_what_the_server_accepts_the_proxy_accepts(rig):
    server, proxy = rig.pair("dense")
    plain = orjson.dumps(talk("a", 20).body())
    expected = talk("a", 20).send(server).text
    head = b"POST /v1/chat/completions HTTP/1.1\r\nhOsT: elsewhere.invalid\r\n"

    def sized(body, more=b""):
        return head + more + b"cOnTeNt-LeNgTh: %d\r\n\r\n%b" % (len(body), body)

    forms = {
        "no content type": sized(plain),
        "byte order mark": sized(codecs.BOM_UTF8 + plain),
        "space around": sized(b"\r\n " + plain + b" \r\n"),
        "duplicate keys": sized(b'{"messages":[],"id_slot":0,' + plain[1:-1] + b',"id_slot":-1}'),
        "huge integer": sized(b'{"unused":' + b"9" * 60 + b"," + plain[1:]),
        "expect": sized(plain, b"Expect: 100-continue\r\n"),
        "latin-1 header": sized(plain, b"X-Session-Id: caf\xe9\r\n"),
        "chunked": head + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(plain), plain),
    }
    for name, request in forms.items():
        for endpoint in (server, proxy):
            status, body = raw_exchange(endpoint, request)
            assert (status, orjson.loads(body)["choices"][0]["message"]["content"]) == (200, expected), name
    assert raw_exchange(proxy, sized(gzip.compress(plain), b"Content-Encoding: gzip\r\n"))[0] == 200
    # A target that names a host still goes to the configured upstream.
    for target in (b"http://127.0.0.1:1/props", b"/props"):
        status, body = raw_exchange(proxy, b"GET %b HTTP/1.1\r\nHost: 127.0.0.1:1\r\n\r\n" % target)
        assert (status, orjson.loads(body)["total_slots"]) == (200, 4)
    assert raw_exchange(proxy, b"GET //127.0.0.1:1/props HTTP/1.1\r\nHost: x\r\n\r\n")[0] == 404


def test_a_client_that_leaves_cancels_the_work(rig):
    server, proxy = rig.pair("dense", "-np", "1")
    Stream(proxy, talk("a", 20)).read(3).close()
    assert talk("b", 20).send(proxy).text
    try:
        proxy.post(
            CHAT, talk("c", 20).body(max_tokens=20000, ignore_eos=True, logprobs=False, top_logprobs=None), timeout=0.5
        )
    except requests.Timeout:
        assert talk("d", 20).send(proxy).text
    assert server.counter("n_decode_total") < 5000
    assert proxy.metric("usher_requests_total", result="client_left") == 2


def test_the_proxy_may_start_before_its_server(rig):
    server = rig.server("dense")
    server.kill()
    proxy = rig.proxy(server, health="/usher/health")
    response = proxy.post(CHAT, talk("a", 20).body())
    assert response.status_code == 502
    assert response.json()["error"]["code"] == "upstream_down"
    assert f"{server.url}: connection refused" in response.json()["error"]["message"]
    assert proxy.post("/v1/messages", {"messages": []}).json()["type"] == "error"
    assert proxy.get("/props").status_code == 502
    assert proxy.get("/usher/ready").status_code == 503
    server.start()
    assert talk("a", 20).send(proxy).text
    eventually(lambda: proxy.get("/usher/ready").ok)


async def test_a_loading_server_gives_a_503(rig, aiohttp_raw_server):
    async def loading(_):
        return web.json_response({"error": {"message": "Loading model", "code": 503}}, status=503)

    server = await aiohttp_raw_server(loading)
    proxy = await asyncio.to_thread(rig.proxy, str(server.make_url("/")), health="/usher/health")
    response = await asyncio.to_thread(proxy.post, CHAT, talk("a", 20).body())
    assert (response.status_code, response.json()["error"]["code"]) == (503, "upstream_loading")
    assert int(response.headers["Retry-After"]) <= 5


def test_a_queued_client_is_kept_alive_in_its_own_way_only_if_its_prompt_fits(rig):
    profile = rig.folder / "quiet.toml"
    profile.write_text('name = "quiet"\nuser_agent = ["quiet"]\nkeep_alive = "none"\n')
    flags = ["--keep-alive", "0.1", "--profile", profile]
    _, proxy = rig.pair("dense", "-np", "1", "-c", "8192", proxy_flags=flags)
    short = {"messages": [{"role": "user", "content": "hi"}], "input": "hi", "max_tokens": 2, "stream": True}
    short["max_output_tokens"] = 2
    oversized = short | {"messages": [{"role": "user", "content": words(9000, 0)}]}

    def post(path, body, agent):
        return lambda: proxy.post(path, body, headers={"User-Agent": agent})

    def free_the_slot():
        eventually(lambda: proxy.station()["queued"] == 7)
        time.sleep(0.6)
        busy.close()

    busy = Stream(proxy, talk("busy", 20)).read(1)
    qwen, codex, other, claude, quiet, too_big, too_big_too, _ = together(
        post(CHAT, short, "QwenCode/1"),
        post("/v1/responses", short, "codex_exec/1"),
        post("/v1/responses", short, "sdk"),
        post("/v1/messages", short, "claude-cli/1"),
        post(CHAT, short, "quiet"),
        post(CHAT, oversized, "opencode"),
        post("/v1/messages", oversized, "claude-cli/1"),
        free_the_slot,
    )
    assert orjson.loads(qwen.text.split("\n")[0][5:])["choices"][0]["delta"] == {"role": "assistant"}
    assert codex.text.startswith('event: ping\ndata: {"type":"ping"}\n\n') and "response.completed" in codex.text
    assert claude.text.startswith('event: ping\ndata: {"type":"ping"}\n\n') and "message_stop" in claude.text
    assert other.text.startswith(":\n\n")
    assert '"object":""' not in quiet.text and not quiet.text.startswith(":")
    for refused in (too_big, too_big_too):
        assert (refused.status_code, refused.json()["error"]["type"]) == (400, "exceed_context_size_error")


def test_an_upstream_without_slots_is_only_relayed(rig):
    server = rig.server("dense", "--no-slots")
    proxy = rig.proxy(server)
    for _ in range(2):
        assert talk("a", 20).send(proxy, stream=True).text == talk("a", 20).send(server).text
    (line,) = proxy.events("only relaying")
    assert "--no-slots" in line["why"]


def test_an_upstream_that_is_not_llama_server_is_only_relayed(rig):
    async def only_openai_routes(call):
        return None if call.target.startswith("/v1/") else web.Response(status=404)

    with Tap(rig.server("dense")) as tap:
        tap.hook = only_openai_routes
        proxy = rig.proxy(tap)
        assert talk("a", 20).send(proxy, stream=True).text
        assert "id_slot" not in tap.seen(CHAT)[0].body
        assert [line["why"] for line in proxy.events("only relaying")] == ["it is not llama-server"]


def test_metrics_and_logs_count_what_the_server_counts_and_hold_no_text(rig):
    server, proxy = rig.pair(rig.hybrid)
    conversation = talk("secret-word", 300, session="secret-session").say(words(80, 0))
    conversation.headers["Authorization"] = "Bearer secret-key"
    first = conversation.send(proxy, stream=True)
    second = conversation.say("more").send(proxy)
    eventually(lambda: len(proxy.events("request")) == 2)
    # Work ahead may be under way for a moment, with the slot busy and its tokens not yet counted.
    eventually(lambda: proxy.metric("usher_tokens_prefilled_total") == server.prefilled())
    assert first.prompt_tokens - 8 <= proxy.metric("usher_tokens_reused_total") < second.prompt_tokens
    assert proxy.metric("usher_placements_total", reason="warm") == 1
    eventually(lambda: proxy.metric("usher_slots", state="warm") == 1)
    for name in ("time_to_first_token", "time_per_output_token", "request_duration"):
        assert proxy.metric(f"gen_ai_server_{name}_seconds_bucket", le="1200.0") == 2
    assert "secret" not in proxy.log.read_text() + proxy.get("/metrics").text + proxy.get("/usher/status").text
