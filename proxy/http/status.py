"""The state of the proxy, as gauges and as `/usher/status`."""

import itertools
from collections import Counter
from importlib.metadata import version

from policies.prompts.fingerprint import Json
from policies.views import ServerView, SlotState
from proxy import clock
from proxy.http.bodies import Budget
from proxy.telemetry import metrics
from proxy.telemetry.trace import Trace
from proxy.upstream.connection import Connection
from proxy.upstream.driver import Driver
from proxy.upstream.fleet import Fleet
from proxy.upstream.upstream import Upstream

_SHOWN = 200  # conversations, and running requests
_VERSION = version("llama-usher")


def update_gauges(fleet: Fleet, budget: Budget) -> None:
    for upstream in fleet.upstreams:
        servers = _servers(upstream, fleet.driver).values()
        states = Counter(slot.state for server in servers for slot in server.slots)
        for state in SlotState:
            metrics.slots.labels(upstream.url, state).set(states[state])
        metrics.queued.labels(upstream.url).set(sum(server.queued for server in servers))
        metrics.upstream_up.labels(upstream.url).set(upstream.is_ready)
        stalled_s = max((clock.now() - server.progress_at for server in servers if server.is_in_use), default=0)
        metrics.stalled_for.labels(upstream.url).set(stalled_s)
    totals = fleet.driver.totals(clock.now())
    metrics.conversations.set(totals.conversations)
    metrics.snapshots.set(totals.snapshots)
    metrics.snapshot_bytes.set(totals.snapshot_bytes)
    metrics.buffered_bytes.set(budget.used)


def status(fleet: Fleet, viewer: str) -> Json:
    """`viewer` stands for the key that asks: prompt text is shown only to the key that sent it."""
    driver, totals = fleet.driver, fleet.driver.totals(clock.now())
    driver.refresh_traces()
    traces = [*driver.journal.finished, *itertools.islice(driver.journal.running.values(), _SHOWN)]
    return {
        "version": _VERSION,
        "now": clock.now(),
        "upstreams": [_upstream(upstream, driver) for upstream in fleet.upstreams],
        "snapshots": {
            "count": totals.snapshots,
            "bytes": totals.snapshot_bytes,
            "limit_bytes": fleet.settings.slot_dir_size,
            "written_bytes": totals.written_bytes,
            "write_budget_bytes": fleet.settings.write_budget,
            "persistent": driver.store.is_persistent,
        },
        "conversations": driver.conversations(_SHOWN),
        "requests": [_trace(trace, viewer) for trace in traces if trace.route != "chore"],
        "chores": [_trace(trace, viewer) for trace in traces if trace.route == "chore" and trace.job.spans],
    }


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
        }
        for connection, server in _servers(upstream, driver).items()
    ]
    return {"url": upstream.url, "ready": upstream.is_ready, "problem": refusal and str(refusal), "models": models}


def _trace(trace: Trace, viewer: str) -> Json:
    shown: Json = trace.summary() | {"started_at": trace.started_at, "spans": trace.job.spans}
    if trace.divergence_text is not None and trace.owner in ("", viewer):
        shown["miss"]["text"] = trace.divergence_text
    return shown
