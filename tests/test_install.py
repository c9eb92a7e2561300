"""A wheel, an install from git, and one with the oldest dependencies all serve from outside the checkout."""

import os
import ssl
import subprocess
import sys
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import trustme

from proxy.addresses import free_port
from proxy.commands.local.smol import tokenizer_file
from tests.rig.processes import Proxy
from tests.rig.talk import talk

ROOT = Path(__file__).parents[1]


@pytest.fixture
def self_signed_url():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.extended
@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git", "lowest"])
def test_an_installed_usher_serves(rig, monkeypatch, self_signed_url, source):
    monkeypatch.chdir(rig.folder)
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
    package = f"git+file://{ROOT}"
    if source == "wheel":
        subprocess.run(["env/bin/pip", "wheel", "--quiet", "--no-deps", ROOT], check=True)
        (package,) = rig.folder.glob("llama_usher-*.whl")
    pins = []
    if source == "lowest":
        allowed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
        package, pins = ROOT, [requirement.replace(">=", "==") for requirement in allowed]
        assert all("==" in pin for pin in pins)
    subprocess.run(["env/bin/pip", "install", "--quiet", package, *pins], check=True)
    port, server = free_port(), rig.server("dense")
    command = ["env/bin/usher", "serve", "--upstream", server.url, "--listen", f":{port}"]
    command += ["--upstream", self_signed_url, "--tokenizer", str(tokenizer_file())]
    proxy = rig.run(Proxy(command, port, rig.folder / "proxy.log", "/usher/ready"))
    assert talk("a", 20).send(proxy).text == talk("a", 20).send(server).text
    assert proxy.get("/usher/").ok
    assert proxy.metric("usher_requests_total", result="answered") == 1
    assert "certificate" in proxy.status()["upstreams"][1]["problem"]
    assert not proxy.events("using the server's tokenizer")
    subprocess.run(["env/bin/usher", "status", "--url", proxy.url], check=True)
    assert "doctor" in subprocess.run(["env/bin/usher", "--help"], capture_output=True, text=True, check=True).stdout


@pytest.mark.extended
@pytest.mark.parametrize(
    ("platform", "has_uvloop"), [("windows", False), ("aarch64-apple-darwin", True), ("x86_64-apple-darwin", True)]
)
def test_the_dependencies_have_wheels_for_other_systems(platform, has_uvloop):
    command = [sys.executable, "-m", "uv", "pip", "compile", "--only-binary", ":all:", "--python-platform", platform]
    env = os.environ | {"UV_NATIVE_TLS": "1"}
    pins = subprocess.run(
        [*command, ROOT / "pyproject.toml"], stdout=subprocess.PIPE, text=True, check=True, env=env
    ).stdout
    assert "aiohttp==" in pins and ("uvloop==" in pins) is has_uvloop
