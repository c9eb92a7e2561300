"""Each client's configuration, as text."""

import json
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from proxy.commands.connect.target import Target

_DAY_MS = 86_400_000  # for time-outs that cannot be turned off
_MAX_OUTPUT_TOKENS = 32_000


def opencode_config(target: Target) -> str:
    models = {name: {"limit": {"context": size, "output": _output(size)}} for name, size in target.models.items()}
    # OpenCode 2 drops a provider whose time-out is `false`, and then sends the prompt to a hosted model.
    timeouts = {"headerTimeout": _DAY_MS, "chunkTimeout": _DAY_MS}
    connection = timeouts | {"baseURL": f"{target.url}/v1", "apiKey": target.key}
    provider = {"npm": "@ai-sdk/openai-compatible", "name": "llama-usher", "options": connection}
    config = {
        "model": f"usher/{target.model}",
        "provider": {"usher": provider | {"models": models}},
        "compaction": {"prune": False},
    }
    # OpenCode expands {env:NAME} and {file:PATH} in the text before it parses it.
    return re.sub(r"\{(?=env:|file:)", r"\\u007b", _json(config))


def codex_config(target: Target) -> str:
    """Returns Codex's configuration as TOML. Strings are quoted as JSON, which for printable text is TOML too."""
    return f"""\
model = {_json(target.model)}
model_provider = "usher"
model_context_window = {target.context_tokens}
web_search = "disabled"  # llama-server has no hosted tools

[model_providers.usher]
name = "llama-usher"
base_url = {_json(f"{target.url}/v1")}
wire_api = "responses"
http_headers = {{ Authorization = {_json(f"Bearer {target.key}")} }}
stream_idle_timeout_ms = {_DAY_MS}"""


def claude_variables(target: Target) -> dict[str, str]:
    variables = {
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_AUTH_TOKEN": target.key,
        "ANTHROPIC_MODEL": target.model,
        **{f"ANTHROPIC_DEFAULT_{tier}_MODEL": target.model for tier in ("HAIKU", "SONNET", "OPUS", "FABLE")},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": target.context_tokens,
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": _output(target.context_tokens),
        "CLAUDE_CODE_ATTRIBUTION_HEADER": 0,
        "CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION": "false",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": 1,
        "API_TIMEOUT_MS": _DAY_MS,
        "API_FORCE_IDLE_TIMEOUT": 0,
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": _DAY_MS,
        "CLAUDE_ASYNC_AGENT_STALL_TIMEOUT_MS": _DAY_MS,
    }
    return {name: str(value) for name, value in variables.items()}


def claude_config(target: Target) -> str:
    return f"unset ANTHROPIC_API_KEY\n{_exports(claude_variables(target))}"  # a real key would be sent along


def qwen_config(target: Target) -> str:
    generation = {"timeout": 0, "streamIdleTimeoutMs": 0, "contextWindowSize": target.context_tokens}
    model = {"id": target.model, "baseUrl": f"{target.url}/v1", "envKey": "USHER_API_KEY"}
    config = {
        "env": {
            "QWEN_STREAM_MAX_LIFETIME_MS": "0",
            "QWEN_CODE_MAX_OUTPUT_TOKENS": str(_output(target.context_tokens)),
            "USHER_API_KEY": target.key,
        },
        "security": {"auth": {"selectedType": "openai"}},
        "model": {"name": target.model},
        "modelProviders": {"openai": [model | {"generationConfig": generation}]},
        "permissions": {"autoMode": {"classifier": {"timeouts": {"stage1Ms": _DAY_MS, "stage2Ms": _DAY_MS}}}},
        "ui": {"enableFollowupSuggestions": False},
        "memory": {"enableManagedAutoMemory": False, "enableManagedAutoDream": False, "enableAutoSkill": False},
        "context": {"clearContextOnIdle": {"toolResultsThresholdMinutes": -1}},
    }
    return _json(config)


def pi_config(target: Target) -> str:
    provider = {
        "baseUrl": f"{target.url}/v1",
        "api": "openai-completions",
        "apiKey": re.sub(r"\$|^!", r"$\g<0>", target.key),  # pi expands $NAME, and runs !COMMAND
        "compat": {"sendSessionAffinityHeaders": True, "maxTokensField": "max_tokens"},
        "models": [
            {"id": name, "contextWindow": size, "maxTokens": _output(size)} for name, size in target.models.items()
        ],
    }
    return _json({"providers": {"usher": provider}})


def aider_config(target: Target) -> str:
    variables = {
        "AIDER_MODEL": f"openai/{target.model}",
        "AIDER_OPENAI_API_BASE": f"{target.url}/v1",
        "AIDER_OPENAI_API_KEY": target.key,
        "AIDER_TIMEOUT": _DAY_MS // 1000,
        "AIDER_MAP_REFRESH": "files",  # the repository map comes before the history
        "AIDER_SHOW_MODEL_WARNINGS": "false",
    }
    return _exports(variables)


def aider_metadata(target: Target) -> str:
    """Returns aider's model metadata as JSON, since aider takes a context size only from that file."""
    limits = {"max_input_tokens": target.context_tokens, "max_output_tokens": _output(target.context_tokens)}
    entry = {f"openai/{target.model}": limits | {"litellm_provider": "openai", "mode": "chat"}}
    return json.dumps(entry, ensure_ascii=False)


@dataclass(frozen=True, slots=True)
class Client:
    write: Callable[[Target], str]
    advice: str
    lists_models: bool = False
    extra: tuple[str, Callable[[Target], str]] | None = None  # a second file: its advice and its text


def _merge_into(path: str) -> str:
    return f"Merge this into {path}, or save it there if you have no such file."


def _evaluate(name: str) -> str:
    return f'Set these in the shell that starts {name}: eval "$(usher connect {name}{{options}})"'


CLIENTS = {
    "opencode": Client(opencode_config, _merge_into("~/.config/opencode/opencode.json"), lists_models=True),
    "codex": Client(codex_config, _merge_into("~/.codex/config.toml")),
    "claude": Client(claude_config, _evaluate("claude")),
    "qwen": Client(qwen_config, _merge_into("~/.qwen/settings.json")),
    "pi": Client(pi_config, _merge_into("~/.pi/agent/models.json"), lists_models=True),
    "aider": Client(
        aider_config,
        _evaluate("aider"),
        extra=("To tell aider the context size, merge this into ~/.aider.model.metadata.json:", aider_metadata),
    ),
}


def _output(context_tokens: int) -> int:
    """Returns the limit on a reply's tokens: a quarter of the context, up to `_MAX_OUTPUT_TOKENS`.

    Clients take this limit off the context, so their defaults would leave no room in a small context.
    """
    return min(context_tokens // 4, _MAX_OUTPUT_TOKENS)


def _exports(variables: Mapping[str, object]) -> str:
    """Returns shell lines that export the variables. They have no comments, which an interactive zsh would run."""
    return "\n".join(f"export {name}={shlex.quote(str(value))}" for name, value in variables.items())


def _json(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)
