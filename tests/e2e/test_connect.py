"""`usher connect` against a real proxy. The clients themselves run on its output in tests/clients."""

import json
import subprocess
import tomllib

import pytest
from click.testing import CliRunner

from proxy.addresses import free_port
from proxy.commands.connect import Target, claude_config, codex_config, connect, opencode_config, qwen_config
from tests.rig.models import model_path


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


READERS = {"opencode": read_opencode, "codex": read_codex, "claude": read_claude, "qwen": read_qwen}


def test_prints_the_real_model_and_one_slots_context(rig):
    server = rig.server("dense", "-c", 2048, "-np", 2, "--alias", "org/coder:Q4", "--api-key", "secret")
    proxy = rig.proxy(server, health="/usher/health")

    for client, read in READERS.items():
        result = run(client, "--api-key", "secret", env={"USHER_URL": f"127.0.0.1:{proxy.port}/v1/"})
        assert read(result.stdout) == Target(proxy.url, "secret", "org/coder:Q4", 1024)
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


def test_says_that_the_proxy_is_down():
    assert "Start `usher serve`" in failure("claude", "--url", f"127.0.0.1:{free_port()}")


@pytest.mark.parametrize(
    ("write", "read"),
    [
        (opencode_config, read_opencode),
        (codex_config, read_codex),
        (claude_config, read_claude),
        (qwen_config, read_qwen),
    ],
)
def test_values_are_quoted(write, read):
    awkward = """C:\\it's "é🦙" $(echo a) `echo b` {env:HOME} # c"""
    target = Target("http://[::1]:8081", awkward, awkward, 4096)
    assert read(write(target)) == target


def test_opencode_expands_nothing_in_a_name():
    assert "{file:" not in opencode_config(Target("http://127.0.0.1:8081", "none", "{file:notes.txt}", 4096))
