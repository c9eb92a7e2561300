import re
from pathlib import Path

import orjson
import pytest

from tests.deploy.containers import (
    API_KEY,
    IMAGE_USER,
    MODEL,
    Container,
    Pod,
    assert_conversation_survives,
    seconds_to_stop,
)
from tests.deploy.tools import DEPLOY, conda_program, output_of

pytestmark = pytest.mark.extended


def services(*options, **variables):
    """As Compose itself resolves them, after checking them against its schema."""
    compose = conda_program("docker-compose", "5.5.1", "docker-compose")
    env = {"MODEL_DIR": "/srv/models", "MODEL": MODEL} | variables
    command = [compose, "-f", "compose.yaml", *options, "config", "--format", "json"]
    return orjson.loads(output_of(*command, cwd=DEPLOY / "compose", env=env))["services"]


def container(service):
    env = {name: value for name, value in service["environment"].items() if value is not None}
    mounts = {volume["target"]: Path(volume["source"]).name for volume in service["volumes"]}
    return Container(service.get("command") or [], env, mounts)


def test_the_server_has_the_gpu_unless_overridden():
    gpu, cpu = services()["llama"], services("-f", "compose.cpu.yaml")["llama"]
    assert gpu["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert "cuda" in gpu["image"]
    assert "deploy" not in cpu
    assert "cuda" not in cpu["image"]
    assert cpu["command"] == gpu["command"]


def test_only_the_proxy_is_published_and_only_on_loopback():
    ports = [(name, port["host_ip"]) for name, service in services().items() for port in service.get("ports", ())]
    assert ports == [("usher", "127.0.0.1")]


def test_the_proxy_stops_first_and_has_time_to_save():
    found = services()
    minutes, seconds = re.fullmatch(r"(?:(\d+)m)?(\d+)s", found["usher"]["stop_grace_period"]).groups("0")
    assert 60 * int(minutes) + int(seconds) > seconds_to_stop(container(found["usher"]).env)
    assert "llama" in found["usher"]["depends_on"]
    assert found["llama"]["user"] == IMAGE_USER


def test_the_monitoring_profile_mounts_folders_that_exist():
    found = services("--profile", "monitoring")
    assert found.keys() - services().keys() == {"prometheus", "grafana"}
    volumes = found["prometheus"]["volumes"] + found["grafana"]["volumes"]
    assert [Path(volume["source"]).is_dir() for volume in volumes if volume["type"] == "bind"] == [True] * 3


@pytest.mark.parametrize("api_key", [None, API_KEY])
def test_its_flags_and_variables_keep_a_conversation_across_a_restart(rig, api_key):
    found = services(**{"LLAMA_API_KEY": api_key} if api_key else {})
    pod = Pod(rig, container(found["llama"]), container(found["usher"]), server_host="llama")
    assert_conversation_survives(pod.restart, pod.proxy, api_key)
    assert pod.proxy.get("/props", headers={}).status_code == (401 if api_key else 200)
