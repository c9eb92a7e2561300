"""The state of the proxy, as gauges and as `/usher/status`."""

import itertools
import re
from collections import Counter
from dataclasses import asdict
from importlib.metadata import version

from policies.prompts.fingerprint import Json
from policies.views import Move, Saved, ServerView, SlotState, Source
from proxy import clock
from proxy.http.bodies import Budget
from proxy.http.causes import advice_on
from proxy.llama.client import POOL_OVERFLOW
from proxy.telemetry import metrics
from proxy.telemetry.trace import Trace
from proxy.upstream.connection import Connection
from proxy.upstream.driver import Driver
from proxy.upstream.fleet import Fleet
from proxy.upstream.upstream import Health, Upstream

_SHOWN = 200  # the most conversations, and the most running requests, that the status lists
_STUCK_S = 60
_NIL_S = 1.0
_ERROR_CHARS = 300
# The server's messages that are safe to show. Any other may quote the request.
_QUOTES_NOTHING = re.compile(
    rf"Invalid API Key|Loading model|{POOL_OVERFLOW}\.?|"
    r"(the )?request (\(\d+ tokens\) )?exceeds the available context size( \(\d+ tokens\))?, try increasing it"
)
_UNKNOWN_MODEL = re.compile(r"model '.*' not found")
_STARTED_AT = clock.now()
_VERSION = version("llama-usher")


def update_gauges(fleet: Fleet, budget: Budget) -> None:
    for upstream in fleet.upstreams:
        # A private port differs at each start, and an alert cannot follow a series that changes its name.
        label = upstream.url if fleet.settings.server is None else "managed"
        servers = _servers(upstream, fleet.driver).values()
        states = Counter(slot.state for server in servers for slot in server.slots)
        for state in SlotState:
            metrics.slots.labels(label, state).set(states[state])
        resting = Counter(line.move for server in servers for line in server.ledger if line.stepped_back_until)
        for move in Move:
            metrics.stepped_back.labels(label, move).set(resting[move])
        metrics.queued.labels(label).set(sum(server.queued for server in servers))
        metrics.upstream_up.labels(label).set(upstream.is_ready)
        stalled_s = max((clock.now() - server.progress_at for server in servers if server.is_in_use), default=0)
        metrics.stalled_for.labels(label).set(stalled_s)
    totals = fleet.driver.totals(clock.now())
    metrics.conversations.set(totals.conversations)
    metrics.snapshots.set(totals.snapshots)
    metrics.snapshot_bytes.set(totals.snapshot_bytes)
    for source, saved in totals.saved.items():
        metrics.saved_tokens.labels(source).set(saved.tokens)
        metrics.saved_seconds.labels(source).set(saved.seconds)
    metrics.buffered_bytes.set(budget.used)


def status(fleet: Fleet, viewer: str, *, shows_folder: bool) -> Json:
    """Returns the live part of `/usher/status`: the servers, snapshots, conversations and requests.

    `viewer` is the hash of the key that asks, since prompt text is shown only to the key that sent it.
    """
    driver, totals = fleet.driver, fleet.driver.totals(clock.now())
    shows_text = fleet.settings.show_prompt_text
    driver.refresh_traces()
    traces = [
        *driver.journal.requests,
        *driver.journal.chores,
        *itertools.islice(driver.journal.running.values(), _SHOWN),
    ]
    for trace in driver.journal.running.values():
        driver.journal.note_speaker(trace)
    return {
        "version": _VERSION,
        "now": clock.now(),
        "saved": _saved(totals.saved),
        "upstreams": [_upstream(each, driver) | {"name": name_of(each, fleet)} for each in fleet.upstreams],
        "prefix": fleet.settings.front.prefix,
        "snapshots": {
            "count": totals.snapshots,
            "bytes": totals.snapshot_bytes,
            "limit_bytes": fleet.settings.slot_dir_size,
            "written_bytes": totals.written_bytes,
            "write_budget_bytes": fleet.settings.write_budget,
            "folder": str(driver.store.folder.absolute()) if driver.store.folder and shows_folder else None,
            "persistent": driver.store.is_persistent,
        },
        "conversations": _conversations(driver, viewer),
        "requests": [_trace(trace, viewer, shows_text) for trace in traces if trace.route != "chore"],
        "chores": [_trace(trace, viewer, shows_text) for trace in traces if trace.route == "chore" and trace.job.spans],
    }


def name_of(upstream: Upstream, fleet: Fleet) -> str:
    """Returns a server's name for display: its address, or "llama-server" if the proxy started it on a private port."""
    return "llama-server" if fleet.settings.server is not None else upstream.url.removeprefix("http://")


def key_checks(fleet: Fleet, *, shows_addresses: bool) -> Json:
    """Returns the details of a 401 from `/usher/status`: which servers refused the key, and which could not check it.

    Only a server that is ready can check a key.
    """
    servers = [
        {
            "name": name_of(each, fleet) if shows_addresses else f"server {number}",
            "unchecked": None if each.is_ready else state_of(each, fleet.driver),
        }
        for number, each in enumerate(fleet.upstreams, 1)
        if each.may_need_key or not each.is_ready
    ]
    is_refused = any(server["unchecked"] is None for server in servers)
    return {"unchecked": None if is_refused else servers[0]["unchecked"], "servers": servers}


def lasting_record(trace: Trace) -> Json:
    """Returns the record of a request that is stored in the history: its counts, times and any cache miss's advice.

    It holds only fields that any client may see.
    """
    shown: Json = trace.summary() | {"started_at": trace.started_at, "spans": trace.job.spans, "error": None}
    if (miss := trace.job.miss) is not None:
        shown["miss"] |= advice_on(miss, can_keep_thoughts=trace.can_keep_thoughts, rewind=trace.job.rewind)
    return shown


def state_of(upstream: Upstream, driver: Driver) -> str:
    waits_s = (clock.now() - server.progress_at for server in _servers(upstream, driver).values() if server.is_in_use)
    if upstream.is_silent or max(waits_s, default=0) > _STUCK_S:
        return "stuck"
    if not upstream.is_ready:
        return "faulty" if upstream.health is Health.READY else upstream.health
    if upstream.only_relays is not None:
        return "relaying"
    models: list[str | None] = [*upstream.loaded_models] or [None]
    return "asleep" if all(map(upstream.is_asleep, models)) else "ready"


def _saved(by_source: dict[Source, Saved]) -> Json:
    seconds = sum(each.seconds for each in by_source.values())
    return {
        "tokens": sum(each.tokens for each in by_source.values()),
        "seconds": round(seconds, 3),
        "is_nil": seconds < _NIL_S,
        "since": _STARTED_AT,
        "sources": {str(name): Saved(each.tokens, round(each.seconds, 3)) for name, each in by_source.items()},
    }


def _conversations(driver: Driver, viewer: str) -> list[Json]:
    queued = {trace.job.conversation for trace in driver.journal.running.values() if trace.job.is_queued}
    shown = []
    for each in driver.conversations(_SHOWN):
        speaker = driver.journal.speakers.get(each.id)
        words = speaker.first_words if speaker and speaker.owner in ("", viewer) else None
        shown.append(
            asdict(each) | {"queued": each.id in queued, "client": speaker and speaker.client, "first_words": words}
        )
    return shown


def _servers(upstream: Upstream, driver: Driver) -> dict[Connection, ServerView]:
    return {each: view for each in upstream.connections.values() if (view := driver.server(each.id))}


def _upstream(upstream: Upstream, driver: Driver) -> Json:
    refusal = upstream.refusal("")
    models = [
        {
            "model": connection.llama.model,
            "name": connection.llama.model or connection.props.model_alias,
            "context_tokens": connection.context_tokens,
            "queued": server.queued,
            "tokenizer": "local" if connection.renderer.tokenizer.is_local else "server",
            "traits": server.traits,
            "advice": server.advice,
            "slots": server.slots,
            "ledger": server.ledger,
        }
        for connection, server in _servers(upstream, driver).items()
    ]
    return {
        "url": upstream.url,
        "ready": upstream.is_ready,
        "state": state_of(upstream, driver),
        "problem": refusal and str(refusal),
        "why_relaying": upstream.only_relays,
        "needs_key": not upstream.access.is_usable,
        "models": models,
    }


def _without_quotes(message: str) -> str | None:
    """Returns a server's error message in a form that any client may read, or None if it might quote a request."""
    if _UNKNOWN_MODEL.fullmatch(message):
        return "model not found"
    return message if _QUOTES_NOTHING.fullmatch(message) else None


def _trace(trace: Trace, viewer: str, shows_text: bool) -> Json:
    is_own, miss = trace.owner in ("", viewer), trace.job.miss
    error = trace.error[:_ERROR_CHARS] if trace.error and is_own else None
    if error and not shows_text and trace.result == "upstream_error" and trace.route != "other":
        error = _without_quotes(error)
    shown: Json = lasting_record(trace) | {"error": error}
    if miss is not None and trace.divergence_text is not None and is_own:
        shown["miss"]["text"] = trace.divergence_text
    return shown
