"""Runs the server and the proxy that a deployment file describes, as plain processes on loopback."""

import os
import re
from dataclasses import dataclass

from proxy.addresses import free_port
from proxy.commands.bench.workloads import restart
from proxy.commands.serve.command import serve
from proxy.llama.client import bearer
from tests.deploy.tools import ROOT, wait_until
from tests.rig.builds import server_path
from tests.rig.models import model_path
from tests.rig.processes import USHER, Proxy, Server

API_KEY = "deploy-test"
MODEL = "model.gguf"
DOCKERFILE = (ROOT / "Dockerfile").read_text()
IMAGE_ENV = dict(re.findall(r"(USHER_\w+)=(\S+)", DOCKERFILE))
IMAGE_USER = re.search(r"^USER (\S+)", DOCKERFILE, re.M)[1]


@dataclass
class Container:
    args: list[str]
    env: dict[str, str]
    mounts: dict[str, str]  # path in the container: "models" or "slots"


class Pod:
    """Only the addresses and the mounted paths are changed."""

    def __init__(self, rig, llama: Container, usher: Container, server_host: str):
        self._volumes = {"slots": rig.slot_dir, "models": rig.folder / "models"}
        self._volumes["models"].mkdir()
        (self._volumes["models"] / MODEL).symlink_to(model_path("hybrid"))
        server_port, proxy_port = free_port(), free_port()
        self._addresses = {
            "0.0.0.0": "127.0.0.1",
            "8080": str(server_port),
            f"http://{server_host}:8080": f"http://127.0.0.1:{server_port}",
            f"http://{server_host}:8080/health": f"http://127.0.0.1:{server_port}/health",
            "0.0.0.0:8081": f"127.0.0.1:{proxy_port}",
        }
        args, env = self._localised(llama)
        command = [str(server_path(rig.build)), *args]
        env |= {"LLAMA_ARG_THREADS": "1"}
        self.server = rig.run(Server(command, server_port, rig.folder / "server.log", env=env))
        args, env = self._localised(Container(usher.args or ["serve"], IMAGE_ENV | usher.env, usher.mounts))
        self.proxy = rig.run(Proxy([USHER, *args], proxy_port, rig.folder / "proxy.log", "/usher/ready", env))

    def local(self, word: str, container: Container) -> str:
        for path, volume in container.mounts.items():
            if word == path or word.startswith(f"{path}/"):
                return str(self._volumes[volume]) + word.removeprefix(path)
        return self._addresses.get(word, word)

    def restart(self) -> None:
        self.proxy.stop()
        assert self.proxy.process.returncode == 0
        self.server.stop()
        self.server.start()
        self.proxy.start()

    def _localised(self, container: Container) -> tuple[list[str], dict[str, str]]:
        env = {name: self.local(value, container) for name, value in container.env.items()}
        return [self.local(word, container) for word in container.args], dict(os.environ) | env


def seconds_to_stop(proxy_env: dict[str, str]) -> float:
    """The longest that a proxy with these variables drains and saves. Also catches a misspelt variable."""
    defaults = {option.envvar: option.default for option in serve.params}
    assert {name for name in proxy_env if name.startswith("USHER_")} <= defaults.keys()
    return sum(float((defaults | proxy_env)[name]) for name in ("USHER_DRAIN_TIMEOUT", "USHER_SAVE_TIMEOUT"))


def assert_conversation_survives(restart_all, proxy: Proxy, api_key: str | None = None) -> None:
    """Two turns of 3,000 tokens, a restart of both processes, and a third turn that must start from a snapshot."""
    proxy.headers = bearer(api_key)

    def ask(turn):
        reply = proxy.post("/v1/chat/completions", turn.body | {"stream": False}, headers=proxy.headers | turn.headers)
        assert reply.status_code == 200, reply.text
        return reply.json()

    first, second, third = restart(conversation_tokens=3000).turns
    ask(first)
    known_tokens = ask(second)["usage"]["prompt_tokens"]
    restart_all()
    answer = ask(third)
    assert answer["choices"][0]["message"]["content"]
    assert proxy.metric("usher_transfers_total", action="restore") == 1
    wait_until(lambda: proxy.metric("usher_requests_total"))
    assert proxy.metric("usher_tokens_reused_total") > known_tokens - 10  # a snapshot may end just short of the prompt
    for warning in ("better server flags", "snapshots last for this run only", "upstream refuses --upstream-api-key"):
        assert proxy.events(warning) == []
