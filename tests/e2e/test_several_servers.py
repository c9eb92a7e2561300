"""Several servers behind one proxy."""

import pytest

from proxy.commands.bench.measure import run_workload
from proxy.commands.bench.workloads import swarm
from tests.rig.play import play_workload
from tests.rig.talk import Stream, eventually, talk, together

pytestmark = pytest.mark.slow


def fleet(rig, models, *flags):
    servers = [rig.server(model, *rig.recommended, *flags) for model in models]
    proxy = rig.proxy(servers[0], "--upstream", servers[1].url, "--slot-dir", rig.slot_dir)
    eventually(lambda: all(upstream["models"] for upstream in proxy.status()["upstreams"]))
    return servers, proxy


@pytest.mark.extended
def test_a_swarm_uses_both_servers_and_stays_near_its_floor(rig):
    servers, proxy = fleet(rig, ["hybrid", "hybrid"])
    result = run_workload(swarm(), proxy.url, *(server.url for server in servers))
    print("prefilled / floor:", result.over_floor, result.prefilled_by_server)
    assert not result.failures and min(result.prefilled_by_server) > result.prefilled / 5
    assert result.over_floor <= 1.5


@pytest.mark.extended
def test_a_server_killed_under_a_swarm_fails_only_what_had_begun_to_answer(rig):
    servers, proxy = fleet(rig, ["hybrid", "hybrid"])
    finished = []

    def kill_after_six(reply):
        finished.append(reply)
        if len(finished) == 6:
            next((server for server in servers if not server.is_idle()), servers[0]).kill()

    replies = play_workload(swarm(waves=1), proxy.url, kill_after_six)
    assert len(replies) == 30 and all(reply.text for reply in replies)
    assert [upstream["ready"] for upstream in proxy.status()["upstreams"]].count(True) == 1


def test_a_request_goes_to_a_server_that_has_its_model(rig):
    servers, proxy = fleet(rig, ["dense", "hybrid"])
    names = [server.get("/v1/models").json()["data"][0]["id"] for server in servers]
    assert [model["id"] for model in proxy.get("/v1/models").json()["data"]] == names
    for server, name in zip(servers, names, strict=True):
        talk("same", 100, model=name).send(proxy)
        assert (proxy.last_request()["upstream"], proxy.last_request()["reused_tokens"]) == (server.url, 0)


def test_a_dead_server_fails_nothing_that_had_not_begun_and_rejoins(rig):
    servers, proxy = fleet(rig, ["dense", "dense"], "-np", "1")
    agent = talk("agent", 100)
    agent.send(proxy)
    home = next(server for server in servers if server.url == proxy.last_request()["upstream"])
    agent.say("next").send(proxy)
    assert proxy.last_request()["upstream"] == home.url

    def kill_home():
        eventually(lambda: proxy.metric("usher_queued_requests", upstream=home.url) == 1)
        home.kill()

    blocker = talk("agent", 100)
    blocker.messages[0]["content"] = "a sibling, which goes where its prefix is"
    with Stream(proxy, blocker).read(1):
        assert together(lambda: agent.say("again").send(proxy, stream=True), kill_home)[0].text
    assert proxy.get("/usher/ready").ok
    home.start()
    eventually(lambda: all(upstream["models"] for upstream in proxy.status()["upstreams"]))
    with Stream(proxy, agent.say("busy")).read(1):
        talk("newcomer", 100).send(proxy)
        assert proxy.last_request()["upstream"] == home.url
