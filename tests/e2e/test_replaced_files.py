"""A model file that is replaced under its name never gives the old file's answer."""

import os
import shutil

import gguf
import pytest

from proxy.commands.local.smol import vocabulary
from tests.rig.models import model_path
from tests.rig.talk import assert_same_as_cold, eventually, talk

UNPROVEN = "snapshots last until the model is unloaded"


@pytest.fixture
def model(rig):
    (folder := rig.folder / "models").mkdir()
    return shutil.copyfile(model_path("dense"), folder / "model.gguf")


@pytest.fixture
def agent():
    agent = talk("agent", 300)
    agent.system += " <filename> the" * 20
    return agent


def replace_file(model):
    """Changes one token that no probe holds, and keeps the name, the size and the date."""
    stat, copy = model.stat(), shutil.copyfile(model, model.with_suffix(".part"))
    rows = next(each for each in gguf.GGUFReader(copy, "r+").tensors if each.name == "token_embd.weight").data
    rows[vocabulary()[0].index("<filename>")] = rows[2000]
    rows.flush()
    os.utime(copy, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    copy.replace(model)


def is_warm(answer):
    return answer.timings["cache_n"] > 250


def restart(server, proxy):
    for service in (proxy, server):
        service.stop()
    for service in (server, proxy):
        service.start()


@pytest.mark.parametrize("is_router", [False, True])
def test_a_touched_file_keeps_its_snapshots_and_a_replaced_one_does_not(rig, build, model, agent, is_router):
    # A router's calibration comes after the first request, and b9222 cannot park that request's state to make room.
    slots = 2 if is_router and build == "b9222" else 1
    command = rig.server_command(None, *(["--models-dir", model.parent] if is_router else ["-m", model]), "-np", slots)
    answers = []
    for change in (lambda _: None, os.utime, replace_file):
        change(model)
        proxy = rig.proxy(None, "--slot-dir", rig.slot_dir, "--", *command)
        answers.append(agent.send(proxy, model="model"))
        proxy.stop()
    assert list(map(is_warm, answers)) == [False, True, False]
    assert_same_as_cold(rig.server(None, "-m", model), "dense", answers[-1])


def test_a_server_that_still_runs_the_old_file_saves_nothing_for_the_new_one(rig, model, agent):
    server = rig.server(None, "-m", model, "-np", "1", *rig.recommended)
    replace_file(model)
    proxy = rig.proxy(server, "--slot-dir", rig.slot_dir)
    agent.send(proxy)
    assert proxy.events(UNPROVEN)
    restart(server, proxy)
    assert not is_warm(agent.send(proxy))
    restart(server, proxy)
    assert is_warm(agent.send(proxy))


def test_a_file_that_is_replaced_under_a_running_proxy_is_noticed(rig, model, agent):
    server, proxy = rig.pair(None, "-m", model, "-np", "1")
    agent.send(proxy)
    replace_file(model)
    eventually(lambda: proxy.events(UNPROVEN))
    agent.send(proxy)
    restart(server, proxy)
    assert not is_warm(agent.send(proxy))
