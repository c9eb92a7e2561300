"""One llama-server with several models, and one that sleeps."""

import time

from tests.rig.models import model_path
from tests.rig.talk import CHAT, eventually, talk


def test_a_router_has_slots_and_snapshots_per_model(rig):
    folder = rig.folder / "models"
    folder.mkdir()
    for name in ("dense", "hybrid"):
        (folder / f"{name}.gguf").symlink_to(model_path(name))
    server = rig.server(None, "--models-dir", folder, *rig.recommended)
    proxy = rig.proxy(server, "--slot-dir", rig.slot_dir)

    def loaded():
        return {model["id"] for model in server.get("/models").json()["data"] if model["status"]["value"] != "unloaded"}

    def stations():
        return {station["model"]: station for station in proxy.status()["upstreams"][0]["models"]}

    try:
        assert not loaded()
        agents = {name: talk("same prompt", 300, model=name) for name in ("dense", "hybrid")}
        assert [agent.send(proxy).conversation for agent in agents.values()] == ["1", "2"]
        assert [line["reused_tokens"] for line in proxy.status()["requests"]] == [0, 0]
        assert {name: each["traits"]["rewind"] == "anywhere" for name, each in stations().items()} == {
            "dense": True,
            "hybrid": False,
        }
        assert all(agent.say("next").send(proxy).reason == "warm" for agent in agents.values())
        assert server.post("/models/unload", {"model": "hybrid"}).ok
        eventually(lambda: "hybrid" not in stations())
        time.sleep(1.5)
        assert loaded() == {"dense"}
        assert agents["hybrid"].say("again").send(proxy).timings["cache_n"] > 300
        body = talk("a", 5, model="missing").body()
        assert proxy.post(CHAT, body).json() == server.post(CHAT, body).json()
    finally:
        server.stop()  # a killed router would leave its children


def test_an_idle_proxy_lets_the_model_sleep(rig):
    server, proxy = rig.pair("dense", "--sleep-idle-seconds", "2")
    agent = talk("agent", 300)
    agent.send(proxy)
    eventually(lambda: server.get("/props").json()["is_sleeping"])
    time.sleep(2.2)
    assert server.get("/props").json()["is_sleeping"] and proxy.get("/usher/ready").ok
    assert agent.say("next").send(proxy).timings["cache_n"] > 300
