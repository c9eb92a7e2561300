"""Starts real servers and proxies on loopback, and ends them."""

import os
import re
import sys
from pathlib import Path

import orjson
import requests
from prometheus_client.parser import text_string_to_metric_families

from policies.flags.recommended import as_words, recommended_flags
from policies.flags.settings import ServerSettings
from proxy.addresses import free_port
from proxy.commands.local.service import Service
from tests.rig.builds import server_path
from tests.rig.models import model_path
from tests.rig.talk import eventually

READY = "/usher/ready?tested"
USHER = str(Path(sys.executable).with_name("usher"))


class Endpoint(Service):
    headers: dict[str, str] | None = None

    def get(self, path, **options):
        return requests.get(self.url + path, **{"timeout": 120, "headers": self.headers} | options)

    def post(self, path, body=None, **options):
        return requests.post(self.url + path, json=body, **{"timeout": 120, "headers": self.headers} | options)

    def metric(self, name, **labels):
        """The sum of the samples that have this name and these labels."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


# On a busy test machine the proxy's own calls and saves look slow, and it then declines those that a test is about.
_CALLS_ARE_FREE = (
    "from policies.cache import costs; from policies.planning import delays; "
    "costs._NOISE_S = 5; delays.spare_seconds = lambda *_: float('inf')"
)


class Server(Endpoint):
    def counter(self, name):
        return int(float(re.search(rf"^llamacpp:{name} (\S+)", self.get("/metrics").text, re.M)[1]))

    def prefilled(self):
        return self.counter("prompt_tokens_total")

    def is_idle(self):
        return not any(slot["is_processing"] for slot in self.get("/slots").json())

    def decode_calls(self):
        return self.counter("n_decode_total")


class Proxy(Endpoint):
    def status(self):
        return self.get("/usher/status").json()

    def station(self):
        return self.status()["upstreams"][0]["models"][0]

    def slot_states(self):
        return [slot["state"] for slot in self.station()["slots"]]

    def last_request(self):
        def finished():
            latest = max(self.status()["requests"], key=lambda request: request["id"])
            return latest if latest["result"] else None

        return eventually(finished)

    def events(self, name):
        lines = (orjson.loads(line) for line in self.log.read_bytes().splitlines() if line.startswith(b"{"))
        return [line for line in lines if line["event"] == name]


class Rig:
    frees_calls = True  # False leaves the proxy as users have it

    def __init__(self, build: str, folder: Path):
        self.build = build
        self.folder = folder
        self.slot_dir = folder / "slots"
        self.slot_dir.mkdir(mode=0o700)
        self.services = []

    @property
    def recommended(self):
        return as_words(recommended_flags(ServerSettings(), str(self.slot_dir)))

    @property
    def hybrid(self):
        """A model whose next turn starts where the last ended. On b9864 a hybrid goes back to its last user message."""
        return "dense" if self.build == "b9864" else "hybrid"

    @property
    def without_ram_cache(self):
        return ["--cache-ram", "0", "--slot-save-path", str(self.slot_dir)]

    def server_command(self, model, *flags):
        context = [] if "-c" in flags else ["-c", "32768"]
        choice = ["-m", model_path(model)] if model else []
        return [str(w) for w in (server_path(self.build), *choice, "--jinja", "--metrics", "-t", 1, *context, *flags)]

    def server(self, model, *flags) -> Server:
        port = free_port()
        command = [*self.server_command(model, *flags), "--port", str(port)]
        return self.run(Server(command, port, self.folder / f"server-{port}.log"))

    def proxy(self, upstream, *flags, health=READY, env=None, wrapper=(), patch="") -> Proxy:
        """`usher serve` in front of a server or a URL. With `upstream=None` the flags say what to serve."""
        port = free_port()
        target = ["--upstream", getattr(upstream, "url", upstream)] if upstream else []
        patch = "; ".join(filter(None, (_CALLS_ARE_FREE * self.frees_calls, patch)))
        usher = [sys.executable, "-c", f"{patch}; from proxy.cli import main; main()"] if patch else [USHER]
        command = [*wrapper, *usher, "serve", "--listen", f"127.0.0.1:{port}", *target, *map(str, flags)]
        return self.run(Proxy(command, port, self.folder / f"proxy-{port}.log", health, os.environ | (env or {})))

    def pair(self, model, *server_flags, proxy_flags=(), wrapper=()) -> tuple[Server, Proxy]:
        """A server with the recommended flags, and a proxy that sees its snapshots."""
        server = self.server(model, *self.recommended, *server_flags)
        return server, self.proxy(server, "--slot-dir", self.slot_dir, *proxy_flags, wrapper=wrapper)

    def router(self, models, *flags) -> tuple[Server, Proxy]:
        """`models` maps each name to one of the rig's models."""
        (folder := self.folder / "models").mkdir()
        for name, model in models.items():
            (folder / f"{name}.gguf").symlink_to(model_path(model))
        return self.pair(None, "--models-dir", folder, *flags)

    def run(self, service):
        self.services.append(service)
        return service.start(timeout_s=90)

    def close(self):
        for service in reversed(self.services):
            # A proxy or a router gets the time to stop the servers that it started.
            service.stop(timeout_s=15 if {"--", "--models-dir"} & set(service.command) else 0.1)
