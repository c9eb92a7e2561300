"""`usher serve -- llama-server ...`"""

import subprocess

import psutil

from tests.rig.processes import USHER
from tests.rig.projector import write_projector
from tests.rig.talk import eventually, talk


def start(rig, model, *flags):
    proxy = rig.proxy(None, "--", *rig.server_command(model, *flags), env={"XDG_CACHE_HOME": str(rig.folder)})
    (server,) = psutil.Process(proxy.process.pid).children()
    return proxy, server


def test_the_server_gets_the_recommended_flags_is_restarted_and_is_stopped(rig):
    proxy, server = start(rig, "hybrid", "-ub", "128", "--api-key", "k", "--port", "1")
    proxy.headers = {"Authorization": "Bearer k"}
    (line,) = proxy.events("starting server")
    assert line["added_flags"].startswith(f"--cache-ram 0 --slot-save-path {rig.folder}/llama-usher/slots --host 127.")
    assert " ".join(server.cmdline()).endswith("--api-key k " + line["added_flags"])
    assert proxy.station()["traits"]["ubatch"] == 128
    agent = talk("agent", 300)
    agent.headers = proxy.headers
    agent.send(proxy)
    server.kill()
    eventually(lambda: proxy.events("server ended; restarting it") and len(proxy.events("connected")) == 2)
    assert agent.say("next").send(proxy).timings["cache_n"] > 300
    (server,) = psutil.Process(proxy.process.pid).children()
    proxy.stop()
    assert proxy.process.returncode == 0 and not server.is_running()


def test_the_users_flags_win_and_a_killed_proxy_leaves_no_server(rig):
    proxy, server = start(rig, "dense", "-cram", "100", "--slot-save-path", rig.slot_dir)
    assert proxy.events("starting server")[0]["added_flags"].startswith("--host")
    assert proxy.status()["snapshots"]["persistent"] and (rig.slot_dir / "usher-index.sqlite").exists()
    proxy.kill()
    eventually(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)


def test_the_ram_cache_stays_on_where_snapshots_cannot_work(rig):
    proxy, server = start(rig, "swa")
    assert "--cache-ram" not in server.cmdline() and "--swa-full" not in server.cmdline()
    assert "--swa-full" in proxy.events("the server's RAM cache stays on")[0]["why"]
    proxy.stop()
    _, server = start(rig, "dense", "--mmproj", write_projector(rig.folder / "mmproj.gguf"))
    assert ("--cache-ram" in server.cmdline()) is (rig.build == "b11434")


def test_a_server_that_cannot_start_ends_the_proxy_with_the_cause(rig):
    command = [USHER, "serve", "--listen", "127.0.0.1:0", "--slot-dir", rig.slot_dir, "--"]
    result = subprocess.run(
        [*command, *rig.server_command(None, "-m", "missing.gguf")], capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 1
    assert "missing.gguf" in result.stderr and "ended with status 1 before it was ready" in result.stderr
