"""Finds out which flags and files a newly loaded model runs with."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from policies.events import ModelInfo
from policies.flags.settings import ServerSettings
from policies.views import Feature
from proxy.llama.model_files import local_server
from proxy.settings import Settings
from proxy.storage.labels import Labels
from proxy.telemetry.logs import warn_once
from proxy.upstream.connection import Connection
from proxy.upstream.provenance import Unproven, establish


async def inspect_model(
    connection: Connection, upstream: int, words: Sequence[str], settings: Settings, labels: Labels, *, is_fresh: bool
) -> ModelInfo:
    """Returns what the engine needs to know about a loaded model, and notes in `connection` which files it came from.

    `words` is the command with which a router has started the model. `is_fresh` says that no slot has been used yet.
    """
    model, is_own = connection.llama.model, settings.server is not None
    flags = settings.server if model is None else _flags_in_router(words, settings.server)
    info = await connection.read_info(upstream, settings.ubatch, flags)
    if info.can_save and Feature.SNAPSHOTS not in settings.without:
        process = await asyncio.to_thread(local_server, connection.llama.url, model, is_own=is_own)
        try:
            connection.provenance = await establish(
                labels, connection.props, connection.adapters, process, words=words, is_fresh=is_fresh
            )
        except Unproven as why:
            label = connection.label
            warn_once("snapshots last until the model is unloaded", label, upstream=label, why=str(why))
    identity = (*info.identity, connection.provenance.labels)
    return replace(info, identity=identity, is_private=is_own, is_in_router=model is not None)


def _flags_in_router(words: Sequence[str], own: ServerSettings | None) -> ServerSettings | None:
    """Returns the flags that the user gave to one of a router's models, or None if the router does not show them.

    `own` holds the flags of the router itself, if the proxy has started it.
    """
    if words and own is not None and not own.is_set("--cache-idle-slots"):
        words = [word for word in words if word != "--no-cache-idle-slots"]  # the proxy has added it
    return ServerSettings.read(words, {}).under(own) if words else None
