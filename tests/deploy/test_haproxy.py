"""The shipped configuration, in front of two real sidecars."""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from proxy.addresses import free_port
from proxy.commands.bench.measure import run_workload
from proxy.commands.bench.script import Together, Turn, Workload
from proxy.commands.bench.workloads import swarm
from tests.deploy.families import FAMILIES
from tests.deploy.tools import DEPLOY, output_of, wait_until
from tests.rig.play import play_workload
from tests.rig.processes import Endpoint

pytestmark = pytest.mark.extended
CONFIG = DEPLOY / "haproxy" / "haproxy.cfg"
HAPROXY = "/usr/sbin/haproxy"
ENDLESS = {"messages": [{"role": "user", "content": "go"}], "max_tokens": 20000, "ignore_eos": True, "stream": True}


class Site:
    def __init__(self, rig, slots):
        self.servers, self.proxies = {}, {}
        for name in ("sidecar1", "sidecar2"):
            (folder := rig.folder / name).mkdir()
            flags = ["-np", slots, "-kvu", "--no-cache-idle-slots", "--slot-save-path", folder]
            self.servers[name] = rig.server("hybrid", *flags)
            self.proxies[name] = rig.proxy(self.servers[name], "--slot-dir", folder, env={"USHER_KEEP_ALIVE": "0"})
        port = free_port()
        env = {f"SIDECAR_{name[-1]}": f"127.0.0.1:{proxy.port}" for name, proxy in self.proxies.items()}
        env["LISTEN"] = f"127.0.0.1:{port}"
        log = rig.folder / "haproxy.log"
        self.balancer = rig.run(Endpoint([HAPROXY, "-f", str(CONFIG)], port, log, "/usher/ready", os.environ | env))

    def home_of(self, headers):
        return self.balancer.get("/usher/health", headers=headers).headers["X-Sidecar"]

    def occupy(self, headers):
        """A stream that has begun, and holds its slot until it is closed."""
        stream = self.balancer.post("/v1/chat/completions", ENDLESS, headers=headers, stream=True)
        stream.chunks = stream.iter_content(None)
        assert b"data:" in next(stream.chunks)
        return stream


def test_haproxy_accepts_the_file():
    output_of(HAPROXY, "-c", "-dW", "-f", CONFIG)


def test_a_family_stays_together_and_families_spread(rig):
    site = Site(rig, slots=1)
    for client, family in FAMILIES.items():
        homes = [{site.home_of(headers) for headers in family(f"{client}-{number}")} for number in range(40)]
        assert all(len(home) == 1 for home in homes)
        assert 10 <= homes.count({"sidecar1"}) <= 30

    def home_by_address(address):
        with socket.create_connection(("127.0.0.1", site.balancer.port), 10, (address, 0)) as connection:
            connection.sendall(b"GET /usher/health HTTP/1.0\r\n\r\n")
            return next(line for line in connection.makefile("rb") if line.lower().startswith(b"x-sidecar"))

    first, again = ([home_by_address(f"127.0.0.{number}") for number in range(1, 21)] for _ in range(2))
    assert first == again
    assert len(set(first)) == 2


def test_the_swarm_uses_both_servers_and_prefills_near_the_floor(rig):
    site = Site(rig, slots=4)

    def is_split(workload):
        return len({site.home_of(turn.headers) for turn in workload.turns}) == 2

    # A hash puts two families together half the time. Apart is the dearer case: each server needs the shared prompts.
    seed = next(seed for seed in range(20) if is_split(swarm(seed)))
    result = run_workload(swarm(seed), site.balancer.url, *(server.url for server in site.servers.values()))
    print(f"seed {seed}: {result.prefilled_by_server} over a floor of {result.floor} is {result.over_floor:.3f}")
    assert result.failures == []
    assert min(result.prefilled_by_server) > result.floor / 3
    assert result.over_floor <= 1.5


@pytest.mark.parametrize("victim", ["servers", "proxies"])
def test_a_kill_fails_no_request_that_had_not_begun_to_answer(rig, victim):
    site = Site(rig, slots=1)
    family = {"session-id": "one-family"}
    home = site.home_of(family)
    [other] = site.proxies.keys() - {home}
    # Padded to the size of a long conversation, which HAProxy can retry only with a large buffer.
    body = {"max_tokens": 4, "stream": True, "user": "x" * 1_000_000}
    turns = [Turn(body | {"messages": [{"role": "user", "content": f"task {n}"}]}, family) for n in range(4)]
    workload = Workload("waiting", Together(turns))

    with site.occupy(family) as begun, ThreadPoolExecutor() as pool:
        waiting = pool.submit(play_workload, workload, site.balancer.url)
        wait_until(lambda: site.proxies[home].metric("usher_queued_requests") == len(turns))
        getattr(site, victim)[home].kill()
        replies = waiting.result() + play_workload(workload, site.balancer.url)
        with pytest.raises(requests.exceptions.ChunkedEncodingError):  # cut, so that it cannot pass for whole
            list(begun.chunks)
    assert [(reply.error, reply.headers["x-sidecar"]) for reply in replies] == [(None, other)] * 2 * len(turns)
    assert all(reply.text for reply in replies)

    wait_until(lambda: site.home_of(family) == other)
    getattr(site, victim)[home].start()
    wait_until(lambda: site.home_of(family) == home)


def test_a_client_that_hangs_up_leaves_the_queue_and_frees_its_slot(rig):
    site = Site(rig, slots=1)
    family = {"session-id": "one-family"}
    proxy = site.proxies[site.home_of(family)]
    with site.occupy(family):
        with pytest.raises(requests.Timeout):
            site.balancer.post("/v1/chat/completions", ENDLESS, headers=family, timeout=2)
        wait_until(lambda: proxy.metric("usher_requests_total", result="client_left") == 1)
        assert proxy.metric("usher_queued_requests") == 0
    wait_until(lambda: proxy.metric("usher_requests_total", result="client_left") == 2)


def test_a_kill_during_the_servers_own_prefill_is_retried(rig):
    site = Site(rig, slots=1)
    family = {"session-id": "one-family"}
    home = site.home_of(family)
    body = {"prompt": "the " * 7000, "n_predict": 4, "stream": True}
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(site.balancer.post, "/completion", body, headers=family)
        wait_until(lambda: site.servers[home].counter("requests_processing"))
        time.sleep(0.5)
        site.servers[home].kill()
        assert reply.result().headers["X-Sidecar"] != home
        assert '"stop":true' in reply.result().text
