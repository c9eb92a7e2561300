"""API keys are the server's to judge, and snapshots are the proxy's alone."""

import time

import pytest
from aiohttp import web

from tests.rig.talk import CHAT, talk
from tests.rig.tap import Tap

pytestmark = pytest.mark.slow


def key(name):
    return {"Authorization": f"Bearer {name}"}


@pytest.mark.parametrize("own_key", [("--upstream-api-key", "admin"), ()], ids=["own-key", "no-own-key"])
def test_a_bad_key_gets_the_servers_401_and_causes_no_work(rig, own_key):
    server, proxy = rig.pair(
        "hybrid", "--api-key", "admin,alice,bob", "--cache-ram", "0", proxy_flags=[*own_key, "--without=work-ahead"]
    )
    server.headers = key("admin")
    alice = talk("shared", 200)
    alice.headers = key("alice")
    alice.send(proxy)
    time.sleep(3)  # for the save in the pause
    before, slots = server.prefilled(), proxy.get("/usher/status", headers=key("alice")).json()["upstreams"]
    for headers in ({}, key("wrong")):
        expected = server.post(CHAT, alice.body(), headers=headers)
        for path in (CHAT, "/v1/messages", "/completion", "/slots/0?action=erase", "/tokenize", "/lora-adapters"):
            response = proxy.post(path, talk("intruder", 200).body(stream=True), headers=headers)
            assert (response.status_code, response.json()) == (401, expected.json()), path
        assert proxy.get("/slots", headers=headers).status_code == 401
        assert proxy.get("/usher/status", headers=headers).status_code == 401
    assert server.prefilled() == before
    assert proxy.get("/usher/status", headers={"X-Api-Key": "bob"}).json()["upstreams"] == slots

    for name, expected_reuse in (("bob", False), ("alice", True)):
        for slot in server.get(
            "/slots"
        ).json():  # the server itself shares a slot between keys, so only a file may be left
            server.post(f"/slots/{slot['id']}?action=erase", {}).raise_for_status()
        sibling = talk("shared", 200)
        sibling.headers, sibling.messages[0]["content"] = key(name), f"a task of {name}"
        _, prefilled = sibling.cost(proxy, server)
        assert (prefilled < 100) is expected_reuse
    assert "alice" not in proxy.log.read_text()


def test_clients_cannot_reach_the_proxys_snapshots(rig):
    _, proxy = rig.pair("dense")
    talk("agent", 200).send(proxy)
    snapshot = next(rig.slot_dir.glob("usher-*.bin")).name
    for name in (snapshot, snapshot.upper(), "usher-index.sqlite"):
        for path in ("/slots/0?action=restore", "/slots/0?action=save", "/%73lots/0?action=save"):
            assert proxy.post(path, {"filename": name}).status_code == 403
    assert proxy.post("/slots/0x?action=restore", {"filename": snapshot}).status_code == 400
    assert proxy.post("/slots/0?action=save", files={"filename": (None, snapshot)}).status_code == 400
    assert proxy.post("/slots/0?action=save", {"filename": "mine.bin"}).ok
    assert proxy.post("/slots/1?action=erase").ok


@pytest.mark.parametrize("status", [403, 404, 502])
@pytest.mark.parametrize("anonymous_too", [False, True])
def test_a_gateway_that_fails_the_key_check_opens_nothing(rig, status, anonymous_too):
    async def gateway(call):
        sent = call.headers.get("Authorization")
        if sent != "Bearer good" and (sent or (anonymous_too and status != 404)):
            return web.Response(status=status)
        return None

    with Tap(rig.server("dense", "--api-key", "good")) as tap:
        tap.hook = gateway
        proxy = rig.proxy(tap, "--upstream-api-key", "good")
        assert proxy.post(CHAT, talk("a", 5).body(), headers=key("good")).ok
        assert proxy.post(CHAT, talk("a", 5).body(), headers=key("wrong")).status_code == status
        statuses = [proxy.get("/usher/status", headers=each).status_code for each in ({}, key("wrong"), key("good"))]
        assert statuses == [401, 401, 200]


def test_a_gateway_that_forbids_all_but_the_openai_routes_is_only_relayed(rig):
    async def gateway(call):
        return None if call.target.startswith("/v1/") else web.Response(status=403)

    with Tap(rig.server("dense")) as tap:
        tap.hook = gateway
        proxy = rig.proxy(tap)
        assert proxy.post(CHAT, talk("a", 5).body()).ok
        assert proxy.get("/usher/status").status_code == 401


def test_a_key_that_the_server_refuses_opens_nothing_by_being_the_proxys_own(rig):
    server, proxy = rig.pair("tiny-dense", "--api-key", "alice", proxy_flags=["--upstream-api-key", "revoked"])
    server.kill()  # so that it cannot be asked again
    assert proxy.get("/usher/status", headers=key("revoked")).status_code == 401
