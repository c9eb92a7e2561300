"""`usher connect`: a coding agent's configuration for the model behind the proxy."""

import asyncio
import json
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import click
from yarl import URL

from proxy.commands import options
from proxy.llama.client import Json, Llama, Refused, Unreachable, bearer, open_session

_ANSWER_S = 20
_LOAD_S = 900
_DAY_MS = 86_400_000  # for time-outs that cannot be turned off
_MAX_OUTPUT_TOKENS = 32_000
_ROOMY_CONTEXT_TOKENS = 32_768  # an agent's first prompt alone takes up to half of this
_NO_KEY = "none"  # clients insist on one


@dataclass(frozen=True, slots=True)
class Target:
    url: str
    key: str
    model: str
    context_tokens: int

    @property
    def output_tokens(self) -> int:
        """Clients take this off the context, so their defaults would leave a small one no room."""
        return min(self.context_tokens // 4, _MAX_OUTPUT_TOKENS)


def opencode_config(target: Target) -> str:
    model = {"limit": {"context": target.context_tokens, "output": target.output_tokens}}
    connection = {"headerTimeout": False, "chunkTimeout": False, "baseURL": f"{target.url}/v1", "apiKey": target.key}
    provider = {"npm": "@ai-sdk/openai-compatible", "name": "llama-usher", "options": connection}
    config = {
        "model": f"usher/{target.model}",
        "provider": {"usher": provider | {"models": {target.model: model}}},
        "compaction": {"prune": False},
    }
    # OpenCode expands {env:NAME} and {file:PATH} in the text before it parses it.
    return re.sub(r"\{(?=env:|file:)", r"\\u007b", _json(config))


def codex_config(target: Target) -> str:
    """A JSON string of printable characters is a TOML string too."""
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


def claude_config(target: Target) -> str:
    """Without comments: an interactive zsh would run them."""
    variables = {
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_AUTH_TOKEN": target.key,
        "ANTHROPIC_MODEL": target.model,
        **{f"ANTHROPIC_DEFAULT_{tier}_MODEL": target.model for tier in ("HAIKU", "SONNET", "OPUS", "FABLE")},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": target.context_tokens,
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": target.output_tokens,
        "CLAUDE_CODE_ATTRIBUTION_HEADER": 0,
        "CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION": "false",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": 1,
        "API_TIMEOUT_MS": _DAY_MS,
        "API_FORCE_IDLE_TIMEOUT": 0,
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": _DAY_MS,
        "CLAUDE_ASYNC_AGENT_STALL_TIMEOUT_MS": _DAY_MS,
    }
    exports = (f"export {name}={shlex.quote(str(value))}" for name, value in variables.items())
    return "\n".join(("unset ANTHROPIC_API_KEY", *exports))  # a real key would be sent along


def qwen_config(target: Target) -> str:
    generation = {"timeout": 0, "streamIdleTimeoutMs": 0, "contextWindowSize": target.context_tokens}
    model = {"id": target.model, "baseUrl": f"{target.url}/v1", "envKey": "USHER_API_KEY"}
    config = {
        "env": {
            "QWEN_STREAM_MAX_LIFETIME_MS": "0",
            "QWEN_CODE_MAX_OUTPUT_TOKENS": str(target.output_tokens),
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


_CLIENTS: dict[str, tuple[Callable[[Target], str], str]] = {
    "opencode": (opencode_config, "Save this as opencode.json, or merge it into ~/.config/opencode/opencode.json."),
    "codex": (codex_config, "Save this as ~/.codex/config.toml, or merge it into that file."),
    "claude": (claude_config, 'Set these in the shell that starts claude: eval "$(usher connect claude)"'),
    "qwen": (qwen_config, "Save this as ~/.qwen/settings.json, or merge it into that file."),
}


@click.command()
@click.argument("client", type=click.Choice(list(_CLIENTS)))
@options.proxy_url
@click.option("--api-key", metavar="KEY", envvar="USHER_API_KEY", show_envvar=True, help="The server's key, if any.")
@click.option("--model", metavar="NAME", help="Which of several. By default the only one, or the only loaded one.")
@click.option(
    "--context",
    type=click.IntRange(min=256),
    metavar="TOKENS",
    help="The context size of one slot. By default the server is asked, and a router has to load the model for that.",
)
def connect(client: str, url: str, api_key: str | None, model: str | None, context: int | None) -> None:
    """Print a coding agent's configuration for this proxy. No file is written."""
    if api_key and not api_key.isprintable():
        raise click.BadParameter("it holds a control character", param_hint="--api-key")
    try:
        target = asyncio.run(_read_target(url, api_key, model, context))
    except Unreachable as error:
        raise click.ClickException(f"cannot reach the proxy ({error}). Start `usher serve`, or give --url.") from None
    except TimeoutError:
        raise click.ClickException(f"{url} does not answer") from None
    except Refused as refusal:
        raise click.ClickException(_explain(refusal, url, has_key=bool(api_key))) from None
    write, advice = _CLIENTS[client]
    click.echo(write(target))
    _note(advice + (" It holds your API key." if api_key else ""))
    if target.context_tokens < _ROOMY_CONTEXT_TOKENS:
        _note(f"A context of {target.context_tokens} tokens is small for an agent: raise llama-server's --ctx-size.")


async def _read_target(url: str, key: str | None, wanted: str | None, context_tokens: int | None) -> Target:
    async with open_session() as session, asyncio.timeout(_ANSWER_S) as deadline:
        proxy = Llama(session, url, bearer(key))
        model = _choose(_models_in(await proxy.get("/v1/models"), url), wanted)
        if context_tokens is not None:
            await proxy.get("/usher/status")  # some builds list their models whatever the key
        else:
            if not _is_loaded(model):
                _note(f"Loading {model['id']} to read its context size; --context avoids that.")
                deadline.reschedule(asyncio.get_running_loop().time() + _LOAD_S)
            context_tokens = await _read_context(proxy, model["id"])
    return Target(url, key or _NO_KEY, model["id"], context_tokens)


def _models_in(listing: Any, url: str) -> list[Json]:
    match listing:
        case {"data": [*entries]}:
            named = (each for each in entries if isinstance(each, dict) and isinstance(each.get("id"), str))
            if models := [each for each in named if each["id"].isprintable()]:
                return models
    raise click.ClickException(f"{url} lists no model")


def _choose(models: list[Json], wanted: str | None) -> Json:
    if wanted is not None:
        found = [model for model in models if wanted in (model["id"], *(model.get("aliases") or ()))]
    else:
        found = [model for model in models if _is_loaded(model)] or models
    if len(found) == 1:
        return found[0]
    problem = "there are several models" if found else f"there is no model {wanted!r}"
    raise click.ClickException(f"{problem}. Give --model with one of: {', '.join(model['id'] for model in models)}")


def _is_loaded(model: Json) -> bool:
    """Only a router gives a status."""
    return not isinstance(model.get("status"), dict) or model["status"].get("value") in ("loaded", "sleeping")


async def _read_context(proxy: Llama, model: str) -> int:
    try:
        props = await proxy.get(str(URL("/props").with_query(model=model)))
    except Refused as refusal:
        if refusal.status not in (200, 400, 404):
            raise
        props = None
    match props:
        case {"default_generation_settings": {"n_ctx": int(tokens)}} if tokens > 0:
            return tokens
    raise click.ClickException(f"the server does not tell the context size of {model}. Give it with --context.")


def _explain(refusal: Refused, url: str, *, has_key: bool) -> str:
    if refusal.status == 401:
        return "the server refuses this --api-key" if has_key else "the server wants a key. Give it with --api-key."
    if refusal.status >= 500 and refusal.message:
        return f"the server behind {url} is not ready: {refusal.message.removeprefix('llama-usher: ')}"
    return f"{url} does not answer as llama-usher does ({refusal}). Check --url."


def _json(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def _note(text: str) -> None:
    click.echo(text, err=True)
