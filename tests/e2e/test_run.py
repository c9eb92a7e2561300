"""`usher run COMMAND` takes the command's place."""

import os
import re
import shlex
import signal
import socket
import subprocess
import time
from contextlib import closing, contextmanager

import orjson
import psutil
import pytest
import requests
import trustme

from proxy.addresses import free_port, is_listening
from proxy.llama.server_command import ServerCommand
from proxy.storage.index import FILE_NAME, Index
from tests.rig.builds import server_path
from tests.rig.models import model_path
from tests.rig.processes import USHER, Endpoint
from tests.rig.projector import write_projector
from tests.rig.talk import CHAT, eventually, talk, words

pytestmark = pytest.mark.slow

HERE = "--port $PORT --metrics"
COMMANDS = {
    "one-slot": f"$SERVER -m $HYBRID -np 1 -c 4096 --jinja {HERE}",
    "quantised": f"$SERVER --model $HYBRID -fa on -ctk q8_0 -ctv q8_0 --host 0.0.0.0 {HERE}",
    "projector": f"$SERVER -m $DENSE --mmproj mmproj.gguf {HERE}",
    "draft-model": f"$SERVER -m $DENSE -md $DENSE --spec-type draft-simple -np 1 {HERE}",
    "n-grams": f"$SERVER -m $SWA --spec-type ngram-simple --host localhost {HERE}",
    "router": f"$SERVER --models-preset presets.ini {HERE}",
    "key": f"$SERVER -m $DENSE --api-key other,secret {HERE}",
    "key-file": f"$SERVER -m $DENSE --api-key-file keys.txt {HERE}",
    "prefix": f"$SERVER -m $DENSE --api-prefix /llm {HERE}",
    "prefix-and-key": f"$SERVER -m $DENSE --api-prefix /llm --api-key secret {HERE}",
    "tls": f"$SERVER -m $DENSE --ssl-key-file key.pem --ssl-cert-file certificate.pem {HERE}",
    "variables": "LLAMA_ARG_MODEL=$DENSE LLAMA_ARG_PORT=$PORT LLAMA_ARG_ENDPOINT_METRICS=1 $SERVER",
    "config-file": "XDG_CONFIG_HOME=. $SERVER -m $DENSE",
    "script": "./start.sh",
    "script-with-tls": "./start.sh --ssl-key-file key.pem --ssl-cert-file certificate.pem",
    "script-named-as-the-server": "./llama-server.sh --api-prefix /llm",
    "inline-script": f"sh -c '$SERVER -m $DENSE {HERE} \"$@\"'",
    "env": "env LLAMA_ARG_PORT=$PORT nice $SERVER -m $DENSE --metrics",
    "no-slots": f"$SERVER -m $DENSE --no-slots {HERE}",
    "no-metrics": "$SERVER -m $DENSE --port $PORT",
}
PROBES = [
    *(("GET", path) for path in ("/health", "/v1/health", "/v1/models", "/props", "/slots", "/metrics", "/nothing")),
    *(("POST", path) for path in (CHAT, "/v1/messages", "/completion", "/tokenize", "/v1/embeddings")),
    ("OPTIONS", CHAT),
]
BODY = {
    "model": "m",
    "messages": [{"role": "user", "content": "Hi"}],
    "prompt": "Hi",
    "content": "Hi",
    "input": "Hi",
    "max_tokens": 2,
}


class Place:
    """A folder with all that the commands name."""

    def __init__(self, rig, build=None):
        self.folder, self.port = rig.folder, free_port()
        self.names = {name.upper(): model_path(name) for name in ("dense", "hybrid", "swa")}
        self.names |= {"SERVER": server_path(build or rig.build), "PORT": self.port}
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.folder / "authority.pem")
        issued = authority.issue_cert("127.0.0.1")
        issued.private_key_pem.write_to_path(self.folder / "key.pem")
        issued.cert_chain_pems[0].write_to_path(self.folder / "certificate.pem")
        write_projector(self.folder / "mmproj.gguf")
        self.write("keys.txt", "\ufeffother\n# who may\nsecret\n")
        self.write("presets.ini", "[m]\nmodel = $DENSE\nload-on-startup = true\n")
        self.write("llama.cpp/config.ini", "[*]\nport = $PORT\nmetrics = true\n")
        self.write("llama-server.sh", f'#!/bin/sh\nexec $SERVER -m $DENSE --api-key secret {HERE} "$@"\n')
        self.write("start.sh", f'#!/bin/sh\necho starting\n$SERVER -m $HYBRID --api-prefix /llm {HERE} "$@"\n')

    def fill(self, text):
        return re.sub(r"\$([A-Z]+)", lambda found: str(self.names[found[1]]), text)

    def write(self, name, text):
        (path := self.folder / name).parent.mkdir(exist_ok=True)
        path.write_text(self.fill(text))
        path.chmod(0o700)

    @contextmanager
    def running(self, line, *before):
        """In a process group of its own, as a shell or llama-swap starts it."""
        parts = shlex.split(self.fill(line))
        count = next(i for i, part in enumerate(parts) if "=" not in part)
        env = os.environ | {"XDG_CACHE_HOME": str(self.folder), "LLAMA_ARG_THREADS": "1", "LLAMA_ARG_CTX_SIZE": "8192"}
        env |= dict(part.split("=", 1) for part in parts[:count])
        with (self.folder / "log").open("w") as log:
            command = [*before, *parts[count:]]
            process = subprocess.Popen(
                command, cwd=self.folder, env=env, stdout=log, stderr=log, start_new_session=True
            )
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
            process.wait(30)

    def log(self):
        return (self.folder / "log").read_text()

    def processes(self):
        """Those that were started from here."""
        found = psutil.process_iter(["cwd", "status", "cmdline"])
        return [p.info["cmdline"] for p in found if p.info["cwd"] == str(self.folder) and p.info["status"] != "zombie"]

    def wait_until_healthy(self, process, url=None, **options):
        def is_healthy():
            assert process.poll() is None, self.log()
            return (
                is_listening(self.port)
                and requests.get(f"{url or f'http://127.0.0.1:{self.port}'}/health", **options).ok
            )

        eventually(is_healthy, 60)


def behaviour(place, process, line):
    origin = f"{'https' if 'ssl' in line else 'http'}://127.0.0.1:{place.port}"
    url, query = origin + "/llm" * ("prefix" in line or "start.sh" in line), {"model": "m"}
    options = {"verify": place.folder / "authority.pem", "timeout": 60}
    key = {"Authorization": "Bearer secret"}
    place.wait_until_healthy(process, url, headers=key, **options)
    answer = requests.post(url + CHAT, json=BODY | {"temperature": 0}, headers=key, **options).json()
    statuses = {
        (method, base + path, bool(headers)): requests.request(
            method, base + path, params=query, json=BODY if method == "POST" else None, headers=headers, **options
        ).status_code
        for base in {url, origin}
        for method, path in PROBES
        for headers in (key, {})
        if path != "/metrics" or line != COMMANDS["no-metrics"]  # there the proxy has its own to show
    }
    metrics = requests.get(f"{url}/metrics", params=query, headers=key | {"Origin": "http://localhost"}, **options)
    if line != COMMANDS["no-metrics"]:
        statuses["typo"] = requests.get(f"{url}/metrics?model=typo", headers=key, **options).status_code
        statuses["headers"] = (
            metrics.headers["Access-Control-Allow-Origin"],
            "Process-Start-Time-Unix" in metrics.headers,
        )
    return statuses, set(re.findall(r"^llamacpp:\w+", metrics.text, re.M)), answer["choices"][0]["message"]


@pytest.mark.parametrize("name", COMMANDS)
def test_it_answers_as_the_command_alone_does(rig, name):
    if name == "config-file" and rig.build != "b11434":
        pytest.skip("older builds read no such file")
    line, place = COMMANDS[name], Place(rig, "b9222" if "tls" in name else None)  # the one that is built with TLS
    with place.running(line) as process:
        alone = behaviour(place, process, line)
    eventually(lambda: not place.processes())
    with place.running(line, USHER, "run") as process:
        assert behaviour(place, process, line) == alone
    assert bool(alone[1]) is (name != "no-metrics")
    assert process.returncode == 0 and eventually(lambda: not place.processes(), 3)
    lines = [orjson.loads(line) for line in place.log().splitlines()]
    assert any("listening" in line.get("msg", "") for line in lines)
    expected = ["the private port is open"] * ("start.sh" in line)  # That script sets a prefix of its own.
    assert name == "no-slots" or [line["event"] for line in lines if line["level"] != "info"] == expected


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGINT, signal.SIGKILL])
def test_a_scripts_server_ends_with_the_proxy(rig, number):
    place = Place(rig)
    before = "env", "--default-signal=HUP", USHER, "run"  # the tests may run under nohup
    with place.running(f"sh -c 'timeout 300 $SERVER -m $DENSE {HERE} \"$@\"; :'", *before) as process:
        place.wait_until_healthy(process)
        process.send_signal(number)
        assert process.wait(10) == (-number if number is signal.SIGKILL else 0)
    assert eventually(lambda: not place.processes(), 3)


def test_under_nohup_a_hang_up_stops_nothing(rig):
    place = Place(rig)
    with place.running(f"$SERVER -m $DENSE {HERE}", "nohup", USHER, "run") as process:
        place.wait_until_healthy(process)
        process.send_signal(signal.SIGHUP)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(2)
        assert "draining" not in place.log()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run ./deaf.sh", 'line with "$@"'),
        ("run ./llama-server", 'line with "$@"'),
        ("run env AIP_MODE=PREDICTION AIP_HTTP_PORT=$PORT $SERVER -m $DENSE", "Set that variable before"),
        ("run docker run -p 8080:8080 image", "container"),
        ("serve --keep-alive 5 $SERVER -m $DENSE", "usher serve --keep-alive 5 -- "),
        ("run $SERVER -m $DENSE --port eighty", "is not a port"),
        ("run $SERVER -m $DENSE --api-prefix llm", "must start with /"),
        ("run $SERVER -m $DENSE --ssl-key-file keys.txt --ssl-cert-file keys.txt", "for TLS"),
    ],
)
def test_what_cannot_work_says_why(rig, line, cause):
    place = Place(rig)
    place.write("deaf.sh", "#!/bin/sh\n$SERVER -m $DENSE --port $PORT\n")
    place.write("llama-server", '#!/bin/sh\n[ "$1" = --help ] || $SERVER -m $DENSE --port $PORT\n')
    place.names["LISTEN"] = free_port()
    with place.running(f"USHER_LISTEN=$LISTEN {USHER} {line}") as process:
        assert process.wait(30) in (1, 2)
    assert cause in place.log() and "Traceback" not in place.log()
    assert eventually(lambda: not place.processes(), 3)


@pytest.mark.parametrize("line", ["AIP_MODE=PREDICTION $SERVER", "env AIP_MODE=PREDICTION $SERVER"])
def test_on_vertex_ai_it_takes_the_port_and_opens_no_slot_route(rig, line):
    place = Place(rig)
    place.names["TINY"] = model_path("tiny-dense")
    origin = f"http://127.0.0.1:{place.port}"
    chat = BODY | {"@requestFormat": "chatCompletions"}
    save = {"@requestFormat": "/slots/:id_slot", "filename": "mine.bin"}
    with place.running(f"AIP_HTTP_PORT=$PORT AIP_HEALTH_ROUTE=alive {line} -m $TINY", USHER, "run") as process:
        place.wait_until_healthy(process)
        assert requests.get(f"{origin}/alive").ok
        reply = requests.post(f"{origin}/predict?id_slot=0&action=save", json={"instances": [chat, save]})
        answered, refused = reply.json()["predictions"]
        assert answered["choices"] and refused["error"]["code"] == 501
        assert "AIP_MODE" in requests.get(f"{origin}/usher/status").json()["upstreams"][0]["why_relaying"]


def test_the_default_port_comes_from_the_help(rig):
    place = Place(rig)
    place.write("llama-server", '#!/bin/sh\necho "--port PORT  port to listen (default: $PORT)"\n')
    assert ServerCommand([str(place.folder / "llama-server")]).default_port == place.port


def test_it_listens_on_several_addresses(rig):
    place = Place(rig)
    with place.running("$SERVER -m $DENSE --port $PORT --host 127.0.0.1,llama.sock", USHER, "run") as process:
        place.wait_until_healthy(process)
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(str(place.folder / "llama.sock"))
            client.sendall(b"GET /health HTTP/1.0\r\n\r\n")
            assert b" 200 " in client.recv(100)


def test_two_models_that_swap_as_under_llama_swap_return_warm(rig):
    """It polls /health, and stops a model with SIGTERM to its process group, and SIGKILL 10 s later."""
    place, costs = Place(rig), []
    agents = {model: talk(model, 300).say(words(2700, model)) for model in ("$HYBRID", "$SWA")}
    for turn in range(6):
        for model, agent in agents.items():
            with place.running(f"$SERVER -m {model} -np 1 {HERE}", USHER, "run") as process:
                place.wait_until_healthy(process)
                front = Endpoint([], place.port, None)
                reply = agent.send(front)
                agent.messages += [
                    {"role": "assistant", "content": reply.text},
                    {"role": "user", "content": words(20, turn)},
                ]
                costs.append(front.metric("llamacpp:prompt_tokens_total"))
                stopped_at = time.monotonic()
            assert (process.returncode, time.monotonic() - stopped_at < 10) == (0, True)
    assert len(costs) == 12 and max(costs[2:]) < 300 < 3000 < min(costs[:2])


def test_proxies_share_a_folder_its_limits_and_its_cleaning(rig):
    def start(*flags):
        command = rig.server_command("dense", "-np", "1", *flags)
        return rig.proxy(None, "--slot-dir", rig.slot_dir, "--slot-dir-size", "4MB", "--", *command)

    proxies = start(), start("--rope-freq-base", "50000")

    def agreed_totals():
        return eventually(lambda: (both := [p.status()["snapshots"] for p in proxies])[0] == both[1] and both[0])

    for name in "abc":
        for proxy in proxies:
            before = agreed_totals()["written_bytes"]
            talk(name, 400).send(proxy)
            eventually(lambda before=before: agreed_totals()["written_bytes"] > before + 1e6)
    assert agreed_totals()["persistent"]
    eventually(lambda: 0 < sum(path.stat().st_size for path in rig.slot_dir.glob("*.bin")) <= 4e6)

    def usher_snapshots(action):
        command = [USHER, "snapshots", action, "--slot-dir", rig.slot_dir]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert "dense.gguf" in usher_snapshots("list")
    (rig.slot_dir / "mine.bin").write_text("not the proxy's")
    proxies[1].kill()
    with closing(Index(rig.slot_dir / FILE_NAME)) as index:
        prompts = [snapshot.tokens[100:140].tobytes() for snapshot, _ in index.finished(index.uses())]

    def holds_a_prompt():
        return any(prompt in path.read_bytes() for path in rig.slot_dir.glob(f"{FILE_NAME}*") for prompt in prompts)

    assert holds_a_prompt()
    assert "Deleted" in usher_snapshots("clear")
    assert not holds_a_prompt()
    agent = talk("a", 400).say("more")
    assert agent.send(proxies[0]).text == agent.send(proxies[0], cache_prompt=False).text
    proxies[0].stop()
    usher_snapshots("clear")
    assert sorted(path.name for path in rig.slot_dir.iterdir()) == ["mine.bin", "usher-history.sqlite", FILE_NAME]


def test_a_conversation_in_the_ram_cache_is_saved_at_a_stop_too(rig):
    server, proxy = rig.pair("hybrid", "-np", "1")
    agents = [talk(name, 100).say(words(500, name)) for name in "ab"]
    for agent in agents:
        agent.send(proxy)
    proxy.stop()
    server.stop()
    server, proxy = rig.pair("hybrid", "-np", "1")
    assert all(agent.say("more").send(proxy).timings["prompt_n"] < 50 for agent in agents)


def test_a_scrape_names_each_server_and_waits_for_none(rig):
    servers = [rig.server("dense", "-np", "1"), rig.server("dense", "-np", "1", "--api-key", "secret")]
    proxy = rig.proxy(servers[0], "--upstream", servers[1].url)

    def scraped(**headers):
        return set(
            re.findall(r'^llamacpp:n_decode_total\{upstream="(.*)"', proxy.get("/metrics", headers=headers).text, re.M)
        )

    assert scraped() == {servers[0].url}
    assert scraped(Authorization="Bearer secret") == {server.url for server in servers}
    servers[0].process.send_signal(signal.SIGSTOP)
    try:
        assert scraped() == {servers[0].url}
    finally:
        servers[0].process.send_signal(signal.SIGCONT)


def test_a_scrape_loads_no_model(rig):
    router, proxy = rig.router({"m": "dense"})
    assert "llamacpp:" not in proxy.get("/metrics?model=m").text
    assert {model["status"]["value"] for model in router.get("/v1/models").json()["data"]} == {"unloaded"}


def test_a_command_that_only_prints_is_just_run(rig):
    done = subprocess.run([USHER, "run", server_path(rig.build), "--version"], capture_output=True, text=True)
    assert (done.returncode, "version" in done.stdout + done.stderr, "{" in done.stderr) == (0, True, False)


def test_the_commands_own_folder_wins_and_is_cleared_even_without_its_index(rig):
    command = rig.server_command("dense", "-np", "1", "--slot-save-path", rig.slot_dir)
    proxy = rig.proxy(None, "--slot-dir", rig.folder / "other", "--", *command)
    talk("agent", 700).send(proxy)
    assert proxy.status()["snapshots"]["folder"] == str(rig.slot_dir)
    assert len(proxy.events("--slot-dir is not used")) == 1
    proxy.stop()
    deleted, *kept = rig.slot_dir.glob("*.bin")
    deleted.unlink()
    listed = subprocess.run([USHER, "snapshots", "list", "--slot-dir", rig.slot_dir], capture_output=True, text=True)
    assert kept and listed.stdout.splitlines()[-1].startswith(f"{len(kept)} snapshot")
    (rig.slot_dir / "usher-index.sqlite").write_text("not a database" * 100)
    subprocess.run([USHER, "snapshots", "clear", "--slot-dir", rig.slot_dir], check=True)
    assert [path.name for path in rig.slot_dir.iterdir()] == ["usher-history.sqlite"]


def test_a_key_file_that_no_header_can_match_gets_a_warning(rig):
    place = Place(rig)
    (keys := rig.folder / "keys.txt").write_text("secret\r\n", encoding="utf-16")
    with place.running(f"{USHER} run $SERVER -m $DENSE --port $PORT --api-key-file {keys}"):
        assert eventually(lambda: "no usable key in --api-key-file" in place.log(), 30)
    assert "Traceback" not in place.log()
