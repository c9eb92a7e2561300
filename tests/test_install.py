"""A wheel, and an install from git, both serve from outside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

from proxy.addresses import free_port
from tests.rig.processes import Proxy
from tests.rig.talk import talk

ROOT = Path(__file__).parents[1]


@pytest.mark.extended
@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_usher_serves(rig, monkeypatch, source):
    monkeypatch.chdir(rig.folder)
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
    package = f"git+file://{ROOT}"
    if source == "wheel":
        subprocess.run(["env/bin/pip", "wheel", "--quiet", "--no-deps", ROOT], check=True)
        (package,) = rig.folder.glob("llama_usher-*.whl")
    subprocess.run(["env/bin/pip", "install", "--quiet", package], check=True)
    port, server = free_port(), rig.server("dense")
    command = ["env/bin/usher", "serve", "--upstream", server.url, "--listen", f":{port}"]
    proxy = rig.run(Proxy(command, port, rig.folder / "proxy.log", "/usher/ready"))
    assert talk("a", 20).send(proxy).text == talk("a", 20).send(server).text
    assert proxy.get("/usher/").ok
    assert "doctor" in subprocess.run(["env/bin/usher", "--help"], capture_output=True, text=True, check=True).stdout
