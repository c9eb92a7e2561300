"""The proxy's limits hold under a cap on its memory or its descriptors.

A body gets a 413 if its parsed form would exceed `--max-buffered`, or both 256 MiB and four times `--max-body-size`.
The one body that is being worked on can briefly take five times its size more than the budget.
"""

import contextlib
import socket
from pathlib import Path

import orjson
import psutil
import pytest
import requests

from tests.rig.talk import CHAT, Stream, eventually, talk, together

pytestmark = pytest.mark.slow

MIB = 2**20


def capped(option, limit):
    return ["sh", "-c", f'ulimit {option} {limit}; exec "$0" "$@"']


def peak_bytes(proxy):
    status = Path(f"/proc/{proxy.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def test_no_body_takes_more_memory_than_the_budget_allows(rig):
    proxy = rig.proxy(rig.server("dense", "-c", "1024"), "--max-buffered", "160MiB", wrapper=capped("-v", 1_500_000))
    idle_bytes = peak_bytes(proxy)

    def post(body, path=CHAT):
        return requests.post(proxy.url + path, body, timeout=120)

    for item in (b"{},", b"[],", b'"ab",', b"0.5,", b'{"role":"user","content":"a"},'):
        response = post(b'{"messages":[' + item * (60 * MIB // len(item)) + b"{}]}")
        assert (response.status_code, response.json()["error"]["code"]) == (413, "body_too_large")
    assert post(b'{"filename":[' + b"{}," * 20 * MIB + b"{}]}", "/slots/0?action=save").status_code == 413
    assert post(b'{"a":[' + b"{}," * 10 * MIB + b"{}]}", "/no-such-route").status_code == 404
    wide = '{"messages":7,"padding":"🦙%s"}'.encode() % (b"x" * 30 * MIB)
    assert {response.status_code for response in together(*[lambda: post(wide)] * 6)} <= {400, 503}
    assert peak_bytes(proxy) - idle_bytes < (160 + 5 * 60) * MIB
    code = talk("code", 5).body(padding='{"a":[],\\' * MIB)  # inside a string these cost nothing
    assert proxy.post(CHAT, code).ok


def test_connections_that_send_nothing_neither_stop_the_service_nor_stay(rig):
    server = rig.server("dense")
    proxy = rig.proxy(server, "--client-timeout", "2", wrapper=capped("-n", 256))
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(socket.create_connection(("127.0.0.1", proxy.port), 20)) for _ in range(300)]
        silent[-1].sendall(b"POST / HTTP/1.1\r\nHost: x\r\n")
        silent[-2].sendall(b"GET /usher/health HTTP/1.1\r\nHost: x\r\n\r\nGET /")
        assert silent[-2].recv(1000).startswith(b"HTTP/1.1 200")
        assert talk("a", 20).send(proxy).text
        assert [connection.recv(1) for connection in silent[-3:]] == [b""] * 3
        eventually(lambda: psutil.Process(proxy.process.pid).num_fds() < 40)


@pytest.mark.extended
def test_the_default_budget_holds_under_a_cap(rig):
    _, proxy = rig.pair("dense", "-np", "1", wrapper=capped("-d", 1_500_000))
    body = orjson.dumps(talk("large", 5).body(padding="x" * 60 * MIB))
    statuses = []

    def post():
        statuses.append(requests.post(proxy.url + CHAT, body, timeout=200).status_code)

    def free_the_slot():
        eventually(lambda: len(statuses) + proxy.station()["queued"] == 16, timeout_s=90)
        busy.close()

    busy = Stream(proxy, talk("busy", 5), max_tokens=30000).read(1)
    together(*[post] * 16, free_the_slot)
    assert set(statuses) == {200, 503}
