"""`usher connect` against a real proxy. The clients themselves run on its output in tests/clients."""

import json
import re
import subprocess
import tomllib

import pytest
from click.testing import CliRunner

from proxy.addresses import free_port
from proxy.commands.connect import connect
from proxy.commands.connect.configs import CLIENTS, opencode_config, pi_config
from proxy.commands.connect.target import Target, listed_context
from tests.rig.builds import server_path
from tests.rig.models import model_path
from tests.rig.processes import Server


def run(*words, env=None):
    return CliRunner().invoke(connect, words, env={"USHER_URL": None, "USHER_API_KEY": None} | (env or {}))


def failure(*words):
    result = run(*words)
    assert (result.exit_code, result.stdout) == (1, "")
    return result.stderr


def read_opencode(text):
    config = json.loads(text)
    provider = config["provider"]["usher"]
    model, options = config["model"].removeprefix("usher/"), provider["options"]
    context_tokens = provider["models"][model]["limit"]["context"]
    return Target(options["baseURL"].removesuffix("/v1"), options["apiKey"], model, context_tokens)


def read_codex(text):
    config = tomllib.loads(text)
    provider = config["model_providers"][config["model_provider"]]
    key = provider["http_headers"]["Authorization"].removeprefix("Bearer ")
    return Target(provider["base_url"].removesuffix("/v1"), key, config["model"], config["model_context_window"])


def read_claude(text):
    script = 'eval "$1"; printenv ANTHROPIC_BASE_URL; printenv ANTHROPIC_AUTH_TOKEN; printenv ANTHROPIC_MODEL;'
    script += "printenv CLAUDE_CODE_MAX_CONTEXT_TOKENS"
    url, key, model, context = subprocess.check_output(["sh", "-c", script, "sh", text], text=True).splitlines()
    return Target(url, key, model, int(context))


def read_qwen(text):
    config = json.loads(text)
    [model] = (each for each in config["modelProviders"]["openai"] if each["id"] == config["model"]["name"])
    key, context_tokens = config["env"][model["envKey"]], model["generationConfig"]["contextWindowSize"]
    return Target(model["baseUrl"].removesuffix("/v1"), key, model["id"], context_tokens)


def read_pi(text):
    provider = json.loads(text)["providers"]["usher"]
    model, key = provider["models"][0], re.sub(r"\$([$!])", r"\1", provider["apiKey"])
    return Target(provider["baseUrl"].removesuffix("/v1"), key, model["id"], model["contextWindow"])


def read_aider(text, notes):
    script = 'eval "$1"; printenv AIDER_OPENAI_API_BASE; printenv AIDER_OPENAI_API_KEY; printenv AIDER_MODEL'
    url, key, model = subprocess.check_output(["sh", "-c", script, "sh", text], text=True).splitlines()
    [metadata] = (json.loads(line) for line in notes.splitlines() if line.startswith("{"))
    return Target(url.removesuffix("/v1"), key, model.removeprefix("openai/"), metadata[model]["max_input_tokens"])


READERS = {"opencode": read_opencode, "codex": read_codex, "claude": read_claude, "qwen": read_qwen, "pi": read_pi}


def read(client, text, notes):
    return read_aider(text, notes) if client == "aider" else READERS[client](text)


def test_prints_the_real_model_and_one_slots_context(rig):
    server = rig.server("dense", "-c", 2048, "-np", 2, "--alias", "org/coder:Q4", "--api-key", "secret")
    proxy = rig.proxy(server, health="/usher/health")

    for client in CLIENTS:
        result = run(client, "--api-key", "secret", env={"USHER_URL": f"127.0.0.1:{proxy.port}/v1/"})
        assert read(client, result.stdout, result.stderr) == Target(proxy.url, "secret", "org/coder:Q4", 1024)
        assert "1024 tokens is small" in result.stderr

    assert "wants a key" in failure("codex", "--url", proxy.url)
    assert "refuses this --api-key" in failure("codex", "--url", proxy.url, "--api-key", "wrong")
    assert "wants a key" in failure("codex", "--url", proxy.url, "--context", "4096")

    server.kill()
    assert "not ready: cannot reach llama-server" in failure("codex", "--url", proxy.url)


def test_router_loads_only_the_model_asked_about(rig, monkeypatch):
    (models := rig.folder / "models").mkdir()
    for name in ("dense", "hybrid"):
        (models / f"{name}.gguf").symlink_to(model_path(name))
    monkeypatch.setenv("LLAMA_CACHE", str(rig.folder / "cache"))
    router = rig.server(None, "--models-dir", models, "-c", 1024, "-np", 1)
    proxy = rig.proxy(router)

    def chosen(*flags):
        target = read_codex(run("codex", "--url", proxy.url, *flags).stdout)
        loaded = [
            each["id"] for each in router.get("/v1/models").json()["data"] if each["status"]["value"] != "unloaded"
        ]
        return target.model, target.context_tokens, loaded

    try:
        assert "several models. Give --model with one of: dense, hybrid" in failure("codex", "--url", proxy.url)
        assert "no model 'other'" in failure("codex", "--url", proxy.url, "--model", "other")
        assert chosen("--model", "hybrid", "--context", "4096") == ("hybrid", 4096, [])
        assert chosen("--model", "dense") == ("dense", 1024, ["dense"])
        assert chosen() == ("dense", 1024, ["dense"])
    finally:
        router.stop()  # gently, so that it ends its model's process


def test_lists_all_of_a_routers_models(rig, monkeypatch):
    presets = {
        "a-embedder": "embeddings = true\nc = 512",
        "divided": "c = 4096\nnp = 2",
        "pooled": "c = 4096\nnp = 2\nkv-unified = true",
        "unsized": "np = 1",
    }
    ini = rig.folder / "presets.ini"
    ini.write_text("".join(f"[{name}]\nmodel = {model_path('dense')}\n{lines}\n" for name, lines in presets.items()))
    monkeypatch.setenv("LLAMA_CACHE", str(rig.folder / "cache"))
    port = free_port()  # rig.server would add a -c, which overrides the presets
    command = [str(word) for word in (server_path(rig.build), "--models-preset", ini, "-t", 1, "--port", port)]
    router = rig.run(Server(command, port, rig.folder / "router.log"))
    proxy = rig.proxy(router)

    def listed(*flags):
        config = json.loads(run("opencode", "--url", proxy.url, *flags).stdout)
        models, entries = config["provider"]["usher"]["models"], router.get("/v1/models").json()["data"]
        assert set(models) == {each["id"] for each in entries}
        loaded = [each["id"] for each in entries if each["status"]["value"] != "unloaded"]
        return config["model"], [models[name]["limit"]["context"] for name in presets], loaded

    try:
        assert listed() == ("usher/divided", [512, 2048, 4096, 2048], [])
        assert listed("--model", "unsized", "--context", "999") == ("usher/unsized", [512, 2048, 4096, 999], [])
        assert listed("--model", "pooled") == ("usher/pooled", [512, 2048, 4096, 4096], ["pooled"])
        assert listed() == ("usher/pooled", [512, 2048, 4096, 4096], ["pooled"])
        result = run("pi", "--url", proxy.url)
        names = [each["id"] for each in json.loads(result.stdout)["providers"]["usher"]["models"]]
        assert names[0] == "pooled"
        assert set(names) >= set(presets)
        assert "Assuming a context of 4096 tokens for" in result.stderr
    finally:
        router.stop()


@pytest.mark.parametrize(
    ("entry", "tokens"),
    [
        ({"meta": {"n_ctx": 512}, "status": {"args": ["-c", "4096"]}}, 512),
        ({"meta": {"n_ctx_train": 4096}}, None),
        ({"status": {"args": ["--ctx-size", "4096"]}}, 4096),
        ({"status": {"args": ["--ctx-size", "4096", "--parallel", "-1"]}}, 4096),
        ({"status": {"args": ["--ctx-size", "4096", "--kv-unified-per-slot", "1024"]}}, 1024),
        ({"status": {"args": ["--ctx-size", "0", "--parallel", "2"]}}, None),
        ({"status": {"args": ["--ctx-size"]}}, None),
        ({"status": "loaded", "meta": None}, None),
    ],
)
def test_context_from_the_list_of_models(entry, tokens):
    assert listed_context(entry) == tokens


def test_says_that_the_proxy_is_down():
    assert "Start `usher run`" in failure("claude", "--url", f"127.0.0.1:{free_port()}")


@pytest.mark.parametrize("name", CLIENTS)
def test_values_are_quoted(name):
    awkward = """C:\\it's "é🦙" $(echo a) `echo b` {env:HOME} # c"""
    target = Target("http://[::1]:8081", awkward, awkward, 4096)
    client = CLIENTS[name]
    assert read(name, client.write(target), client.extra[1](target) if client.extra else "") == target


def test_opencode_expands_nothing_in_a_name():
    assert "{file:" not in opencode_config(Target("http://127.0.0.1:8081", "none", "{file:notes.txt}", 4096))


def test_pi_runs_and_expands_nothing_in_a_key():
    config = json.loads(pi_config(Target("http://127.0.0.1:8081", "!echo $HOME!", "m", 4096)))
    assert config["providers"]["usher"]["apiKey"] == "$!echo $$HOME!"
