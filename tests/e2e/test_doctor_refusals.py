"""Servers that the doctor must not, or cannot, examine."""

import os
import sys
import time

import pytest

from proxy.addresses import free_port
from proxy.commands.doctor.report import DoctorError
from proxy.commands.doctor.server import connect
from proxy.commands.local.service import Service
from proxy.llama.client import Llama, open_session
from tests.rig.doctor import diagnose, run_doctor
from tests.rig.models import model_path
from tests.rig.processes import Server

pytestmark = pytest.mark.slow

SMALL = ("-c", 512, "-np", 1)
ENDLESS = {"prompt": "Count", "id_slot": 0, "n_predict": 8000, "ignore_eos": True, "stream": True}


def refusal(*args):
    result = run_doctor("--json", *args)
    assert (result.returncode, result.stdout) == (1, ""), result.stderr
    assert "Traceback" not in result.stderr
    assert "overwrites the slots of" not in result.stderr
    return result.stderr


def test_nothing_listens():
    assert "connection refused" in refusal("--upstream", f"127.0.0.1:{free_port()}")


def test_another_web_server(rig):
    port = free_port()
    command = [sys.executable, "-m", "http.server", "-b", "127.0.0.1", "-d", str(rig.slot_dir), str(port)]
    url = rig.run(Service(command, port, rig.folder / "web.log", health="/")).url
    assert "not a llama-server" in refusal("--upstream", url)
    (rig.slot_dir / "props").write_text("[]")
    assert "not a llama-server" in refusal("--upstream", url)


@pytest.mark.extended
def test_the_proxy_leads_to_the_server_behind_it(rig):
    server, other = rig.server("dense", *SMALL), f"http://127.0.0.1:{free_port()}"
    result = run_doctor("--upstream", rig.proxy(server).url)
    assert f"The server behind it is {server.url}" in result.stderr and "no-slot-saving" in result.stdout
    assert f"usher doctor --upstream {other}" in refusal("--upstream", rig.proxy(server, "--upstream", other).url)


def test_a_server_that_is_loading(rig):
    os.mkfifo(never_ends := rig.folder / "model.gguf")

    class Loading(Server):
        def is_healthy(self):
            try:
                return self.get("/health").status_code == 503
            except OSError:
                return False

    port = free_port()
    command = rig.server_command(None, "-m", never_ends, "--port", port)
    assert "still loading" in refusal("--upstream", rig.run(Loading(command, port, rig.folder / "loading.log")).url)


def test_a_key_and_hidden_slots(rig):
    url = rig.server("dense", *SMALL, "--api-key", "secret", "--no-slots").url
    assert "needs an API key" in refusal("--upstream", url)
    assert "refused the API key" in refusal("--upstream", url, "--upstream-api-key", "wrong")
    assert "hides its slots" in refusal("--upstream", url, "--upstream-api-key", "secret")
    report = diagnose("--force", env={"USHER_UPSTREAM": f"{url}/v1/", "USHER_UPSTREAM_API_KEY": "secret"})
    assert "non-finite-logits" in report.passed


def test_a_busy_server_is_refused_and_force_keeps_off_its_busy_slot(rig):
    server = rig.server("dense", "-c", 32768, "-np", 2)
    with server.post("/completion", ENDLESS, stream=True):
        task = server.get("/slots").json()[0]["id_task"]
        assert "busy: 1 of 2 slots" in refusal("--upstream", server.url)
        report = diagnose("--upstream", server.url, "--force")
        slot = server.get("/slots").json()[0]
    assert (slot["id_task"], slot["is_processing"]) == (task, True)
    assert "id  0 | task -1 | selected slot by id" not in server.log.read_text().split("processing task", 1)[1]
    assert "non-finite-logits" in report.passed
    assert report.not_checked["idle-slots-cleared"]["reason"] == "it needs two idle slots"


async def test_a_client_that_arrives_later_stops_the_doctor(rig):
    server = rig.server("dense", "-c", 8192, "-np", 1)
    async with open_session() as session:
        examined = await connect(Llama(session, server.url), force=False)
        with server.post("/completion", ENDLESS, stream=True), pytest.raises(DoctorError, match="Another client"):
            await examined.overwrite(0)


@pytest.mark.extended
def test_a_router_needs_a_loaded_model(rig):
    (models := rig.folder / "models").mkdir()
    (models / "tiny.gguf").symlink_to(model_path("dense"))
    router = rig.server(None, "--models-dir", models, *SMALL, *rig.recommended)
    try:
        assert "router mode. Choose a loaded model with --model. It offers: tiny" in refusal("--upstream", router.url)
        assert "not loaded" in refusal("--upstream", router.url, "--model", "tiny")
        router.post("/models/load", {"model": "tiny"}).raise_for_status()
        while router.get("/models").json()["data"][0]["status"]["value"] == "loading":
            time.sleep(0.05)
        report = diagnose("--upstream", router.url, "--model", "tiny")
    finally:
        router.stop()  # with the time to end its child
    assert not report.not_checked
    assert "restore-useless" in report.passed


@pytest.mark.parametrize(("words", "message"), [(["no-such-server"], "Cannot run"), ([], "did not start")])
def test_a_server_command_that_fails(rig, words, message):
    assert message in refusal("--", *(words or rig.server_command(None, "-m", rig.folder / "absent.gguf")))
