import os
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner

from proxy.commands.demo import demo
from tests.rig.builds import server_path
from tests.rig.processes import USHER


@pytest.mark.extended
@pytest.mark.timeout(600)
def test_the_demo_uses_the_server_on_path_and_prefills_less_through_the_proxy(rig):
    server = server_path(rig.build)
    (link := rig.folder / "llama-server").symlink_to(server)
    env = os.environ | {"PATH": f"{rig.folder}{os.pathsep}{os.environ['PATH']}", "LLAMA_ARG_THREADS": "1"}
    run = subprocess.run([USHER, "demo"], env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert f"Server: {link}" in run.stdout
    waited = re.findall(r"Tokens waited for +(\d+) +(\d+)", run.stdout.replace(",", ""))
    assert len(waited) == 2 and all(int(usher) < 0.8 * int(direct) for direct, usher in waited)
    assert "usher launch opencode" in run.stdout


def test_the_demo_names_its_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    result = CliRunner().invoke(demo)
    assert result.exit_code == 1
    assert "needs rattler: install llama-usher with its `demo` extra" in result.stderr
