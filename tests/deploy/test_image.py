"""The real Dockerfile, in front of a real server. Needs root."""

import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from proxy.addresses import free_port
from tests.deploy.containers import IMAGE_USER, assert_conversation_survives
from tests.deploy.image import Image
from tests.deploy.tools import ROOT, output_of, wait_until
from tests.rig.models import model_path
from tests.rig.processes import Proxy, Server

pytestmark = [pytest.mark.extended, pytest.mark.timeout(1200)]
UID, GID = map(int, IMAGE_USER.split(":"))


@pytest.fixture
def image(tmp_path):
    yield Image(tmp_path / "storage")
    shutil.rmtree(tmp_path / "storage")  # vfs keeps a whole copy of every layer


@pytest.fixture
def models():
    """A folder that any user can reach, which the container mounts at the server's own path."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        shutil.copyfile(model_path("dense"), Path(folder, "model.gguf"))
        yield Path(folder)


# One test, since each xdist worker would build an image of its own.
def test_the_image_serves_drains_and_saves_as_a_plain_user_on_a_read_only_root(image, rig, models):
    check_contents(image)
    os.chown(rig.slot_dir, UID, GID)
    server, port = start_server_as_the_same_user(rig, models / "model.gguf"), free_port()
    env = {"USHER_LISTEN": str(port), "USHER_UPSTREAM": server.url, "USHER_SLOT_DIR": "/slots"}
    env["USHER_DRAIN_TIMEOUT"] = "120"  # for a slow machine
    kind, *health_check = image.config["Healthcheck"]["Test"]
    assert kind == "CMD"

    def is_healthy():
        return subprocess.run(image.command(health_check, env), capture_output=True, check=False).returncode == 0

    assert not is_healthy()
    proxy = rig.run(
        Proxy(image.service_command(env, rig.slot_dir, models), port, rig.folder / "proxy.log", "/usher/ready")
    )
    assert is_healthy()
    assert proxy.get("/usher/").status_code == 200  # the page's files are in the wheel
    [process] = psutil.Process(proxy.process.pid).children()
    assert process.uids().effective == UID != 0
    assert os.statvfs(f"/proc/{process.pid}/root").f_flag & os.ST_RDONLY

    def stop_during_a_reply_and_restart():
        body = {"prompt": "go", "n_predict": 600, "ignore_eos": True}
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(proxy.post, "/completion", body)
            wait_until(lambda: server.counter("requests_processing"))
            process.terminate()
            assert reply.result().json()["tokens_predicted"] == 600
        assert proxy.process.wait(60) == 0
        assert [event["requests"] for event in proxy.events("draining")] == [1]
        snapshots = [file.stat() for file in rig.slot_dir.glob("*.bin")]
        assert {(each.st_uid, each.st_mode & 0o777) for each in snapshots} == {(UID, 0o600)}
        server.stop()
        server.start()
        proxy.start()

    assert_conversation_survives(stop_during_a_reply_and_restart, proxy)


def check_contents(image):
    [packages] = image.root.glob("opt/usher/lib/*/site-packages")
    installed = {"==".join(each.stem.replace("_", "-").lower().rsplit("-", 1)) for each in packages.glob("*.dist-info")}
    pinned = {line.split()[0] for line in (ROOT / "constraints.txt").read_text().splitlines()}
    assert [each.split("==")[0] for each in installed - pinned] == ["llama-usher"]
    assert (image.root / "slots").stat().st_uid == UID
    assert not (image.root / "src").exists()
    print("added to the base:", output_of("du", "-sh", image.root / "opt" / "usher"))


def start_server_as_the_same_user(rig, model):
    """It may read anything, since the program is in root's cache, but it writes as that user."""
    user = ["setpriv", f"--reuid={UID}", f"--regid={GID}", "--clear-groups"]
    may_read = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    port = free_port()
    command = [
        *user,
        *may_read,
        *rig.server_command(None, "-m", model, *rig.recommended, "-np", 4, "-kvu", "--port", port),
    ]
    return rig.run(Server(command, port, rig.folder / "server.log"))
