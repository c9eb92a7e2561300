"""Asks the proxy for its models and their context sizes."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import click
from yarl import URL

from policies.flags.settings import ServerSettings
from proxy.llama.client import Json, Llama, Refused, bearer, open_session

_ANSWER_S = 20
_LOAD_S = 900
_NO_KEY = "none"  # clients insist on having a key
_NOT_FOR_CHAT = frozenset(("--embedding", "--embeddings", "--rerank", "--reranking"))


@dataclass(frozen=True, slots=True)
class Target:
    url: str
    key: str
    model: str
    context_tokens: int
    others: Mapping[str, int] = field(default_factory=dict)

    @property
    def models(self) -> dict[str, int]:
        """Each model's context size in tokens, by the model's name, with the chosen model first."""
        return {self.model: self.context_tokens, **self.others}


async def read_target(
    url: str, key: str | None, wanted: str | None, context_tokens: int | None, *, lists_models: bool
) -> Target:
    """Asks the proxy for its models, chooses one, and returns what an agent needs: URL, key, model and context size.

    Reading the context size may load the chosen model, but never another. With `lists_models`, the result also has the
    other models and their context sizes.
    """
    async with open_session() as session, asyncio.timeout(_ANSWER_S) as deadline:
        proxy = Llama(session, url, bearer(key))
        models = _models_in(await proxy.get("/v1/models"), url)
        if lists_models and wanted is None and len(models) > 1:
            model = max(models, key=lambda each: (_can_chat(each), _is_loaded(each), bool(listed_context(each))))
            note(f"Of {len(models)} models, {model['id']} is the default; --model chooses another.")
            if not _is_loaded(model):
                context_tokens = context_tokens or listed_context(model)
        else:
            model = _choose(models, wanted)
        if context_tokens is not None:
            await proxy.get("/usher/status")  # some builds list their models whatever the key
        else:
            if not _is_loaded(model):
                note(f"Loading {model['id']} to read its context size; --context avoids that.")
                deadline.reschedule(asyncio.get_running_loop().time() + _LOAD_S)
            context_tokens = await _read_context(proxy, model["id"])
    listed = {each["id"]: listed_context(each) for each in models if lists_models and each["id"] != model["id"]}
    if unknown := [name for name, size in listed.items() if size is None]:
        note(f"Assuming a context of {context_tokens} tokens for {', '.join(unknown)}: the server lists no size.")
    others = {name: size or context_tokens for name, size in listed.items()}
    return Target(url, key or _NO_KEY, model["id"], context_tokens, others)


def listed_context(model: Json) -> int | None:
    """Returns one slot's context size from an entry of `/v1/models`, or None if the entry does not tell it."""
    match model:
        case {"meta": {"n_ctx": int(tokens)}} if tokens > 0:
            return tokens
    settings = ServerSettings.read(_arguments(model), {})

    def count(flag: str) -> int:
        value = settings.get(flag) or ""
        return int(value) if value.isdecimal() else 0

    slots = count("--parallel")
    is_divided = slots > 1 and not settings.shares_pool(slots)
    limits = (count("--ctx-size") // slots,) if is_divided else (count("--ctx-size"), count("--kv-unified-per-slot"))
    return min(filter(None, limits), default=None)


def note(text: str) -> None:
    click.echo(text, err=True)


def _arguments(model: Json) -> list[str]:
    match model:
        case {"status": {"args": [*words]}}:
            return [str(word) for word in words]
    return []


def _can_chat(model: Json) -> bool:
    return _NOT_FOR_CHAT.isdisjoint(_arguments(model))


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
    """Tells whether a listed model is loaded or sleeping. Only a router gives a status, so others count as loaded."""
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
